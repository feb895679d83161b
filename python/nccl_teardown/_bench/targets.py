"""The project's speed targets: each figure of ours beside its peer from the same run.

`--suites targets` measures `cases()`, the exit and recovery suites, and the polling calls of the
overhead suite. `of` then picks the pairs out of the results. A missed target fails nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from . import ratios
from .cases import RAW_STACKS, Case

_GROUPS = 16
_NVRX = "NVRx abort"


@dataclass(frozen=True)
class Goal:
    """How ours should compare with its peer. With no `bound`, the ratio is only reported."""

    is_speed_up: bool  # The ratio is the peer's time over ours. Otherwise it is ours over theirs.
    bound: float | None = None

    def judge(self, name: str, ours: float, peer: float) -> dict[str, Any]:
        """A row of the results. A time that is not finite gives no ratio, and meets no goal."""
        row: dict[str, Any] = {"name": name, "is_speed_up": self.is_speed_up, "bound": self.bound}
        if not (math.isfinite(ours) and math.isfinite(peer)):
            return row | {"ratio": None, "met": None}
        ratio = peer / ours if self.is_speed_up else ours / peer
        met = None
        if self.bound is not None:
            met = ratio >= self.bound if self.is_speed_up else ratio <= self.bound
        return row | {"ours_s": ours, "peer_s": peer, "ratio": ratio, "met": met}


def _faster(bound: float | None = None) -> Goal:
    return Goal(is_speed_up=True, bound=bound)


def _as_long(bound: float | None = None) -> Goal:
    return Goal(is_speed_up=False, bound=bound)


def _teardowns(*, is_classic: bool) -> Iterator[tuple[str, Case, Case, Goal]]:
    """The name, our case, the peer's case, and the goal. NVRx is only a fair peer on torch's
    classic backend: on the newer one, its aborts wait for each other."""

    def one(contender: str, stack: str = "blocking") -> Case:
        return Case(stack, "healthy", 1, contender)

    def groups(contender: str, scenario: str = "healthy") -> Case:
        return Case("nccl", scenario, _GROUPS, contender)

    for call, ours in (("destroy", "ours"), ("abort", "ours abort")):
        bare = one(f"one {call}")
        against = f"against ncclComm{call.title()}"
        for stack in RAW_STACKS:
            name = f"one {stack} communicator's {call}, {against}"
            yield name, one(ours, stack), bare, _faster(5)
        name = f"one communicator's {call} as our first call, {against}"
        yield name, one(f"{ours} first call"), bare, _faster()

    label = f"{_GROUPS} groups"
    stock = groups("torch destroy")
    against = "against torch's destroy"
    yield f"{label} after install(), {against}", groups("ours"), stock, _faster(15)
    yield f"{label} by the patched destroy, {against}", groups("ours patched"), stock, _faster(15)
    yield f"{label} as our first call, {against}", groups("ours first call"), stock, _faster()

    nvrx = groups(_NVRX)
    name = f"abort of {label} after install(), against NVRx"
    yield name, groups("ours abort"), nvrx, _faster(2.5 if is_classic else None)
    name = f"abort of {label} as our first call, against NVRx"
    yield name, groups("ours abort first call"), nvrx, _faster()

    for how, ours in (("after install()", "ours"), ("by the patched destroy", "ours patched")):
        name = f"{label} {how}, one stuck, against one bare abort"
        yield name, groups(ours, "one-stuck"), one("one abort"), _as_long(1.5)


def cases(*, with_nvrx: bool) -> list[Case]:
    """The latency cases that the targets need."""
    found = []
    for _, ours, peer, _ in _teardowns(is_classic=True):
        if with_nvrx or peer.contender != _NVRX:
            found += [ours, peer]
    return list(dict.fromkeys(found))


def _pairs(results: dict[str, Any]) -> Iterator[tuple[str, float, float, Goal]]:
    """The name, our seconds, the peer's seconds, and the goal. NaN is for what is missing."""
    times = ratios.times_of(results["latency"])
    is_classic = results["environment"]["torch"]["nccl_backend"] == "ProcessGroupNCCL"
    for name, ours, peer, goal in _teardowns(is_classic=is_classic):
        yield name, times.get(ours, math.nan), times.get(peer, math.nan), goal

    def seconds(figures: dict[str, float], name: str) -> float:
        return figures.get(name, math.nan) * (1e-6 if name.endswith("_us") else 1)

    exits = {row["peer"]: row for row in results["exit"]}
    for doing in ("blocked", "working"):
        row = exits.get(doing, {})
        against = f"peer {doing}, against plain torch"
        for end, key, bound in (("torchrun's", "torchrun_s", 1.25), ("the last rank's", "s", None)):
            name = f"exception to {end} end, {against}"
            yield name, seconds(row, f"ours_{key}"), seconds(row, f"plain_{key}"), _as_long(bound)

    recovery = results["recovery"]
    for kind in ("raw", "group"):
        name = f"abort_after to the next collective, {kind}, against a bare abort and init"
        yield name, seconds(recovery, f"{kind}_s"), seconds(recovery, "bare_s"), _faster(2)

    calls = results["overhead"]
    for name, our_call, peer_call, bound in (
        ("status(raw), against ncclCommGetAsyncError", "status_raw_us", "bare_poll_us", 2),
        ("status(idle group), against get_error()", "status_group_us", "get_error_us", 2),
        ("wait_ready() when ready, against polling", "wait_ready_us", "poll_until_ready_us", None),
        ("init and wait_ready(), against polling", "init_wait_ready_s", "init_polling_s", None),
    ):
        yield name, seconds(calls, our_call), seconds(calls, peer_call), _as_long(bound)


def of(results: dict[str, Any]) -> list[dict[str, Any]]:
    return [goal.judge(name, ours, peer) for name, ours, peer, goal in _pairs(results)]
