"""How `explain` lists many runs, and sums them up. Each is printed as soon as it has been read."""

from __future__ import annotations

import json
import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any

from .._base import timing
from .._diagnosis.wording import host_of
from .._errors import one_line
from .._report import DiagnosisKind as Kind
from . import report_diagnosis
from .report_folder import Folder, Stored

_MOST_HOSTS = 10


def _hung_seconds(one: Stored, has_failed: bool) -> float:
    """At least so long: a rank that is killed cannot add the time since it last wrote."""
    noted = one.data.get("hung_seconds")
    times = [noted] if isinstance(noted, int | float) else []
    if has_failed and one.evidence is not None:
        operations = (op for group in one.evidence.groups for op in group.operations)
        times += [one.evidence.waited, *(op.age for op in operations if op.timed_out)]
    return max((time for time in times if timing.STANDSTILL <= time < timing.FOREVER), default=0.0)


def _outcome(run: Folder, kind: Kind) -> str:
    if kind is Kind.HEALTHY:
        return "succeeded"
    if any(not one.has_ended and one.is_running for one in run.reports):
        return "running"
    has_failed = any((one.has_ended and not one.is_well) or one.evidence for one in run.reports)
    return "failed" if has_failed else "no word"


def row_of(folder: str, run: Folder) -> dict[str, Any]:
    diagnosis, first = report_diagnosis.diagnose(run), run.reports[0]
    outcome, size = _outcome(run, diagnosis.kind), len(run.reports) + len(run.missing)
    culprits = set(diagnosis.culprits)
    hosts = {host_of(one.origin) for one in run.reports if one.rank in culprits}
    hosts.update(one_line(host) for one in run.reports for host in one.hosts_of(diagnosis.culprits))
    hung = max(_hung_seconds(one, outcome == "failed") for one in run.reports)
    return {
        "job": first.text("job") or None,
        "attempt": first.number("attempt") or 0,
        "started": first.text("started") or None,
        "folder": folder,
        "world_size": size,
        "outcome": outcome,
        **diagnosis.to_dict(),
        "hosts": sorted(hosts - {""}),
        "gpu_seconds_in_hangs": round(hung * size, 1),
        "would_have": run.would_have(),
        "problems": run.problems,
    }


def _count(number: int, what: str) -> str:
    return f"{number} {what}" + "s" * (number != 1)


class _Totals:
    def __init__(self) -> None:
        self.outcomes, self.kinds, self.hosts = Counter[str](), Counter[str](), Counter[str]()
        self.gpu_seconds = 0.0

    def add(self, row: dict[str, Any]) -> None:
        self.outcomes[row["outcome"]] += 1
        self.kinds[row["kind"]] += 1
        self.hosts.update(row["hosts"])
        self.gpu_seconds += row["gpu_seconds_in_hangs"]

    def to_dict(self) -> dict[str, Any]:
        return {
            "runs": self.outcomes.total(),
            "outcomes": dict(self.outcomes.most_common()),
            "kinds": dict(self.kinds.most_common()),
            "culprit_hosts": dict(self.hosts.most_common(_MOST_HOSTS)),
            "gpu_seconds_in_hangs": round(self.gpu_seconds, 1),
        }

    def __str__(self) -> str:
        def counted(counts: Counter[str], most: int | None = None) -> str:
            return ", ".join(f"{name} {n}" for name, n in counts.most_common(most)) or "none"

        seconds = self.gpu_seconds
        time = f"{seconds:.0f} s" if seconds < 3600 else f"{seconds / 3600:,.1f} hours"
        return (
            f"{_count(self.outcomes.total(), 'run')}: {counted(self.outcomes)}\n"
            f"kinds: {counted(self.kinds)}\n"
            f"hosts that were culprits most often: {counted(self.hosts, _MOST_HOSTS)}\n"
            f"GPU time in hangs: {time}"
        )


def _line(row: dict[str, Any]) -> str:
    started, name = (
        one_line((row["started"] or "?")[:19]),
        one_line(row["job"] or row["folder"], 60),
    )
    attempt = f" (attempt {row['attempt']})" if row["attempt"] else ""
    head = f"{started}  {name}{attempt}  {_count(row['world_size'], 'rank')}  {row['outcome']}"
    return head if row["kind"] == Kind.HEALTHY else f"{head}, {row['kind']}: {row['summary']}"


def show(runs: Iterable[tuple[str, Folder]], problems: list[str], *, as_json: bool) -> None:
    """`problems` is complete once the runs have been read."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    totals, last = _Totals(), dict[str, Any]()
    print('{"jobs": [' * as_json, end="")
    for number, run in enumerate(runs):
        totals.add(row := row_of(*run))
        last = row if (row["started"] or "") >= (last.get("started") or "") else last
        print("," * bool(number) + json.dumps(row) if as_json else _line(row))
    latest = {key: last[key] for key in ("kind", "culprits", "summary", "hosts") if last}
    rest = json.dumps({"totals": totals.to_dict(), "problems": problems} | latest)
    print(f"], {rest[1:]}" if as_json else f"\n{totals}\n\n--job NAME explains one job.")
