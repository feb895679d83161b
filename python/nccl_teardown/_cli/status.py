"""nccl-teardown status: asks a running job whether it is making progress, and whom it waits for."""

from __future__ import annotations

import argparse
import contextlib
from pathlib import Path

from .._base import identity, timing
from .._base.ranks import named, pack
from .._diagnosis.analysis import analyse
from .._errors import one_line
from .._job import status_client
from .._job.status_client import LocalJob
from .._report import Diagnosis
from . import presentation

_NONE = (
    "no guarded job of yours is running on this machine. A job is guarded under "
    "`nccl-teardown run`, nt.guard() or nt.install(). If it is in a container, ask from inside that"
)


def _described(job: LocalJob) -> str:
    command = ""
    with contextlib.suppress(OSError):
        command = Path(f"/proc/{job.pids[0]}/cmdline").read_text(errors="replace")
    ranks = f"{len(job.pids)} rank{'s' * (len(job.pids) > 1)} here"
    return f"  --pid {job.pids[0]}   {ranks}: {one_line(command.replace(chr(0), ' '), 200)}"


def _choose(pid: int | None) -> LocalJob:
    """Raises ValueError, with what to do."""
    jobs = chosen = status_client.jobs()
    if pid is not None:
        chosen = [job for job in jobs if pid in job.pids]
        chosen = chosen or [j for j in jobs if any(pid in identity.ancestors(p) for p in j.pids)]
    if len(chosen) == 1:
        return chosen[0]
    if chosen:
        raise ValueError(
            "\n".join(["several jobs are running; choose one:", *map(_described, chosen)])
        )
    if pid is None:
        raise ValueError(_NONE)
    text = f"process {pid} is neither a guarded rank of yours nor its launcher"
    raise ValueError("\n".join([text + "; these are:" * bool(jobs), *map(_described, jobs)]))


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="nccl-teardown status", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--pid", type=int, help="a rank of the job, or its launcher")
    options = parser.parse_args(arguments)
    try:
        job = _choose(options.pid)
    except ValueError as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    evidence, absence = status_client.ask(job)
    if not evidence:
        why = "are stopped" if all(map(identity.is_stopped, job.pids)) else "did not answer"
        pids = ", ".join(map(str, job.pids[:16]))
        parser.exit(1, f"{parser.prog}: the job's ranks on this machine {why}: pid {pids}\n")
    finding = analyse(evidence, absence)
    silent = sorted(set(range(evidence[0].size)) - {one.rank for one in evidence})
    states = {one.rank: presentation.state_of(one) for one in evidence}
    states |= dict.fromkeys(silent, ("no answer", ()))
    is_still = any(max(one.waited, one.exiting_for) >= timing.STANDSTILL for one in evidence)
    presentation.show(
        finding.diagnosis,
        states,
        {**absence.origins, **{one.rank: one.origin for one in evidence}},
        as_json=options.json,
        awaited=sorted(finding.awaited),
        progress=finding.diagnosis.kind is Diagnosis.Kind.HEALTHY,
        seconds=max(one.waited for one in evidence) if is_still else 0.0,
        silent=pack(silent),
        problems=[f"no answer from {named(silent)}"] if silent else [],
    )
    return 0
