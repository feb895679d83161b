"""Threads that note two moments of a teardown: when a blocked caller goes on, and when the device's
memory is back. Neither need be the moment at which the teardown's call returns.

Their times are those of `time.perf_counter`.
"""

from __future__ import annotations

import threading
import time
from ctypes import c_void_p

from .device import Device

_MEMORY_LOOK = 0.002


class BlockedCaller:
    """A thread that waits for a stuck stream, as a training thread would."""

    def __init__(self, device: Device, stream: c_void_p) -> None:
        self._released_at: float | None = None
        self._thread = threading.Thread(target=self._block, args=(device, stream), daemon=True)
        self._thread.start()

    def _block(self, device: Device, stream: c_void_p) -> None:
        device.bind()
        device.synchronize(stream)
        self._released_at = time.perf_counter()

    def released_at(self, patience: float) -> float | None:
        """None if it is still blocked after `patience` more seconds."""
        self._thread.join(patience)
        return self._released_at


class MemoryWatcher:
    """A thread that reads the device's free memory every 2 ms, until that has reached `goal`."""

    def __init__(self, device: Device, goal: int) -> None:
        self._grew_at: float | None = None
        self._stop = threading.Event()
        arguments = (device, device.free_bytes(), goal)
        self._thread = threading.Thread(target=self._watch, args=arguments, daemon=True)
        self._thread.start()

    def _watch(self, device: Device, most: int, goal: int) -> None:
        device.bind()
        while most < goal and not self._stop.wait(_MEMORY_LOOK):
            free = device.free_bytes()
            if free > most:
                most = free
                self._grew_at = time.perf_counter()

    def back_at(self, patience: float) -> float | None:
        """When the last memory came back, or None if none has. What has not come back after
        `patience` more seconds is left out."""
        self._thread.join(patience)
        self._stop.set()
        return self._grew_at
