"""Notices a peer that is inside torch's own destroy_process_group.

Such a peer never votes. From NCCL 2.31 it waits in a barrier among the node's ranks, and would
wait there for ever if we aborted. Its barrier message gives it away: a few bytes on a connection
to one of this process's listening sockets, which the peer has closed and NCCL has not accepted.
"""

from __future__ import annotations

from .. import _core
from .._base import tcp

_FIRST_VERSION_WITH_BARRIER = 23100
# A header and one int. What a peer sends to set up a collective is much longer.
_BARRIER_BYTES = range(24, 48)


def waiting_in_destroy(library: _core.Library | None) -> bool:
    if library is None or library.rccl or library.version < _FIRST_VERSION_WITH_BARRIER:
        return False
    ports = set(_core.listening_ports())
    unaccepted = (one for one in tcp.sockets(tcp.CLOSE_WAIT) if not one.inode)
    return any(one.port in ports and one.unread in _BARRIER_BYTES for one in unaccepted)
