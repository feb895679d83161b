"""This machine, and how busy it is with other work."""

from __future__ import annotations

import os
import platform
import re
import time
from pathlib import Path
from typing import Any

from .. import _core
from .._cli import doctor
from .crew import Crew

_LOOK = 0.2
# Other work spoils the figures once it takes this part of the cores.
SPOILING_SHARE = 0.2


def describe() -> dict[str, Any]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    gpus = Path("/proc/driver/nvidia/gpus").glob("*/information")
    names = (
        [] if _core.simulated() else [re.search(r"Model:\s*(.*)", gpu.read_text()) for gpu in gpus]
    )
    return doctor.findings() | {
        "cores": len(os.sched_getaffinity(0)),
        "cpu": model[1] if model else platform.machine(),
        "gpus": [name[1] for name in names if name],
        "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        "kernel": platform.release(),
        "host": platform.node(),
        "load_average": os.getloadavg()[0],
    }


def _ticks() -> tuple[int, int]:
    """Idle, and in all, on the cores that this process may use."""
    ours = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    rows = [line.split() for line in Path("/proc/stat").read_text().splitlines()]
    counts = [list(map(int, row[1:9])) for row in rows if row[0] in ours]
    return sum(row[3] + row[4] for row in counts), sum(map(sum, counts))


def busy_share() -> float:
    """Of the cores. Call it while the benchmark itself does nothing."""
    idle, total = _ticks()
    time.sleep(_LOOK)
    later_idle, later_total = _ticks()
    return 1 - (later_idle - idle) / (later_total - total) if later_total > total else 0.0


def load_of(crew: Crew) -> float:
    """The busy share of its busiest machine."""
    crew.combine(None, len)  # The last step's workers and plots are done everywhere.
    return float(crew.combine(busy_share(), max))
