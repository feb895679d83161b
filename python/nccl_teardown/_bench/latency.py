"""Times one case, in fresh processes for each trial."""

from __future__ import annotations

import ctypes
import dataclasses
import logging
import os
import signal
import statistics
import time
from collections import Counter
from multiprocessing.connection import Connection
from typing import Any

from .._base.clock import Clock
from .._cli.workload import Rank
from .._report import Report
from . import contenders, machine, processes
from .cases import OURS, Case
from .crew import Crew
from .layout import Layout

POLL = 0.5
# Steps through NCCL's poll so that any number of trials covers it evenly.
_GOLDEN = 0.618034
_MEDIANS = ("remake_seconds", "taken_bytes", "returned_bytes", "load")


def point_in_poll(trial: int) -> float:
    return POLL * (trial * _GOLDEN % 1)


def free_memory(rank: Rank) -> int:
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    rank.cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    return free.value


def _rank_main(rank: Rank, pipe: Connection, case: Case, layout: Layout) -> None:
    logging.getLogger("nccl_teardown").setLevel(logging.CRITICAL)
    contenders.warm_up(case, rank)
    rank.meet()
    before = free_memory(rank)
    make, prepare = contenders.of(case, rank, layout)
    timed = prepare(make())
    rank.meet()
    during = free_memory(rank)
    pipe.send({})
    start = processes.receive(pipe, 2 * processes.SETUP_LIMIT)
    if case.scenario == "dead-peer" and rank.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(Clock().at(start).remaining())
    began = time.perf_counter()
    outcome = timed()
    seconds = time.perf_counter() - began
    report = outcome if isinstance(outcome, Report) else Report()
    outcomes = Counter(result.outcome.value for result in report.results)
    pipe.send({"seconds": seconds, "phases": report.phases, "outcomes": dict(outcomes)})
    # A rank that left early would help its peers along.
    processes.receive(pipe, 2 * processes.SETUP_LIMIT)
    del timed
    memory = {"taken_bytes": before - during, "returned_bytes": free_memory(rank) - during}
    os.environ["MASTER_PORT"] = os.environ["BENCH_NEXT_PORT"]  # Plain torch needs a fresh store.
    rank.meet()
    began = time.perf_counter()
    made = make()
    pipe.send({"seconds": time.perf_counter() - began, **memory})
    time.sleep(processes.SETUP_LIMIT)
    del made


def _trial(
    crew: Crew, case: Case, layout: Layout, number: int, remake: bool
) -> dict[str, Any] | None:
    """The slowest rank's figures, or None for a hang."""
    load = machine.load_of(crew)
    with processes.ranks(crew, _rank_main, layout.size, case, layout) as pipes:
        processes.slowest(crew, pipes, processes.SETUP_LIMIT)
        start = time.monotonic() + 0.1 + point_in_poll(number)
        for pipe in pipes.values():
            pipe.send(start)
        living = {r: pipe for r, pipe in pipes.items() if (case.scenario, r) != ("dead-peer", 1)}
        try:
            figures = processes.slowest(crew, living, start + case.cut_off - time.monotonic())
        except TimeoutError:
            return None
        figures["load"] = load
        is_whole = not figures["outcomes"].keys() & {"abandoned", "failed"}
        if remake and is_whole and case.scenario in ("healthy", "stuck"):
            for pipe in pipes.values():
                pipe.send(None)
            try:
                again = processes.slowest(crew, pipes, processes.SETUP_LIMIT / 5 + case.cut_off)
                figures |= {"remake_seconds": again.pop("seconds"), **again}
            except (RuntimeError, TimeoutError) as error:
                figures["remake_error"] = str(error)
    return figures


def measure(
    case: Case,
    repeats: int,
    allowance: float,
    crew: Crew | None = None,
    layout: Layout | None = None,
    *,
    remake: bool = True,
) -> dict[str, Any]:
    """Stops at the first hang or error, and after three trials once `allowance` is used up.
    Every third trial also makes the groups again."""
    crew = crew or Crew()
    layout = Layout.of(1) if case.scenario == "stalled" else layout or Layout.of(crew.size)
    row: dict[str, Any] = dataclasses.asdict(case) | {"status": "ok", "cut_off": case.cut_off}
    trials: list[dict[str, Any]] = []
    enough = Clock().after(allowance)
    while len(trials) < repeats and not (len(trials) >= 3 and crew.combine(enough.passed(), any)):
        try:
            trial = _trial(crew, case, layout, len(trials), remake and len(trials) % 3 == 0)
        except (RuntimeError, TimeoutError) as error:
            return row | {"status": "error", "error": str(error), "trials": trials}
        if trial is None:
            return row | {"status": "hang", "trials": trials}
        trials.append(trial)
    times = [trial["seconds"] for trial in trials]
    phases = {
        name: statistics.median(trial["phases"].get(name, 0.0) for trial in trials)
        for name in trials[0]["phases"]
    }
    outcomes = {outcome for trial in trials for outcome in trial["outcomes"]}
    if outcomes & {"abandoned", "failed"}:
        row["status"] = "leaked"
    elif "aborted" in outcomes and case.scenario == "healthy" and "abort" not in case.contender:
        row["status"] = "escalated"
    for name in _MEDIANS:
        if values := [trial[name] for trial in trials if name in trial]:
            row[name] = statistics.median(values)
    spread = {"median": statistics.median(times), "min": min(times), "max": max(times)}
    return row | spread | {"phases": phases, "trials": trials}


def failed(row: dict[str, Any]) -> bool:
    """Whether the case could not be run, or this library broke its promise in it."""
    allowed = ("ok", "leaked") if row["scenario"] == "stalled" else ("ok",)
    cannot_go_on = any("remake_error" in trial for trial in row.get("trials", ()))
    is_broken = row["status"] not in allowed or cannot_go_on
    return row["status"] == "error" or (row["contender"] in OURS and is_broken)
