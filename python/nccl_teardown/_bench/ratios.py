"""The figures that compare two measurements of one run."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from .cases import ALL_AT_ONCE, ONE_ABORT, OURS

Ratio = tuple[str, float]


def _seconds(row: dict[str, Any]) -> float:
    """A rival's hang is a win. Any other trouble gives NaN."""
    if row["status"] == "ok":
        return float(row["median"])
    return math.inf if row["status"] == "hang" and row["contender"] not in OURS else math.nan


def _latency(rows: list[dict[str, Any]]) -> Iterator[Ratio]:
    times = {
        (row["stack"], row["scenario"], row["count"], row["contender"]): _seconds(row)
        for row in rows
    }
    for (stack, scenario, count, contender), ours in times.items():
        if contender not in OURS:
            continue
        label = f"{stack}, {scenario}, {count}"
        rivals = (
            ("torch abort", "NVRx abort")
            if "abort" in contender
            else ("torch destroy", "megatron", "raw in turn")
        )
        for rival in rivals:
            if theirs := times.get((stack, scenario, count, rival)):
                yield f"{label}: {rival} / {contender}", theirs / ours
        if floor := times.get((stack, scenario, count, ONE_ABORT)):
            yield (
                f"{label}: {contender} / {ONE_ABORT}",
                ours / floor if floor < math.inf else math.nan,
            )
        if scenario == "stuck" and (healthy := times.get((stack, "healthy", count, contender))):
            yield f"{label}: {contender} / the same when healthy", ours / healthy
        if floor := times.get((stack, scenario, count, ALL_AT_ONCE)):
            yield f"{label}: {contender} / {ALL_AT_ONCE}", ours / floor


def _overhead(figures: dict[str, float]) -> Iterator[Ratio]:
    if not figures:
        return
    yield (
        "status(): microseconds over the bare call",
        figures["status_us"] - figures["bare_poll_us"],
    )
    if "destroy_s" in figures:
        yield (
            "one communicator: ours / ncclCommDestroy",
            figures["destroy_s"] / figures["bare_destroy_s"],
        )
    yield "training step: guarded / plain", figures["guarded_step_ratio"]


def _endings(results: dict[str, Any]) -> Iterator[Ratio]:
    if times := results.get("recovery"):
        for kind in ("raw", "group"):
            yield (
                f"recovery, {kind}: ours / a bare abort and init",
                times[f"{kind}_s"] / times["bare_s"],
            )
    for row in results.get("release", ()):
        yield (
            f"{row['groups']} groups: release / our teardown",
            row["release_s"] / row["teardown_s"],
        )
        yield f"{row['groups']} groups: rebuild / new_group", row["rebuild_s"] / row["new_group_s"]
    for row in results.get("exit", ()):
        yield f"exception, peer {row['peer']}: ours / plain", row["ours_s"] / row["plain_s"]
    for row in results.get("scale", ()):
        measured = {name: one for name, one in row["endings"].items() if "error" not in one}
        for ending, one in measured.items():
            bare = measured.get("replayed-barrier" if ending.startswith("replayed") else "barrier")
            if bare is None or bare is one:
                continue
            label = f"{row['ranks']} ranks, {ending} / barrier"
            yield f"{label}: server CPU", one["server_cpu_seconds"] / bare["server_cpu_seconds"]
            if ending in ("failure", "missing"):
                yield f"{label}: time to the verdict", one["seconds"] / bare["seconds"]


def of(results: dict[str, Any]) -> list[dict[str, Any]]:
    """A `value` of None means that one side has no time."""
    found = (*_latency(results["latency"]), *_overhead(results["overhead"]), *_endings(results))
    return [
        {
            "name": name,
            "value": value if math.isfinite(value) else None,
            "rival_hangs": value == math.inf,
        }
        for name, value in found
    ]
