"""nccl-teardown explain: says why a job ended as it did, from its folder of reports. It lists the
jobs that share one."""

from __future__ import annotations

import argparse
import contextlib
import sys
from pathlib import Path

from .._base.interpreter import without_gc
from .._errors import one_line
from .._job.report_file import ATTEMPTS
from . import fleet, presentation, report_diagnosis, report_folder
from .report_folder import Stored
from .report_runs import Runs

_MOST_PROBLEMS = 1000  # In JSON. Standard error has all.


def _state(one: Stored) -> presentation.State:
    if one.evidence is not None and not one.is_well:
        return presentation.state_of(one.evidence)
    if not one.has_ended:
        return "still running" if one.is_running else "no word since its start", ()
    error = one.text("error")
    return "finished" if not error else f"ended with {one_line(error)}", ()


def _explain(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    folder, problems = options.folder, list[str]()

    def problem(text: str) -> None:
        print(f"{parser.prog}: {text}", file=sys.stderr)
        problems.extend([text] * (len(problems) < _MOST_PROBLEMS))

    try:
        runs = Runs(folder, problem)
        if options.job is not None:
            own = (
                run for _, run in runs.read() if run.reports[0].text("job") == options.job.strip()
            )
            latest = max(own, key=lambda run: run.reports[0].moment("started"), default=None)
            if latest is None:
                parser.error(f"{str(folder)!r} has no job called {one_line(options.job)!r}")
            found = latest
        elif options.all or not runs.are_of_one_job:
            return fleet.show(runs.read(), problems, as_json=options.json)
        else:
            with without_gc():
                found = report_folder.read(folder)
            if (folder / ATTEMPTS).is_dir():
                where = one_line(str(folder / ATTEMPTS))
                found.problems.append(f"earlier runs are in {where}, and --all lists them")
    except BrokenPipeError:  # From printing the list, and so no fault of the folder.
        raise
    except OSError as error:
        parser.error(f"cannot read the folder {str(folder)!r}: {error.strerror}")
    for text in found.problems:
        problem(text)
    if not found.reports:
        parser.error(f"{str(folder)!r} has no usable rank-N.json from --report-dir")
    diagnosis = report_diagnosis.diagnose(found)
    presentation.show(
        diagnosis,
        {one.rank: _state(one) for one in found.reports},
        {one.rank: one.origin for one in found.reports},
        {host for one in found.reports for host in one.hosts_of(diagnosis.culprits)},
        as_json=options.json,
        problems=problems,
        **({"would_have": steps} if (steps := found.would_have()) else {}),
    )
    if steps and not options.json:
        print("\nWith NCCL_TEARDOWN=on we would have:", *steps, sep="\n    ")


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="nccl-teardown explain", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--all", action="store_true", help="list the runs even of one job")
    parser.add_argument("--job", metavar="NAME", help="explain the latest run of that job")
    parser.add_argument("folder", metavar="REPORT_DIR", type=Path)
    options = parser.parse_args(arguments)
    with contextlib.suppress(MemoryError):
        _explain(parser, options)
        return 0
    parser.error(f"there is not enough memory for the reports in {str(options.folder)!r}")
