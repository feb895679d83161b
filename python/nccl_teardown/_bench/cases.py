"""What is measured: the contenders, the scenarios, and the grid of cases that they make.

This file only describes them. `contenders.py` turns a case into calls inside a rank.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

RAW_STACKS = ("nonblocking", "blocking")
TORCH_STACKS = ("nccl", "nccl2")
STACKS = (*RAW_STACKS, *TORCH_STACKS, "megatron")
_RAW_OR_TORCH = (*RAW_STACKS, *TORCH_STACKS)

SCENARIOS = ("healthy", "stuck", "one-stuck", "dead-peer", "stalled")
# After the others, the ranks cannot make their communicators again.
REPEATABLE = ("healthy", "stuck", "one-stuck")
# On how many communicators rank 0 has a collective that no peer joins. Aborting in turn can get
# past one, and never past two.
STUCK_COMMUNICATORS = {"stuck": 2, "one-stuck": 1, "dead-peer": 2}
# Megatron chooses its own number of groups. This only sets the cut-off.
_MEGATRON_GROUPS = 24


@dataclass(frozen=True)
class Contender:
    """One way to free communicators."""

    name: str
    stacks: tuple[str, ...]
    scenarios: tuple[str, ...] = SCENARIOS
    aborts: bool = False  # Even when nothing is stuck.
    wakes: bool = True
    is_first_call: bool = False  # Nothing of ours runs in the process before the timed call.
    is_bare: bool = False  # NCCL's own calls, on raw communicators whatever the stack.
    is_single: bool = False  # One communicator, whatever the count.
    needs: str | None = None  # A module that may not be installed.


_HEALTHY = ("healthy",)
_CONTENDERS = (
    Contender("ours", STACKS),
    Contender("ours patched", TORCH_STACKS, REPEATABLE),
    Contender("ours first call", _RAW_OR_TORCH, is_first_call=True),
    Contender("ours without wake", STACKS, wakes=False),
    Contender("ours abort", _RAW_OR_TORCH, aborts=True),
    Contender("ours abort first call", _RAW_OR_TORCH, aborts=True, is_first_call=True),
    Contender("ours abort without wake", _RAW_OR_TORCH, aborts=True, wakes=False),
    Contender("raw in turn", RAW_STACKS, is_bare=True),
    Contender("nccl4py", RAW_STACKS, needs="nccl.core"),
    Contender("nccl4py abort", RAW_STACKS, aborts=True, needs="nccl.core"),
    Contender("torch destroy", TORCH_STACKS),
    Contender("torch abort", TORCH_STACKS, aborts=True),
    Contender("NVRx abort", TORCH_STACKS, aborts=True, needs="nvidia_resiliency_ext.inprocess"),
    Contender("megatron", ("megatron",)),
    Contender("one destroy", _RAW_OR_TORCH, _HEALTHY, is_bare=True, is_single=True),
    Contender("one abort", _RAW_OR_TORCH, REPEATABLE, aborts=True, is_bare=True, is_single=True),
    Contender("bare aborts", _RAW_OR_TORCH, REPEATABLE, aborts=True, is_bare=True),
)
CONTENDERS = {contender.name: contender for contender in _CONTENDERS}
# Names from the releases in which the wake was off by default.
FORMER_NAMES = {"ours+wake": "ours", "ours abort+wake": "ours abort"}


def is_ours(contender: str) -> bool:
    """Also for a name that only a released result file has."""
    return contender.startswith("ours")


@dataclass(frozen=True)
class Case:
    """One row of the results."""

    stack: str  # A kind of raw communicator, the name of a torch backend, or "megatron".
    scenario: str
    count: int  # The communicators of each rank.
    contender: str
    size: int | None = None  # The ranks of each communicator. None is the job's own layout.
    depth: int = 0  # The collectives that are queued behind each stuck one.

    @property
    def way(self) -> Contender:
        return CONTENDERS[self.contender]

    @property
    def cut_off(self) -> float:
        """More than a contender needs that frees in turn at 0.5 s each, plus 10 ms for each queued
        collective."""
        queued = self.depth * STUCK_COMMUNICATORS.get(self.scenario, 0)
        return 5 + 0.6 * self.count + 0.01 * queued

    @property
    def setting(self) -> str:
        """All but the contender, in words."""
        parts = [self.stack, self.scenario, str(self.count)]
        if self.size is not None:
            parts.append(f"size {self.size}")
        if self.depth:
            parts.append(f"depth {self.depth}")
        return ", ".join(parts)

    @property
    def name(self) -> str:
        return f"{self.setting}, {self.contender}"


def case_of(row: dict[str, Any]) -> Case:
    """The case that a row of the results is for."""
    return Case(**{field.name: row[field.name] for field in fields(Case)})


def installed(module: str) -> bool:
    """Whether a package, or a module directly inside one, exists. Neither is imported."""
    package, _, inner = module.partition(".")
    found = importlib.util.find_spec(package)
    if found is None or not inner:
        return found is not None
    folders = list(found.submodule_search_locations or ())
    found = importlib.machinery.PathFinder.find_spec(inner, folders)
    return found is not None and found.origin is not None  # An upgrade can leave an empty folder.


def available_contenders() -> list[str]:
    return [way.name for way in _CONTENDERS if way.needs is None or installed(way.needs)]


def available_stacks() -> list[str]:
    import torch.distributed as dist

    stacks = list(RAW_STACKS)
    if dist.is_nccl_available():
        stacks.append("nccl")
        if getattr(dist, "ProcessGroupNCCL2", dist.ProcessGroupNCCL) is not dist.ProcessGroupNCCL:
            stacks.append("nccl2")
    if installed("megatron"):
        stacks.append("megatron")
    return stacks


def _can_run(case: Case) -> bool:
    if case.stack not in case.way.stacks or case.scenario not in case.way.scenarios:
        return False
    if case.stack == "megatron" and case.scenario != "healthy":
        return False
    needs_a_peer = case.scenario in STUCK_COMMUNICATORS
    return not (needs_a_peer and case.size == 1)


def grid(
    stacks: Sequence[str],
    scenarios: Sequence[str],
    counts: Sequence[int],
    contenders: Sequence[str],
    sizes: Sequence[int | None] = (None,),
    depths: Sequence[int] = (0,),
) -> list[Case]:
    """Every combination that can run, once. An axis that means nothing to a case is left out."""
    in_order = [name for name in CONTENDERS if name in contenders]
    combinations = itertools.product(stacks, scenarios, counts, sizes, depths, in_order)
    found = []
    for stack, scenario, count, size, depth, contender in combinations:
        case = Case(
            stack,
            scenario,
            _MEGATRON_GROUPS if stack == "megatron" else count,
            contender,
            None if scenario == "stalled" else size,
            depth if scenario in STUCK_COMMUNICATORS else 0,
        )
        if _can_run(case):
            found.append(case)
    return list(dict.fromkeys(found))
