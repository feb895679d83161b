"""Questions between one user's processes on one machine, on abstract Unix sockets.

Such a socket has no permissions, so both ends ask the kernel who the other is.
"""

from __future__ import annotations

import contextlib
import os
import socket
import struct

from .clock import Deadline
from .marks import address_of

_BACKLOG = 16
_LONGEST_ANSWER = 1 << 30  # Far above the evidence of 16,384 ranks.


def _user_of(peer: socket.socket) -> int:
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return int(struct.unpack("iII", credentials)[1])


def listen(name: str) -> socket.socket | None:
    """None if the system refuses."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address_of(name))
        listener.listen(_BACKLOG)
        return socket.socket(fileno=listener.detach())
    return None


def callers(listener: socket.socket) -> list[socket.socket]:
    """Some of those that are waiting, if they are this user's or root's. Never blocks."""
    accepted = []
    with contextlib.suppress(OSError):
        listener.setblocking(False)
        for _ in range(_BACKLOG):
            caller = listener.accept()[0]
            accepted.append(caller) if _user_of(caller) in (0, os.geteuid()) else caller.close()
    return accepted


def connect(name: str, user: int, deadline: Deadline) -> socket.socket:
    """Raises OSError unless a process of `user`'s listens there."""
    with socket.socket(socket.AF_UNIX) as link:

        def is_connected() -> bool:
            with contextlib.suppress(BlockingIOError):  # Its backlog is full.
                link.connect(address_of(name))
                return True
            return False

        link.setblocking(False)
        if not deadline.poll(is_connected) or _user_of(link) != user:
            raise ConnectionRefusedError(name)
        return socket.socket(fileno=link.detach())


def receive(link: socket.socket, deadline: Deadline, most: int = _LONGEST_ANSWER) -> bytes:
    """What comes before the end or the deadline."""
    data = bytearray()
    with contextlib.suppress(OSError):
        while len(data) < most:
            link.settimeout(deadline.remaining())
            if not (more := link.recv(min(most - len(data), 1 << 20))):
                break
            data += more
    return bytes(data)


def send(link: socket.socket, data: bytes, deadline: Deadline) -> None:
    """Raises OSError."""
    link.settimeout(deadline.remaining())
    link.sendall(data, socket.MSG_NOSIGNAL)
