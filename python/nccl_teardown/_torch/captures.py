"""Which CUDA graph has captured a collective of which group, where the job layer tells us."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

from .._base.graphs import is_captured, live
from . import registries
from .registries import Group
from .target import Kind


def _counts() -> dict[Group, int]:
    return {
        group: backend._get_sequence_number_for_group()
        for group in registries.groups()
        for backend in registries.backends_of(group)
        if Kind.of(backend).is_nccl
    }


class Captures:
    """Which graph has captured a collective of which group. The seam owns it, and it keeps neither
    alive. Any thread may call."""

    def __init__(self) -> None:
        self._before = weakref.WeakKeyDictionary[Any, weakref.WeakKeyDictionary[Group, int]]()
        self._held = weakref.WeakKeyDictionary[Any, weakref.WeakSet[Group]]()

    def begun(self, graph: Any) -> None:
        self._before[graph] = weakref.WeakKeyDictionary(_counts())

    def ended(self, graph: Any) -> None:
        if (before := self._before.pop(graph, None)) is not None:
            used = (group for group, count in _counts().items() if count != before.get(group, 0))
            self._held[graph] = weakref.WeakSet(used)

    def any_unseen(self, seconds: float) -> bool:
        """Whether a live graph was captured while nobody told us. Takes about `seconds` at most."""
        return any(g not in self._held and is_captured(g) for g in live(seconds) or ())

    def holders(self, groups: Iterable[Group]) -> list[Any]:
        listed, known = list(groups), [ref() for ref in self._held.keyrefs()]
        held = [(graph, self._held.get(graph, ())) for graph in known if graph is not None]
        return [
            graph for graph, own in held if any(g in own for g in listed) and is_captured(graph)
        ]
