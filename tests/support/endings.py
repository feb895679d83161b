"""Five ways for a job to end, for trying launchers and trainers. A rank calls `happen`, and the
test calls `run` and `check`."""

import concurrent.futures
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import nccl_teardown as nt
from nccl_teardown._cli.launch import free_port

from .launcher import child_environment, root_cause

ALL = ("success", "exception", "exit", "hang", "preempt")
CODES = {"success": 0, "exception": 1, "exit": 7, "hang": 1}
DIAGNOSES = {
    "exception": r"rank 1 \(.*\) raised ValueError: bad batch",
    "exit": r"rank 1 \(.*\) exited with 7",
    "hang": r"rank 1 \(.*\) never (joined|answered) .* in next_batch",
}
CULPRIT, PARTS = 1, 10


def folder():
    return Path(os.environ["ENDING_FOLDER"])


def group_timeout():
    """Short where a test waits for it."""
    return timedelta(seconds=12 if os.environ["ENDING"] == "hang" else 300)


def write_slowly():
    with open(folder() / "checkpoint", "w", buffering=1) as file:
        for part in range(PARTS):
            file.write(f"{part}\n")
            time.sleep(float(os.environ.get("SAVE_SECONDS", 3)) / PARTS)


def start_save():
    """A tracked save, on a thread that Python would not wait for."""
    future = nt.track(concurrent.futures.Future())
    threading.Thread(target=lambda: future.set_result(write_slowly()), daemon=True).start()


def next_batch():
    time.sleep(200)


def happen(rank):
    """Ends the job as ENDING says, once the save has begun."""
    ending = os.environ["ENDING"]
    (folder() / f"{rank}.pid").write_text(str(os.getpid()))
    if rank != CULPRIT:
        return
    deadline = time.monotonic() + 60
    while not (folder() / "checkpoint").exists():
        assert time.monotonic() < deadline, "no save has begun"
        time.sleep(0.01)
    (folder() / "ready").touch()
    if ending == "exception":
        raise ValueError("bad" + " batch")
    if ending == "exit":
        sys.exit(7)
    if ending == "hang":
        next_batch()


def steps():
    """A job that is to be preempted goes on until it is."""
    return 2000 if os.environ["ENDING"] == "preempt" else 4


def train():
    """A whole job on Gloo. Rank 0 is saving when the ending comes."""
    import torch
    import torch.distributed as dist

    if not dist.is_initialized():
        dist.init_process_group("gloo", timeout=group_timeout())
    for step in range(steps()):
        if step == 2:
            start_save() if dist.get_rank() == 0 else None
            happen(dist.get_rank())
        dist.all_reduce(torch.ones(4))
        time.sleep(0.05)


@dataclass
class Ended:
    folder: Path
    ending: str
    code: int
    output: str

    def __repr__(self):
        return f"code {self.code}\n{self.output[-8000:]}"

    @property
    def is_saved(self):
        file = self.folder / "checkpoint"
        return file.exists() and file.read_text().split() == list(map(str, range(PARTS)))

    def explained(self):
        command = [sys.executable, "-m", "nccl_teardown", "explain", "--json", "reports"]
        found = subprocess.run(command, cwd=self.folder, capture_output=True, timeout=60)
        assert found.returncode == 0, found.stderr
        return json.loads(found.stdout)

    def check(self, *, reports=True):
        """What holds under every launcher."""
        assert self.is_saved, self
        assert (self.code == 0) == (self.ending == "success"), self
        found = [ending for ending, text in DIAGNOSES.items() if re.search(text, self.output)]
        assert found == [self.ending] * (self.ending in DIAGNOSES), self
        if reports:
            blamed = [] if self.ending in ("success", "preempt") else [CULPRIT]
            assert self.explained()["culprits"] == blamed, self
        return self

    def check_root_cause(self):
        """What torchrun's summary says. It ends a hung rank by a signal."""
        if self.ending not in ("success", "preempt"):
            rank, code, text = root_cause(self.output)
            assert rank == CULPRIT and code in (
                CODES[self.ending],
                -signal.SIGTERM * (self.ending == "hang"),
            ), self
            assert f"Diagnosis: rank {CULPRIT} " in text, self


def torchrun(ranks=2):
    place = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", *place, f"--nproc-per-node={ranks}"]


def _is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def run(command, folder, ending, *, env=None, simulated=False, preempt=None, limit=150):
    """`preempt(process)` takes the place of a SIGTERM to the launcher. No rank may be left."""
    variables = child_environment(simulated=simulated) | {
        "ENDING": ending,
        "ENDING_FOLDER": str(folder),
        "NCCL_TEARDOWN_REPORT_DIR": str(folder / "reports"),
        "GLOO_SOCKET_IFNAME": "lo",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    deadline, log = time.monotonic() + limit, folder / "output"

    def until(condition):
        while not condition():
            assert time.monotonic() < deadline, f"hung:\n{log.read_text(errors='replace')[-8000:]}"
            time.sleep(0.02)

    def ranks():
        return [pid for file in folder.glob("*.pid") if _is_running(pid := int(file.read_text()))]

    with open(log, "w") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            env=variables | (env or {}),
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        until(lambda: process.poll() is not None or (folder / "ready").exists())
        if ending == "preempt" and process.poll() is None:
            (preempt or subprocess.Popen.terminate)(process)
        until(lambda: process.poll() is not None)
        deadline = time.monotonic() + 30  # A launcher that is signalled may leave first.
        until(lambda: not ranks())
    finally:
        process.terminate()  # torchrun passes this on to ranks that have yet to give their pid.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(35)
        for kill, pid in [(os.killpg, process.pid), *((os.kill, pid) for pid in ranks())]:
            with contextlib.suppress(ProcessLookupError):
                kill(pid, signal.SIGKILL)
        process.wait(30)
    return Ended(folder, ending, process.returncode, log.read_text(errors="replace"))
