"""The figures that compare two measurements of one run. Only these carry over between machines."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any

from .cases import Case, case_of, is_ours

Ratio = tuple[str, float]

_DESTROYING_RIVALS = ("torch destroy", "megatron", "raw in turn", "nccl4py")
_ABORTING_RIVALS = ("torch abort", "NVRx abort", "nccl4py abort")
_BARE_CALLS = ("one destroy", "one abort", "bare aborts")
# The name of each, our figure, and the figure that it is divided by.
_OVERHEADS = (
    ("Communicator.status() / ncclCommGetAsyncError", "status_us", "bare_poll_us"),
    ("status(raw) / ncclCommGetAsyncError", "status_raw_us", "bare_poll_us"),
    ("status(idle group) / get_error()", "status_group_us", "get_error_us"),
    ("wait_ready() when ready / polling", "wait_ready_us", "poll_until_ready_us"),
    ("init and wait_ready() / init and polling", "init_wait_ready_s", "init_polling_s"),
)


def times_of(rows: list[dict[str, Any]]) -> dict[Case, float]:
    """Each case's median. A rival's hang counts as infinite, and any other trouble as NaN."""
    times = {}
    for row in rows:
        if row["status"] == "ok":
            seconds = float(row["median"])
        elif row["status"] == "hang" and not is_ours(row["contender"]):
            seconds = math.inf
        else:
            seconds = math.nan
        times[case_of(row)] = seconds
    return times


def _against_others(case: Case, times: dict[Case, float]) -> Iterator[Ratio]:
    ours = times[case]
    label = f"{case.setting}: {case.contender}"

    def time_of(**changes: Any) -> float | None:
        return times.get(dataclasses.replace(case, **changes))

    rivals = _ABORTING_RIVALS if case.way.aborts else _DESTROYING_RIVALS
    for rival in (*rivals, f"{case.contender} without wake"):
        if theirs := time_of(contender=rival):
            yield f"{case.setting}: {rival} / {case.contender}", theirs / ours
    for bare in _BARE_CALLS:
        if theirs := time_of(contender=bare):
            yield f"{label} / {bare}", ours / theirs if theirs < math.inf else math.nan
    healthy = time_of(scenario="healthy", depth=0)
    if healthy and case.scenario in ("stuck", "one-stuck"):
        yield f"{label} / the same when healthy", ours / healthy


def _latency(rows: list[dict[str, Any]]) -> Iterator[Ratio]:
    times = times_of(rows)
    for case in times:
        if is_ours(case.contender):
            yield from _against_others(case, times)


def _overhead(figures: dict[str, float]) -> Iterator[Ratio]:
    for name, ours, theirs in _OVERHEADS:
        if ours in figures:
            yield name, figures[ours] / figures[theirs]
    if "guarded_step_ratio" in figures:
        yield "training step: guarded / plain", figures["guarded_step_ratio"]


def _endings(results: dict[str, Any]) -> Iterator[Ratio]:
    if times := results["recovery"]:
        for kind in ("raw", "group"):
            name = f"recovery, {kind}: ours / a bare abort and init"
            yield name, times[f"{kind}_s"] / times["bare_s"]
    for row in results["release"]:
        label = f"{row['groups']} groups"
        yield f"{label}: release / our teardown", row["release_s"] / row["teardown_s"]
        yield f"{label}: rebuild / new_group", row["rebuild_s"] / row["new_group_s"]
    for row in results["exit"]:
        label = f"exception, peer {row['peer']}"
        yield f"{label}: ours / plain", row["ours_s"] / row["plain_s"]
        to_the_end = row["ours_torchrun_s"] / row["plain_torchrun_s"]
        yield f"{label}, to torchrun's end: ours / plain", to_the_end


def as_rows(found: Iterable[Ratio]) -> list[dict[str, Any]]:
    """For the result file. A `value` of None means that one side has no time."""
    return [
        {
            "name": name,
            "value": value if math.isfinite(value) else None,
            "rival_hangs": value == math.inf,
        }
        for name, value in found
    ]


def of(results: dict[str, Any]) -> list[dict[str, Any]]:
    found = (*_latency(results["latency"]), *_overhead(results["overhead"]), *_endings(results))
    return as_rows(found)
