"""From one rank's exception to the end of the job, under torchrun with and without the runner.

The failing rank writes down when it raised. This process waits for each rank's end, and then for
torchrun's, which comes at torchrun's next look at its ranks.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from .._base.clock import Clock
from .._cli import launch
from . import schedule
from .crew import Crew

_LIMIT = 120.0
_RANKS = 2
_SCRIPT = """
import os, sys, time
from pathlib import Path
import torch, torch.distributed as dist

rank, folder = int(os.environ["RANK"]), Path(sys.argv[1])
if torch.cuda.device_count() == 1:
    os.environ["NCCL_HOSTID"] = f"host-{rank}"
torch.cuda.set_device(rank % torch.cuda.device_count())
dist.init_process_group("nccl")
tensor = torch.empty(8, device="cuda")
dist.all_reduce(tensor)
torch.cuda.synchronize()
(folder / f"{rank}-{os.getpid()}.pid").touch()
if rank == 1:
    time.sleep(1 + float(sys.argv[3]))
    (folder / "raised").write_text(str(time.monotonic()))
    raise RuntimeError("bad batch")
while sys.argv[2] == "working":
    time.sleep(0.01)
dist.all_reduce(tensor)
torch.cuda.synchronize()
"""


def _command(folder: Path, peer: str, delay: float, *, with_runner: bool) -> list[str]:
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={_RANKS}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={launch.free_port()}"]
    if with_runner:
        command += ["-m", "nccl_teardown", "run"]
    return [*command, str(folder / "train.py"), str(folder), peer, str(delay)]


def _pids(folder: Path) -> dict[str, int]:
    """Of the ranks that have started, by rank."""
    names = (path.stem.partition("-") for path in folder.glob("*.pid"))
    return {rank: int(pid) for rank, _, pid in names}


def _ends(pids: dict[str, int]) -> dict[str, float]:
    """When each of these processes ended."""
    deadline = Clock().after(_LIMIT)
    ends = {}
    with contextlib.ExitStack() as stack:
        waiting = {}
        for name, pid in pids.items():
            descriptor = os.pidfd_open(pid)
            stack.callback(os.close, descriptor)
            waiting[descriptor] = name
        while waiting:
            ended = select.select(list(waiting), [], [], deadline.remaining())[0]
            if not ended:
                raise RuntimeError(f"the job was still there after {_LIMIT:g} s")
            for descriptor in ended:
                ends[waiting.pop(descriptor)] = time.monotonic()
    return ends


def _trial(peer: str, delay: float, *, with_runner: bool) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name, Path(name, "log").open("w") as log:
        folder = Path(name)
        (folder / "train.py").write_text(_SCRIPT)
        command = _command(folder, peer, delay, with_runner=with_runner)
        variables = os.environ | {"NCCL_SOCKET_IFNAME": "lo", "TMPDIR": name}
        agent = subprocess.Popen(command, stdout=log, stderr=log, env=variables)
        try:
            Clock().after(_LIMIT).poll(
                lambda: len(_pids(folder)) == _RANKS or agent.poll() is not None
            )
            if len(pids := _pids(folder)) == _RANKS:
                ends = _ends(pids | {"torchrun": agent.pid})
            if len(pids) < _RANKS or not (folder / "raised").exists():
                raise RuntimeError(f"the job did not start: {(folder / 'log').read_text()[-2000:]}")
            raised = float((folder / "raised").read_text())
        finally:
            agent.send_signal(signal.SIGTERM)  # It passes this on to the ranks.
            agent.wait(_LIMIT)
    return {
        "step": "ours" if with_runner else "plain",
        "torchrun_seconds": ends["torchrun"] - raised,
        "ranks": [{"rank": rank, "seconds": ends[str(rank)] - raised} for rank in range(_RANKS)],
    }


def measure(peer: str, repeats: int, allowance: float) -> dict[str, Any]:
    """`peer` is what the other rank is doing: "blocked" in a collective, or "working"."""
    trials = []
    for delay in schedule.delays(Crew(), repeats, allowance):
        trials.append(_trial(peer, delay, with_runner=False))
        trials.append(_trial(peer, delay, with_runner=True))
    row: dict[str, Any] = {"peer": peer}
    for step in ("plain", "ours"):
        own = [trial for trial in trials if trial["step"] == step]
        last_ranks = [max(rank["seconds"] for rank in trial["ranks"]) for trial in own]
        row[f"{step}_s"] = statistics.median(last_ranks)
        row[f"{step}_torchrun_s"] = statistics.median(trial["torchrun_seconds"] for trial in own)
    return row | {"trials": trials}
