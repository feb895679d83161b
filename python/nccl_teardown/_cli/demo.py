"""nccl-teardown demo: two ranks poll a process group and a raw communicator, then free both in
one call."""

from __future__ import annotations

import argparse
import contextlib
import logging
import os
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

from .._base import library as libraries
from .._base.clock import Clock
from .._calls import destroy_process_group, status, teardown
from .._communicators.communicator import Communicator
from .._report import Outcome, Report, logger
from . import launch
from .workload import Rank

_LIMIT = 120.0
_STUCK_SECONDS = 0.5
_TRANSCRIPT = "transcript"


class _Pair:
    """A raw communicator and torch's world, each of which has finished one all-reduce.

    `group` is None if this build of torch has no NCCL backend.
    """

    def __init__(self, rank: Rank) -> None:
        import torch
        import torch.distributed as dist

        self._rank = rank
        self.comm: Communicator = rank.connect("comm")
        self.group: Any = None
        if dist.is_nccl_available():
            self.group = _init_world(rank)
            self._tensor = torch.empty(8, device="cuda")
            dist.all_reduce(self._tensor)
            torch.cuda.synchronize()
        rank.meet()

    def all_reduce(self) -> None:
        """Only enqueues one on each."""
        import torch.distributed as dist

        if self.group is not None:
            dist.all_reduce(self._tensor, async_op=True)
        self._rank.all_reduce(self.comm)

    def poll(self) -> None:
        if self.group is not None:
            print(f"  nt.status(group)         {status(self.group)}")
        print(f"  nt.status(comm, stream)  {status(self.comm, self._rank.streams[self.comm])}")

    def free(self) -> Report:
        if self.group is None:
            print("  nt.teardown([comm], timeout=10, grace=1)")
            return teardown([self.comm], timeout=10, grace=1)
        print("  nt.teardown([group, comm], timeout=10, grace=1)")
        return teardown([self.group, self.comm], timeout=10, grace=1)


def _init_world(rank: Rank) -> Any:
    import torch
    import torch.distributed as dist

    torch.cuda.set_device(rank.device)
    dist.init_process_group("nccl", timeout=timedelta(seconds=_LIMIT))
    return dist.group.WORLD


def _conclude(rank: Rank, report: Report, expected: Outcome) -> bool:
    """Prints the report, and returns whether it is as expected. Only rank 0 is ever stuck, so
    rank 1 need only have freed everything."""
    for result in report.results:
        print(f"    {result}")
    if report.diagnosis is not None and report.diagnosis.culprits:
        print(f"    diagnosis: {report.diagnosis}")
    rank.meet()
    if rank.rank != 0:
        return report.released
    return all(result.outcome is expected for result in report.results)


def _healthy(rank: Rank) -> bool:
    print("\nHealthy: a torch process group and a raw communicator have finished an all-reduce")
    pair = _Pair(rank)
    pair.poll()
    is_as_expected = _conclude(rank, pair.free(), Outcome.DESTROYED)
    pair.poll()
    return is_as_expected


def _stuck(rank: Rank) -> bool:
    print("\nStuck: rank 1 never joins the second all-reduce on either")
    pair = _Pair(rank)
    if rank.rank == 0:
        pair.all_reduce()
        pair.poll()
        time.sleep(_STUCK_SECONDS)
        pair.poll()
    rank.meet()
    return _conclude(rank, pair.free(), Outcome.ABORTED)


def _pipeline(rank: Rank) -> bool:
    """Rank 0 is the first stage: it sends activations on, and waits for their gradients."""
    import torch
    import torch.distributed as dist

    print("\nA stuck pipeline: the second stage never sends its gradients back")
    _init_world(rank)
    tensor = torch.empty(8, device="cuda")
    for is_last_step in (False, True):
        if rank.rank == 0:
            dist.send(tensor, 1)
            dist.irecv(tensor, 1)
        else:
            dist.recv(tensor, 0)
            if not is_last_step:
                dist.send(tensor, 0)
            torch.cuda.synchronize()
    rank.meet()
    print("  nt.destroy_process_group(timeout=10, grace=1)")
    return _conclude(rank, destroy_process_group(timeout=10, grace=1), Outcome.ABORTED)


def _rank_main(folder: Path) -> int:
    import torch.distributed as dist

    logger.setLevel(logging.CRITICAL)  # The results say it all.
    rank = Rank(int(os.environ["RANK"]), 2, folder)
    scenes = [_healthy, _stuck]
    if dist.is_nccl_available():
        scenes.append(_pipeline)
    elif rank.rank == 0:
        print("\nNo process groups: this build of torch has no NCCL backend.", file=sys.stderr)
    output = folder / _TRANSCRIPT if rank.rank == 0 else Path(os.devnull)
    with output.open("a", buffering=1) as file, contextlib.redirect_stdout(file):
        outcomes = [scene(rank) for scene in scenes]
    return 0 if all(outcomes) else 1


def _run_ranks(folder: Path, variables: dict[str, str]) -> list[int | None]:
    """Returns their exit codes. Rank 0 writes to a file that this process copies to its own
    output, so that a closed pipe is met here, where the ranks can be ended."""
    command = [sys.executable, "-W", "ignore", "-m", __name__, str(folder)]
    variables = {"TORCH_CPP_LOG_LEVEL": "ERROR"} | variables
    with (
        (folder / _TRANSCRIPT).open("w+") as transcript,
        launch.ranks(command, 2, variables) as ranks,
    ):

        def have_ended() -> bool:
            codes = [rank.poll() for rank in ranks]
            print(transcript.read(), end="", flush=True)
            return any(codes) or None not in codes

        Clock().after(_LIMIT).poll(have_ended)
        return [rank.returncode for rank in ranks]


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="nccl-teardown demo", description=f"Experimental. {__doc__}"
    )
    parser.add_argument("--simulated", action="store_true", help="even if there are two GPUs")
    options = parser.parse_args(arguments)
    try:
        simulated = options.simulated or launch.gpu_count() < 2
        variables = launch.environment(simulated=simulated)
    except RuntimeError as error:
        parser.exit(1, f"{parser.prog}: {error}\n")
    version = libraries.version_text(libraries.load())
    device = "a simulated device" if simulated else "GPUs"
    print(f"NCCL {version}, two ranks, on {device}. This is what rank 0 sees.", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        codes = _run_ranks(Path(folder), variables)
    if codes != [0, 0]:
        print(f"{parser.prog}: the ranks ended with {codes}; try `doctor`", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_rank_main(Path(sys.argv[1])))
