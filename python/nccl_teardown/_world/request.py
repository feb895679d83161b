"""The checked arguments of a process-group teardown."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .._base import arguments
from .._base.arguments import Budget
from .._torch import graphs as cuda_graphs
from .._torch.registries import Group
from .._torch.seam import Torch


class Hooks(enum.Enum):
    """What a teardown of the world does about the queue of hooks."""

    RUN = enum.auto()
    PUT_OFF = enum.auto()  # For a restart: the job goes on, so they stay for its real end.
    DONE = enum.auto()  # A job has run them, since their results decide whether it succeeded.


@dataclass(frozen=True)
class Request:
    """All that differs between the ways into a teardown.

    `groups` is None for the world, whose groups are listed only when the teardown starts.
    """

    groups: list[Group] | None
    budget: Budget
    mode: Any = "auto"
    error: BaseException | None = None
    peer_timeout: float | None = None
    graphs: list[Any] = field(default_factory=list)
    wake_proxies: bool = False
    hooks: Hooks = Hooks.RUN
    # For torch's own call on a subgroup, which no other member has to make.
    alone: bool = False
    # For torch's own call, after which a Gloo group works for as long as the program holds it.
    keep_gloo_open: bool = False
    # Seconds for work in flight to finish after an error, which the program may survive.
    reprieve: float = 0.0
    # Whether the process is exiting, so that nothing needs its CUDA graphs any more.
    at_exit: bool = False
    # For a failed program whose threads and atexit handlers may still ask torch for their rank.
    stay_registered: bool = False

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
        wake_proxies: object = False,
        hooks: Hooks = Hooks.RUN,
    ) -> Request:
        """Raises for whatever is wrong, and touches nothing."""
        named = None if group is None else _listed(torch, group)
        world = torch.world()
        whole_world = named is None or any(item is world for item in named)
        if isinstance(mode, Mapping):
            # A rank outside a group has only a placeholder for it, and a second call names groups
            # that are gone. Neither is a mistake.
            live = torch.groups()
            gone = [key for key in mode if torch.is_group(key) and key not in live]
            absent = [key for key in mode if key is None or torch.is_non_member(key)]
            known = [*(live if whole_world else named or ()), *gone, *absent]
            arguments.modes_for(known, mode)
        else:
            arguments.modes_for((), mode)
        request = cls(
            None if whole_world else named,
            Budget.of(timeout, grace),
            mode,
            arguments.failure(error),
            None if peer_timeout is None else arguments.seconds("peer_timeout", peer_timeout),
            cuda_graphs.checked(graphs),
            arguments.flag("wake_proxies", wake_proxies),
            hooks,
        )
        if world is not None:
            torch.check_support()
        return request

    @property
    def whole_world(self) -> bool:
        return self.groups is None

    def mode_of(self, group: Group) -> str:
        return str(self.mode.get(group, "auto") if isinstance(self.mode, Mapping) else self.mode)


def _listed(torch: Torch, group: object) -> list[Group]:
    many = isinstance(group, Iterable) and not isinstance(group, str | bytes)
    items = list(group) if many else [group]  # type: ignore[call-overload]
    for item in items:
        # split_group gives None to the ranks that it leaves out.
        if not (torch.is_group(item) or torch.is_non_member(item) or item is None):
            raise TypeError(
                f"group must be a process group, a sequence of them, or None, not {item!r}"
            )
    return list(dict.fromkeys(item for item in items if torch.is_group(item)))
