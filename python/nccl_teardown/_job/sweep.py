"""The raw communicators that are still open when the world ends.

A free waits for the whole device, so one that is stuck would hold up every group's.
"""

from __future__ import annotations

from .._base import timing
from .._base.background_call import BackgroundCall
from .._base.clock import Deadline, Latch
from .._base.stop import Cause, StopSignal
from .._communicators import ras
from .._communicators.handle import Closing, RawHandle
from .._context import Context
from .._errors import describe
from .._report import Reason, Report
from .._store.finished import FinishedRank
from .._teardown.request import Request, still_running

_LEFT_OPEN = Cause(Reason.REQUESTED, "it was open at the end of the job")
_IN_THE_WAY = Cause(Reason.GRACE_EXPIRED, "the device's work did not finish at the world's end")


class Sweep:
    """Aborts the communicators in `own` together with the world's groups, and any other only if the
    device is stuck. The teardown's thread calls, and then the thread that waits for it.

    Nothing is aborted while a hook that was given up is running, since it would go on with garbage.
    """

    def __init__(self, context: Context, request: Request, own: list[RawHandle]) -> None:
        self._clock, self._torch, self._overran = context.clock, context.torch, request.overran
        self._all: list[RawHandle] = context.communicators.usable()
        self._own = [comm for comm in own if comm in self._all]
        self._error = (
            None if request.error is None else Cause(Reason.ERROR, describe(request.error))
        )
        self._closings: dict[RawHandle, Closing] = {}
        self._asked: BackgroundCall[bool] | None = None
        self._next_question = self._clock.after(timing.STANDSTILL)
        self._idle: BackgroundCall[bool] | None = None
        self._frees = Latch[BackgroundCall[None]]()
        self._end = self._clock.after(0)
        self.discarded = ""

    def _device_is_idle(self) -> Latch[float]:
        if self._idle is None:
            everything = self._all
            self._idle = BackgroundCall(
                self._clock, "drain", lambda: all(comm.native.synchronize() for comm in everything)
            )
        return self._idle.ended

    def _abort(self, communicators: list[RawHandle], cause: Cause) -> None:
        for comm in () if still_running(self._overran) else communicators:
            if comm not in self._closings and comm.pointer():
                self._closings[comm] = comm.abort_for(cause)

    def has_work(self) -> bool:
        return not self._clock.after(timing.IDLE_DEVICE).wait(self._device_is_idle())

    def is_stuck(self, finished: FinishedRank | None) -> bool:
        """Whether NCCL's own counts prove that. Call now and then; it never blocks."""

        def ask() -> bool:
            all_have_finished = finished is not None and finished.all_have_finished()
            return ras.has_endless_work(all_have_finished=all_have_finished)

        if self._asked is not None and (self._asked.value or not self._asked.ended.is_set):
            return bool(self._asked.value)
        if self._next_question.passed():
            self._next_question = self._clock.after(timing.STANDSTILL)
            self._asked = BackgroundCall(self._clock, "ask-ras", ask)
        return False

    def clear_the_way(self, deadline: Deadline, stop: StopSignal) -> None:
        """For a job that has not failed. Their work gets until `deadline`."""
        idle = self._device_is_idle()
        if stop.wait(deadline, idle) or stop.cause:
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
        self._torch.bind_for_reading(self._torch.current_device())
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
        patience = min(timing.STANDSTILL, self._end.remaining() / 4)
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
