"""NCCL's own calls, through ctypes.

Nothing here goes through this package's communicators, so a process that uses only these calls has
NCCL as its makers ship it, with no early wake. The calls block as NCCL's do. The rank's parent
holds their deadline.
"""

from __future__ import annotations

import ctypes
import os
import time
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p

from nccl_teardown import NcclError, NcclResult

_FLOAT32 = 7
_SUM = 0
_ELEMENTS = 8
_CONFIG_MAGIC = 0xCAFEBEEF
_CONFIG_VERSION = 21400  # The first, and so the shortest, form of ncclConfig_t.
_UNDEFINED = -(2**31)
_SETTLE_LIMIT = 300.0


class _UniqueId(ctypes.Structure):
    _fields_ = (("data", ctypes.c_ubyte * 128),)


class _Config(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("magic", c_uint),
        ("version", c_uint),
        ("blocking", c_int),
        ("cga_cluster_size", c_int),
    )


class Nccl:
    """A handle is the address of an ncclComm_t. Every method raises NcclError if NCCL has one."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library

    def _call(self, name: str, *arguments: object) -> None:
        result = NcclResult(getattr(self._library, name)(*arguments))
        if result.is_error:
            raise NcclError(f"{name} failed", result)

    def unique_id(self) -> bytes:
        identity = _UniqueId()
        self._call("ncclGetUniqueId", byref(identity))
        return bytes(identity)

    def init(self, identity: bytes, rank: int, size: int, *, blocking: bool) -> int:
        handle = c_void_p()
        config = _Config(
            ctypes.sizeof(_Config), _CONFIG_MAGIC, _CONFIG_VERSION, blocking, _UNDEFINED
        )
        by_value = _UniqueId.from_buffer_copy(identity)
        self._call("ncclCommInitRankConfig", byref(handle), size, by_value, rank, byref(config))
        assert handle.value is not None
        self.settle(handle.value)
        return handle.value

    def settle(self, handle: int) -> None:
        """Polls until no call is in progress, which is at once on a blocking communicator."""
        state = c_int()
        deadline = time.monotonic() + _SETTLE_LIMIT
        while time.monotonic() < deadline:
            self._call("ncclCommGetAsyncError", c_void_p(handle), byref(state))
            result = NcclResult(state.value)
            if result.is_error:
                raise NcclError("a call on a communicator failed", result)
            if result is NcclResult.SUCCESS:
                return
            os.sched_yield()
        raise TimeoutError(f"a call of NCCL's was still in progress after {_SETTLE_LIMIT:g} s")

    def all_reduce(self, handle: int, buffer: c_void_p, stream: c_void_p) -> None:
        """Only enqueues it, so it is stuck if the peers do not do the same."""
        count = c_size_t(_ELEMENTS)
        self._call("ncclAllReduce", buffer, buffer, count, _FLOAT32, _SUM, c_void_p(handle), stream)
        self.settle(handle)

    def finalize(self, handle: int) -> None:
        self._call("ncclCommFinalize", c_void_p(handle))
        self.settle(handle)

    def destroy(self, handle: int) -> None:
        self._call("ncclCommDestroy", c_void_p(handle))

    def abort(self, handle: int) -> None:
        self._call("ncclCommAbort", c_void_p(handle))
