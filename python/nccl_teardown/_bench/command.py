"""The benchmark's command line."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from pathlib import Path
from typing import Any

from .. import _core
from .._base.arguments import typed_seconds
from .._cli import launch
from . import cases, crew, results, scale, session, stall, tables
from .layout import Layout

_DESCRIPTION = """Measures teardown, on GPUs if there are any and otherwise on the simulated device.
Under torchrun or srun it uses that job's ranks; otherwise it starts two of its own."""
_JOB_SUITES = ("latency", "recovery", "release")
SUITES = (*_JOB_SUITES, "overhead", "exit", "scale")
HEADLINE: dict[str, Any] = {
    "suites": ["latency"],
    "stacks": ["nccl"],
    "scenarios": ["healthy", "stuck"],
    "contenders": ["ours", "torch destroy", cases.ONE_ABORT],
    "counts": [16],
    "repeats": 3,
}
# None stands for all that this machine can run.
EVERYTHING: dict[str, Any] = dict.fromkeys(HEADLINE) | {"counts": [1, 4, 16, 64], "repeats": 7}


def _positive(text: str) -> int:
    if not (text.strip().isdecimal() and 0 < int(text) < 2**31):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _time(text: str) -> float:
    try:
        return typed_seconds("it", text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _names(allowed: Any) -> dict[str, Any]:
    """In any letter case, and with hyphens for spaces."""

    def plain(text: str) -> str:
        return text.strip().lower().replace("-", " ").replace("_", " ")

    known = {plain(name): name for name in allowed}
    return {"nargs": "+", "choices": allowed, "type": lambda text: known.get(plain(text), text)}


def _parser(program: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=program, description=_DESCRIPTION)
    add = parser.add_argument
    add("--all", action="store_true", help="everything that is not narrowed below; takes hours")
    add("--suites", **_names(SUITES), help="default: latency")
    add(
        "--stacks", **_names([*cases.RAW_STACKS, "nccl", "nccl2", "megatron"]), help="default: nccl"
    )
    add("--scenarios", **_names(cases.SCENARIOS), help="default: healthy and stuck")
    add(
        "--contenders",
        **_names(cases.CONTENDERS),
        help="default: ours, the stock way, and one abort",
    )
    add(
        "--counts",
        nargs="+",
        type=_positive,
        help="communicators or groups of each rank; default: 16",
    )
    add("--repeats", type=_positive, help="trials of each case; default: 3")
    add("--allowance", type=_time, default=30, help="time after which 3 trials are enough")
    add("--no-remake", action="store_true", help="do not make the groups again, nor measure memory")
    add("--tp", type=_positive, help="the size of a tensor-parallel group")
    add("--pp", type=_positive, help="the number of pipeline stages")
    add(
        "--ranks",
        nargs="+",
        type=_positive,
        default=[64, 256, 1024, 4096],
        help="for the scale suite",
    )
    add("--endings", **_names(scale.ENDINGS), default=scale.ENDINGS, help="for the scale suite")
    add("--simulated", action="store_true", help="even if there is a GPU")
    add(
        "--gpu-tests", action="store_true", help="in a checkout, run tests/gpu into the same report"
    )
    add("--out", type=Path, default=Path("results"), help="folder for the report and the plots")
    add("--show", type=Path, metavar="REPORT", help="print a result file, and measure nothing")
    add(
        "--compare", type=Path, nargs=2, metavar=("A", "B"), help="compare two, and measure nothing"
    )
    return parser


def _grid(options: argparse.Namespace, size: int) -> list[cases.Case]:
    stacks = [*cases.RAW_STACKS, *cases.torch_stacks()]
    stacks += ["megatron"] if cases.installed("megatron") else []
    if missing := set(options.stacks or ()) - set(stacks):
        raise ValueError(f"not available here: {', '.join(missing)}")
    if "stalled" in (options.scenarios or ()) and not stall.available():
        raise ValueError("the stalled scenario needs nvcc")
    on_gpu = not _core.simulated() and stall.available()
    scenarios = options.scenarios or [s for s in cases.SCENARIOS if s != "stalled" or on_gpu]
    scenarios = [s for s in scenarios if size > 1 or s in ("healthy", "stalled")]
    only = options.contenders or cases.CONTENDERS
    grid = cases.grid(options.stacks or stacks, scenarios, options.counts, only)
    if "latency" in options.suites and not grid:
        raise ValueError("no case has these stacks, scenarios and contenders together")
    return grid


def _fill_in(options: argparse.Namespace, *, is_job: bool) -> None:
    defaults = dict(EVERYTHING if options.all else HEADLINE)
    if not options.all:
        defaults["contenders"] = [*HEADLINE["contenders"], "raw in turn", "megatron"]
    for name, value in defaults.items():
        if getattr(options, name) is None:
            setattr(options, name, value)
    options.suites = options.suites or (_JOB_SUITES if is_job else SUITES)
    if is_job and (
        alone := [s for s in options.suites if s not in _JOB_SUITES]
        + ["--gpu-tests"] * options.gpu_tests
    ):
        raise ValueError(f"{alone[0]} starts its own ranks, so run it without torchrun or srun")
    if "scale" in options.suites and min(options.ranks) < 2:
        raise ValueError("--ranks must be at least 2")


def main(arguments: list[str], program: str = "nccl-teardown bench") -> int:
    parser = _parser(program)
    options = parser.parse_args(arguments)
    try:
        if options.compare:
            session.show(tables.compared(*map(results.read, options.compare)))
        if options.show:
            session.show(tables.of(results.read(options.show)))
        if options.compare or options.show:
            return 0
        place = crew.place_from(os.environ)
        _fill_in(options, is_job=place is not None)
        layout = Layout.of(2 if place is None else place.size, options.tp, options.pp)
        if layout.size == 1 and "recovery" in options.suites:
            raise ValueError("recovery needs at least two ranks")
        simulated = options.simulated or launch.gpu_count() == 0
        if options.gpu_tests and simulated:
            raise ValueError("--gpu-tests needs a GPU")
        if simulated and not _core.simulated():
            os.execve(sys.executable, sys.orig_argv, launch.environment(simulated=True))
        grid = _grid(options, layout.size)
        if place is None or place.rank == 0:
            options.out.mkdir(parents=True, exist_ok=True)
            results.keep_earlier(options.out)
    except (ValueError, RuntimeError, OSError) as error:
        parser.error(str(error))
    team = crew.Crew() if place is None else crew.JobCrew(place)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # So that it tidies up.
    try:
        return session.Session(team, layout, options, arguments).run(grid)
    except KeyboardInterrupt:
        return 130
