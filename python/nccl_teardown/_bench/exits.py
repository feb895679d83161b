"""From one rank's exception to the end of the last rank, under torchrun with and without the
runner."""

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

from .._base.clock import Clock
from .._cli import launch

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
    time.sleep(1)
    (folder / "raised").write_text(str(time.monotonic()))
    raise RuntimeError("bad batch")
while sys.argv[2] == "working":
    time.sleep(0.01)
dist.all_reduce(tensor)
torch.cuda.synchronize()
"""


def _trial(peer: str, *, with_runner: bool) -> float:
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        (folder / "train.py").write_text(_SCRIPT)
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={_RANKS}"]
        command += ["--master-addr=127.0.0.1", f"--master-port={launch.free_port()}"]
        command += ["-m", "nccl_teardown", "run"] * with_runner + [f"{name}/train.py", name, peer]
        log = stack.enter_context((folder / "log").open("w"))
        variables = os.environ | {"NCCL_SOCKET_IFNAME": "lo", "TMPDIR": name}
        agent = subprocess.Popen(command, stdout=log, stderr=log, env=variables)
        try:
            deadline = Clock().after(_LIMIT)
            deadline.poll(
                lambda: len([*folder.glob("*.pid")]) == _RANKS or agent.poll() is not None
            )
            if len(pids := [*folder.glob("*.pid")]) < _RANKS:
                raise RuntimeError(f"the job did not start: {(folder / 'log').read_text()[-2000:]}")
            ends = [os.pidfd_open(int(path.stem.partition("-")[2])) for path in pids]
            for end in ends:
                stack.callback(os.close, end)
            for end in ends:
                if not select.select([end], [], [], deadline.remaining())[0]:
                    raise RuntimeError(f"a rank was still there after {_LIMIT:g} s")
            return time.monotonic() - float((folder / "raised").read_text())
        finally:
            agent.send_signal(signal.SIGTERM)  # It passes this on to the ranks.
            agent.wait(_LIMIT)


def measure(peer: str, repeats: int) -> dict[str, object]:
    """`peer` is what the other rank is doing: "blocked" in a collective, or "working"."""
    trials = [
        (_trial(peer, with_runner=False), _trial(peer, with_runner=True)) for _ in range(repeats)
    ]
    plain, ours = map(statistics.median, zip(*trials, strict=True))
    return {"peer": peer, "plain_s": plain, "ours_s": ours, "trials": trials}
