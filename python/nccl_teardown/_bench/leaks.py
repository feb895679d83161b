"""What a process has not given back after many cycles of making communicators and freeing them.

The same ranks go through every cycle, and each reads what it holds before the first and after each.
The first cycle also starts what NCCL, torch and this package keep for the life of the process, so
only the growth after it counts as a leak.
"""

from __future__ import annotations

import dataclasses
import gc
import os
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from .._cli.workload import Rank
from . import contenders, processes
from .cases import Case
from .crew import Crew
from .device import Device
from .layout import Layout
from .timers import Timers

RESOURCES = ("device_bytes", "host_bytes", "descriptors", "threads")
_LOOKS = 5
_PAUSE = 0.1
_PARENT_LIMIT = 2 * processes.SETUP_LIMIT


def held(device: Device, free_at_start: int) -> dict[str, int]:
    """What this process holds. Threads and sockets can outlive a teardown's call by a moment, so
    this is the least of several looks."""
    gc.collect()
    looks = []
    for _ in range(_LOOKS):
        time.sleep(_PAUSE)
        resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
        looks.append(
            {
                "device_bytes": free_at_start - device.free_bytes(),
                "host_bytes": resident_pages * os.sysconf("SC_PAGE_SIZE"),
                "descriptors": len(os.listdir("/proc/self/fd")),
                "threads": len(os.listdir("/proc/self/task")),
            }
        )
    return {name: min(look[name] for look in looks) for name in RESOURCES}


def _rank_main(rank: Rank, pipe: Connection, case: Case, layout: Layout) -> None:
    entry = contenders.enter(case, rank, layout)
    rank.meet()
    free_at_start = entry.device.free_bytes()
    while True:  # Until the parent has had enough cycles.
        pipe.send(held(entry.device, free_at_start))
        os.environ["MASTER_PORT"] = processes.receive(pipe, _PARENT_LIMIT)
        entry.make(Timers())
        entry.cause_trouble()
        rank.meet()
        pipe.send({})
        entry.free(Timers())
        rank.meet()


def growth(readings: list[list[dict[str, int]]]) -> dict[str, dict[str, float]]:
    """For each resource, in the rank where it grew most. `readings[n]` has each rank's after `n`
    cycles."""

    def most(name: str, earlier: int, later: int) -> int:
        pairs = zip(readings[earlier], readings[later], strict=True)
        return max((after[name] - before[name] for before, after in pairs), default=0)

    cycles = len(readings) - 1
    return {
        name: {"first": most(name, 0, 1), "per_cycle": most(name, 1, cycles) / (cycles - 1)}
        for name in RESOURCES
    }


def measure(case: Case, cycles: int, crew: Crew, layout: Layout) -> dict[str, Any]:
    """A row of the results. It stops at the first hang or error."""
    layout = layout.for_case(case)
    readings: list[list[dict[str, int]]] = []
    row = dataclasses.asdict(case) | {"ranks": layout.size, "cut_off": case.cut_off}
    row |= {"cycles": cycles, "readings": readings}
    with processes.ranks(crew, _rank_main, layout.size, case, layout) as pipes:
        try:
            readings.append(crew.collect(processes.answers(crew, pipes, processes.SETUP_LIMIT)))
            for _ in range(cycles):
                processes.tell(pipes, crew.free_port())  # Plain torch needs a fresh store.
                processes.answers(crew, pipes, processes.SETUP_LIMIT)
                try:
                    own = processes.answers(crew, pipes, case.cut_off + _LOOKS * _PAUSE)
                except TimeoutError:
                    return row | {"status": "hang"}
                readings.append(crew.collect(own))
        except (RuntimeError, TimeoutError) as error:
            return row | {"status": "error", "error": str(error)}
    return row | {"status": "ok", "growth": growth(readings)}
