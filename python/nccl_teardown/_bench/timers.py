"""The times of single calls: taking them inside a rank, and their statistics over all ranks.

A *trial* is a dict whose "ranks" has one entry for each rank, with that rank's "timers". A timer
has one sample for each call, so "init" has as many as there are communicators.
"""

from __future__ import annotations

import contextlib
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

# As they come in a communicator's life. A timer with any other name is listed after these.
_ORDER = (
    "init",
    "all-reduce",
    "synchronize",
    "finalize",
    "destroy",
    "shutdown",
    "abort",
    "caller released",
    "memory back",
    "teardown",
)


class Timers:
    """One rank's samples, in seconds. Any thread may add one."""

    def __init__(self) -> None:
        self.samples: dict[str, list[float]] = {}

    def add(self, name: str, seconds: float) -> None:
        self.samples.setdefault(name, []).append(seconds)

    @contextlib.contextmanager
    def time(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.add(name, time.perf_counter() - began)


def _statistics(name: str, trials: list[dict[str, Any]]) -> dict[str, float]:
    by_rank: dict[int, list[float]] = defaultdict(list)
    variances = []
    for trial in trials:
        means = []
        for rank in trial["ranks"]:
            if own := rank["timers"].get(name):
                by_rank[rank["rank"]] += own
                means.append(statistics.fmean(own))
        if means:
            variances.append(statistics.pvariance(means))
    samples = [seconds for own in by_rank.values() for seconds in own]
    return {
        "max": max(samples),
        "mean": statistics.fmean(samples),
        "deviation": statistics.pstdev(samples),
        "between_ranks": math.sqrt(statistics.fmean(variances)),
        "slowest_rank": max(by_rank, key=lambda rank: statistics.fmean(by_rank[rank])),
        "samples": len(samples),
    }


def summarize(trials: list[dict[str, Any]]) -> dict[str, dict[str, float]]:
    """For each timer, over every sample of every rank and trial, as in nccl-tests' `comm_ops_perf`.

    Most of `deviation` comes from where in NCCL's poll each trial began. `between_ranks` leaves
    that out: it is the deviation of the ranks' means within one trial.
    """
    names = {name for trial in trials for rank in trial["ranks"] for name in rank["timers"]}
    known = [name for name in _ORDER if name in names]
    return {name: _statistics(name, trials) for name in (*known, *sorted(names - set(known)))}
