"""One run of the benchmark: its steps, its progress, and its files."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import io
import platform
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

from rich.console import Console

from . import (
    cases,
    exits,
    latency,
    machine,
    overhead,
    processes,
    ratios,
    recovery,
    release,
    results,
    scale,
    tables,
)
from .crew import Crew
from .layout import Layout

Step = tuple[str, Callable[[], str]]
_WIDTH = 150


def _stdout() -> Console:
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    return Console(width=None if sys.stdout.isatty() else _WIDTH, markup=False)


def show(tables_: Any) -> None:
    console = _stdout()
    for table in tables_:
        console.print(table)


class Session:
    """Every process of the crew has one, and takes the same steps. Only the first writes."""

    def __init__(
        self, crew: Crew, layout: Layout, options: argparse.Namespace, arguments: list[str]
    ) -> None:
        self._crew, self._layout, self._options = crew, layout, options
        nodes = crew.combine(platform.node(), lambda hosts: len(set(hosts)))
        self._results: dict[str, Any] = {
            "schema_version": results.SCHEMA_VERSION,
            "environment": machine.describe(),
            "layout": {"ranks": layout.size, "nodes": nodes, **vars(layout)},
            "arguments": arguments,
            "complete": False,
            "warnings": [],
            "latency": [],
            "overhead": {},
            "scale": [],
            "exit": [],
            "recovery": {},
            "release": [],
        }
        self._has_failed = False
        self._can_plot = importlib.util.find_spec("matplotlib") is not None

    def _say(self, text: str) -> None:
        if self._crew.leads:
            print(text, file=sys.stderr, flush=True)

    def _warn(self, text: str) -> None:
        self._results["warnings"].append(text)
        self._say(f"warning: {text}")

    def _check_load(self, name: str, share: float) -> None:
        if share > machine.SPOILING_SHARE:
            self._warn(f"other work kept {share:.0%} of the cores busy, which spoils {name}")

    # Each step returns its result in a few words.

    def _latency(self, name: str, case: cases.Case) -> str:
        options = self._options
        row = latency.measure(
            case,
            options.repeats,
            options.allowance,
            self._crew,
            self._layout,
            remake=not options.no_remake,
        )
        self._results["latency"].append(row)
        self._has_failed |= latency.failed(row)
        self._check_load(name, row.get("load", 0))
        return f"{tables.outcome(row)} s" if row["status"] == "ok" else tables.outcome(row)

    def _other(self, name: str, suite: str, measure: Callable[[], Any]) -> str:
        self._check_load(name, machine.load_of(self._crew))
        try:
            found = measure()
        except (RuntimeError, TimeoutError) as error:
            self._has_failed = True
            self._warn(f"{name} could not be measured: {error}")
            return "error"
        if isinstance(self._results.get(suite), list):
            self._results[suite].append(found)
        else:
            self._results[suite] = found
        if suite == "scale":
            self._has_failed |= scale.failed(found)
        self._has_failed |= bool(found.get("exit_code"))
        return "done"

    def _steps(self, grid: list[cases.Case]) -> list[Step]:
        options = self._options
        others: list[tuple[str, str, Callable[[], Any]]] = [
            ("overhead", "overhead", overhead.measure),
            (
                "recovery",
                "recovery",
                functools.partial(recovery.measure, self._crew, options.repeats),
            ),
            *(
                (
                    f"release and rebuild of {count} groups",
                    "release",
                    functools.partial(
                        release.measure, self._crew, self._layout, count, options.repeats
                    ),
                )
                for count in options.counts
            ),
            *(
                (
                    f"exception, peer {peer}",
                    "exit",
                    functools.partial(exits.measure, peer, options.repeats),
                )
                for peer in ("blocked", "working")
            ),
            *(
                (
                    f"{size} ranks on the store",
                    "scale",
                    functools.partial(scale.measure, size, tuple(options.endings)),
                )
                for size in options.ranks
            ),
        ]
        others = [step for step in others if step[1] in options.suites]
        steps: list[Step] = []
        if options.gpu_tests:
            steps.append(
                (
                    "GPU checks",
                    functools.partial(self._other, "GPU checks", "gpu_tests", _gpu_tests),
                )
            )
        for case in grid if "latency" in options.suites else ():
            name = f"{case.stack}, {case.scenario}, {case.count}, {case.contender}"
            steps.append((name, functools.partial(self._latency, name, case)))
        return steps + [(step[0], functools.partial(self._other, *step)) for step in others]

    def run(self, grid: list[cases.Case]) -> int:
        processes.preload()
        found, steps, began = self._results, self._steps(grid), time.monotonic()
        self._say(
            f"{tables.evidence(found)}; {len(steps)} cases; results go to {self._options.out}"
        )
        if self._layout.size > found["layout"]["nodes"] * found["environment"]["cores"]:
            self._warn("there are more ranks than cores, which slows every contender")
        if not self._can_plot:
            self._say('plots need matplotlib: pip install "nccl-teardown[benchmark]"')
        try:
            for number, (name, step) in enumerate(steps, 1):
                self._say(f"[{number}/{len(steps)}] {name} ...")
                outcome, elapsed = step(), time.monotonic() - began
                self._say(f"[{number}/{len(steps)}] {name}: {outcome}, after {elapsed:.0f} s")
                found["complete"] = number == len(steps)
                self._save()
        finally:  # What was measured before Ctrl-C or an error is shown.
            if self._crew.leads:
                self._save()
                self._print(_stdout())
        self._crew.leave()
        return int(self._has_failed)

    def _print(self, console: Console) -> None:
        found = self._results
        if "gpu_tests" in found:
            console.print(found["gpu_tests"]["output"])
        for table in tables.of(found):
            console.print(table)

    def _save(self) -> None:
        if not self._crew.leads:
            return
        found, folder, text = self._results, self._options.out, io.StringIO()
        found["ratios"] = ratios.of(found)
        results.write(found, folder)
        self._print(Console(file=text, width=_WIDTH, markup=False))
        (folder / "report.txt").write_text(text.getvalue(), encoding="utf-8")
        if self._can_plot:
            from . import plots

            plots.save(found, folder)


def _gpu_tests() -> dict[str, Any]:
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "-rA", "--tb=short", "tests/gpu"]
    command += ["-o", "addopts=--import-mode=importlib"]  # One at a time: they share the GPU.
    done = subprocess.run(command, capture_output=True, text=True, timeout=3600)
    return {"exit_code": done.returncode, "output": done.stdout + done.stderr}
