"""The checked arguments of a process-group teardown."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._base import arguments, timing
from .._base.arguments import Budget
from .._base.clock import Latch
from .._errors import one_line
from .._torch import graphs as cuda_graphs
from .._torch.registries import Group
from .._torch.seam import Torch

# The name and the end of each task that was given up. An abort would wake it with garbage.
Overran = Sequence[tuple[str, Latch[Any]]]


def still_running(overran: Overran) -> list[str]:
    return [name for name, ended in overran if not ended.is_set]


@dataclass(frozen=True)
class Users:
    """The threads that may still be making calls on groups that are to be aborted."""

    threads: set[int] = field(default_factory=set)
    gone: Latch[None] = field(default_factory=Latch)
    report_is_wanted: Latch[None] = field(default_factory=Latch)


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
    overran: Overran = ()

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
        named = None if group is None else listed_groups(torch, group)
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
        patience = None if peer_timeout is None else arguments.seconds("peer_timeout", peer_timeout)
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
        )
        if world is not None or apart:
            torch.check_support()
        return request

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


def listed_groups(torch: Torch, group: object) -> list[Group]:
    """Each group once. A backend is listed only if no group that we can see has it."""
    many = isinstance(group, Iterable) and not isinstance(group, str | bytes)
    items = list(group) if many else [group]  # type: ignore[call-overload]
    found = []
    for item in items:
        if torch.is_group(item):
            found.append(item)
        elif torch.is_mesh(item):
            found += torch.groups_of_mesh(item)
        elif torch.is_backend(item):
            found.append(torch.owner_of(item, items) or item)
        # split_group gives None to the ranks that it leaves out.
        elif not (torch.is_non_member(item) or item is None):
            raise TypeError(
                "group must be a process group, a backend, a DeviceMesh, a sequence of them, "
                f"or None, not {one_line(repr(item))}{hint_for(item)}"
            )
    return list(dict.fromkeys(found))


def hint_for(value: object) -> str:
    name = type(value).__name__
    if name == "StatelessProcessGroup":
        return "; that is only a store, so adopt the PyNcclCommunicator that was made from it"
    if name.endswith("Communicator"):
        return "; a raw communicator goes through Communicator.adopt and its own teardown"
    return ""
