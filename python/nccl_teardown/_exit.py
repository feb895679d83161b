"""Bounds the exit of the interpreter, and keeps its exit code true.

Nothing here ends a process that is not exiting already, except `arm` and `end_now`, which are for
a caller that owns the process.
"""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import logging
import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NoReturn

from . import _calls, _core
from ._errors import exit_code
from ._report import Report, log, lost_saves

# What the interpreter gets after its atexit handlers, if a call of ours is still stuck.
FINALIZE_LIMIT = 8.0


@dataclass
class _State:
    pid: int = field(default_factory=os.getpid)
    watching: bool = False
    code: int | None = None  # Known only to the runner.
    dump_at_timer: bool = True
    lossy: list[Report] = field(default_factory=list)


_current = _State()


def _state() -> _State:
    """The child of a fork inherits neither its parent's exit code nor its lost saves."""
    global _current
    if _current.pid != os.getpid():
        _current = _State()
    return _current


class _AfterAtexit:
    """Held only by atexit, which lets go of it once every handler has run.

    The timer starts then, so that a slow upload in someone else's handler is not cut off.
    """

    def __init__(self) -> None:
        self._state = _state()

    def __call__(self) -> None:
        _core.park_threads_at_exit()

    def __del__(self) -> None:
        if self._state is _state() and not threading.main_thread().is_alive():
            _finalizing(self._state)


def _lost_a_save(state: _State) -> bool:
    lost = any(not report._raised for report in state.lossy)
    if lost:
        log(logging.ERROR, None, "a save was lost, so this process will not exit 0")
    return lost


def fail_forked_child() -> None:
    """A forked child of multiprocessing leaves through os._exit, past every exit handler."""
    if (
        multiprocessing.parent_process() is not None
        and _lost_a_save(_state())
        and not _child_exit_code()
    ):
        end_now(1)


def _child_exit_code() -> object:
    """What multiprocessing is about to exit with, which only its own frame on this stack knows."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == "multiprocessing.process":
            return frame.f_locals.get("exitcode")
    return None


def _finalizing(state: _State) -> None:
    if _lost_a_save(state):
        _core.fail_exit(1)
    if state.code is not None:
        arm(4 * FINALIZE_LIMIT if not _stuck() else FINALIZE_LIMIT, state.code)
    elif _stuck():
        # sys.exit's argument cannot be seen from here, and a failure must never become 0.
        arm(FINALIZE_LIMIT, exit_code(uncaught()) or 1)


def _stuck() -> bool:
    return _calls.any_running() or _core.Communicator.unfinished() > 0


def watch() -> None:
    """Call before starting anything that might still be stuck at exit."""
    state = _state()
    if not state.watching:
        state.watching = True
        atexit.register(_AfterAtexit())


def own(code: int) -> None:
    """Declares the code with which the process is on its way out."""
    watch()
    _state().code = code


def fail_on_lost_saves(report: Report) -> None:
    """Makes the exit code non-zero if `report` lost a save and is never raised."""
    if lost_saves(report.hooks):
        watch()
        _state().lossy.append(report)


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


def before_threads_join(function: Callable[[], object]) -> None:
    """Runs `function` when the main thread ends, before Python waits for the other threads."""
    # These register their joins on import, and the last one to register runs first.
    with contextlib.suppress(RuntimeError):  # The main thread has ended already.
        import concurrent.futures.process
        import concurrent.futures.thread  # noqa: F401

        pid = os.getpid()
        threading._register_atexit(lambda: os.getpid() == pid and function())  # type: ignore[attr-defined]


def arm(limit: float, code: int) -> None:
    """Ends the process with `code` in `limit` seconds, after dumping its stacks."""
    _core.arm_exit_timer(limit, code)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    state = _state()
    if state.dump_at_timer:
        state.dump_at_timer = False
        with contextlib.suppress(Exception):
            faulthandler.dump_traceback_later(max(limit - 0.1, 0.01), file=2)


def end_now(code: int) -> NoReturn:
    """Ends the process from any thread, without letting the main thread go on."""
    _core.arm_exit_timer(1.0, code)  # Flushing can block.
    for flush in (sys.stdout.flush, sys.stderr.flush, logging.shutdown):
        with contextlib.suppress(Exception):
            flush()
    os._exit(code)
