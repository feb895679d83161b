"""Times `nccl-teardown explain` on a folder of many made-up jobs, and takes its peak memory."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from nccl_teardown import Outcome, Reason, Report, Result

_GROUPS = 8


def _write_job(folder: Path, job: int, ranks: int) -> None:
    """In one job of ten, a rank has raised."""
    folder.mkdir(parents=True)
    results = [
        Result(str(n), "auto", Outcome.DESTROYED, Reason.REQUESTED, 1) for n in range(_GROUPS)
    ]
    for rank in range(ranks):
        error = "ValueError: bad batch" if (job % 10, rank) == (0, job % ranks) else None
        about = {"job": str(job), "world_size": ranks, "host": f"node-{rank // 8}", "pid": rank}
        data = Report(results, rank=rank).to_dict() | about | {"error": error}
        (folder / f"rank-{rank}.json").write_text(json.dumps(data))


def _explain(folder: Path) -> tuple[float, float]:
    """Seconds, and MiB."""
    began = time.perf_counter()
    command = [sys.executable, "-m", "nccl_teardown", "explain", str(folder)]
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise RuntimeError("explain has failed")
    return time.perf_counter() - began, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--ranks", type=int, default=64)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        for job in range(1, options.jobs + 1):
            _write_job(Path(name, "jobs", f"{job}.1"), job, options.ranks)
            if job in (options.jobs // 10, options.jobs):
                began = time.perf_counter()
                sum(len(json.loads(file.read_bytes())) for file in Path(name).rglob("*.json"))
                parsing, (seconds, peak) = time.perf_counter() - began, _explain(Path(name))
                ratio = f"{seconds / parsing:.1f} times parsing the files"
                print(f"{job} jobs: {seconds:.1f} s, {ratio}, {peak:.0f} MiB")


if __name__ == "__main__":
    main()
