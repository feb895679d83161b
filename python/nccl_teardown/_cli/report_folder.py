"""Reads a folder of reports, and finds what they say together."""

from __future__ import annotations

import contextlib
import json
import re
from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from .._base.ranks import MAX_RANKS, named
from .._diagnosis.analysis import Absence, analyse, of_error
from .._diagnosis.errors import reads_as_cause
from .._diagnosis.evidence import Evidence
from .._errors import one_line
from .._report import Diagnosis, Report
from .._report import DiagnosisKind as Kind

_NAME = re.compile(r"rank-(\d{1,7})\.json", re.ASCII)
_LARGEST_FILE = 16 << 20


@dataclass
class Stored:
    """One rank's file. Those from before diagnoses have only `report` and `error`."""

    rank: int
    report: Report
    data: dict[str, Any]
    evidence: Evidence | None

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
    def is_well(self) -> bool:
        failed = self.text("error") or self.number("exit_code")
        return self.has_ended and self.report.clean and not failed

    @property
    def origin(self) -> str:
        return f"{self.text('host')}, pid {self.number('pid')}" if self.text("host") else ""


@dataclass
class Folder:
    """`problems` name the files that were left out, and the ranks that have none."""

    reports: list[Stored] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    missing: list[int] = field(default_factory=list)


def _read_one(path: Path, rank: int) -> Stored:
    if not path.is_file() or path.stat().st_size > _LARGEST_FILE:
        raise ValueError("not a file, or too large for a report")
    data = json.loads(path.read_bytes())
    report = Report.from_dict(data)
    if report.rank != rank:
        raise ValueError(f"it is the report of rank {report.rank}")
    evidence = Evidence.from_dict(data["evidence"]) if "evidence" in data else None
    return Stored(rank, report, data, evidence if evidence and evidence.rank == rank else None)


def read(folder: Path) -> Folder:
    """Raises OSError if the folder cannot be listed."""
    found = Folder()
    for path in sorted(folder.iterdir()):
        if match := _NAME.fullmatch(path.name):
            try:
                found.reports.append(_read_one(path, int(match[1])))
            except (OSError, ValueError, RecursionError) as error:
                found.problems.append(f"{path.name} is damaged or foreign: {one_line(str(error))}")
        elif path.suffix == ".json":
            found.problems.append(f"{one_line(path.name)} is left out: it is not a rank-N.json")
    if found.reports:
        _leave_other_runs_out(found)
    return found


def _leave_other_runs_out(found: Folder) -> None:
    newest = max(found.reports, key=lambda one: one.moment("started"))

    def is_of_this_run(one: Stored) -> bool:
        # A rank that tore a world down before another had started was never in a world with it.
        is_over = one.has_ended and bool(one.report.results)
        is_earlier = is_over and one.moment("time") < newest.moment("started")
        return not is_earlier and all(
            one.data.get(k) == newest.data.get(k) for k in ("job", "world_size")
        )

    if others := [one for one in found.reports if not is_of_this_run(one)]:
        names = ", ".join(f"rank-{one.rank}.json" for one in others[:8]) + " and more" * (
            len(others) > 8
        )
        found.problems.append(f"left out, as from another job or an earlier run: {names}")
    found.reports = sorted(filter(is_of_this_run, found.reports), key=lambda one: one.rank)
    size = min(newest.number("world_size") or found.reports[-1].rank + 1, MAX_RANKS)
    found.missing = sorted(set(range(size)) - {one.rank for one in found.reports})
    if found.missing:
        names = ", ".join(f"rank-{rank}.json" for rank in found.missing[:8])
        found.problems.append(f"no report for {named(found.missing)}: there is no usable {names}")


def diagnose(found: Folder) -> Diagnosis:
    reports = found.reports
    if all(one.is_well for one in reports) and not found.missing:
        return Diagnosis(Kind.HEALTHY, [], f"{named(one.rank for one in reports)} ended well.")
    # What the ranks agreed on was taken at one moment, which the files' evidence need not be.
    shared = [one.report.diagnosis for one in reports if one.data.get("shared") is True]
    votes = Counter((d.kind, tuple(d.culprits), d.summary) for d in shared if d is not None)
    agreed = [Diagnosis(kind, list(who), text) for (kind, who, text), _ in votes.most_common()]
    if blaming := [diagnosis for diagnosis in agreed if diagnosis.culprits]:
        return blaming[0]
    again = _from_files(found)
    return (
        agreed[0] if agreed and agreed[0].kind is not Kind.UNKNOWN and not again.culprits else again
    )


def _from_files(found: Folder) -> Diagnosis:
    reports = found.reports
    unfinished = [one.rank for one in reports if not one.has_ended and one.evidence is None]
    # With no evidence, as before the world began or in an older file, there is only the error.
    raised = [one for one in reports if one.evidence is None and reads_as_cause(one.text("error"))]
    told = Counter(
        int(match[1])
        for one in reports
        if (match := re.match(r"PeerFailedError: rank (\d{1,7}) failed", one.text("error")))
    )
    if raised:
        first = min(raised, key=lambda one: (-told[one.rank], one.moment("time")))
        return of_error(first.rank, first.origin, first.text("error"))
    evidence = [one.evidence for one in reports if one.evidence is not None and not one.is_well]
    evidence = [one for one in evidence if one.size == evidence[0].size]
    if evidence:
        origins = {one.rank: one.origin for one in reports}
        # Once the others have gone, a rank that has said nothing since its start has been lost.
        is_over = all(one.has_ended for one in reports if one.evidence is not None)
        lost = unfinished if is_over and len(unfinished) == 1 else []
        if lost != [0] and any(one.lost_store for one in evidence):  # It could not be asked.
            lost = []
        absence = Absence(
            origins=origins, were_asked=bool(lost) and not found.missing, unended=lost
        )
        return analyse(evidence, absence).diagnosis
    troubled = [one for one in reports if one.has_ended and not one.is_well]
    sentences = ["the cause is unknown."]
    if unfinished:
        sentences.append(
            f"No word from {named(unfinished)} after the start: killed, or still running."
        )
    if troubled:
        what = troubled[0].text("error") or str(troubled[0].report).partition("\n")[2].strip()
        sentences.append(f"Rank {troubled[0].rank} had: {one_line(what)}.")
    if found.missing:
        sentences.append(f"There is no report for {named(found.missing)}.")
    own = next((one.report.diagnosis for one in troubled if one.report.diagnosis), None)
    return own or Diagnosis(Kind.UNKNOWN, [], " ".join(sentences))
