"""From the overrun of an abort_after block to the next good collective, against the bare calls."""

from __future__ import annotations

import ctypes
import logging
import statistics
import time
from multiprocessing.connection import Connection
from typing import Any

from .._cli.workload import Rank
from .._recovery.abort_after import abort_after
from .._report import AbortedError
from . import processes
from .crew import Crew

_LIMIT = 0.3


def _rank_main(rank: Rank, pipe: Connection, repeats: int) -> None:
    import torch
    import torch.distributed as dist

    logging.getLogger("nccl_teardown").setLevel(logging.CRITICAL)
    torch.cuda.set_device(rank.device)
    dist.init_process_group("gloo")
    tensor = torch.empty(8, device="cuda")

    def new_group() -> Any:
        group = dist.new_group(backend="nccl")
        dist.all_reduce(tensor, group=group)
        torch.cuda.synchronize()
        return group

    def recover(target: Any) -> float:
        """Every rank overruns at the same moment, and rank 0 has work stuck."""
        is_group = isinstance(target, dist.ProcessGroup)
        rank.meet()
        overrun = time.perf_counter() + _LIMIT
        try:
            with abort_after(_LIMIT, [target]):
                if rank.rank == 0:
                    dist.all_reduce(tensor, group=target) if is_group else rank.all_reduce(target)
                else:
                    time.sleep(_LIMIT)
        except AbortedError:
            made[is_group] = new_group() if is_group else rank.connect("link", blocking=True)
            return time.perf_counter() - overrun
        raise RuntimeError("the block did not overrun")

    def bare(comm: Any) -> float:
        handle = ctypes.c_void_p(comm.handle)
        comm._native.disown()
        rank.meet()
        time.sleep(_LIMIT)
        began = time.perf_counter()
        rank.nccl.ncclCommAbort(handle)
        made[False] = rank.connect("link", blocking=True)
        return time.perf_counter() - began

    made = {True: new_group(), False: rank.connect("link", blocking=True)}
    for _ in range(repeats):
        for step, is_group in ((bare, False), (recover, False), (recover, True)):
            pipe.send({"seconds": step(made[is_group])})
    time.sleep(processes.SETUP_LIMIT)


def measure(crew: Crew, repeats: int) -> dict[str, float]:
    """The slowest rank's medians."""
    times: dict[str, list[float]] = {"bare_s": [], "raw_s": [], "group_s": []}
    with processes.ranks(crew, _rank_main, crew.size, repeats) as pipes:
        for name in [*times] * repeats:
            times[name].append(processes.slowest(crew, pipes, processes.SETUP_LIMIT)["seconds"])
    return {name: statistics.median(values) for name, values in times.items()}
