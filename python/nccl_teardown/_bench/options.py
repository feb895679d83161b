"""The benchmark's options: reading them, and refusing those that cannot go together."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from .._base.arguments import typed_seconds
from . import cases
from .crew import Place
from .layout import Layout

_DESCRIPTION = """Measures teardown, on GPUs if there are any and otherwise on the simulated device.
Under torchrun or srun it uses that job's ranks; otherwise it starts its own."""
_JOB_SUITES = ("latency", "leaks", "recovery", "release")
SUITES = (*_JOB_SUITES, "overhead", "exit", "targets")
_SCALE_HAS_MOVED = (
    "the scale suite is not part of the package: "
    "in a checkout of nccl-teardown, run `python -m benchmarks.scale`"
)
_MOST_OWN_RANKS = 64
_DEEPEST = 100_000


def whole_number(least: int, most: int = 2**31 - 1) -> Callable[[str], int]:
    """An argparse type."""

    def parse(text: str) -> int:
        if not (text.strip().isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not an integer from {least} to {most}")
        return int(text)

    return parse


def _time(text: str) -> float:
    try:
        return typed_seconds("it", text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _plain(text: str) -> str:
    return text.strip().lower().replace("-", " ").replace("_", " ")


def names(allowed: Iterable[str], former: Mapping[str, str] | None = None) -> dict[str, Any]:
    """The keywords of an option that takes some of `allowed`, in any letter case and with hyphens
    for spaces. `former` maps older names to them."""
    known = {_plain(name): name for name in allowed}
    known |= {_plain(old): new for old, new in (former or {}).items()}
    return {
        "nargs": "+",
        "choices": list(allowed),
        "type": lambda text: known.get(_plain(text), text),
    }


def _suite(text: str) -> str:
    if _plain(text) == "scale":
        raise argparse.ArgumentTypeError(_SCALE_HAS_MOVED)
    return _plain(text)


def parser_for(program: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=program, description=_DESCRIPTION)
    positive = whole_number(1)

    add = parser.add_argument_group("what to measure").add_argument
    add("--all", action="store_true", help="everything that is not narrowed below; takes hours")
    add("--suites", nargs="+", choices=SUITES, type=_suite, help="default: latency")
    add("--stacks", **names(cases.STACKS), help="default: nccl")
    add("--scenarios", **names(cases.SCENARIOS), help="default: healthy and stuck")
    add(
        "--contenders",
        **names(cases.CONTENDERS, cases.FORMER_NAMES),
        metavar="NAME",
        help=f"of {', '.join(map(repr, cases.CONTENDERS))}; "
        "default: ours, the stock way, and one abort",
    )
    add(
        "--counts",
        nargs="+",
        type=positive,
        help="communicators or groups of each rank; default: 16, and 2 for the leaks suite",
    )
    add("--sizes", nargs="+", type=positive, help="ranks of each communicator; default: the job's")
    add(
        "--depths",
        nargs="+",
        type=whole_number(0, _DEEPEST),
        help="collectives queued behind each stuck one; default: 0",
    )
    add("--tp", type=positive, help="the size of a tensor-parallel group")
    add("--pp", type=positive, help="the number of pipeline stages")
    add("--gpu-tests", action="store_true", help="in a checkout, run tests/gpu into the report")

    add = parser.add_argument_group("how").add_argument
    add("--repeats", type=positive, help="trials of each case; default: 3, and 9 for the targets")
    add("--allowance", type=_time, help="time after which 3 trials are enough; default: 30s")
    add("--cycles", type=whole_number(2), default=10, help="for the leaks suite; default: 10")
    add("--warm-up", action="store_true", help="begin each trial with an untimed communicator")
    add("--no-remake", action="store_true", help="do not make the groups again, nor measure memory")
    add("--simulated", action="store_true", help="even if there is a GPU")

    add = parser.add_argument_group("results").add_argument
    add("--out", type=Path, default=Path("results"), help="folder for reports, samples and plots")
    add("--show", type=Path, metavar="REPORT", help="print a result file, and measure nothing")
    add("--compare", type=Path, nargs=2, metavar=("A", "B"), help="the same for two, side by side")

    for of_scale in ("--ranks", "--endings"):
        parser.add_argument(of_scale, nargs="+", help=argparse.SUPPRESS)
    return parser


def complete(options: argparse.Namespace, place: Place | None) -> None:
    """Fills in the defaults that depend on other options. Raises ValueError, naming the cause."""
    if options.ranks or options.endings:
        raise ValueError(f"--ranks and --endings were for --suites scale, and {_SCALE_HAS_MOVED}")
    if options.suites is None and options.all:
        options.suites = SUITES if place is None else _JOB_SUITES
    elif options.suites is None:
        options.suites = ["latency"]

    if options.all:
        repeats, allowance = 7, 30
    elif "targets" in options.suites:  # One communicator's time varies most, and costs least.
        repeats, allowance = 9, 12
    else:
        repeats, allowance = 3, 30
    if options.repeats is None:
        options.repeats = repeats
    if options.allowance is None:
        options.allowance = allowance

    if place is not None:
        alone = [suite for suite in options.suites if suite not in _JOB_SUITES]
        if options.gpu_tests:
            alone.append("--gpu-tests")
        if alone:
            raise ValueError(f"{alone[0]} starts its own ranks, so run it without torchrun or srun")
    if (options.sizes or options.depths) and not {"latency", "leaks"} & set(options.suites):
        raise ValueError("--sizes and --depths are for the latency and leaks suites")


def layout_for(options: argparse.Namespace, place: Place | None) -> Layout:
    """Of all the ranks that the run has. Raises ValueError, naming the cause."""
    if not options.sizes:
        return Layout.of(2 if place is None else place.size, options.tp, options.pp)
    if options.tp or options.pp:
        raise ValueError("with --sizes every group spans all its ranks, so leave out --tp and --pp")
    largest = max(options.sizes)
    if place is None and largest > _MOST_OWN_RANKS:
        raise ValueError(f"for --sizes above {_MOST_OWN_RANKS}, run it under torchrun or srun")
    if place is not None and largest > place.size:
        raise ValueError(f"--sizes has {largest}, but this job has only {place.size} ranks")
    return Layout.of(largest if place is None else place.size)
