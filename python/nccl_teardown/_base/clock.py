"""Time, threads and waiting. Everything that blocks goes through a Clock, so tests can set it."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from .. import _core
from . import timing

T = TypeVar("T")


class Alarm:
    """Wakes one sleeping thread. `ring` is safe on any thread and in a signal handler."""

    def __init__(self) -> None:
        self._silent = threading.Lock()
        self._silent.acquire()

    def ring(self) -> None:
        with contextlib.suppress(RuntimeError):  # It has been rung already.
            self._silent.release()

    def sleep(self, seconds: float) -> None:
        """May return early."""
        if threading.get_ident() == threading.main_thread().ident:
            seconds = min(seconds, timing.SIGNAL_SLICE)
        elif seconds < timing.FOREVER / 2:  # The clock notices a stop only while it is being read.
            seconds = min(seconds, timing.HEARTBEAT)
        self._silent.acquire(timeout=seconds)


class Clock:
    """The real clock and real threads. `now` stands still while the process is stopped."""

    def now(self) -> float:
        return _core.running_time()

    def wall(self) -> float:
        return time.time()

    def alarm(self) -> Alarm:
        return Alarm()

    def start_thread(self, name: str, function: Callable[[], object]) -> None:
        """Starts a detached thread. Raises RuntimeError if the system has none left."""
        _core.spawn(f"nt-{name}", function)

    def at(self, moment: float) -> Deadline:
        return Deadline(moment, self)

    def after(self, seconds: float) -> Deadline:
        return self.at(self.now() + seconds)

    def never(self) -> Deadline:
        return self.after(timing.FOREVER)


class Latch(Generic[T]):
    """A value that is set once: a compare-and-set that threads can wait for.

    It takes no lock, so a signal handler may use it in the middle of any other use.
    """

    def __init__(self) -> None:
        self._box: dict[None, list[T]] = {}
        self._alarms: dict[Alarm, None] = {}

    def set(self, value: T) -> bool:
        """Returns whether this call was the first."""
        mine = [value]
        first = self._box.setdefault(None, mine) is mine
        for alarm in tuple(self._alarms):
            alarm.ring()
        return first

    @property
    def is_set(self) -> bool:
        return bool(self._box)

    @property
    def value(self) -> T | None:
        return self._box[None][0] if self._box else None


@dataclass(frozen=True, order=True)
class Deadline:
    """A moment on a clock."""

    at: float
    clock: Clock = field(compare=False)

    def remaining(self) -> float:
        return max(0.0, self.at - self.clock.now())

    def passed(self) -> bool:
        return self.clock.now() >= self.at

    def within(self, seconds: float) -> Deadline:
        """This deadline, or `seconds` from now if that is sooner."""
        return min(self, self.clock.after(seconds))

    def shifted(self, seconds: float) -> Deadline:
        return self.clock.at(self.at + seconds)

    def wait(self, *latches: Latch[Any]) -> bool:
        """Blocks until one of `latches` is set, or until this deadline. Returns whether one is."""
        alarm = self.clock.alarm()
        try:
            for latch in latches:
                latch._alarms[alarm] = None
            while True:
                passed = self.passed()  # First, so that a latch that was set in time counts.
                if any(latch.is_set for latch in latches):
                    return True
                if passed:
                    return False
                alarm.sleep(self.remaining())
        finally:
            for latch in latches:
                latch._alarms.pop(alarm, None)

    def wait_in_slices(
        self,
        wait: Callable[[float], object],
        longest: float = timing.LONGEST_POLL,
        shortest: float = 0,
    ) -> bool:
        """Calls `wait(seconds)`, with growing slices, until it returns true or time is up."""
        began = self.clock.now()
        while True:
            length = min(max((self.clock.now() - began) / 8, timing.FIRST_POLL), longest)
            length = max(length, shortest)
            if wait(min(length, self.remaining())):
                return True
            if self.passed():
                return bool(wait(0))

    def poll(
        self,
        condition: Callable[[], object],
        longest: float = timing.LONGEST_POLL,
        shortest: float = 0,
    ) -> bool:
        """Whether `condition()` came true in time. For what has no latch."""
        return self.wait_in_slices(
            lambda length: condition() or self.clock.after(length).wait(), longest, shortest
        )
