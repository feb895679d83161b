"""nccl-teardown explain: says why a job ended as it did, from the folder given to --report-dir."""

from __future__ import annotations

import argparse
import contextlib
import signal
import sys
from pathlib import Path

from .._base.interpreter import without_gc
from .._errors import one_line
from .._job.reports import ATTEMPTS
from . import presentation, report_diagnosis, report_folder
from .report_folder import Stored


def _state(one: Stored) -> presentation.State:
    if one.evidence is not None and not one.is_well:
        return presentation.state_of(one.evidence)
    if not one.has_ended:
        return "still running" if one.is_running else "no word since its start", ()
    error = one.text("error")
    return "finished" if not error else f"ended with {one_line(error)}", ()


def _explain(parser: argparse.ArgumentParser, folder: Path, *, as_json: bool) -> None:
    try:
        with without_gc():
            found = report_folder.read(folder)
    except OSError as error:
        parser.error(f"cannot read the folder {str(folder)!r}: {error.strerror}")
    if (folder / ATTEMPTS).is_dir():
        found.problems.append(f"earlier runs are in {one_line(str(folder / ATTEMPTS))}")
    for problem in found.problems:
        print(f"{parser.prog}: {problem}", file=sys.stderr)
    if not found.reports:
        parser.error(f"{str(folder)!r} has no usable rank-N.json from --report-dir")
    diagnosis = report_diagnosis.diagnose(found)
    presentation.show(
        diagnosis,
        {one.rank: _state(one) for one in found.reports},
        {one.rank: one.origin for one in found.reports},
        {host for one in found.reports for host in one.hosts_of(diagnosis.culprits)},
        as_json=as_json,
        problems=found.problems,
    )


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="nccl-teardown explain", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("folder", metavar="REPORT_DIR", type=Path)
    options = parser.parse_args(arguments)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Ends quietly under `head`, as other tools do.
    with contextlib.suppress(MemoryError):
        _explain(parser, options.folder, as_json=options.json)
        return 0
    parser.error(f"there is not enough memory for the reports in {str(options.folder)!r}")
