"""Tells a thread that is blocked on communication from one that is doing its own work."""

from __future__ import annotations

import threading
from typing import Any

from .._base import timing
from .._base.clock import Latch
from .context import Context
from .device_probe import DeviceProbe


class Blockage:
    """For one side thread, and only once something has gone wrong: it may ask the device."""

    def __init__(self, context: Context) -> None:
        self._context, self._clock = context, context.clock
        self._probe = DeviceProbe(context.clock, context.torch)

    def holds(self, thread: threading.Thread, unless: Latch[Any]) -> bool:
        """Whether `thread` stays in one place, while the device is stuck or that place is a call
        to its peers. Takes STUCK_DEVICE at most."""
        place_of = self._context.system.place_of
        place = place_of(thread)

        def stays(seconds: float, moving: Latch[Any]) -> bool:
            return not self._clock.after(seconds).poll(
                lambda: moving.is_set or unless.is_set or place_of(thread) != place,
                timing.THREAD_LOOK,
            )

        if not stays(timing.STILL_THREAD, unless):
            return False
        is_in_torch = self._context.torch.is_communicating(place.module)
        rest = timing.STUCK_DEVICE - timing.STILL_THREAD
        return stays(rest, unless if is_in_torch else self._probe.idle())
