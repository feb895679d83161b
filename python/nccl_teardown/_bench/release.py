"""Releasing and rebuilding groups, against a teardown and making the same groups again.

The same ranks take the four steps in turn, once for each trial.
"""

from __future__ import annotations

import gc
import statistics
import time
from multiprocessing.connection import Connection
from typing import Any

import nccl_teardown as nt

from .._cli.workload import Rank
from . import processes, schedule
from .crew import Crew
from .device import Device
from .layout import Layout
from .timers import Timers

_STEPS = ("new_group", "release", "rebuild", "teardown")


def _rank_main(rank: Rank, pipe: Connection, layout: Layout, count: int) -> None:
    import torch
    import torch.distributed as dist

    from .torch_entries import use

    device = Device(rank.device)
    torch.cuda.set_device(rank.device)
    dist.init_process_group("gloo")
    torch.empty(8, device="cuda")  # The allocator keeps this block.
    groups: list[Any] = []

    def new_group() -> None:
        made = [(ranks, dist.new_group(ranks, backend="nccl")) for ranks in layout.subgroups(count)]
        groups[:] = [group for ranks, group in made if rank.rank in ranks]
        use(groups, Timers())

    def release() -> None:
        nt.release(groups).raise_for_status()

    def rebuild() -> None:
        nt.rebuild(groups)
        use(groups, Timers())

    def teardown() -> None:
        nt.destroy_process_group(groups).raise_for_status()

    while True:  # Until the parent has had enough trials.
        delay = processes.receive(pipe, 2 * processes.SETUP_LIMIT)
        for step in (new_group, release, rebuild, teardown):
            gc.collect()
            rank.meet()
            time.sleep(delay)
            free_before = device.free_bytes()
            cpu_before = time.process_time()
            began = time.perf_counter()
            step()
            seconds = time.perf_counter() - began
            cpu_seconds = time.process_time() - cpu_before
            rank.meet()
            change = abs(device.free_bytes() - free_before)
            pipe.send({"seconds": seconds, "cpu": cpu_seconds, "bytes": change})


def measure(
    crew: Crew, layout: Layout, count: int, repeats: int, allowance: float
) -> dict[str, Any]:
    """The slowest rank's medians, and every rank's figures in each trial."""
    slowest: dict[str, list[dict[str, Any]]] = {step: [] for step in _STEPS}
    trials = []
    with processes.ranks(crew, _rank_main, crew.size, layout, count) as pipes:
        for delay in schedule.delays(crew, repeats, allowance):
            processes.tell(pipes, delay)
            for step in _STEPS:
                own = processes.answers(crew, pipes, processes.SETUP_LIMIT)
                slowest[step].append(processes.slowest_of(crew, own))
                trials.append({"step": step, "ranks": crew.collect(own)})

    def median(step: str, figure: str) -> float:
        return float(statistics.median(trial[figure] for trial in slowest[step]))

    return {f"{step}_s": median(step, "seconds") for step in _STEPS} | {
        "groups": count,
        "rebuild_cpu_s": median("rebuild", "cpu"),
        "taken_mib": median("rebuild", "bytes") / 2**20,
        "returned_mib": median("release", "bytes") / 2**20,
        "trials": trials,
    }
