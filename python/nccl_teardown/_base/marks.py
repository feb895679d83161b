"""Signs that the processes of one machine show each other, with no server and no files.

A mark is the name of an abstract Unix socket that nobody connects to. The kernel takes it away
when its process ends, however that happens, and shows it even while that process holds the GIL.
"""

from __future__ import annotations

import contextlib
import os
import socket
from pathlib import Path

_ROOT = "nccl-teardown/"


def address_of(name: str) -> str:
    return f"\0{_ROOT}{name}"


def show(name: str) -> int | None:
    """Returns what `hide` takes, or None if the system refuses."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as mark:
        mark.bind(address_of(name))
        return mark.detach()  # So that it outlasts the interpreter's finalization.
    return None


def hide(mark: int) -> None:
    with contextlib.suppress(OSError):
        os.close(mark)


def shown(prefix: str) -> list[str]:
    """The rest of each name that begins with `prefix`."""
    start = f" @{_ROOT}{prefix}"
    try:
        lines = Path("/proc/self/net/unix").read_text("ascii", "replace").splitlines()
    except OSError:
        return []
    return [line.partition(start)[2] for line in lines if start in line]
