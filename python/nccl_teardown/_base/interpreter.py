"""What Python lets us see of its own exit, and the points in it at which we can act."""

from __future__ import annotations

import atexit
import contextlib
import dis
import gc
import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from .. import _core
from .._errors import exit_code
from . import arguments


def uncaught() -> BaseException | None:
    """The exception that is ending the interpreter, if it is ending, and by one."""
    interactive = hasattr(sys, "ps1") or sys.flags.inspect
    # pytest sets last_value for any failed test. The interpreter's own traceback starts at the top.
    error = getattr(sys, "last_value", None)
    top = getattr(sys, "last_traceback", None)
    outermost = top is not None and top.tb_frame.f_globals.get("__name__") in (
        "__main__",
        "runpy",
    )
    return error if outermost and not interactive else None


def handled_failure() -> BaseException | None:
    """The exception that this thread is handling, or that is ending the interpreter."""
    handled = sys.exc_info()[1]
    return arguments.failure(uncaught() if handled is None else handled)


class Place(NamedTuple):
    """Where a thread is. Two are equal only within one call of a function."""

    frame: FrameType | None = None
    instruction: int = 0

    @property
    def module(self) -> str:
        return "" if self.frame is None else str(self.frame.f_globals.get("__name__"))


@contextlib.contextmanager
def without_gc() -> Iterator[None]:
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _of_thread(ask: Callable[[], dict[int, Any]], thread: threading.Thread) -> Any:
    """Before Python 3.12 a collection can start inside `ask`, which holds a lock of the
    interpreter's, and a finalizer that releases the GIL can then deadlock the process."""
    with without_gc() if sys.version_info < (3, 12) else contextlib.nullcontext():
        return ask().get(thread.ident or 0)


def place_of(thread: threading.Thread) -> Place:
    frame = _of_thread(sys._current_frames, thread)
    return Place() if frame is None else Place(frame, frame.f_lasti)


def handled_by(thread: threading.Thread) -> BaseException | None:
    """The exception whose `except` or `finally` block that thread is in."""
    handled = _of_thread(sys._current_exceptions, thread)
    error = handled[1] if isinstance(handled, tuple) else handled  # A tuple before Python 3.12.
    return error if isinstance(error, BaseException) else None


def is_multiprocessing_child() -> bool:
    """Such a child, if it was forked, leaves through os._exit, past every atexit handler."""
    return multiprocessing.parent_process() is not None


def other_threads_are_working() -> bool:
    """Whether Python will wait for a thread of the program's, other than an idle executor's."""
    frames = sys._current_frames()

    def is_idle(thread: threading.Thread) -> bool:
        if hasattr(thread, "pending_work_items"):  # It manages a ProcessPoolExecutor.
            return not thread.pending_work_items
        frame = frames.get(thread.ident or 0)
        place = frame and (frame.f_globals.get("__name__"), frame.f_code.co_name)
        if place != ("concurrent.futures.thread", "_worker"):
            return False
        return bool(frame and frame.f_locals["work_queue"].empty())

    others = (thread for thread in threading.enumerate() if thread is not threading.main_thread())
    return any(not (thread.daemon or is_idle(thread)) for thread in others)


def native_threads_run_python() -> bool:
    """Whether a thread that neither `threading` nor this package has started is in Python code."""
    with without_gc():  # As in _of_thread.
        frames = sys._current_frames()
    for ident, frame in frames.items():
        outermost = [caller for caller, _ in traceback.walk_stack(frame)][-1]
        starter = Place(outermost).module.partition(".")[0]
        if ident != threading.main_thread().ident and starter not in ("threading", "nccl_teardown"):
            return True
    return False


def _exit_code_of_program(outermost: FrameType | None) -> int | None:
    """None after sys.exit, whose argument Python does not reveal."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == "multiprocessing.process":
            code = frame.f_locals.get("exitcode")
            return code if isinstance(code, int) else None
    if (error := uncaught()) is not None:
        return exit_code(error)
    if outermost is None:
        return None
    # A frame that has ended still points at the instruction that ended it.
    instruction = dis.opname[outermost.f_code.co_code[outermost.f_lasti]]
    return 0 if instruction.startswith("RETURN") else None


def when_main_thread_ends(function: Callable[[int | None], object]) -> None:
    """Calls `function(exit code or None)` before Python waits for the other threads."""
    pid, frames = os.getpid(), [sys._current_frames().get(threading.main_thread().ident or 0)]
    while frames[0] is not None and frames[0].f_back is not None:
        frames[0] = frames[0].f_back

    def ended() -> None:
        code = _exit_code_of_program(frames.pop())  # The frame would keep its globals alive.
        if os.getpid() == pid:
            function(code)

    with contextlib.suppress(RuntimeError):  # The main thread has ended already.
        # These register their joins on import, and the last one to register runs first.
        import concurrent.futures.process
        import concurrent.futures.thread  # noqa: F401

        threading._register_atexit(ended)  # type: ignore[attr-defined]


class _ExitHandler:
    """Only atexit holds this, and lets go of it once every handler has run.

    That holds even for a handler that is registered from inside another, which is never called.
    """

    def __init__(self, during: Callable[[], None], after: Callable[[], None]) -> None:
        self._during, self._after, self._pid = during, after, os.getpid()

    def _is_exiting(self) -> bool:
        return self._pid == os.getpid() and not threading.main_thread().is_alive()

    def __call__(self) -> None:
        if self._is_exiting():
            self._during()

    def __del__(self) -> None:
        _core.park_threads_at_exit()
        if self._is_exiting():
            self._after()


def at_exit(during: Callable[[], None], after: Callable[[], None]) -> None:
    """Calls `during()` as an atexit handler, and `after()` once all handlers have run."""
    atexit.register(_ExitHandler(during, after))
