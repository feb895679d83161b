"""Which process holds a rank, and what can be known of it from the same machine."""

from __future__ import annotations

import os
import time
import uuid
from pathlib import Path


def _stat(pid: int | str) -> list[str]:
    """The fields of /proc/PID/stat from the state on."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()


def _machine() -> str:
    """Equal for two processes only if they can see each other's PIDs."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}-{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return uuid.uuid4().hex


def started_at() -> float:
    """When this process started, on the wall clock."""
    ticks = int(_stat("self")[19])
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")


def this_process() -> str:
    return f"{_machine()} {os.getpid()} {_stat('self')[19]}"


def is_running(process: bytes) -> bool | None:
    """Whether another rank's process lives. None if it is elsewhere, or has been stopped."""
    try:
        machine, pid, start = process.decode().split()[:3]
        if machine != _machine():
            return None
        os.kill(int(pid), 0)
        fields = _stat(int(pid))
    except ProcessLookupError:
        return False
    except (OSError, ValueError, OverflowError):
        return None
    if fields[19] != start or fields[0] in "ZX":
        return False
    return None if fields[0] in "Tt" else True
