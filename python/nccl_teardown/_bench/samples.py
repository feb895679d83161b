"""Every sample of every rank as CSV, one to a line, for a spreadsheet or a data frame."""

from __future__ import annotations

import csv
import io
from collections import Counter
from collections.abc import Iterator
from typing import Any

from . import leaks, tables

Line = dict[str, object]
_CASE = ("stack", "scenario", "count", "ranks", "depth", "contender", "status")
COLUMNS = ("device", "suite", *_CASE, "trial", "rank", "measure", "call", "value", "unit")


def _latency(row: dict[str, Any]) -> Iterator[Line]:
    if row["status"] == "hang":
        yield {"measure": "cut off", "value": row["cut_off"], "unit": "s"}
    for number, trial in enumerate(row["trials"]):
        for rank in trial["ranks"]:
            for name, samples in rank["timers"].items():
                for call, seconds in enumerate(samples):
                    where = {"trial": number, "rank": rank["rank"], "call": call}
                    yield where | {"measure": name, "value": seconds, "unit": "s"}


def _leaks(row: dict[str, Any]) -> Iterator[Line]:
    for cycles, readings in enumerate(row["readings"]):
        for reading in readings:
            for name in leaks.RESOURCES:
                unit = "bytes" if name.endswith("_bytes") else "count"
                where = {"trial": cycles, "rank": reading["rank"]}
                yield where | {"measure": name, "value": reading[name], "unit": unit}


def _steps(row: dict[str, Any]) -> Iterator[Line]:
    """For the suites in which each trial is of one named step."""
    earlier = Counter[str]()
    for trial in row.get("trials", ()):
        line = {"contender": trial["step"], "trial": earlier[trial["step"]], "unit": "s"}
        earlier[trial["step"]] += 1
        for rank in trial["ranks"]:
            yield line | {"rank": rank["rank"], "measure": "total", "value": rank["seconds"]}
        if "torchrun_seconds" in trial:
            yield line | {"measure": "torchrun", "value": trial["torchrun_seconds"]}


def _series(results: dict[str, Any]) -> Iterator[tuple[Line, Iterator[Line]]]:
    """What the lines of one row of the results have in common, and those lines."""
    for suite, lines_of in (("latency", _latency), ("leaks", _leaks)):
        for row in results[suite]:
            yield {"suite": suite} | {name: row[name] for name in _CASE}, lines_of(row)
    yield {"suite": "recovery"}, _steps(results["recovery"])
    for row in results["release"]:
        yield {"suite": "release", "count": row["groups"]}, _steps(row)
    for row in results["exit"]:
        yield {"suite": "exit", "scenario": f"peer {row['peer']}"}, _steps(row)


def as_csv(results: dict[str, Any]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, COLUMNS, lineterminator="\n")
    writer.writeheader()
    device: Line = {"device": tables.device(results)}
    for shared, lines in _series(results):
        writer.writerows(device | shared | line for line in lines)
    return text.getvalue()
