"""CUDA graphs. While one that captured a collective lives, NCCL neither destroys nor aborts."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable
from typing import Any


def checked(graphs: object) -> list[Any]:
    if not isinstance(graphs, Iterable):
        raise TypeError(f"graphs must be a list of CUDA graphs, not {graphs!r}")
    listed = list(graphs)
    for graph in listed:
        if not callable(getattr(graph, "reset", None)):
            raise TypeError(f"graphs must hold CUDA graphs, not {graph!r}")
    return listed


def live() -> list[Any]:
    """Walks the whole heap, so it is only for a teardown that is stuck."""
    graph_class = sys.modules["torch"].cuda.CUDAGraph
    return [item for item in gc.get_objects() if issubclass(type(item), graph_class)]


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
