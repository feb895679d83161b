"""nccl-teardown demo: two ranks tear down communicators, groups and a pipeline, some stuck."""

from __future__ import annotations

import argparse
import logging
import os
import sys
import tempfile
from pathlib import Path

from .._base import library as libraries
from .._base.clock import Clock
from .._calls import destroy_process_group, teardown
from .._report import Outcome, Report, logger
from . import launch
from .workload import Rank

_LIMIT = 120.0


def _show(rank: Rank, title: str, report: Report, expected: Outcome) -> bool:
    if rank.rank == 0:
        print(f"\n{title}", *(f"  {result}" for result in report.results), sep="\n", flush=True)
        if report.diagnosis is not None and report.diagnosis.culprits:
            print(f"  diagnosis: {report.diagnosis}", flush=True)
    rank.meet()
    return report.released and (rank.rank != 0 or report.results[-1].outcome is expected)


def _communicators(rank: Rank) -> bool:
    comms = [rank.connect("tp"), rank.connect("dp", blocking=True)]
    healthy = _show(rank, "Healthy communicators", teardown(comms), Outcome.DESTROYED)

    comms = [rank.connect("tp"), rank.connect("dp", blocking=True)]
    if rank.rank == 0:
        for comm in comms:
            rank.all_reduce(comm)
    report = teardown(comms, timeout=10, grace=1)
    title = "Stuck communicators: rank 1 never joins the all-reduce (grace 1 s)"
    return _show(rank, title, report, Outcome.ABORTED) and healthy


def _process_groups(rank: Rank, *, stuck: bool) -> bool:
    import torch
    import torch.distributed as dist

    torch.cuda.set_device(rank.device)
    dist.init_process_group("nccl")
    group, tensor = dist.new_group(group_desc="dp"), torch.empty(8, device="cuda")
    dist.all_reduce(tensor)
    dist.all_reduce(tensor, group=group)
    torch.cuda.synchronize()
    rank.meet()
    if not stuck:
        return _show(
            rank, "Healthy torch process groups", destroy_process_group(), Outcome.DESTROYED
        )
    if rank.rank == 0:
        dist.all_reduce(tensor, group=group, async_op=True)
    report = destroy_process_group(timeout=10, grace=1)
    return _show(rank, "A stuck torch process group (grace 1 s)", report, Outcome.ABORTED)


def _pipeline(rank: Rank) -> bool:
    """Rank 0 is the first stage: it sends activations on, and waits for their gradients."""
    import torch
    import torch.distributed as dist

    dist.init_process_group("nccl")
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
    report = destroy_process_group(timeout=10, grace=1)
    title = "A stuck pipeline: the second stage never sends its gradients back (grace 1 s)"
    return _show(rank, title, report, Outcome.ABORTED)


def _rank_main(folder: str) -> int:
    logger.setLevel(logging.CRITICAL)  # The results say it all.
    rank = Rank(int(os.environ["RANK"]), 2, Path(folder))
    outcomes = [_communicators(rank)]
    import torch.distributed as dist

    if dist.is_nccl_available():
        outcomes += [_process_groups(rank, stuck=False), _process_groups(rank, stuck=True)]
        outcomes.append(_pipeline(rank))
    elif rank.rank == 0:
        print("\nNo process groups: this build of torch has no NCCL backend.")
    return 0 if all(outcomes) else 1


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
    print(
        f"NCCL {version}, two ranks, on {'a simulated device' if simulated else 'GPUs'}", flush=True
    )

    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-W", "ignore", "-m", __name__, folder]
        with launch.ranks(command, 2, {"TORCH_CPP_LOG_LEVEL": "ERROR"} | variables) as ranks:
            codes = [None, None]

            def ended() -> bool:
                codes[:] = [rank.poll() for rank in ranks]  # type: ignore[misc]
                return any(codes) or None not in codes

            Clock().after(_LIMIT).poll(ended)
    if codes != [0, 0]:
        print(f"{parser.prog}: the ranks ended with {codes}; try `doctor`", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_rank_main(sys.argv[1]))
