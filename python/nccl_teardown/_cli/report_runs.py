"""Finds the runs in a folder that several jobs share. Only one run's reports are held at a time."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from .._errors import one_line
from .._job.report_file import ATTEMPTS
from . import report_folder
from .report_folder import NAME, Folder, Stored

_DEEPEST = 4


@dataclass(slots=True)
class _Group:
    """The folders, and the files of the top one, that may hold parts of one run."""

    started: float = 0.0
    job: str = ""
    places: list[str] = field(default_factory=list)
    is_attempt: bool = True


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
        self._groups: dict[object, _Group] = defaultdict(_Group)
        for place, names in _folders(folder, self._unlisted.append):
            if place != folder:
                self._add(place, [place / name for name in names])
        # Files in the top folder can be of any job. One job's need not be read twice.
        self._top = [path for path in folder.iterdir() if path.suffix == ".json"]
        self._has_top = any(NAME.fullmatch(path.name) for path in self._top)

    def _add(self, place: Path, files: list[Path]) -> None:
        firsts = (report_folder.read_files(self._folder, [path]).reports for path in files)
        if not files:
            return
        one, relative = (
            next((found[0] for found in firsts if found), None),
            place.relative_to(self._folder),
        )
        group = self._groups[place if one is None else _key(one, relative, len(files))]
        group.places.append(str(relative))
        if one is not None:
            group.started, group.job = max(group.started, one.moment("started")), one.text("job")
            group.is_attempt &= ATTEMPTS in relative.parts

    @property
    def are_of_one_job(self) -> bool:
        """Its earlier attempts, and a folder for each of its nodes, do not count as others."""
        return self._has_top + sum(not group.is_attempt for group in self._groups.values()) <= 1

    def read(self, job: str | None = None) -> Iterator[tuple[str, Folder]]:
        """Oldest first, each with the first of its folders."""
        for path in self._top:
            self._add(path, [path])
        for text in self._unlisted:
            self._problem(text)
        for group in sorted(self._groups.values(), key=lambda group: group.started):
            if job is None or group.job == job:
                yield from self._runs_in(group)

    def _runs_in(self, group: _Group) -> Iterator[tuple[str, Folder]]:
        places = [self._folder / place for place in group.places]
        files = (
            f for place in places for f in (sorted(place.iterdir()) if place.is_dir() else [place])
        )
        found, runs = report_folder.read_files(self._folder, files), []
        for text in found.problems:
            self._problem(text)
        reports = found.reports
        while reports:
            runs.append(run := Folder(reports))
            reports = report_folder.keep_latest_run(run)
        where = group.places[0] if places[0].is_dir() else "."
        yield from ((where, run) for run in reversed(runs))


def _key(one: Stored, place: Path, files: int) -> object:
    """The same for all parts of a run. A folder that has all its ranks needs no other."""
    size = one.number("world_size")
    if size is not None and files >= size:
        return place
    is_attempt = ATTEMPTS in place.parts and place.name
    world = "" if one.text("job") else min(one.worlds, default="")
    return one.text("job"), one.number("attempt"), size, world, is_attempt
