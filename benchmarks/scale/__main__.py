"""Measures the endings of a large job on a real TCPStore. It needs no device.

Its result files are those of `nccl-teardown bench`, whose --show and --compare read them.
"""

from __future__ import annotations

import argparse
import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nccl_teardown._bench import options as command_line
from nccl_teardown._bench import ratios, results
from nccl_teardown._bench.crew import Crew
from nccl_teardown._bench.layout import Layout
from nccl_teardown._bench.session import Plan, Session, Step

from . import endings


def _against_a_barrier(row: dict[str, Any]) -> Iterator[ratios.Ratio]:
    measured = {name: one for name, one in row["endings"].items() if "error" not in one}
    for ending, one in measured.items():
        bare = measured.get("replayed-barrier" if ending.startswith("replayed") else "barrier")
        if bare is None or bare is one:
            continue
        label = f"{row['ranks']} ranks, {ending} / barrier"
        yield f"{label}: server CPU", one["server_cpu_seconds"] / bare["server_cpu_seconds"]
        if ending in ("failure", "missing"):
            yield f"{label}: time to the verdict", one["seconds"] / bare["seconds"]


def _ratios(found: dict[str, Any]) -> list[dict[str, Any]]:
    return ratios.as_rows(ratio for row in found["scale"] for ratio in _against_a_barrier(row))


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument(
        "--ranks",
        nargs="+",
        type=command_line.whole_number(2),
        default=[64, 256, 1024, 4096],
        help="default: 64 256 1024 4096",
    )
    parser.add_argument(
        "--endings",
        **command_line.names(endings.ENDINGS),
        default=endings.ENDINGS,
        help="default: all",
    )
    parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the report")
    options = parser.parse_args(arguments)
    try:
        results.make_folder(options.out)
    except OSError as error:
        parser.error(str(error))
    steps = []
    for size in options.ranks:
        measure = functools.partial(endings.measure, size, tuple(options.endings))
        steps.append(Step(f"{size} ranks on the store", "scale", measure, endings.failed))
    plan = Plan(steps, {"ratios": _ratios}, has_no_device=True)
    return Session(plan, Crew(1), Layout.of(1), options.out, arguments).run()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
