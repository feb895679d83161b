"""What this process's threads are doing, seen from another thread and without disturbing them."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from .. import _core
from .interpreter import is_programs_code, without_gc

_TASKS = Path("/proc/self/task")
_CALLS_DEEP = 5
_SWITCHES = re.compile(rb"\nvoluntary_ctxt_switches:\s*(\d+)")
# A thread whose innermost frame is in one of these only waits for another thread.
_PARKED_IN = ("threading", "selectors", "concurrent.futures.thread")


class Place(NamedTuple):
    """Where a thread is. Two are equal only within one call of a function."""

    frame: FrameType | None = None
    instruction: int = 0

    @property
    def module(self) -> str:
        return "" if self.frame is None else str(self.frame.f_globals.get("__name__"))

    @property
    def is_parked(self) -> bool:
        return self.module in _PARKED_IN


def _of_threads(ask: Callable[[], dict[int, Any]]) -> dict[int, Any]:
    """Before Python 3.12 a collection can start inside `ask`, which holds a lock of the
    interpreter's, and a finalizer that releases the GIL can then deadlock the process."""
    with without_gc() if sys.version_info < (3, 12) else contextlib.nullcontext():
        return ask()


def place_of(thread: threading.Thread) -> Place:
    frame = _of_threads(sys._current_frames).get(thread.ident or 0)
    return Place() if frame is None else Place(frame, frame.f_lasti)


def tops_of_others() -> dict[int, FrameType]:
    """The innermost frame of each other thread, by its identifier."""
    tops = _of_threads(sys._current_frames)
    del tops[threading.get_ident()]  # This frame would hold itself, and all that its callers have.
    return tops


def any_other_calls(instance: object, methods: tuple[str, ...]) -> bool:
    """Whether the innermost Python frame of another thread is one of these methods of it."""
    tops = tops_of_others().values()
    return any(t.f_code.co_name in methods and t.f_locals.get("self") is instance for t in tops)


def any_other_is_in(file: str, functions: tuple[str, ...]) -> bool:
    """Whether another thread is inside one of these functions, or in what that has called."""
    for top in tops_of_others().values():
        for frame, _ in itertools.islice(traceback.walk_stack(top), _CALLS_DEEP):
            if frame.f_code.co_name in functions and frame.f_code.co_filename.endswith(file):
                return True
    return False


def handled_by(thread: threading.Thread) -> BaseException | None:
    """The exception whose `except` or `finally` block that thread is in."""
    handled = _of_threads(sys._current_exceptions).get(thread.ident or 0)
    error = handled[1] if isinstance(handled, tuple) else handled  # A tuple before Python 3.12.
    return error if isinstance(error, BaseException) else None


def native_id(thread: threading.Thread) -> int:
    """In the child of a fork, Python still has the parent's for the main thread."""
    return os.getpid() if thread is threading.main_thread() else thread.native_id or 0


def steps_of(thread: threading.Thread, *, exactly: bool = True) -> object:
    """Differs from the last answer if the thread has gone on meanwhile, even round a loop. Python
    tells that of its main thread. For any other, the kernel counts how often it has slept, which
    a look at its stack changes too. Without `exactly`, only its place counts."""
    if thread is threading.main_thread():
        return _core.main_thread_steps()
    place, sleeps = place_of(thread), None
    with contextlib.suppress(OSError):
        status = (_TASKS / str(thread.native_id) / "status").read_bytes() if exactly else b""
        sleeps = _SWITCHES.findall(status)
    return place.frame and place.frame.f_code, place.instruction, sleeps


def named(prefix: str) -> list[int]:
    """The ids of the native threads whose name begins so."""
    found = []
    for task in _TASKS.iterdir():
        with contextlib.suppress(OSError):
            found += [int(task.name)] * (task / "comm").read_bytes().startswith(prefix.encode())
    return found


def of_program() -> list[threading.Thread]:
    """The threads that `threading` has started, and so none of this package's."""
    return [t for t in threading.enumerate() if not isinstance(t, threading._DummyThread)]


def manages_processes(thread: threading.Thread) -> bool:
    """Whether it is a ProcessPoolExecutor's."""
    return hasattr(thread, "pending_work_items")


def runs_programs_code(thread: threading.Thread) -> bool:
    frames = traceback.walk_stack(top) if (top := place_of(thread).frame) else ()
    return any(is_programs_code(frame.f_globals) for frame, _ in frames)


def is_working(thread: threading.Thread) -> bool:
    """Whether Python would wait for it at exit, and it is not an idle executor's."""
    if thread.daemon or thread is threading.main_thread() or not thread.is_alive():
        return False
    if manages_processes(thread):
        return bool(vars(thread)["pending_work_items"])
    place = place_of(thread)
    if place.module != "concurrent.futures.thread" or place.frame is None:
        return True
    return place.frame.f_code.co_name != "_worker" or not place.frame.f_locals["work_queue"].empty()


def has_forgotten_thread() -> bool:
    """Before 3.13, Python does not wait at exit for a thread whose `join` a signal handler has
    interrupted with an exception. Whether such a thread is at work in the program's code."""
    others = (t for t in of_program() if not (t.daemon or t is threading.main_thread()))
    return any(runs_programs_code(t) and not place_of(t).is_parked for t in others)


def any_is_working() -> bool:
    return any(map(is_working, of_program()))


@contextlib.contextmanager
def as_ordinary_thread() -> Iterator[None]:
    """For a thread of ours that runs the program's code. `threading` takes it for a daemon, and so
    would make one of each thread that it starts."""
    own: Any = threading.current_thread()
    own._daemonic = False
    try:
        yield
    finally:
        own._daemonic = True


def native_ones_run_python() -> bool:
    """Whether a thread that neither `threading` nor this package has started is in Python code."""
    for ident, frame in _of_threads(sys._current_frames).items():
        outermost = [caller for caller, _ in traceback.walk_stack(frame)][-1]
        starter = Place(outermost).module.partition(".")[0]
        if ident != threading.main_thread().ident and starter not in ("threading", "nccl_teardown"):
            return True
    return False
