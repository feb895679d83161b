"""Result files: writing one whole, and opening one from any released version."""

from __future__ import annotations

import itertools
import json
import os
from pathlib import Path
from typing import Any

from .._errors import describe
from . import tables

SCHEMA_VERSION = 1
_LARGEST = 256 << 20


def write(results: dict[str, Any], folder: Path) -> None:
    partial = folder / "report.json.part"
    partial.write_text(json.dumps(results, indent=1) + "\n")
    os.replace(partial, folder / "report.json")


def keep_earlier(folder: Path) -> None:
    """Renames the report that is there, since it may have taken hours."""
    if (report := folder / "report.json").exists():
        names = (folder / f"report-{number}.json" for number in itertools.count(1))
        report.rename(next(name for name in names if not name.exists()))


def read(path: Path) -> dict[str, Any]:
    """`path` is the file or its folder. Raises ValueError, naming it."""
    path = path / "report.json" if path.is_dir() else path
    try:
        with path.open("rb") as file:
            results: dict[str, Any] = json.loads(file.read(_LARGEST))
        if (version := results["schema_version"]) != SCHEMA_VERSION:
            raise ValueError(f"its schema_version is {version!r}, and this version reads 1")
        list(tables.of(results))  # So that damage shows here, where the file can be named.
        list(tables.compared(results, results))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        ArithmeticError,
        RecursionError,
    ) as error:
        raise ValueError(f"{path} is not a benchmark's report: {describe(error)}") from None
    return results
