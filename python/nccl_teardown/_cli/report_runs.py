"""Finds the runs in a folder that several jobs share. A whole run's reports are not kept."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from .._errors import one_line
from .._job.report_file import ATTEMPTS
from . import report_folder
from .report_folder import Folder, Stored

_DEEPEST = 4


class _Place(NamedTuple):
    """A folder with reports, by one of them."""

    started: float
    path: str


def _folders(
    top: Path, problem: Callable[[str], None], depth: int = 0
) -> Iterator[tuple[Path, list[str]]]:
    """Each with the names of its JSON files."""
    try:
        with os.scandir(top) as listing:
            entries = sorted((e.name, e.is_dir()) for e in listing)
    except OSError as error:
        if not depth:
            raise
        problem(f"cannot read {one_line(str(top))}: {error.strerror}")
        return
    yield top, [name for name, is_dir in entries if name.endswith(".json") and not is_dir]
    for name, is_dir in entries if depth < _DEEPEST else ():
        if is_dir:
            yield from _folders(top / name, problem, depth + 1)


class Runs:
    """Raises OSError if the folder cannot be listed. `problem` is told of each file that is left
    out, as the runs are read."""

    def __init__(self, folder: Path, problem: Callable[[str], None]) -> None:
        self._folder, self._problem, self._unlisted = folder, problem, list[str]()
        self._places: list[_Place] = []
        jobs = set[object]()
        for place, names in _folders(folder, self._unlisted.append):
            reads = (report_folder.read_files(folder, [place / name]).reports for name in names)
            one, path = (
                next((found[0] for found in reads if found), None),
                place.relative_to(folder),
            )
            if names:
                self._places.append(_Place(one.moment("started") if one else 0, str(path)))
            if one is not None and ATTEMPTS not in path.parts and len(jobs) < 2:
                is_part = place != folder and len(names) < (one.number("world_size") or 0)
                jobs.add((one.text("job"), one.number("world_size")) if is_part else place)
        # Its earlier attempts, and a folder for each of its nodes, do not count as others.
        self.are_of_one_job = len(jobs) < 2

    def read(self) -> Iterator[tuple[str, Folder]]:
        """Each with the folder of its last part. A run is given as soon as it has all its ranks, so
        the whole ones come oldest first, and the others last."""
        for text in self._unlisted:
            self._problem(text)
        parts: dict[str, tuple[str, list[Stored]]] = {}  # By job.
        for _, place in sorted(self._places):
            by_job: dict[str, list[Stored]] = defaultdict(list)
            for one in self._reports_in(self._folder / place):
                by_job[one.text("job")].append(one)
            for job, reports in by_job.items():
                runs = _split(parts.pop(job, ("", []))[1] + reports)
                yield from ((place, run) for run in runs if not run.missing)
                if left := [one for run in runs if run.missing for one in run.reports]:
                    parts[job] = place, left
        for place, reports in parts.values():
            yield from ((place, run) for run in _split(reports))

    def _reports_in(self, place: Path) -> list[Stored]:
        try:
            found = report_folder.read_files(self._folder, sorted(place.iterdir()))
        except OSError as error:  # It has been removed meanwhile.
            found = Folder(problems=[f"cannot read {one_line(str(place))}: {error.strerror}"])
        for text in found.problems:
            self._problem(text)
        return found.reports


def _split(reports: list[Stored]) -> list[Folder]:
    runs = []
    while reports:
        runs.append(run := Folder(reports))
        reports = report_folder.keep_latest_run(run)
    return runs[::-1]
