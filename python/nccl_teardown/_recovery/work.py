"""Waits for the work that a block has enqueued."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._base import timing
from .._base.background_call import BackgroundCall
from .._base.clock import Deadline, Latch
from .._base.stop import Cause
from .._context import Context
from .._errors import describe
from .._report import Reason
from .targets import Targets


def _poll(deadline: Deadline, unless: Latch[Any], is_done: Callable[[], bool]) -> bool:
    while not is_done():
        if deadline.within(timing.WORK_LOOK).wait(unless) or deadline.passed():
            return False
    return True


class Work:
    """For the block's thread, at the block's end.

    NCCL does not say which stream a raw communicator was given, and torch does not record a graph's
    replay. So the proof is that everything on the device has finished. If that takes long, and the
    targets are groups that torch keeps records of, other streams' work is not waited for.
    """

    def __init__(self, context: Context, targets: Targets) -> None:
        self._clock, self._torch, self._targets = context.clock, context.torch, targets
        self._sync: BackgroundCall[None] | None = None
        self._stream_is_done: Callable[[], bool] | None = None
        self._is_on_record = not targets.raw
        self.error: Cause | None = None

    def finishes(self, deadline: Deadline, unless: Latch[Any]) -> bool:
        """False if time is up, or `unless` is set. A device error ends the work, and sets
        `error`."""
        targets = self._targets
        if targets.have_call_in_progress() and not _poll(
            deadline, unless, lambda: not targets.have_call_in_progress()
        ):
            return False
        # A capture only records its work, and asking the device would spoil it.
        has_work = targets.use_device and not self._torch.is_capturing()
        if has_work and targets.streams:
            events = [stream.record_event() for stream in targets.streams]
            if not _poll(deadline, unless, lambda: all(event.query() for event in events)):
                return False
        elif has_work:
            mark = self._torch.mark_work()
            length = 0.0
            while not self._device_is_done(mark, length):
                if unless.is_set or deadline.passed():
                    return False
                if length and self._groups_are_done():
                    break
                length = min(timing.BLOCK_LOOK, deadline.remaining())
        return all(_poll(deadline, unless, probe.gloo_is_idle) for probe in targets.probes)

    def _device_is_done(self, mark: Any, seconds: float) -> bool:
        if mark is not None:
            if code := mark.wait(seconds):
                self.error = Cause(Reason.NCCL_ERROR, f"the device has CUDA error {code}")
            return code is not None
        self._sync = self._sync or BackgroundCall(self._clock, "drain", self._synchronize)
        if self._clock.after(seconds).wait(self._sync.ended) and self._sync.error:
            self.error = Cause(Reason.NCCL_ERROR, describe(self._sync.error))
        return self._sync.ended.is_set

    def _synchronize(self) -> None:
        if self._targets.probes:
            self._torch.synchronize()
        if not all(comm._synchronize() for comm in self._targets.raw):
            raise RuntimeError("the device has an error")

    def _groups_are_done(self) -> bool:
        if not self._is_on_record:
            return False
        try:
            self._stream_is_done = self._stream_is_done or self._torch.mark_current_stream()
            names = {probe.name for probe in self._targets.probes if probe.uses_device}
            if not self._stream_is_done() or names & self._torch.pending_work().keys():
                return False
            self._is_on_record = names <= self._torch.records.groups_on_record()
        except RuntimeError:  # A device error, which the device's own answer will give.
            self._is_on_record = False
        return self._is_on_record
