"""The kernel's table of this network namespace's TCP sockets."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

ESTABLISHED, CLOSE_WAIT, LISTENING = "01", "08", "0A"


class Socket(NamedTuple):
    port: int
    unread: int
    inode: int  # 0 until a listener has accepted it.


def sockets(state: str) -> Iterator[Socket]:
    for table in ("/proc/self/net/tcp", "/proc/self/net/tcp6"):
        with contextlib.suppress(OSError), open(table) as lines:
            for _, local, _, found, queues, _, _, _, _, inode, *_ in map(str.split, lines):
                if found == state:
                    port, unread = (int(pair.rpartition(":")[2], 16) for pair in (local, queues))
                    yield Socket(port, unread, int(inode))
