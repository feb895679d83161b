"""The queue of work that must end before the world is torn down."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import threading
import time
from collections.abc import Callable
from typing import Literal

from .. import _exit, _policy
from .._calls import Call
from .._errors import describe
from .._groups import devices
from .._policy import Deadline, Seconds
from .._report import HookResult, Report, log, lost_saves

SAVE_TIMEOUT = 600.0

_lock = threading.RLock()  # A signal handler may call in.
_queue: list[Hook] = []
_overran: list[Hook] = []
_inside = threading.local()
_watching_pid: int | None = None


class Hook:
    """One entry in the queue. It stays there while it runs, so a second teardown waits for it."""

    def __init__(
        self,
        name: str,
        function: Callable[[], object],
        *,
        timeout: float,
        always: bool,
        is_save: bool = False,
        unsaved: Callable[[], bool] = lambda: False,
    ) -> None:
        self._name, self._function, self._timeout = name, function, timeout
        self._always, self._is_save = always, is_save
        self._due_at_exit = is_save
        self._unsaved = unsaved  # Whether skipping it would lose a save.
        self._call: Call[object] | None = None
        self._began = 0.0
        _watch_exit()
        with _lock:
            _queue.append(self)

    @property
    def started(self) -> bool:
        return self._call is not None

    def remove(self) -> None:
        """Takes it out of the queue. Harmless if it has run or been removed."""
        with _lock, contextlib.suppress(ValueError):
            _queue.remove(self)

    def _run(self, success: bool, cut_off: Callable[[], bool]) -> HookResult:
        with _lock:
            if self._call is None:
                if not (success or self._always):
                    if self._unsaved():
                        return HookResult(self._name, "failed", 0.0, "it needs every rank")
                    return HookResult(self._name, "skipped", 0.0)
                self._began = time.monotonic()
                self._call = Call(functools.partial(_call, self._function, devices.current()))
        self._call.wait(Deadline.after(0.05))  # Even without a budget, a quick one gets to end.
        ended = self._call.wait(Deadline(self._began + self._timeout), cut_off)
        seconds = time.monotonic() - self._began
        if not ended:
            _overran.append(self)
            return HookResult(
                self._name, "overran", seconds, f"still running after {seconds:.1f} s"
            )
        if self._call.error is not None:
            return HookResult(self._name, "failed", seconds, describe(self._call.error))
        return HookResult(self._name, "finished", seconds)


def _call(function: Callable[[], object], device: int | None) -> None:
    _inside.hook = True
    devices.bind(device)
    function()


def run(
    report: Report,
    *,
    success: bool,
    cut_off: Callable[[], bool] = lambda: False,
    only: Callable[[Hook], bool] = lambda hook: True,
) -> list[HookResult]:
    """Runs the queue, first in, first out. Each entry has its own timeout.

    Each result goes into `report` at once, since a signal handler may raise before the last. A
    save that is lost fails the exit code, unless `report` is raised.
    """
    results: list[HookResult] = []
    while not getattr(_inside, "hook", False):
        with _lock:
            hook = next(filter(only, _queue), None)
        if hook is None:
            break
        results.append(hook._run(success, cut_off))
        report.hooks.append(results[-1])
        hook.remove()
        if lost_saves(results[-1:]):
            _exit.fail_on_lost_saves(report)
            log(logging.ERROR, None, str(results[-1]))
    return results


def finish_saves(*, success: bool) -> Report:
    report = Report()
    run(report, success=success, only=lambda hook: hook._is_save)
    return report


def put_off(*, success: bool) -> None:
    """Call after a teardown that left the queue alone. If no other follows, the exit runs it."""
    with _lock:
        for hook in _queue:
            hook._due_at_exit = success or hook._always or hook._is_save


def _watch_exit() -> None:
    global _watching_pid
    if _watching_pid != os.getpid():
        _watching_pid = os.getpid()
        _queue.clear()  # A fork's child must not run its parent's hooks.
        _overran.clear()
        _exit.watch()
        _exit.before_threads_join(_main_thread_ended)
        os.register_at_fork(after_in_child=_queue.clear)


def _main_thread_ended() -> None:
    run(Report(), success=_exit.uncaught() is None, only=lambda hook: hook._due_at_exit)
    _exit.fail_forked_child()
    if any(hook._call is not None and not hook._call.done() for hook in _overran):
        _exit.arm(_exit.FINALIZE_LIMIT, 1)  # Python is about to wait for that save's thread.


def before_teardown(
    function: Callable[[], object],
    *,
    when: Literal["success", "always"] = "success",
    timeout: Seconds = SAVE_TIMEOUT,
) -> Hook:
    """Calls `function()` once, before the world is torn down. Returns a handle with `remove()`.

    It runs on a thread of its own, on the caller's GPU, and is abandoned after `timeout`. With
    `when="always"` it runs after a failure too, and must then not need any peer.
    """
    if not callable(function):
        raise TypeError(f"before_teardown needs a function, not {function!r}")
    always = _policy.choice("when", when, ("success", "always")) == "always"
    name = getattr(function, "__qualname__", type(function).__name__)
    return Hook(name, function, timeout=_policy.seconds("timeout", timeout), always=always)
