"""Calls that may never return, and waits that always do."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from . import _core
from ._policy import Deadline

T = TypeVar("T")

_running: set[Call[Any]] = set()
_in_child_reset = False


class Call(Generic[T]):
    """Runs `function` on a detached thread, which is abandoned if it never returns.

    Any thread may wait for it. The thread, not the caller, drops the last reference to `function`
    and to what it holds, before the call counts as done.
    """

    def __init__(self, function: Callable[[], T]) -> None:
        global _in_child_reset
        if not _in_child_reset:
            _in_child_reset = True
            os.register_at_fork(after_in_child=_running.clear)
        self.value: T | None = None
        self.error: BaseException | None = None
        self.ended_at = 0.0
        self._function = [function]
        self._done = threading.Event()
        _running.add(self)
        try:
            _core.spawn(self._run)
        except RuntimeError as error:  # The system has no thread left.
            self.error = error
            self._end()

    def _run(self) -> None:
        try:
            self.value = self._function.pop()()
        except BaseException as error:
            self.error = error
        self._end()

    def _end(self) -> None:
        self.ended_at = time.monotonic()
        _running.discard(self)
        self._done.set()

    def done(self) -> bool:
        return self._done.is_set()

    def succeeded(self) -> bool:
        return self.done() and self.error is None

    def wait(self, deadline: Deadline, unless: Callable[[], object] | None = None) -> bool:
        """Whether it ended by `deadline`, and before `unless()` came true."""
        return wait_for(self._done.wait, deadline, unless)


def wait_for(
    wait: Callable[[float], bool],
    deadline: Deadline,
    unless: Callable[[], object] | None = None,
    *,
    longest_slice: float = 0.05,
) -> bool:
    """Calls `wait(seconds)` in growing slices, so that signals and `unless` get their turn."""
    start = time.monotonic()
    while True:
        length = min(max((time.monotonic() - start) / 8, 0.002), longest_slice)
        if wait(min(length, deadline.remaining())):
            return True
        if deadline.passed() or (unless is not None and unless()):
            return wait(0)


def poll(condition: Callable[[], object], deadline: Deadline) -> bool:
    """Whether `condition()` came true by `deadline`."""

    def pause(length: float) -> bool:
        if condition():
            return True
        time.sleep(length)
        return False

    return wait_for(pause, deadline)


def any_running() -> bool:
    return bool(_running)
