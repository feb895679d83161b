"""Releasing and rebuilding groups, against a teardown and making the same groups again."""

from __future__ import annotations

import gc
import os
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from .._calls import destroy_process_group
from .._cli.workload import Rank
from .._recovery.rebuild import rebuild
from .._recovery.release import release
from . import latency, processes
from .contenders import use
from .crew import Crew
from .layout import Layout

_STEPS = ("new_group", "release", "rebuild", "teardown")


def _rank_main(rank: Rank, pipe: Connection, layout: Layout, count: int, repeats: int) -> None:
    import torch
    import torch.distributed as dist

    torch.cuda.set_device(rank.device)
    dist.init_process_group("gloo")
    torch.empty(8, device="cuda")  # The allocator keeps this block.
    groups: list[Any] = []

    def new_group() -> None:
        made = [(ranks, dist.new_group(ranks, backend="nccl")) for ranks in layout.subgroups(count)]
        groups[:] = use([group for ranks, group in made if rank.rank in ranks])

    def rebuild_and_use() -> None:
        rebuild(groups)
        use(groups)

    def free(how: Callable[[list[Any]], Any]) -> Callable[[], None]:
        return lambda: how(groups).raise_for_status()

    steps = (new_group, free(release), rebuild_and_use, free(destroy_process_group))
    for number in range(repeats):
        for step in steps:
            gc.collect()
            rank.meet()
            time.sleep(latency.point_in_poll(number))
            before, began, cpu = latency.free_memory(rank), time.perf_counter(), os.times()
            step()
            seconds, cpu_seconds = time.perf_counter() - began, sum(os.times()[:2]) - sum(cpu[:2])
            rank.meet()
            change = abs(latency.free_memory(rank) - before)
            pipe.send({"seconds": seconds, "cpu": cpu_seconds, "bytes": change})
    time.sleep(processes.SETUP_LIMIT)


def measure(crew: Crew, layout: Layout, count: int, repeats: int) -> dict[str, float]:
    """The slowest rank's medians."""
    trials: dict[str, list[dict[str, Any]]] = {step: [] for step in _STEPS}
    with processes.ranks(crew, _rank_main, crew.size, layout, count, repeats) as pipes:
        for step in _STEPS * repeats:
            trials[step].append(processes.slowest(crew, pipes, processes.SETUP_LIMIT))

    def median(step: str, figure: str) -> float:
        return float(statistics.median(trial[figure] for trial in trials[step]))

    return {f"{step}_s": median(step, "seconds") for step in _STEPS} | {
        "groups": count,
        "rebuild_cpu_s": median("rebuild", "cpu"),
        "taken_mib": median("rebuild", "bytes") / 2**20,
        "returned_mib": median("release", "bytes") / 2**20,
    }
