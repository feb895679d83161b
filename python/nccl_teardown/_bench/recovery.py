"""From the overrun of an `abort_after` block to the next good collective, against the bare calls.

In each trial rank 0 has a collective that no peer joins, and every rank gives up at the same
moment. Each way has processes of its own, so that the bare calls get nothing from our early wake.
"""

from __future__ import annotations

import abc
import functools
import logging
import statistics
import time
from multiprocessing.connection import Connection
from typing import Any

import nccl_teardown as nt

from .._cli.workload import Rank
from . import contenders, processes, schedule
from .cases import Case
from .crew import Crew
from .layout import Layout
from .raw_entries import InTurn
from .timers import Timers

_SHORTEST_BLOCK = 0.3


class _Way(abc.ABC):
    """One rank's link to its peers."""

    def __init__(self, rank: Rank) -> None:
        self.rank = rank

    @abc.abstractmethod
    def connect(self) -> Any:
        """Makes the link, finishes a collective on it, and returns it."""

    @abc.abstractmethod
    def enqueue(self) -> None:
        """Starts a collective on the link."""

    def give_up(self, link: Any, seconds: float) -> None:
        """Leaves a collective stuck, and aborts the link after `seconds`."""
        try:
            with nt.abort_after(seconds, [link]):
                if self.rank.rank == 0:
                    self.enqueue()
                else:
                    time.sleep(seconds + 0.001)
        except nt.AbortedError:
            return
        raise RuntimeError("the block did not overrun")


class _Raw(_Way):
    contender = "ours"

    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        case = Case("blocking", "one-stuck", 1, self.contender)
        entry = contenders.enter(case, rank, Layout.of(rank.size))
        assert isinstance(entry, InTurn)
        self.entry = entry

    def connect(self) -> Any:
        self.entry.make(Timers())
        return self.entry.comms[0]

    def enqueue(self) -> None:
        self.entry.enqueue(0)


class _Bare(_Raw):
    contender = "one abort"

    def give_up(self, link: Any, seconds: float) -> None:
        overrun = time.monotonic() + seconds
        self.entry.cause_trouble()
        time.sleep(max(0.0, overrun - time.monotonic()))
        self.entry.abort(link)


class _Group(_Way):
    def __init__(self, rank: Rank) -> None:
        import torch
        import torch.distributed as dist

        super().__init__(rank)
        torch.cuda.set_device(rank.device)
        dist.init_process_group("gloo")
        self._tensor = torch.empty(8, device="cuda")

    def connect(self) -> Any:
        import torch
        import torch.distributed as dist

        group = dist.new_group(backend="nccl")
        self._all_reduce = functools.partial(dist.all_reduce, self._tensor, group=group)
        self._all_reduce()
        torch.cuda.synchronize()
        return group

    def enqueue(self) -> None:
        self._all_reduce()


_WAYS: dict[str, type[_Way]] = {"bare": _Bare, "raw": _Raw, "group": _Group}


def _rank_main(rank: Rank, pipe: Connection, name: str) -> None:
    logging.getLogger("nccl_teardown").setLevel(logging.CRITICAL)
    way = _WAYS[name](rank)
    link = way.connect()
    pipe.send({})
    while True:  # Until the parent has had enough trials.
        overrun = processes.receive(pipe, 2 * processes.SETUP_LIMIT)
        way.give_up(link, max(0.0, overrun - time.monotonic()))
        link = way.connect()
        pipe.send({"seconds": time.monotonic() - overrun})


def measure(crew: Crew, repeats: int, allowance: float) -> dict[str, Any]:
    """The slowest rank's medians, and every rank's time in each trial."""
    found: dict[str, Any] = {}
    trials = []
    for name in _WAYS:
        times = []
        with processes.ranks(crew, _rank_main, crew.size, name) as pipes:
            processes.answers(crew, pipes, processes.SETUP_LIMIT)
            for delay in schedule.delays(crew, repeats, allowance):
                processes.tell(pipes, time.monotonic() + _SHORTEST_BLOCK + delay)
                own = processes.answers(crew, pipes, processes.SETUP_LIMIT)
                times.append(processes.slowest_of(crew, own)["seconds"])
                trials.append({"step": name, "ranks": crew.collect(own)})
        found[f"{name}_s"] = statistics.median(times)
    return found | {"trials": trials}
