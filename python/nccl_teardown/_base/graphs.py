"""torch's CUDA graphs, as far as they can be seen with nothing patched.

They matter in two ways. While a graph that captured a collective lives, NCCL neither destroys nor
aborts that communicator. And while any thread captures, a question to the whole device spoils the
capture. Any thread may call. Nothing here imports torch.
"""

from __future__ import annotations

import functools
import gc
import sys
import threading
import weakref
from collections.abc import Iterable
from typing import Any

from .. import _core
from . import timing

_STREAMS_IN_A_POOL = 32
# The last search's count of references, and the graphs that it found.
_last_search: dict[int, list[weakref.ref[Any]]] = {}


def checked(graphs: object) -> list[Any]:
    if not isinstance(graphs, Iterable):
        raise TypeError(f"graphs must be a list of CUDA graphs, not {graphs!r}")
    listed = list(graphs)
    for graph in listed:
        if not callable(getattr(graph, "reset", None)):
            raise TypeError(f"graphs must hold CUDA graphs, not {graph!r}")
    return listed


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


def _cuda() -> Any:
    """torch.cuda, or None unless the program has used it."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda is not None and cuda.is_initialized() else None


# Graphs that are alive.


def _with_subclasses(base: type) -> list[type]:
    classes = [base]
    for known in classes:
        classes += known.__subclasses__()
    return classes


def instances_of(base: type) -> list[Any]:
    """Walks the whole heap with the GIL held."""
    classes = _with_subclasses(base)
    return [item for item in gc.get_referrers(*classes) if type(item) in classes]


def reference_counts() -> list[int]:
    """The addresses of the counts of references to the graphs' classes. Each graph holds one, so
    a count changes when a graph is made."""
    cuda = _cuda()
    return [] if cuda is None else list(map(id, _with_subclasses(cuda.CUDAGraph)))


def live(seconds: float) -> list[Any] | None:
    """All graph objects, or None if finding them could take longer than `seconds`. The heap is
    searched only if one has been made or dropped since the last call."""
    if (cuda := _cuda()) is None:
        return []
    references = sum(map(sys.getrefcount, _with_subclasses(cuda.CUDAGraph)))
    known = [reference() for reference in _last_search.get(references, ())]
    if references in _last_search and None not in known:
        return known
    if sys.getallocatedblocks() * timing.HEAP_WALK > seconds:
        return None
    found = instances_of(cuda.CUDAGraph)
    _last_search.clear()
    _last_search[references] = list(map(weakref.ref, found))
    return found


def is_captured(graph: Any) -> bool:
    """Whether its capture has ended, and it has not been reset."""
    try:
        graph.pool()
    except RuntimeError:
        return False
    return True


def captured(seconds: float) -> list[Any]:
    return list(filter(is_captured, live(seconds) or ()))


def any_captured(seconds: float) -> bool:
    return bool(captured(seconds))


# Captures that are under way.


def this_thread_is_capturing() -> bool:
    cuda = _cuda()
    return cuda is not None and bool(cuda.is_current_stream_capturing())


def _may_have_other_capturers() -> bool:
    return threading.active_count() > 1 or threading.get_ident() != threading.main_thread().ident


def one_is_beginning() -> bool:
    """Whether another thread is in torch's code for a capture. CUDA does not show a capture until
    it has begun, and it could begin between a look and the question that spoils it."""
    if not _may_have_other_capturers() or _cuda() is None:
        return False
    from . import threads  # Only a program with several threads needs it.

    return threads.any_other_is_in("torch/cuda/graphs.py", ("__enter__", "capture_begin"))


@functools.cache
def _streams_of(device: int) -> list[int]:
    """torch hands out the streams of a pool in turn, so taking them all changes no later choice."""
    cuda = _cuda()
    least, greatest = cuda.Stream.priority_range()
    priorities = range(greatest, least + 1)
    streams = (cuda.Stream(device, p) for p in priorities for _ in range(_STREAMS_IN_A_POOL))
    return list({stream.cuda_stream for stream in streams})


def _streams_that_others_may_capture() -> list[int]:
    if not _may_have_other_capturers() or (cuda := _cuda()) is None:
        return []
    if live(timing.BACKSTOP) == []:
        return []
    has_context = sys.modules["torch"]._C._cuda_hasPrimaryContext
    devices = filter(has_context, range(cuda.device_count()))
    return [stream for device in devices for stream in _streams_of(device)]


def another_thread_is_capturing() -> bool:
    """It sees captures on torch's own streams."""
    streams = _streams_that_others_may_capture()
    return one_is_beginning() or _core.WorkMark.any_is_capturing(streams)


def mark_work() -> _core.WorkMark | None:
    """A mark behind all work on the devices. None if the driver has no such mark, or if it would
    spoil a capture."""
    streams = _streams_that_others_may_capture()
    if this_thread_is_capturing() or one_is_beginning():
        return None
    return _core.WorkMark.record(streams)
