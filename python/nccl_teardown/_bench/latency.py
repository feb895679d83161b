"""Times the teardown of one case, in fresh processes for each trial.

A trial is a conversation between this process and its ranks. Each step has a deadline here, so a
rank may block wherever its contender does:

1. The ranks make their communicators, and say so.
2. They set the scenario up, and say so.
3. They are told when to start, free the communicators, and say how long that took.
4. They send the samples of all their timers.
5. In some trials they are told to make the communicators again, and say how long that took.
"""

from __future__ import annotations

import dataclasses
import os
import signal
import statistics
import time
from collections import Counter
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from nccl_teardown import Report

from .._cli.workload import Rank
from . import contenders, machine, processes, schedule, timers
from .cases import REPEATABLE, Case, is_ours
from .crew import Crew
from .layout import Layout
from .raw_entries import InTurn
from .timers import Timers
from .watchers import BlockedCaller, MemoryWatcher

_LEAD = 0.1  # For every rank to hear when to start.
_WATCHER_PATIENCE = 1.0  # After the teardown's call has returned.
_PARENT_LIMIT = 2 * processes.SETUP_LIMIT
_MEDIANS = ("remake_seconds", "taken_bytes", "returned_bytes", "load")
_NOT_FREED = {"abandoned", "failed"}


@dataclass(frozen=True)
class _Setup:
    """What the ranks of a trial are given."""

    case: Case
    layout: Layout
    watches_memory: bool
    warms_up: bool


def _rank_main(rank: Rank, pipe: Connection, setup: _Setup) -> None:
    case = setup.case
    entry = contenders.enter(case, rank, setup.layout)
    device = entry.device
    if setup.warms_up:
        bare = InTurn(Case("blocking", "healthy", 1, "raw in turn"), rank, setup.layout, device)
        bare.make(Timers())
        bare.free(Timers())

    rank.meet()
    free_before = device.free_bytes()
    own = Timers()
    entry.make(own)
    rank.meet()
    free_during = device.free_bytes()
    pipe.send({})

    callers = [BlockedCaller(device, stream) for stream in entry.cause_trouble()]
    pipe.send({})

    start = processes.receive(pipe, _PARENT_LIMIT)
    if case.scenario == "dead-peer" and rank.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    memory = MemoryWatcher(device, free_before) if setup.watches_memory else None
    time.sleep(max(0.0, start - time.monotonic()))
    began = time.perf_counter()
    report = entry.free(own) or Report()
    seconds = time.perf_counter() - began
    outcomes = Counter(result.outcome.value for result in report.results)
    pipe.send({"seconds": seconds, "phases": report.phases, "outcomes": dict(outcomes)})

    own.add("teardown", seconds)
    for result in report.results:
        for call, spent in result.phases.items():
            own.add(call, spent)
    for caller in callers:
        if (released := caller.released_at(_WATCHER_PATIENCE)) is not None:
            own.add("caller released", released - began)
    if memory is not None and (back := memory.back_at(_WATCHER_PATIENCE)) is not None:
        own.add("memory back", back - began)
    pipe.send({"timers": own.samples, "outcomes": dict(outcomes)})

    # It stays even if there is no more to do, since a rank that left would help its peers along.
    os.environ["MASTER_PORT"] = processes.receive(pipe, _PARENT_LIMIT)
    returned = device.free_bytes() - free_during
    rank.meet()
    began = time.perf_counter()
    entry.make(Timers())
    pipe.send(
        {
            "seconds": time.perf_counter() - began,
            "taken_bytes": free_before - free_during,
            "returned_bytes": returned,
        }
    )
    time.sleep(processes.SETUP_LIMIT)


def _await_scenario(crew: Crew, pipes: dict[int, Connection], case: Case) -> None:
    if not case.depth:
        processes.answers(crew, pipes, processes.SETUP_LIMIT)
        return
    try:
        processes.answers(crew, pipes, 2 * case.cut_off)
    except TimeoutError:
        raise RuntimeError(
            f"rank 0 blocked: the device's launch queue may not hold {case.depth} collectives"
        ) from None


def _remake(crew: Crew, pipes: dict[int, Connection], case: Case) -> dict[str, Any]:
    processes.tell(pipes, crew.free_port())  # Plain torch needs a fresh store.
    try:
        again = processes.slowest(crew, pipes, processes.SETUP_LIMIT / 5 + case.cut_off)
    except (RuntimeError, TimeoutError) as error:
        return {"remake_error": str(error)}
    return {
        "remake_seconds": again["seconds"],
        "taken_bytes": again["taken_bytes"],
        "returned_bytes": again["returned_bytes"],
    }


def _union(lists: list[list[str]]) -> list[str]:
    return sorted({name for names in lists for name in names})


def _trial(crew: Crew, setup: _Setup, delay: float, remake: bool) -> dict[str, Any] | None:
    """The slowest rank's figures, with every rank's samples under "ranks". None is a hang."""
    case = setup.case
    load = machine.load_of(crew)
    with processes.ranks(crew, _rank_main, setup.layout.size, setup) as pipes:
        processes.answers(crew, pipes, processes.SETUP_LIMIT)
        _await_scenario(crew, pipes, case)

        processes.tell(pipes, time.monotonic() + _LEAD + delay)
        if case.scenario == "dead-peer":
            pipes = {rank: pipe for rank, pipe in pipes.items() if rank != 1}
        try:
            trial = processes.slowest(crew, pipes, _LEAD + delay + case.cut_off)
        except TimeoutError:
            return None

        own = processes.answers(crew, pipes, processes.SETUP_LIMIT)
        outcomes = crew.combine(_union([answer["outcomes"] for answer in own]), _union)
        trial |= {
            "delay": delay,
            "load": load,
            "outcomes_of_any_rank": outcomes,
            "ranks": crew.collect(own),
        }
        if remake and case.scenario in REPEATABLE and _NOT_FREED.isdisjoint(outcomes):
            trial |= _remake(crew, pipes, case)
    return trial


def _status(case: Case, trials: list[dict[str, Any]]) -> str:
    outcomes = _union([trial["outcomes_of_any_rank"] for trial in trials])
    if not _NOT_FREED.isdisjoint(outcomes):
        return "leaked"
    if "aborted" in outcomes and case.scenario == "healthy" and not case.way.aborts:
        return "escalated"
    return "ok"


def _summary(trials: list[dict[str, Any]]) -> dict[str, Any]:
    times = [trial["seconds"] for trial in trials]
    summary: dict[str, Any] = {
        "median": statistics.median(times),
        "min": min(times),
        "max": max(times),
        "phases": {
            name: statistics.median(trial["phases"].get(name, 0.0) for trial in trials)
            for name in trials[0]["phases"]
        },
        "timers": timers.summarize(trials),
    }
    for name in _MEDIANS:
        if values := [trial[name] for trial in trials if name in trial]:
            summary[name] = statistics.median(values)
    return summary


def measure(
    case: Case,
    repeats: int,
    allowance: float,
    crew: Crew | None = None,
    layout: Layout | None = None,
    *,
    remake: bool = True,
    warm_up: bool = False,
) -> dict[str, Any]:
    """A row of the results. It stops at the first hang or error.

    With `remake`, the device's memory is watched, and every third trial makes the communicators
    again. With `warm_up`, each trial first makes and frees a bare communicator.
    """
    crew = crew or Crew()
    layout = (layout or Layout.of(crew.size)).for_case(case)
    setup = _Setup(case, layout, watches_memory=remake, warms_up=warm_up)
    trials: list[dict[str, Any]] = []
    row = dataclasses.asdict(case) | {"ranks": layout.size, "cut_off": case.cut_off}
    for number, delay in enumerate(schedule.delays(crew, repeats, allowance)):
        try:
            trial = _trial(crew, setup, delay, remake and number % 3 == 0)
        except (RuntimeError, TimeoutError) as error:
            return row | {"status": "error", "error": str(error), "trials": trials}
        if trial is None:
            return row | {"status": "hang", "trials": trials}
        trials.append(trial)
    return row | {"status": _status(case, trials)} | _summary(trials) | {"trials": trials}


def failed(row: dict[str, Any]) -> bool:
    """Whether the case could not be run, or this library broke its promise in it."""
    allowed = ("ok", "leaked") if row["scenario"] == "stalled" else ("ok",)
    cannot_go_on = any("remake_error" in trial for trial in row.get("trials", ()))
    is_broken = row["status"] not in allowed or cannot_go_on
    return row["status"] == "error" or (is_ours(row["contender"]) and is_broken)
