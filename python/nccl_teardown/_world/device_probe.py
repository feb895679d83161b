"""Asks, again and again, whether the device is stuck."""

from __future__ import annotations

from .._base.background_call import BackgroundCall
from .._base.clock import Clock, Latch
from .._torch.seam import Torch


class DeviceProbe:
    """For one thread. A stuck device costs one blocked thread, however often it is asked."""

    def __init__(self, clock: Clock, torch: Torch) -> None:
        self._clock, self._torch = clock, torch
        self._call: BackgroundCall[None] | None = None

    def idle(self) -> Latch[float]:
        """The latch is set once the device has finished its work. Never blocks."""
        if self._call is None or self._call.ended.is_set:
            self._call = BackgroundCall(self._clock, "drain", self._torch.synchronize)
        return self._call.ended
