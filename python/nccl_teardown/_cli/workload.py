"""Collectives on raw communicators without torch, for the demo, the tests and the benchmarks."""

from __future__ import annotations

import ctypes
import os
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

from .._base import library as libraries
from .._base.clock import Clock
from .._communicators.communicator import Communicator, unique_id
from .._errors import NcclError, NcclResult

_LIMIT = 120.0
_FLOAT32, _SUM, _NON_BLOCKING_STREAM, _NOT_READY = 7, 0, 1, 600


class Rank:
    """One process of a small job on one machine. The ranks meet through files in `folder`."""

    def __init__(self, rank: int, size: int, folder: Path, device: int | None = None) -> None:
        self.rank, self.size, self.folder = rank, size, folder
        self.nccl = ctypes.CDLL(libraries.load().path)
        self.cuda = ctypes.CDLL("libcuda.so.1")
        self.device = rank % libraries.load().device_count() if device is None else device
        self.streams: dict[Communicator, c_void_p] = {}
        self._meetings = 0
        context, self._buffer = c_void_p(), c_void_p()
        self._driver("cuDevicePrimaryCtxRetain", byref(context), self.device)
        self._driver("cuCtxSetCurrent", context)
        self._driver("cuMemAlloc_v2", byref(self._buffer), c_size_t(1024))

    def _driver(self, name: str, *arguments: object) -> None:
        if code := getattr(self.cuda, name)(*arguments):
            raise RuntimeError(f"{name} failed with CUDA error {code}")

    def meet(self, data: bytes = b"") -> bytes:
        """A barrier. Returns rank 0's `data`."""
        self._meetings += 1
        files = [self.folder / f"meeting-{self._meetings}-{rank}" for rank in range(self.size)]
        partial = files[self.rank].with_suffix(".part")
        partial.write_bytes(data)
        os.replace(partial, files[self.rank])
        if not Clock().after(_LIMIT).poll(lambda: all(file.exists() for file in files)):
            raise TimeoutError(f"a peer of rank {self.rank} did not arrive")
        return files[0].read_bytes()

    def connect(self, name: str, *, blocking: bool = False) -> Communicator:
        """A communicator of all ranks that has finished one collective."""
        identity = self.meet(unique_id() if self.rank == 0 else b"")
        comm = Communicator.create(
            identity, self.rank, self.size, device=self.device, blocking=blocking, name=name
        )
        comm.wait_ready(_LIMIT)
        stream = self.streams[comm] = c_void_p()
        self._driver("cuStreamCreate", byref(stream), _NON_BLOCKING_STREAM)
        self.all_reduce(comm)
        if not Clock().after(_LIMIT).poll(lambda: self.is_idle(comm)):
            raise TimeoutError(f"the first collective on {name} did not finish")
        return comm

    def all_reduce(self, comm: Communicator) -> None:
        """Only enqueues it, so it is stuck if the peers do not do the same."""
        buffer, handle = self._buffer, c_void_p(comm.handle)
        code = self.nccl.ncclAllReduce(
            buffer, buffer, c_size_t(8), _FLOAT32, _SUM, handle, self.streams[comm]
        )
        if NcclResult(code).is_error:
            raise NcclError("ncclAllReduce failed", NcclResult(code))
        comm.wait_ready(_LIMIT)

    def is_idle(self, comm: Communicator) -> bool:
        return bool(self.cuda.cuStreamQuery(self.streams[comm]) != _NOT_READY)
