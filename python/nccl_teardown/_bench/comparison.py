"""Two runs side by side. Their figures are matched by name, and one that a run lacks says so."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from rich.table import Table

from . import tables
from .cases import case_of
from .tables import Cells, Results


class _Figure(NamedTuple):
    text: str
    value: float | None


_MISSING = _Figure("not measured", None)


def _number(value: float) -> _Figure:
    return _Figure(f"{value:.3f}", value)


def _figures(results: Results) -> Iterator[tuple[str, _Figure]]:
    for row in results["latency"]:
        name = case_of(row).name
        yield name, _Figure(tables.outcome(row), row["median"] if row["status"] == "ok" else None)
        if "remake_seconds" in row:
            yield f"{name}: remake", _number(row["remake_seconds"])
        for timer, found in row.get("timers", {}).items():
            yield f"{name}: {timer}, mean ms", _number(1000 * found["mean"])
    for row in results["leaks"]:
        name = case_of(row).name
        yield f"{name}: cycles", _Figure(tables.outcome(row), None)
        for resource, growth in row.get("growth", {}).items():
            yield f"{name}: {resource} per cycle", _number(growth["per_cycle"])
    for name, value in tables.figures(results).items():
        yield name, _number(value)
    for row in results["scale"]:
        for ending, found in row["endings"].items():
            if "error" not in found:
                name = f"{row['ranks']} ranks, {ending}: server CPU s"
                yield name, _number(found["server_cpu_seconds"])
    for ratio in results["ratios"]:
        yield ratio["name"], _Figure(tables.ratio_text(ratio), ratio["value"])
    for target in results["targets"]:
        if target["ratio"] is not None:
            yield target["name"], _number(target["ratio"])


def _run(name: str, results: Results) -> Cells:
    found = results["environment"]
    machine = [found.get("cpu", "?"), found["cores"]]
    warnings = len(tables.warnings(results))
    return [name, found["nccl_teardown"], tables.evidence(results), *machine, warnings]


def of(first: Results, second: Results) -> Iterator[Table]:
    yield from tables.table(
        "The two runs",
        ["run", "version", "evidence", "CPU", "cores", "warnings"],
        [_run("A", first), _run("B", second)],
    )
    in_first = dict(_figures(first))
    in_second = dict(_figures(second))
    rows: list[Cells] = []
    for name in in_first | in_second:
        a = in_first.get(name, _MISSING)
        b = in_second.get(name, _MISSING)
        change = f"{b.value / a.value:.2f}" if a.value and b.value else ""
        rows.append([name, a.text, b.text, change])
    yield from tables.table(
        "Only the ratios within a run carry over between machines",
        ["figure", "A", "B", "B / A"],
        rows,
    )
