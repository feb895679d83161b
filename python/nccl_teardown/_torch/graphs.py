"""CUDA graphs. While one that captured a collective lives, NCCL neither destroys nor aborts."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Iterable
from typing import Any

from .._base import timing


def checked(graphs: object) -> list[Any]:
    if not isinstance(graphs, Iterable):
        raise TypeError(f"graphs must be a list of CUDA graphs, not {graphs!r}")
    listed = list(graphs)
    for graph in listed:
        if not callable(getattr(graph, "reset", None)):
            raise TypeError(f"graphs must hold CUDA graphs, not {graph!r}")
    return listed


def live(seconds: float) -> list[Any] | None:
    """Walks the whole heap with the GIL held. None if that could take longer than `seconds`."""
    if sys.getallocatedblocks() * timing.HEAP_WALK > seconds:
        return None
    classes = [sys.modules["torch"].cuda.CUDAGraph]
    for known in classes:
        classes += known.__subclasses__()
    return [item for item in gc.get_referrers(*classes) if type(item) in classes]


def any_captured(seconds: float) -> bool:
    """Whether a graph is alive that has been captured, and not reset."""
    for graph in live(seconds) or ():
        with contextlib.suppress(RuntimeError):
            graph.pool()
            return True
    return False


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
