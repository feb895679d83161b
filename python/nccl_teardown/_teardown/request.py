"""The checked arguments of a process-group teardown."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from .. import _targets
from .._base import arguments, timing
from .._base import graphs as cuda_graphs
from .._base.arguments import Budget
from .._base.clock import Deadline, Latch
from .._base.stop import StopSignal
from .._communicators.teardown import RawTeardown
from .._context import Users
from .._report import Aliases, HookResult, Report
from .._store.finished import FinishedRank
from .._torch.registries import Group
from .._torch.seam import Torch

# The name and the end of each task that was given up. An abort would wake it with garbage.
Overran = Sequence[tuple[str, Latch[Any]]]


def still_running(overran: Overran) -> list[str]:
    return [name for name, ended in overran if not ended.is_set]


class Sweeping(Protocol):
    """A guard's care for the raw communicators that are open when the world ends."""

    discarded: str

    @property
    def has_begun(self) -> bool: ...
    def has_work(self) -> bool: ...
    def is_stuck(self, finished: FinishedRank | None) -> bool: ...
    def clear_the_way(self, deadline: Deadline, stop: StopSignal) -> None: ...
    def start_frees(self, deadline: Deadline) -> None: ...
    def report(self, limit: float) -> Report: ...


@dataclass(frozen=True)
class Request:
    """All that differs between the ways into a teardown.

    `groups` is None for the world, whose groups are listed only when the teardown starts.
    `apart` are the named groups that share no store with the world, or are not in its registry.
    """

    groups: list[Group] | None
    budget: Budget
    mode: Any = "auto"
    error: BaseException | None = None
    peer_timeout: float | None = None
    # How long this rank's own work gets before the deadline starts, unless it is proven stuck.
    work_timeout: float | None = None
    graphs: list[Any] = field(default_factory=list)
    wake_proxies: bool = True
    # Whether `error` is only in hand, and may yet be caught. Work that can finish then does.
    is_provisional: bool = False
    # For torch's own call on a subgroup, which no other member has to make.
    alone: bool = False
    # For torch's own call, after which a Gloo group works for as long as the program holds it.
    keep_gloo_open: bool = False
    # Whether the process is exiting, so that nothing needs its CUDA graphs any more.
    at_exit: bool = False
    # For a failed program whose threads and atexit handlers may still ask torch for their rank.
    stay_registered: bool = False
    # For a release, which frees only the NCCL backends, and may name the world among `groups`.
    keeps_groups: bool = False
    apart: list[Group] = field(default_factory=list)
    users: Users | None = None
    # The raw communicators of the same call, and the ids of all its targets in their order.
    communicators: RawTeardown | None = None
    order: list[int] = field(default_factory=list)
    # By the name of a group, the meshes and backends by which the program has named it.
    aliases: dict[str, Aliases] = field(default_factory=dict)

    # For the participants, and from them.
    runs_hooks: bool = True
    ending_job: object = None
    hooks: Sequence[HookResult] = ()
    overran: Overran = ()
    sweep: Sweeping | None = None

    @classmethod
    def checked(
        cls,
        torch: Torch,
        group: object,
        *,
        timeout: object,
        grace: object = None,
        mode: object = "auto",
        error: object = None,
        peer_timeout: object = None,
        graphs: object = (),
        wake_proxies: object = True,
    ) -> Request:
        """Raises for whatever is wrong, and touches nothing."""
        given = [] if group is None else _targets.as_list(group)
        named = None if group is None else listed_groups(torch, given)
        world = torch.world()
        whole_world = named is None or any(item is world for item in named)
        if isinstance(mode, Mapping):
            # A rank outside a group has only a placeholder for it, and a second call names groups
            # that are gone. Neither is a mistake.
            mode, live = _by_group(torch, mode, named or []), torch.groups()
            gone = [key for key in mode if torch.is_group(key) and key not in live]
            absent = [key for key in mode if key is None or torch.is_non_member(key)]
            known = [*(live if whole_world else ()), *(named or ()), *gone, *absent]
            arguments.modes_for(known, mode)
        else:
            arguments.modes_for((), mode)
        apart = [g for g in named or () if g is not world and torch.has_own_store(g)]
        patience = arguments.optional_seconds("peer_timeout", peer_timeout)
        request = cls(
            None if whole_world else [g for g in named or () if g not in apart],
            Budget.of(timeout, grace),
            mode,
            arguments.failure(error),
            patience,
            patience if grace is None else None,
            cuda_graphs.checked(graphs),
            arguments.flag("wake_proxies", wake_proxies),
            apart=apart,
            aliases=aliases_among(torch, given),
        )
        if world is not None or apart:
            torch.check_support()
        return request

    def with_communicators(self, raw: RawTeardown, given: list[Any]) -> Request:
        """They reset the graphs, since their teardown begins first."""
        return dataclasses.replace(self, communicators=raw, order=list(map(id, given)), graphs=[])

    def named_groups(self, torch: Torch) -> list[Group]:
        """As they are now."""
        return [*(torch.groups() if self.groups is None else self.groups), *self.apart]

    def aliases_by_name(self, torch: Torch) -> dict[str, Aliases]:
        """All the objects that stand for each group."""
        aliases = dict(self.aliases)
        for group in self.named_groups(torch):
            own = aliases.setdefault(torch.name_of(group), Aliases())
            for part in (group, *torch.backends_of(group)):
                own.add(part)
        return aliases

    def ends_a_mesh(self, torch: Torch) -> bool:
        if self.keeps_groups:
            return False
        return self.whole_world or any(map(torch.is_of_mesh, self.named_groups(torch)))

    @property
    def whole_world(self) -> bool:
        return self.groups is None

    @property
    def lead_time(self) -> float:
        """The longest wait before the deadline starts."""
        return timing.FOREVER if self.users else max(self.peer_timeout or 0, self.work_timeout or 0)

    @property
    def proven_error(self) -> BaseException | None:
        return None if self.is_provisional else self.error

    def mode_of(self, group: Group) -> str:
        return str(self.mode.get(group, "auto") if isinstance(self.mode, Mapping) else self.mode)


def _by_group(torch: Torch, modes: Mapping[Any, Any], named: list[Group]) -> dict[Any, Any]:
    """A mesh stands for its groups, and a backend for the group that has it."""
    meshes = {
        g: m for key, m in modes.items() if torch.is_mesh(key) for g in torch.groups_of_mesh(key)
    }
    return meshes | {
        (torch.owner_of(key, named) or key) if torch.is_backend(key) else key: mode
        for key, mode in modes.items()
        if not torch.is_mesh(key)
    }


def listed_groups(torch: Torch, given: object) -> list[Group]:
    """Each group once. A backend is listed only if no group that we can see has it."""
    items = _targets.as_list(given)
    found = []
    for item in items:
        if (groups := _targets.groups_of(torch, item, items)) is None:
            expected = "group must be a process group, a backend, a DeviceMesh, a sequence of them"
            raise _targets.refusal(item, f"{expected}, or None")
        found += groups
    return list(dict.fromkeys(found))


def aliases_among(torch: Torch, given: list[Any]) -> dict[str, Aliases]:
    """Those of `given` that stand for a group, by its name."""
    aliases: dict[str, Aliases] = {}
    for item in given:
        for group in _targets.groups_of(torch, item, given) or ():
            aliases.setdefault(torch.name_of(group), Aliases()).add(item)
    return aliases
