"""Turns the command line's options into the steps of a run.

Whatever cannot be measured here raises ValueError, before any rank has been started.
"""

from __future__ import annotations

import argparse
import functools
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from .. import _core
from . import (
    cases,
    exits,
    latency,
    leaks,
    overhead,
    ratios,
    recovery,
    release,
    stall,
    tables,
    targets,
)
from .cases import Case
from .crew import Crew
from .layout import Layout
from .session import Plan, Step
from .tables import Row

_USUAL_CONTENDERS = ("ours", "raw in turn", "torch destroy", "megatron", "one abort")
_USUAL_COUNTS = {"latency": [16], "release": [16], "leaks": [2]}
_ALL_COUNTS = {"latency": [1, 4, 16, 64], "release": [1, 4, 16, 64], "leaks": [2]}


def _counts(options: argparse.Namespace, suite: str) -> list[int]:
    return list(options.counts or (_ALL_COUNTS if options.all else _USUAL_COUNTS)[suite])


def _stacks(options: argparse.Namespace) -> list[str]:
    available = cases.available_stacks()
    chosen = options.stacks or (available if options.all else ["nccl"])
    if missing := [stack for stack in chosen if stack not in available]:
        raise ValueError(f"not available here: {', '.join(missing)}")
    return chosen


def _contenders(options: argparse.Namespace) -> list[str]:
    available = cases.available_contenders()
    for name in options.contenders or ():
        if name not in available:
            module = cases.CONTENDERS[name].needs
            raise ValueError(f"{name!r} needs the module {module}, which is not installed")
    return list(options.contenders or (available if options.all else _USUAL_CONTENDERS))


def _scenarios(options: argparse.Namespace, ranks: int) -> list[str]:
    if options.scenarios:
        chosen = list(options.scenarios)
    elif options.all:
        can_stall_a_gpu = not _core.simulated() and stall.available()
        chosen = [name for name in cases.SCENARIOS if name != "stalled" or can_stall_a_gpu]
    else:
        chosen = ["healthy", "stuck"]
    if "stalled" in chosen and not stall.available():
        raise ValueError("the stalled scenario needs nvcc")
    return [name for name in chosen if ranks > 1 or name not in cases.STUCK_COMMUNICATORS]


def _grid(options: argparse.Namespace, suite: str, ranks: int) -> list[Case]:
    """The cases of the latency suite or the leaks suite, if it was chosen."""
    if suite not in options.suites:
        return []
    scenarios = _scenarios(options, ranks)
    if suite == "leaks":
        scenarios = [name for name in scenarios if name in cases.REPEATABLE]
    found = cases.grid(
        _stacks(options),
        scenarios,
        _counts(options, suite),
        _contenders(options),
        options.sizes or [None],
        options.depths or [0],
    )
    if not found:
        raise ValueError(f"no {suite} case has these stacks, scenarios and contenders together")
    if any(options.depths or ()) and not any(case.depth for case in found):
        stuck = ", ".join(cases.STUCK_COMMUNICATORS)
        raise ValueError(f"--depths needs two ranks and a scenario with stuck work: {stuck}")
    return found


def _latency_in_words(row: Row) -> str:
    return tables.outcome(row) + (" s" if row["status"] == "ok" else "")


def _gpu_tests() -> Row:
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "-rA", "--tb=short", "tests/gpu"]
    command += ["-o", "addopts=--import-mode=importlib"]  # One at a time: they share the GPU.
    done = subprocess.run(command, capture_output=True, text=True, timeout=3600)
    return {"exit_code": done.returncode, "output": done.stdout + done.stderr}


class Planner:
    """Checks the options as it is made. That takes no crew, which can be slow to meet."""

    def __init__(self, options: argparse.Namespace, layout: Layout) -> None:
        self._options = options
        self._layout = layout
        self._wants_targets = "targets" in options.suites
        self._timed = _grid(options, "latency", layout.size)
        self._cycled = _grid(options, "leaks", layout.size)
        self._has_nvrx = "NVRx abort" in cases.available_contenders()
        if layout.size == 1 and (self._wants_targets or "recovery" in options.suites):
            raise ValueError("the recovery and targets suites need at least two ranks")

    def plan(self, crew: Crew) -> Plan:
        derived: dict[str, Any] = {"ratios": ratios.of}
        if self._wants_targets:
            derived["targets"] = targets.of
        steps = [*self._case_steps(crew), *self._other_steps(crew)]
        if self._options.gpu_tests:
            checks = Step("GPU checks", "gpu_tests", _gpu_tests, lambda row: row["exit_code"] != 0)
            steps.insert(0, checks)
        return Plan(steps, derived, list(self._notes()))

    def _notes(self) -> Iterator[str]:
        planned = {case.contender for case in (*self._timed, *self._cycled)}
        for name in self._options.contenders or ():
            if planned and name not in planned:
                way = cases.CONTENDERS[name]
                yield (
                    f"{name!r} is left out: it needs one of --stacks {' '.join(way.stacks)}, "
                    f"and one of --scenarios {' '.join(way.scenarios)}"
                )
        if self._wants_targets and not self._has_nvrx:
            yield "the targets against NVRx need an nvidia-resiliency-ext that has `inprocess`"

    def _case_steps(self, crew: Crew) -> Iterator[Step]:
        options = self._options
        for_targets = targets.cases(with_nvrx=self._has_nvrx) if self._wants_targets else []
        for case in dict.fromkeys([*self._timed, *for_targets]):
            measure = functools.partial(
                latency.measure,
                case,
                options.repeats,
                options.allowance,
                crew,
                self._layout,
                remake=case in self._timed and not options.no_remake,
                warm_up=options.warm_up,
            )
            yield Step(case.name, "latency", measure, latency.failed, _latency_in_words)
        for case in self._cycled:
            measure = functools.partial(leaks.measure, case, options.cycles, crew, self._layout)
            yield Step(f"cycles of {case.name}", "leaks", measure, latency.failed, tables.outcome)

    def _other_steps(self, crew: Crew) -> Iterator[Step]:
        options = self._options
        trials = (options.repeats, options.allowance)
        if "overhead" in options.suites or self._wants_targets:
            parts = overhead.EVERYTHING if "overhead" in options.suites else overhead.POLLING
            yield Step("overhead", "overhead", functools.partial(overhead.measure, parts))
        if "recovery" in options.suites or self._wants_targets:
            yield Step("recovery", "recovery", functools.partial(recovery.measure, crew, *trials))
        if "release" in options.suites:
            for count in _counts(options, "release"):
                measure = functools.partial(release.measure, crew, self._layout, count, *trials)
                yield Step(f"release and rebuild of {count} groups", "release", measure)
        if "exit" in options.suites or self._wants_targets:
            for peer in ("blocked", "working"):
                measure = functools.partial(exits.measure, peer, *trials)
                yield Step(f"exception, peer {peer}", "exit", measure)
