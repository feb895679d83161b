"""A rank's GPU, through the CUDA driver, so that it is the same with and without torch."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_size_t, c_void_p

_NON_BLOCKING_STREAM = 1
_BUFFER_BYTES = 1024


class Device:
    """Any thread may use it after `bind`. Its buffer and streams last as long as the process."""

    def __init__(self, index: int) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._context = c_void_p()
        self._streams: dict[int, c_void_p] = {}
        self.buffer = c_void_p()
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), index)
        self.bind()
        self._call("cuMemAlloc_v2", byref(self.buffer), c_size_t(_BUFFER_BYTES))

    def _call(self, name: str, *arguments: object) -> None:
        if code := getattr(self._driver, name)(*arguments):
            raise RuntimeError(f"{name} failed with CUDA error {code}")

    def bind(self) -> None:
        """Makes it the calling thread's device."""
        self._call("cuCtxSetCurrent", self._context)

    def stream(self, number: int) -> c_void_p:
        """The same stream for the same number, so that repeated cycles add none."""
        if number not in self._streams:
            stream = c_void_p()
            self._call("cuStreamCreate", byref(stream), _NON_BLOCKING_STREAM)
            self._streams[number] = stream
        return self._streams[number]

    def synchronize(self, stream: c_void_p) -> None:
        """Blocks for as long as the stream is stuck. The rank's parent holds the deadline."""
        self._call("cuStreamSynchronize", stream)

    def free_bytes(self) -> int:
        free = c_size_t()
        self._call("cuMemGetInfo_v2", byref(free), byref(c_size_t()))
        return free.value
