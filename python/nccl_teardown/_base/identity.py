"""Which process holds a rank, and what can be known of it from the same machine."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import time
import uuid
from pathlib import Path

_START_TIME, _STACK = 19, 25


def _stat(pid: int | str) -> list[str]:
    """The fields of /proc/PID/stat from the state on."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()


@functools.cache
def _machine_of(pid: int) -> str:
    """Equal for two processes only if they can see each other's PIDs."""
    try:
        if os.readlink("/proc/self") != str(pid):  # It is another namespace's /proc.
            return uuid.uuid4().hex
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}-{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return uuid.uuid4().hex


def _machine() -> str:
    return _machine_of(os.getpid())


def started_at() -> float:
    """When this process started, on the wall clock."""
    ticks = int(_stat("self")[_START_TIME])
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")


def this_process() -> str:
    fields = _stat("self")
    return f"{_machine()} {os.getpid()} {fields[_START_TIME]} {fields[_STACK]}"


def is_stopped(pid: int) -> bool:
    try:
        return _stat(pid)[0] in "Tt"
    except OSError:
        return False


def ancestors(pid: int) -> list[int]:
    found: list[int] = []
    with contextlib.suppress(OSError):
        while (pid := int(_stat(pid)[1])) > 0:
            found.append(pid)
    return found


def origin() -> str:
    return f"{socket.gethostname()}, pid {os.getpid()}"


def is_frozen(process: bytes) -> bool:
    """Whether another rank's process is on this machine, and has been stopped."""
    machine, _, pid = " ".join(process.decode(errors="replace").split()[:2]).partition(" ")
    return machine == _machine() and pid.isdecimal() and is_stopped(int(pid))


def is_running(process: bytes) -> bool | None:
    """Whether another rank's program still runs. None if it is elsewhere, or has been stopped."""
    try:
        machine, pid, start, stack = process.decode().split()[:4]
        if machine != _machine():
            return None
        os.kill(int(pid), 0)
        fields = _stat(int(pid))
    except ProcessLookupError:
        return False
    except (OSError, ValueError, OverflowError):
        return None
    # exec gives a process a new stack. Its address reads as 0 for those who may not see it.
    if fields[_START_TIME] != start or fields[_STACK] not in (stack, "0") or fields[0] in "ZX":
        return False
    return None if fields[0] in "Tt" else True
