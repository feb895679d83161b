"""CUDA graphs. While one that captured a collective lives, NCCL neither destroys nor aborts."""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Iterable
from typing import Any

from .._base import timing
from . import registries
from .registries import Group
from .target import Kind


def checked(graphs: object) -> list[Any]:
    if not isinstance(graphs, Iterable):
        raise TypeError(f"graphs must be a list of CUDA graphs, not {graphs!r}")
    listed = list(graphs)
    for graph in listed:
        if not callable(getattr(graph, "reset", None)):
            raise TypeError(f"graphs must hold CUDA graphs, not {graph!r}")
    return listed


def instances_of(base: type) -> list[Any]:
    """Walks the whole heap with the GIL held."""
    classes = [base]
    for known in classes:
        classes += known.__subclasses__()
    return [item for item in gc.get_referrers(*classes) if type(item) in classes]


def live(seconds: float) -> list[Any] | None:
    """Walks the whole heap with the GIL held. None if that could take longer than `seconds`."""
    if sys.getallocatedblocks() * timing.HEAP_WALK > seconds:
        return None
    return instances_of(sys.modules["torch"].cuda.CUDAGraph) if "torch" in sys.modules else []


def _is_captured(graph: Any) -> bool:
    try:
        graph.pool()
    except RuntimeError:
        return False
    return True


def any_captured(seconds: float) -> bool:
    """Whether a graph is alive that has been captured, and not reset."""
    return any(map(_is_captured, live(seconds) or ()))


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
        return any(g not in self._held and _is_captured(g) for g in live(seconds) or ())

    def holders(self, groups: Iterable[Group]) -> list[Any]:
        listed, known = list(groups), [ref() for ref in self._held.keyrefs()]
        held = [(graph, self._held.get(graph, ())) for graph in known if graph is not None]
        return [
            graph for graph, own in held if any(g in own for g in listed) and _is_captured(graph)
        ]


def reset(graphs: Iterable[Any]) -> None:
    """Tries all of them, and then raises the first error."""
    errors = []
    for graph in graphs:
        try:
            graph.reset()
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]
