"""Reads the reports of a folder's latest run."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from .._base import identity, timing
from .._base.ranks import MAX_RANKS, named
from .._diagnosis.evidence import Evidence
from .._errors import one_line
from .._job.report_file import ATTEMPTS
from .._report import Diagnosis, Report

NAME = re.compile(r"rank-(\d{1,7})\.json", re.ASCII)
_LARGEST_FILE = 16 << 20
_DEEPEST_FOLDER = 2
_KEPT = (
    *("job", "attempt", "world_size", "started", "time", "host", "pid", "process", "ended"),
    *("error", "exit_code", "shared", "hosts", "hung_seconds", "would_have"),
)


@dataclass
class Stored:
    """What a diagnosis needs of one rank's file. The oldest files have little but `error`."""

    rank: int
    data: dict[str, Any]
    evidence: Evidence | None
    diagnosis: Diagnosis | None
    warning: Diagnosis | None  # Of a hang that had not ended when the file was written.
    worlds: frozenset[str]  # Names that all ranks of a run share.
    has_torn_down: bool
    trouble: str | None  # None if its teardown was clean.

    def text(self, key: str) -> str:
        return value if isinstance(value := self.data.get(key), str) else ""

    def number(self, key: str) -> int | None:
        return value if type(value := self.data.get(key)) is int else None

    def moment(self, key: str) -> float:
        with contextlib.suppress(ValueError, OverflowError):
            return datetime.fromisoformat(self.text(key)).timestamp()
        return 0.0

    @property
    def has_ended(self) -> bool:
        return self.data.get("ended") is not False

    @property
    def is_running(self) -> bool | None:
        """None if only its own machine can tell."""
        return identity.is_running(self.text("process").encode(errors="replace"))

    @property
    def is_well(self) -> bool:
        failed = self.text("error") or self.number("exit_code")
        return self.has_ended and self.trouble is None and not failed

    def hosts_of(self, culprits: list[int]) -> list[str]:
        """What the running job knew, if it had those culprits."""
        hosts, is_same = (
            self.data.get("hosts"),
            self.diagnosis and self.diagnosis.culprits == culprits,
        )
        return [str(host)[:100] for host in hosts] if is_same and isinstance(hosts, list) else []

    def would_have(self) -> list[str]:
        steps = self.data.get("would_have")
        return [one_line(str(step)) for step in steps[:16]] if isinstance(steps, list) else []

    @property
    def origin(self) -> str:
        return f"{self.text('host')}, pid {self.number('pid')}" if self.text("host") else ""


@dataclass
class Folder:
    """`problems` name the files that were left out, and the ranks that have none."""

    reports: list[Stored] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    missing: list[int] = field(default_factory=list)

    def would_have(self) -> list[str]:
        return list(dict.fromkeys(step for one in self.reports for step in one.would_have()))


def read_one(path: Path, rank: int) -> Stored:
    if not path.is_file() or path.stat().st_size > _LARGEST_FILE:
        raise ValueError("not a file, or too large for a report")
    data = json.loads(path.read_bytes())
    report = Report.from_dict(data)
    if report.rank != rank:
        raise ValueError(f"it is the report of rank {report.rank}")
    evidence = Evidence.from_dict(data["evidence"]) if "evidence" in data else None
    warning, worlds = data.get("hang_warning"), data.get("worlds")
    is_hung = isinstance(warning, dict) and warning.get("goes_on") is True
    return Stored(
        rank,
        {key: data[key] for key in _KEPT if key in data},
        evidence if evidence and evidence.rank == rank else None,
        report.diagnosis,
        Diagnosis.from_dict(warning) if is_hung else None,
        frozenset(map(str, worlds if isinstance(worlds, list) else ())),
        bool(report.results),
        None if report.clean else one_line(str(report).partition("\n")[2].strip()),
    )


def _files(folder: Path, depth: int = 0) -> Iterator[Path]:
    """A folder with no reports may have one for each node."""
    paths = sorted(folder.iterdir())
    has_reports = any(NAME.fullmatch(path.name) for path in paths)
    yield from paths if has_reports or not depth else ()
    for path in [] if has_reports or depth == _DEEPEST_FOLDER else paths:
        if path.is_dir() and path.name != ATTEMPTS:
            with contextlib.suppress(OSError):
                yield from _files(path, depth + 1)


def read(folder: Path) -> Folder:
    """Raises OSError if the folder cannot be listed."""
    found = read_files(folder, _files(folder))
    if found.reports and (others := keep_latest_run(found)):
        names = ", ".join(f"rank-{one.rank}.json" for one in others[:8])
        more = " and more" * (len(others) > 8)
        found.problems.insert(0, f"left out, as from another job or an earlier run: {names}{more}")
    return found


def read_files(folder: Path, paths: Iterable[Path]) -> Folder:
    """Whichever runs they are of."""
    found = Folder()
    for path in paths:
        try:
            if match := NAME.fullmatch(path.name):
                found.reports.append(read_one(path, int(match[1])))
            elif path.suffix == ".json":
                name = one_line(str(path.relative_to(folder)))
                found.problems.append(f"{name} is left out: it is not a rank-N.json")
        except (OSError, ValueError, RecursionError) as error:
            name = one_line(str(path.relative_to(folder)))
            found.problems.append(f"{name} is damaged or foreign: {one_line(str(error))}")
    return found


def _is_of_run(one: Stored, newest: Stored) -> bool:
    if any(one.data.get(key) != newest.data.get(key) for key in ("job", "world_size")):
        return False
    if one.worlds and newest.worlds:
        return not one.worlds.isdisjoint(newest.worlds)
    if one.text("host") == newest.text("host") and one.number("attempt") != newest.number(
        "attempt"
    ):
        return False  # Each node's launcher keeps a count of its own.
    # A rank that tore a world down before another had started was never in a world with it.
    is_exact = one.has_ended and one.has_torn_down and one.text("host") == newest.text("host")
    return one.moment("time") + (0 if is_exact else timing.CLOCK_SKEW) >= newest.moment("started")


def keep_latest_run(found: Folder) -> list[Stored]:
    """Returns the other runs' reports. Of two files of one process, the later counts."""
    by_time = sorted(found.reports, key=lambda one: (one.has_ended, one.text("time")))
    unique = {(one.rank, one.origin, one.text("started")): one for one in by_time}
    in_order = sorted(unique.values(), key=lambda one: (one.moment("started"), one.rank))
    candidates = [one for one in in_order if _is_of_run(one, in_order[-1])]
    newest = next((one for one in reversed(candidates) if one.worlds), in_order[-1])
    by_rank = {one.rank: one for one in candidates if not one.worlds or _is_of_run(one, newest)}
    found.reports = [by_rank[rank] for rank in sorted(by_rank)]
    size = min(newest.number("world_size") or found.reports[-1].rank + 1, MAX_RANKS)
    found.missing = sorted(set(range(size)).difference(by_rank))
    if found.missing:
        names = ", ".join(f"rank-{rank}.json" for rank in found.missing[:8])
        found.problems.append(f"no report for {named(found.missing)}: there is no usable {names}")
    others = (one for one in in_order if by_rank.get(one.rank) is not one)
    return sorted(others, key=lambda one: one.rank)
