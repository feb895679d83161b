"""Times one case, in fresh processes for each trial."""

from __future__ import annotations

import dataclasses
import logging
import os
import signal
import statistics
import time
from collections import Counter
from multiprocessing.connection import Connection
from typing import Any

import nccl_teardown as nt
from nccl_teardown._base.clock import Clock
from nccl_teardown._cli.workload import Rank

from . import contenders, processes
from .cases import OURS, Case

POLL = 0.5
# Steps through NCCL's poll so that any number of trials covers it evenly.
_GOLDEN = 0.618034


def _rank_main(rank: Rank, pipe: Connection, case: Case) -> None:
    logging.getLogger("nccl_teardown").setLevel(logging.CRITICAL)
    timed = contenders.prepare(case, rank)
    rank.meet()
    pipe.send("ready")
    if case.scenario == "dead-peer" and rank.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(Clock().at(processes.receive(pipe)).remaining())
    began = time.perf_counter()
    outcome = timed()
    seconds = time.perf_counter() - began
    report = outcome if isinstance(outcome, nt.Report) else nt.Report()
    outcomes = Counter(result.outcome.value for result in report.results)
    pipe.send({"seconds": seconds, "phases": report.phases, "outcomes": dict(outcomes)})
    time.sleep(case.cut_off)  # A rank that left early would help its peer along.


def _trial(case: Case, number: int) -> dict[str, Any] | None:
    """The slowest rank's figures, or None for a hang."""
    with processes.ranks(_rank_main, case.ranks, case) as pipes:
        for pipe in pipes:
            processes.receive(pipe)
        living = pipes[:1] if case.scenario == "dead-peer" else pipes
        start = time.monotonic() + 0.1 + POLL * (number * _GOLDEN % 1)
        for pipe in living:
            pipe.send(start)
        cut_off = Clock().at(start + case.cut_off)
        try:
            figures = [processes.receive(pipe, cut_off.remaining()) for pipe in living]
        except TimeoutError:
            return None
    slowest: dict[str, Any] = max(figures, key=lambda figure: figure["seconds"])
    return slowest


def measure(case: Case, repeats: int, allowance: float) -> dict[str, Any]:
    """Stops at the first hang or error, and after three trials once `allowance` is used up."""
    row: dict[str, Any] = dataclasses.asdict(case) | {"status": "ok", "cut_off": case.cut_off}
    trials: list[dict[str, Any]] = []
    enough = Clock().after(allowance)
    while len(trials) < repeats and not (len(trials) >= 3 and enough.passed()):
        try:
            trial = _trial(case, len(trials))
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
    spread = {"median": statistics.median(times), "min": min(times), "max": max(times)}
    return row | spread | {"phases": phases, "trials": trials}


def failed(row: dict[str, Any]) -> bool:
    """Whether the case could not be run, or this library broke its promise in it."""
    allowed = ("ok", "leaked") if row["scenario"] == "stalled" else ("ok",)
    return row["status"] == "error" or (row["contender"] in OURS and row["status"] not in allowed)
