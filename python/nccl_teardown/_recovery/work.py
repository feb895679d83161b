"""Waits for the work that a block has enqueued.

NCCL does not say which stream a raw communicator was given, and torch does not record a graph's
replay. So unless the block has named its streams, the proof is that everything on the device has
finished. Asking that would spoil a capture on any other thread, so it is put off until there is
none. Meanwhile, and if the device takes long, groups that torch keeps records of are done once
those records and the current stream say so.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from .. import _core
from .._base import graphs, timing
from .._base.background_call import BackgroundCall
from .._base.clock import Deadline, Latch
from .._base.stop import Cause
from .._communicators.status import stream_address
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
    """For the block's thread, at the block's end."""

    def __init__(self, context: Context, targets: Targets) -> None:
        self._context = context
        self._clock = context.clock
        self._targets = targets
        self._mark: _core.WorkMark | None = None
        self._sync: BackgroundCall[None] | None = None  # For a driver that has no such mark.
        self._stream_is_done: Callable[[], bool] | None = None
        self._is_on_record = not targets.raw
        self.error: Cause | None = None

    def finishes(self, deadline: Deadline, unless: Latch[Any]) -> bool:
        """False if time is up, or `unless` is set. A device error ends the work, and sets
        `error`."""
        targets = self._targets
        if not _poll(deadline, unless, lambda: not targets.have_call_in_progress()):
            return False
        # A capture only records its work.
        if targets.use_device and not graphs.this_thread_is_capturing():
            wait = self._wait_for_streams if targets.named.streams else self._wait_for_device
            if not wait(deadline, unless):
                return False
        return all(_poll(deadline, unless, probe.gloo_is_idle) for probe in targets.probes)

    def _wait_for_streams(self, deadline: Deadline, unless: Latch[Any]) -> bool:
        try:
            marks = list(map(self._mark_stream, self._targets.named.streams))
            return _poll(deadline, unless, lambda: all(is_done() for is_done in marks))
        except RuntimeError as error:
            self.error = Cause(Reason.NCCL_ERROR, str(error))
            return True

    def _mark_stream(self, stream: Any) -> Callable[[], bool]:
        """Returns what tells whether the work that is on it now has finished."""
        raw = self._targets.raw
        library = raw[0].library if raw else self._context.torch.nccl_library()
        if library is None:  # torch has hidden its NCCL, through which we reach the driver.
            is_done: Callable[[], bool] = stream.record_event().query
            return is_done
        device = getattr(stream, "device_index", raw[0].device if raw else library.device_of(0))
        address = stream_address(stream, device)
        if _core.state_of_stream(library, device, address) != "busy":
            return lambda: True
        return _core.StreamMark(library, device, address).is_done

    def _wait_for_device(self, deadline: Deadline, unless: Latch[Any]) -> bool:
        length = 0.0
        while not self._device_is_done(length):
            if unless.is_set or deadline.passed():
                return False
            is_asked = self._mark is not None or self._sync is not None
            if (length or not is_asked) and self._groups_are_done():
                break
            length = min(timing.BLOCK_LOOK if is_asked else timing.FIRST_POLL, deadline.remaining())
        return True

    def _device_is_done(self, seconds: float) -> bool:
        if self._mark is None and self._sync is None:
            self._ask_device()
        if self._mark is not None:
            if code := self._mark.wait(seconds):
                self.error = Cause(Reason.NCCL_ERROR, f"the device has CUDA error {code}")
            return code is not None
        if self._sync is None:
            self._clock.after(seconds).wait()
            return False
        if self._clock.after(seconds).wait(self._sync.ended) and self._sync.error:
            self.error = Cause(Reason.NCCL_ERROR, describe(self._sync.error))
        return self._sync.ended.is_set

    def _ask_device(self) -> None:
        if _core.WorkMark.is_supported():
            self._mark = graphs.mark_work()
        elif not graphs.another_thread_is_capturing():
            self._sync = BackgroundCall(self._clock, "drain", self._synchronize)

    def _synchronize(self) -> None:
        if self._targets.probes:
            self._context.torch.synchronize()
        if not all(handle.native.synchronize() for handle in self._targets.raw):
            raise RuntimeError("the device has an error")

    def _groups_are_done(self) -> bool:
        if not self._is_on_record:
            return False
        torch = self._context.torch
        try:
            if self._stream_is_done is None:
                cuda = sys.modules["torch"].cuda
                has_stream = cuda.is_initialized()
                self._stream_is_done = (
                    self._mark_stream(cuda.current_stream()) if has_stream else None
                )
            if self._stream_is_done is not None and not self._stream_is_done():
                return False
            backlog = torch.backlog_of([p.group for p in self._targets.probes if p.uses_device])
        except RuntimeError:  # A device error, which the device's own answer will give.
            self._is_on_record = False
            return False
        return backlog.is_recorded and not backlog.on_record
