"""The raw communicators that are still open when the world ends.

A free waits for the whole device, so one that is stuck would hold up every group's.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Protocol

from .._base import timing
from .._base.background_call import BackgroundCall
from .._base.clock import Deadline, Latch
from .._base.stop import Cause, StopSignal
from .._report import Reason, Report, Result
from .._world.context import Context

_LEFT_OPEN = Cause(Reason.REQUESTED, "it was open at the end of the job")
_IN_THE_WAY = Cause(Reason.GRACE_EXPIRED, "the device's work did not finish at the world's end")


class RawClosing(Protocol):
    def wait(self, seconds: float, /) -> bool: ...
    def result(self) -> Result: ...


class Raw(Protocol):
    """What the job layer needs from a Communicator."""

    def _is_usable(self) -> bool: ...
    def _synchronize(self) -> bool: ...
    def _abort_for(self, cause: Cause) -> RawClosing: ...


class OpenCommunicators:
    """The Process owns it. Any thread may call, and nothing here waits.

    One that was made during a job is kept alive until that job's end, which could otherwise not
    abort it: the program's variables are gone by then.
    """

    def __init__(self) -> None:
        self._all = weakref.WeakKeyDictionary[Raw, None]()
        self._jobs: dict[Raw, tuple[object, ...]] = {}

    def add(self, comm: Raw, jobs: tuple[object, ...]) -> None:
        self._all[comm] = None
        if jobs:
            self._jobs[comm] = jobs

    def discard(self, comm: Raw) -> None:
        self._all.pop(comm, None)
        self._jobs.pop(comm, None)

    def usable(self) -> list[Raw]:
        alive = (ref() for ref in self._all.keyrefs())
        return [comm for comm in alive if comm is not None and comm._is_usable()]

    def made_during(self, job: object) -> list[Raw]:
        return [comm for comm, jobs in self._jobs.copy().items() if job in jobs]

    def job_closed(self, job: object) -> None:
        for comm, jobs in self._jobs.copy().items():
            if jobs[0] is job:
                self._jobs.pop(comm, None)


class Sweep:
    """Aborts the communicators in `own` together with the world's groups, and any other only if the
    device is stuck. The teardown's thread calls, and then the thread that waits for it.

    Nothing is aborted while a hook that was given up is running, since it would go on with garbage.
    """

    def __init__(
        self,
        context: Context,
        communicators: list[Raw],
        own: list[Raw],
        error: Cause | None,
        running_hooks: Callable[[], list[str]],
    ) -> None:
        self._clock, self._torch, self._running_hooks = context.clock, context.torch, running_hooks
        self._all, self._own, self._error = communicators, own, error
        self._closings: dict[Raw, RawClosing] = {}
        self._idle: BackgroundCall[bool] | None = None
        self._frees = Latch[BackgroundCall[None]]()
        self._end = self._clock.after(0)
        self.discarded = ""

    def _device_is_idle(self) -> Latch[float]:
        if self._idle is None:
            everything = self._all
            self._idle = BackgroundCall(
                self._clock, "drain", lambda: all(comm._synchronize() for comm in everything)
            )
        return self._idle.ended

    def _abort(self, communicators: list[Raw], cause: Cause) -> None:
        for comm in () if self._running_hooks() else communicators:
            if comm not in self._closings and comm._is_usable():
                self._closings[comm] = comm._abort_for(cause)

    def clear_the_way(self, deadline: Deadline, stop: StopSignal) -> None:
        """For a job that has not failed, once all its ranks have finished."""
        idle = self._device_is_idle()
        if stop.wait(deadline.within(timing.RAW_PATIENCE), idle) or stop.cause:
            return
        if self._torch.world() is not None:
            pending = BackgroundCall(self._clock, "read-records", self._pending)
            self._clock.after(timing.DRAIN_LOOK).wait(pending.ended)
            if pending.value != {}:  # It would go on with the aborted work's output.
                return
        self._abort(self._all, _IN_THE_WAY)
        if self._closings and self._clock.after(timing.FLAG_LIMIT).wait(idle):
            self.discarded = "work on a raw communicator never finished"

    def _pending(self) -> dict[str, str]:
        self._torch.try_to_bind(self._torch.current_device())
        return self._torch.pending_work()

    def start_frees(self, deadline: Deadline) -> None:
        """Never blocks. Harmless if repeated."""
        if not self._frees.is_set:
            self._end = deadline
            self._frees.set(BackgroundCall(self._clock, "sweep", self._sweep))

    def _sweep(self) -> None:
        # A graph may have captured them, and would keep the abort from ever returning.
        if not (self._own and self._torch.has_captured_graphs(timing.BACKSTOP)):
            self._abort(self._own, self._error or _LEFT_OPEN)
        patience = min(timing.STUCK_DEVICE, self._end.remaining() / 4)
        is_any_left = len(self._closings) < len(self._all)
        if is_any_left and not self._clock.after(patience).wait(self._device_is_idle()):
            self._abort(self._all, self._error or _IN_THE_WAY)

    @property
    def has_begun(self) -> bool:
        return self._frees.is_set

    def report(self, limit: float) -> Report:
        """Waits `limit` at most, and not past the deadline of the frees."""
        end = self._end.within(limit)
        if (call := self._frees.value) is not None:
            end.wait(call.ended)
        closings = list(self._closings.values())
        end.wait_in_slices(lambda length: all(c.wait(length / len(closings)) for c in closings))
        return Report([closing.result() for closing in closings])
