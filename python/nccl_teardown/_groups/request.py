"""The checked arguments of a process-group teardown."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .. import _policy
from .._policy import Budget
from . import graphs as cuda_graphs
from . import session
from . import torch_internals as internals
from .torch_internals import Group


@dataclass(frozen=True)
class Request:
    """`groups` is None for the world, whose groups are listed only when the teardown starts."""

    groups: list[Group] | None
    budget: Budget
    mode: Any = "auto"
    error: BaseException | None = None
    peer_timeout: float | None = None
    graphs: list[Any] = field(default_factory=list)
    wake_proxies: bool = False

    @classmethod
    def checked(
        cls,
        group: object,
        *,
        timeout: object,
        grace: object = None,
        mode: object = "auto",
        error: object = None,
        peer_timeout: object = None,
        graphs: object = (),
        wake_proxies: object = False,
    ) -> Request:
        """Raises for whatever is wrong, and touches nothing."""
        named = None if group is None else _listed(group)
        world = internals.world()
        whole_world = named is None or any(item is world for item in named)
        if isinstance(mode, Mapping):
            # A rank outside a group has only a placeholder for it, and a second call names groups
            # that are gone. Neither is a mistake.
            live = internals.groups()
            gone = [key for key in mode if internals.is_group(key) and key not in live]
            absent = [key for key in mode if key is None or internals.is_non_member(key)]
            known = [*(live if whole_world else named or ()), *gone, *absent]
            _policy.modes_for(known, mode)
        else:
            _policy.modes_for((), mode)
        request = cls(
            None if whole_world else named,
            Budget.of(timeout, grace),
            mode,
            _policy.failure(error),
            None if peer_timeout is None else _policy.seconds("peer_timeout", peer_timeout),
            cuda_graphs.checked(graphs),
            _policy.flag("wake_proxies", wake_proxies),
        )
        if world is not None:
            internals.check_support()
        if session.world_is_inherited():
            raise RuntimeError(
                "these process groups were inherited across a fork; "
                "only the process that made them may tear them down"
            )
        return request

    def mode_of(self, group: Group) -> str:
        return str(self.mode.get(group, "auto") if isinstance(self.mode, Mapping) else self.mode)


def _listed(group: object) -> list[Group]:
    many = isinstance(group, Iterable) and not isinstance(group, str | bytes)
    items = list(group) if many else [group]  # type: ignore[call-overload]
    for item in items:
        # split_group gives None to the ranks that it leaves out.
        if not (internals.is_group(item) or internals.is_non_member(item) or item is None):
            raise TypeError(
                f"group must be a process group, a sequence of them, or None, not {item!r}"
            )
    return list(dict.fromkeys(item for item in items if internals.is_group(item)))
