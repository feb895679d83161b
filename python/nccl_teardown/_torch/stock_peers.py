"""Notices a peer that is inside torch's own destroy_process_group.

Such a peer never votes. From NCCL 2.31 it waits in a barrier among the node's ranks, and would
wait there for ever if we aborted. Its barrier message gives it away: a few bytes on a connection
to one of this process's listening sockets, which the peer has closed and NCCL has not accepted.
"""

from __future__ import annotations

import contextlib

from .. import _core

_FIRST_VERSION_WITH_BARRIER = 23100
_CLOSE_WAIT = "08"
# A header and one int. What a peer sends to set up a collective is much longer.
_BARRIER_BYTES = range(24, 48)


def waiting_in_destroy(library: _core.Library | None) -> bool:
    if library is None or library.rccl or library.version < _FIRST_VERSION_WITH_BARRIER:
        return False
    ports = set(_core.listening_ports())
    for table in ("/proc/self/net/tcp", "/proc/self/net/tcp6"):
        with contextlib.suppress(OSError), open(table) as lines:
            for line in lines:
                _, local, _, state, queues, _, _, _, _, inode, *_ = line.split()
                if state != _CLOSE_WAIT or inode != "0":
                    continue
                port, unread = (int(pair.rpartition(":")[2], 16) for pair in (local, queues))
                if port in ports and unread in _BARRIER_BYTES:
                    return True
    return False
