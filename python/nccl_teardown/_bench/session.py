"""One run of the benchmark: it takes a plan's steps in turn, shows progress, and keeps the files.

The files are written again after every step, so a run that is cut short loses only that step.
"""

from __future__ import annotations

import importlib.util
import io
import json
import platform
import signal
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from . import machine, processes, results, samples, tables
from .crew import Crew
from .layout import Layout
from .tables import Results, Row

_WIDTH = 160


@dataclass(frozen=True)
class Step:
    """One measurement. What it finds goes into `section` of the results."""

    name: str
    section: str
    measure: Callable[[], Row]
    has_failed: Callable[[Row], bool] = lambda _: False
    in_words: Callable[[Row], str] = lambda _: "done"


@dataclass(frozen=True)
class Plan:
    steps: list[Step]
    # The sections that are computed from the others, and how.
    derived: dict[str, Callable[[Results], Any]]
    notes: list[str] = field(default_factory=list)  # Said before the first step.
    has_no_device: bool = False


def _stdout() -> Console:
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    return Console(width=None if sys.stdout.isatty() else _WIDTH, markup=False)


def show(shown: Iterable[Table]) -> None:
    console = _stdout()
    for table in shown:
        console.print(table)


class Session:
    """Every process of the crew has one, and takes the same steps. Only the leader writes."""

    def __init__(
        self, plan: Plan, crew: Crew, layout: Layout, folder: Path, arguments: list[str]
    ) -> None:
        self._plan = plan
        self._crew = crew
        self._folder = folder
        self._has_failed = False
        self._can_plot = importlib.util.find_spec("matplotlib") is not None
        nodes = crew.combine(platform.node(), lambda hosts: len(set(hosts)))
        self._results = results.empty()
        self._results |= {
            "environment": machine.describe(),
            "has_no_device": plan.has_no_device,
            "layout": {"ranks": layout.size, "nodes": nodes, **vars(layout)},
            "arguments": arguments,
        }

    def run(self) -> int:
        """Returns the exit code."""
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # To tidy up.
        processes.preload()
        self._introduce()
        try:
            self._take_steps()
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
        finally:  # What was measured before Ctrl-C or an error is shown.
            if self._crew.leads:
                self._save()
                self._print(_stdout())
        self._crew.leave()
        return int(self._has_failed)

    def _say(self, text: str) -> None:
        if self._crew.leads:
            print(text, file=sys.stderr, flush=True)

    def _warn(self, text: str) -> None:
        self._results["warnings"].append(text)
        self._say(f"warning: {text}")

    def _introduce(self) -> None:
        found = self._results
        cases = len(self._plan.steps)
        self._say(f"{tables.evidence(found)}; {cases} cases; results go to {self._folder}")
        for note in self._plan.notes:
            self._say(note)
        if found["layout"]["ranks"] > found["layout"]["nodes"] * found["environment"]["cores"]:
            self._warn("there are more ranks than cores, which slows every contender")
        if not self._can_plot:
            self._say('plots need matplotlib: pip install "nccl-teardown[benchmark]"')

    def _take_steps(self) -> None:
        steps = self._plan.steps
        began = time.monotonic()
        for number, step in enumerate(steps, 1):
            label = f"[{number}/{len(steps)}] {step.name}"
            self._say(f"{label} ...")
            outcome = self._take(step)
            self._say(f"{label}: {outcome}, after {time.monotonic() - began:.0f} s")
            self._results["complete"] = number == len(steps)
            if self._crew.leads and number < len(steps):
                self._save()

    def _take(self, step: Step) -> str:
        """Returns its result in a few words."""
        load = machine.load_of(self._crew)
        try:
            found = step.measure()
        except (RuntimeError, TimeoutError) as error:
            self._has_failed = True
            self._warn(f"{step.name} could not be measured: {error}")
            return "error"
        if isinstance(self._results.get(step.section), list):
            self._results[step.section].append(found)
        else:
            self._results[step.section] = found
        self._has_failed |= step.has_failed(found)
        load = found.get("load", load)  # A step that looks before each trial knows better.
        if load > machine.SPOILING_SHARE:
            self._warn(f"other work kept {load:.0%} of the cores busy, which spoils {step.name}")
        return step.in_words(found)

    def _print(self, console: Console) -> None:
        if "gpu_tests" in self._results:
            console.print(self._results["gpu_tests"]["output"])
        for table in tables.of(self._results):
            console.print(table)

    def _save(self) -> None:
        found = self._results
        for section, derive in self._plan.derived.items():
            found[section] = derive(found)
        results.replace(self._folder / results.REPORT, json.dumps(found, indent=1) + "\n")
        results.replace(self._folder / results.SAMPLES, samples.as_csv(found))
        text = io.StringIO()
        self._print(Console(file=text, width=_WIDTH, markup=False))
        results.replace(self._folder / "report.txt", text.getvalue())
        if self._can_plot:
            from . import plots

            plots.save(found, self._folder)
