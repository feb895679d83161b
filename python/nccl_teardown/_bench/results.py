"""Result files: writing one whole, and opening one from any released version.

An older file is brought up to the current schema as it is read, so nothing else has to know about
it. Schema 1 has the slowest rank's times only, and its earliest files lack several suites.
"""

from __future__ import annotations

import itertools
import json
import os
from pathlib import Path
from typing import Any

from .._errors import describe
from . import comparison, tables

SCHEMA_VERSION = 2
REPORT = "report.json"
SAMPLES = "samples.csv"
_LARGEST = 1 << 30
# What the tables raise when a file's content has the wrong shape.
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)


def empty() -> dict[str, Any]:
    """The results of a run that has measured nothing yet, without its machine."""
    return {
        "schema_version": SCHEMA_VERSION,
        "layout": {"ranks": 2},
        "complete": False,
        "warnings": [],
        "latency": [],
        "leaks": [],
        "overhead": {},
        "exit": [],
        "recovery": {},
        "release": [],
        "scale": [],
        "ratios": [],
        "targets": [],
    }


def replace(path: Path, text: str) -> None:
    """Writes a file so that nobody sees half of it."""
    partial = path.with_name(f"{path.name}.part")
    partial.write_text(text, encoding="utf-8")
    os.replace(partial, path)


def make_folder(folder: Path) -> None:
    """An earlier run's report and samples get a number, since they may have taken hours."""
    folder.mkdir(parents=True, exist_ok=True)
    number = next(n for n in itertools.count(1) if not (folder / f"report-{n}.json").exists())
    if (folder / REPORT).exists():
        for path in (folder / REPORT, folder / SAMPLES):
            if path.exists():
                path.rename(path.with_stem(f"{path.stem}-{number}"))


def _from_schema_1(stored: dict[str, Any]) -> dict[str, Any]:
    results = empty()
    results["complete"] = True
    results.update(stored, schema_version=SCHEMA_VERSION)
    for row in results["latency"]:
        ranks = 1 if row["scenario"] == "stalled" else results["layout"]["ranks"]
        row.update(size=None, depth=0, ranks=ranks, timers={})
    for row in results["scale"]:
        if "endings" not in row:
            row["endings"] = {"unguarded": dict(row)}
    for ratio in results["ratios"]:
        ratio.setdefault("rival_hangs", ratio.get("met"))
    return results


def read(path: Path) -> dict[str, Any]:
    """`path` is the file or its folder. Raises ValueError, naming it."""
    path = path / REPORT if path.is_dir() else path
    try:
        with path.open("rb") as file:
            results: dict[str, Any] = json.loads(file.read(_LARGEST))
        version = results["schema_version"]
        if version == 1:
            results = _from_schema_1(results)
        elif version != SCHEMA_VERSION:
            raise ValueError(
                f"its schema_version is {version!r}, and this version reads 1 to {SCHEMA_VERSION}"
            )
        list(tables.of(results))  # So that damage shows here, where the file can be named.
        list(comparison.of(results, results))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except _DAMAGE as error:
        raise ValueError(f"{path} is not a benchmark's report: {describe(error)}") from None
    return results
