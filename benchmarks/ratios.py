"""The figures that the project has targets for, each from two measurements of one run."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from typing import Any

from .cases import GRACE, OURS, RAW_STACKS

Ratio = tuple[str, float, str, float]
_HOLDS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}


def _seconds(row: dict[str, Any]) -> float:
    """A rival's hang is a win. Any other trouble gives NaN, which meets no target."""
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
        rival, bound = None, 0.0
        if "abort" in contender and scenario in ("healthy", "stuck") and count == 16:
            rival, bound = "NVRx abort", 1
        elif scenario == "healthy" and "abort" not in contender:
            rival, bound = ("megatron", 4) if stack == "megatron" else ("torch destroy", 6)
        if count in (16, 24) and (theirs := times.get((stack, scenario, count, rival))):
            yield f"{label}: {rival} / {contender}", theirs / ours, ">=", bound
        if scenario == "stuck" and contender == "ours":
            yield f"{label}: seconds past grace", ours - GRACE, "<=", 1.5
        if (scenario, count, contender) == ("healthy", 16, "ours+wake"):
            yield f"{label}: seconds with wake_proxies", ours, "<=", 0.1
        one = times.get((stack, scenario, 1, contender))
        limit = {16: 1.5, 64: 2.0}.get(count)
        if one and limit and stack in RAW_STACKS and scenario == "healthy" and "+" not in contender:
            yield f"{label}: {contender} / the same with one", ours / one, "<=", limit


def _overhead(figures: dict[str, float]) -> Iterator[Ratio]:
    if not figures:
        return
    extra = figures["status_us"] - figures["bare_poll_us"]
    yield "status(): microseconds over the bare call", extra, "<", 2
    if "destroy_s" in figures:
        ratio = figures["destroy_s"] / figures["bare_destroy_s"]
        yield "one communicator: ours / ncclCommDestroy", ratio, "<", 1.05
    for kind in ("group", "raw"):
        if (cost := figures.get(f"abort_after_{kind}_us")) is not None:
            yield f"abort_after, {kind}: microseconds for a healthy block", cost, "<", 50
    yield "waiting: percent of a core", 100 * figures["waiting_cores"], "<", 2
    yield "training step: guarded / plain", figures["guarded_step_ratio"], "<", 1.02


def of(results: dict[str, Any]) -> list[dict[str, Any]]:
    """A `value` of None means that one side has no time. The target is met if the rival hung."""
    return [
        {
            "name": name,
            "value": value if math.isfinite(value) else None,
            "target": f"{relation} {bound:g}",
            "met": _HOLDS[relation](value, bound),
        }
        for name, value, relation, bound in (
            *_latency(results["latency"]),
            *_overhead(results["overhead"]),
        )
    ]
