"""nccl-teardown explain: says why a job ended as it did, from the folder given to --report-dir."""

from __future__ import annotations

import argparse
import json
import signal
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from .._base.interpreter import without_gc
from .._base.ranks import named, pack
from .._diagnosis.evidence import SYMPTOM, TIMEOUT
from .._diagnosis.wording import ADVICE
from .._errors import one_line
from .._job.reports import ATTEMPTS
from .._report import Diagnosis
from . import report_folder
from .report_folder import Stored

_MOST_CLUSTERS = 12
_SYMPTOMS = {SYMPTOM: "an error over a lost peer", TIMEOUT: "a timeout"}


@dataclass(frozen=True)
class Cluster:
    ranks: list[int]
    phase: str
    stack: tuple[str, ...]


def _state(one: Stored) -> tuple[str, tuple[str, ...]]:
    if (evidence := one.evidence) is not None and not one.is_well:
        # The texts of symptoms have addresses in them, and so differ on every rank.
        told = _SYMPTOMS.get(evidence.error_is, evidence.error)
        error = f", with {told}" if evidence.error else ""
        return one_line(evidence.phase + error), tuple(map(one_line, evidence.stack[-12:]))
    if not one.has_ended:
        return "no word since its start", ()
    error = one.text("error")
    return "finished" if not error else f"ended with {one_line(error)}", ()


def clusters(reports: list[Stored], diagnosis: Diagnosis) -> list[Cluster]:
    """The culprits first, and then the smallest."""
    alike, culprits = defaultdict(list), set(diagnosis.culprits)
    for one in reports:
        alike[(one.rank in culprits, *_state(one))].append(one.rank)
    ordered = sorted(alike.items(), key=lambda item: (not item[0][0], len(item[1])))
    return [Cluster(ranks, phase, stack) for (_, phase, stack), ranks in ordered]


def _print(diagnosis: Diagnosis, found: list[Cluster]) -> None:
    print(diagnosis.summary)
    for cluster in found[:_MOST_CLUSTERS]:
        print(f"\n{named(cluster.ranks)}: {cluster.phase}", *cluster.stack, sep="\n    ")
    if rest := [rank for cluster in found[_MOST_CLUSTERS:] for rank in cluster.ranks]:
        print(f"\n{named(rest)}: in {len(found) - _MOST_CLUSTERS} other places, which --json lists")
    if advice := ADVICE.get(diagnosis.kind):
        print(f"\nWhat to try: {advice}")


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="nccl-teardown explain", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("folder", metavar="REPORT_DIR", type=Path)
    options = parser.parse_args(arguments)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Ends quietly under `head`, as other tools do.
    try:
        with without_gc():
            found = report_folder.read(options.folder)
    except OSError as error:
        parser.error(f"cannot read the folder {str(options.folder)!r}: {error.strerror}")
    if (options.folder / ATTEMPTS).is_dir():
        found.problems.append(f"earlier runs are in {one_line(str(options.folder / ATTEMPTS))}")
    for problem in found.problems:
        print(f"{parser.prog}: {problem}", file=sys.stderr)
    if not found.reports:
        parser.error(f"{str(options.folder)!r} has no usable rank-N.json from --report-dir")
    diagnosis = report_folder.diagnose(found)
    grouped = clusters(found.reports, diagnosis)
    if options.json:
        ranks = [{"ranks": pack(c.ranks), "phase": c.phase, "stack": c.stack} for c in grouped]
        more = {"ranks": ranks, "advice": ADVICE.get(diagnosis.kind), "problems": found.problems}
        print(json.dumps(diagnosis.to_dict() | more))
    else:
        _print(diagnosis, grouped)
    return 0
