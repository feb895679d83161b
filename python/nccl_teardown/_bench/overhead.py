"""What the library costs over the bare calls, each pair measured in one process."""

from __future__ import annotations

import ctypes
import functools
import logging
import statistics
import time
import timeit
from collections.abc import Callable
from multiprocessing.connection import Connection
from unittest import mock

import nccl_teardown as nt

from .. import _core
from .._cli.workload import Rank
from . import processes
from .crew import Crew
from .latency import POLL


def _microseconds(call: Callable[[], object]) -> float:
    return min(timeit.repeat(call, number=20_000, repeat=5)) / 20_000 * 1e6


def _status(rank: Rank) -> dict[str, float]:
    comm, state = rank.connect("polled"), ctypes.c_int()
    # PyDLL keeps the GIL, which makes it the cheapest way to the bare call from Python.
    poll = ctypes.PyDLL(comm._library.path).ncclCommGetAsyncError
    bare = functools.partial(poll, ctypes.c_void_p(comm.handle), ctypes.byref(state))
    figures = {"status_us": _microseconds(comm.status), "bare_poll_us": _microseconds(bare)}
    rank.meet()
    comm.destroy()
    return figures


def _one_communicator(rank: Rank) -> dict[str, float]:
    """Both start halfway through NCCL's poll, where the average teardown does."""
    times: dict[str, list[float]] = {"destroy_s": [], "bare_destroy_s": []}
    for name in [*times] * 9:
        comm = rank.connect(name, blocking=True)
        if comm._library.why_proxies_cannot_wake():
            comm.destroy()
            return {}
        rank.meet()
        comm._library.wake_proxies()  # Restarts the poll.
        time.sleep(POLL / 2)
        handle = ctypes.c_void_p(comm.handle)
        if name == "bare_destroy_s":
            comm._native.disown()
        began = time.perf_counter()
        comm.destroy() if name == "destroy_s" else rank.nccl.ncclCommDestroy(handle)
        times[name].append(time.perf_counter() - began)
    return {name: statistics.median(values) for name, values in times.items()}


def _training_step(rank: Rank) -> dict[str, float]:
    """Short Python-bound steps, which feel a background thread most, in alternating blocks."""
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    model, batch = torch.nn.Linear(64, 64), torch.ones(32, 64)

    def step() -> None:
        model(batch).sum().backward()

    def block() -> float:
        dist.init_process_group("gloo")
        # Only one rank works, so that the ranks do not compete for the cores.
        seconds = timeit.timeit(step, number=4000) / 4000 if rank.rank == 0 else 1.0
        rank.meet()
        nt.destroy_process_group()
        return seconds * 1e6

    # Each block is compared with its two neighbours, which cancels the machine's drift.
    times = [block(), *(run() for _ in range(40) for run in (nt.guard()(block), block))]
    ratios = [2 * times[n] / (times[n - 1] + times[n + 1]) for n in range(1, len(times), 2)]
    return {
        "step_us": statistics.median(times[::2]),
        "guarded_step_ratio": statistics.median(ratios),
    }


def _abort_after(rank: Rank) -> dict[str, float]:
    """Empty blocks, so that all of the time is ours, and the threads that they start."""
    import torch
    import torch.distributed as dist

    torch.cuda.set_device(rank.device)
    dist.init_process_group("nccl")
    dist.all_reduce(torch.empty(8, device="cuda"))
    comm, figures = rank.connect("bounded"), {}

    def block(target: object) -> None:
        with nt.abort_after(60, [target]):
            pass

    block(comm)
    if rank.rank == 0:  # Alone, so that the ranks do not compete for the cores.
        with mock.patch.object(_core, "spawn", wraps=_core.spawn) as spawn:
            for name, target in (("group", dist.group.WORLD), ("raw", comm)):
                figures[f"abort_after_{name}_us"] = _microseconds(functools.partial(block, target))
        figures["abort_after_threads"] = spawn.call_count
    rank.meet()
    comm.destroy()
    nt.destroy_process_group()
    return figures


def _rank_main(rank: Rank, pipe: Connection) -> None:
    logging.getLogger("nccl_teardown").setLevel(logging.CRITICAL)
    pipe.send(_status(rank) | _one_communicator(rank) | _training_step(rank) | _abort_after(rank))


def measure() -> dict[str, float]:
    with processes.ranks(Crew(), _rank_main, 2) as pipes:
        figures: list[dict[str, float]] = [processes.receive(pipe) for pipe in pipes.values()]
    return figures[0]
