"""What the library costs over the bare calls, each pair measured in one process.

Where the peer has no part in a call, only rank 0 times it, so that the ranks do not compete for the
cores. A figure's name ends in its unit.
"""

from __future__ import annotations

import ctypes
import functools
import logging
import statistics
import time
import timeit
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from unittest import mock

import nccl_teardown as nt

from .. import _core
from .._cli.workload import Rank
from . import processes
from .bare import Nccl
from .crew import Crew

Part = Callable[[Rank], dict[str, float]]
_CALLS = 20_000
_ROUNDS = 5
_INITS = 9


def _microseconds(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """The best round of each. They take turns, so that a slow spell of the machine hits all."""
    rounds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            rounds[name].append(timeit.timeit(call, number=_CALLS))
    return {name: min(seconds) / _CALLS * 1e6 for name, seconds in rounds.items()}


def _raw_status(rank: Rank) -> dict[str, float]:
    comm = rank.connect("polled")
    # PyDLL keeps the GIL, which makes it the cheapest way to the bare call from Python.
    poll = ctypes.PyDLL(rank.nccl._name).ncclCommGetAsyncError
    handle = ctypes.c_void_p(comm.handle)
    state = ctypes.c_int()
    bare_poll = functools.partial(poll, handle, ctypes.byref(state))

    def poll_until_ready() -> None:
        while bare_poll() == 0 and state.value == 7:  # ncclSuccess, and ncclInProgress
            pass

    figures = {}
    if rank.rank == 0:
        figures = _microseconds(
            {
                "status_us": comm.status,
                "status_raw_us": functools.partial(nt.status, comm),
                "bare_poll_us": bare_poll,
                "wait_ready_us": comm.wait_ready,
                "poll_until_ready_us": poll_until_ready,
            }
        )
    rank.meet()
    comm.destroy()
    return figures


def _group_status(rank: Rank) -> dict[str, float]:
    import torch
    import torch.distributed as dist

    torch.cuda.set_device(rank.device)
    dist.init_process_group("nccl")
    dist.all_reduce(torch.empty(8, device="cuda"))
    torch.cuda.synchronize()
    time.sleep(1)  # For torch's watchdog to retire that work.
    group = dist.group.WORLD
    figures = {}
    if rank.rank == 0:
        figures = _microseconds(
            {
                "status_group_us": functools.partial(nt.status, group),
                "get_error_us": group._get_backend(torch.device("cuda")).get_error,
            }
        )
    rank.meet()
    nt.destroy_process_group()
    return figures


def _waiting_for_init(rank: Rank) -> dict[str, float]:
    """A non-blocking init, which ends in `wait_ready` or in a loop that never sleeps."""
    nccl = Nccl(rank.nccl)

    def ours(identity: bytes) -> nt.Communicator:
        comm = nt.Communicator.create(identity, rank.rank, rank.size)
        comm.wait_ready()
        return comm

    def bare(identity: bytes) -> int:
        return nccl.init(identity, rank.rank, rank.size, blocking=False)

    ways = {"init_wait_ready_s": ours, "init_polling_s": bare}
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(_INITS):
        for name, init in ways.items():
            identity = rank.meet(nccl.unique_id() if rank.rank == 0 else b"")
            rank.meet()  # The first meeting can be long, and its ranks then leave far apart.
            began = time.perf_counter()
            made = init(identity)
            times[name].append(time.perf_counter() - began)
            comm = made if isinstance(made, nt.Communicator) else nt.Communicator.adopt(made)
            comm.destroy()
    return {name: statistics.median(values) for name, values in times.items()}


def _training_step(rank: Rank) -> dict[str, float]:
    """Short Python-bound steps, which feel a background thread most, in alternating blocks."""
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    model = torch.nn.Linear(64, 64)
    batch = torch.ones(32, 64)

    def step() -> None:
        model(batch).sum().backward()

    def block() -> float:
        dist.init_process_group("gloo")
        seconds = timeit.timeit(step, number=4000) / 4000 if rank.rank == 0 else 1.0
        rank.meet()
        nt.destroy_process_group()
        return seconds * 1e6

    # Each guarded block is compared with its two neighbours, which cancels the machine's drift.
    plain = [block()]
    ratios = []
    for _ in range(40):
        guarded = nt.guard()(block)()
        plain.append(block())
        ratios.append(guarded / statistics.fmean(plain[-2:]))
    return {"step_us": statistics.median(plain), "guarded_step_ratio": statistics.median(ratios)}


def _abort_after(rank: Rank) -> dict[str, float]:
    """Empty blocks, so that all of the time is ours, and the threads that they start."""
    import torch
    import torch.distributed as dist

    torch.cuda.set_device(rank.device)
    dist.init_process_group("nccl")
    dist.all_reduce(torch.empty(8, device="cuda"))
    comm = rank.connect("bounded")

    def block(target: object) -> None:
        with nt.abort_after(60, [target]):
            pass

    block(comm)
    figures = {}
    if rank.rank == 0:
        with mock.patch.object(_core, "spawn", wraps=_core.spawn) as spawn:
            figures = _microseconds(
                {
                    "abort_after_group_us": functools.partial(block, dist.group.WORLD),
                    "abort_after_raw_us": functools.partial(block, comm),
                }
            )
        figures["abort_after_threads"] = spawn.call_count
    rank.meet()
    comm.destroy()
    nt.destroy_process_group()
    return figures


POLLING: tuple[Part, ...] = (_raw_status, _group_status, _waiting_for_init)
EVERYTHING: tuple[Part, ...] = (*POLLING, _training_step, _abort_after)


def _rank_main(rank: Rank, pipe: Connection, parts: Sequence[Part]) -> None:
    logging.getLogger("nccl_teardown").setLevel(logging.CRITICAL)
    figures: dict[str, float] = {}
    for part in parts:
        figures |= part(rank)
    pipe.send(figures)


def measure(parts: Sequence[Part]) -> dict[str, float]:
    """Rank 0's figures."""
    crew = Crew()
    with processes.ranks(crew, _rank_main, crew.size, parts) as pipes:
        figures = processes.answers(crew, pipes, processes.SETUP_LIMIT)[0]
    del figures["rank"]
    return figures
