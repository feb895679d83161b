"""What is measured."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass

GRACE = 1.0
RAW_STACKS = ("nonblocking", "blocking")
SCENARIOS = ("healthy", "stuck", "dead-peer", "stalled")
OURS = ("ours", "ours+wake", "ours abort", "ours abort+wake")
# One bare ncclCommAbort of one communicator, which waits one whole poll: the floor for many.
ONE_ABORT = "one abort"
# A bare ncclCommAbort of as many communicators, each on a thread: the floor for an abort.
ALL_AT_ONCE = "bare aborts"
CONTENDERS = (
    *OURS,
    "raw in turn",
    "torch destroy",
    "torch abort",
    "NVRx abort",
    "megatron",
    ONE_ABORT,
    ALL_AT_ONCE,
)


@dataclass(frozen=True)
class Case:
    """`stack` is a kind of raw communicator, the name of a torch backend, or "megatron"."""

    stack: str
    scenario: str
    count: int
    contender: str

    @property
    def cut_off(self) -> float:
        """More than a contender needs that frees in turn, at 0.5 s each."""
        return 5 + 0.6 * self.count


def torch_stacks() -> list[str]:
    import torch.distributed as dist

    if not dist.is_nccl_available():
        return []
    newer = getattr(dist, "ProcessGroupNCCL2", dist.ProcessGroupNCCL)
    return ["nccl"] if newer is dist.ProcessGroupNCCL else ["nccl", "nccl2"]


def installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def contenders_of(stack: str) -> list[str]:
    if stack in RAW_STACKS:
        return [*OURS, "raw in turn", ONE_ABORT, ALL_AT_ONCE]
    if stack == "megatron":
        return ["ours", "ours+wake", "megatron"]
    nvrx = ["NVRx abort"] if installed("nvidia_resiliency_ext") else []
    return [*OURS, "torch destroy", "torch abort", *nvrx, ONE_ABORT, ALL_AT_ONCE]


def grid(
    stacks: Sequence[str], scenarios: Sequence[str], counts: Sequence[int], only: Sequence[str]
) -> list[Case]:
    return [
        Case(stack, scenario, count, contender)
        for stack in stacks
        for scenario in scenarios
        # Megatron chooses its own number of groups. This only sets the cut-off.
        for count in ([24] if stack == "megatron" else counts)
        for contender in contenders_of(stack)
        if contender in only
        and (
            scenario == "healthy"
            or (stack != "megatron" and contender not in (ONE_ABORT, ALL_AT_ONCE))
        )
    ]
