"""Communicators of all ranks that belong to other libraries."""

import ctypes
import sys
import types

import nccl_teardown as nt

from . import rank

_FLOAT32, _SUM = 7, 0


def connect(kind):
    """A communicator of nccl4py or CuPy, and a function that adds 1 + each rank's index with it."""
    import cupy
    import cupy.cuda.nccl
    import nccl.core

    sys.modules.setdefault("torch", None)  # nccl4py would import it, to recognize its tensors.
    me = rank.raw()
    cupy.cuda.Device(rank.index).use()
    identity = me.meet(nt.unique_id() if rank.index == 0 else b"")
    if kind == "nccl4py":
        made = nccl.core.Communicator.init(
            rank.size, rank.index, nccl.core.UniqueId.from_bytes(identity)
        )
    else:
        made = cupy.cuda.nccl.NcclCommunicator(rank.size, identity, rank.index)

    def add_up(owner):
        values = cupy.array([rank.index + 1], dtype="float32")
        if kind == "nccl4py":
            owner.allreduce(values, values, nccl.core.SUM)
        else:
            owner.allReduce(values.data.ptr, values.data.ptr, 1, _FLOAT32, _SUM, 0)
        return values.tolist()[0]

    return made, add_up


class _Id(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


class PyNcclCommunicator:
    """A stand-in with the attributes of vLLM's and SGLang's, which also skips its calls silently
    while it is disabled."""

    def __init__(self, me):
        self._buffer = me._buffer
        self.nccl = types.SimpleNamespace(lib=me.nccl)
        self.comm = ctypes.c_void_p()
        identity = _Id.from_buffer_copy(me.meet(nt.unique_id() if me.rank == 0 else b""))
        assert me.nccl.ncclCommInitRank(ctypes.byref(self.comm), me.size, identity, me.rank) == 0
        self.available = True
        self.disabled = False
        self._stream_comms = {}

    def all_reduce(self):
        """Returns whether it has enqueued one."""
        if self.disabled:
            return False
        call = self.nccl.lib.ncclAllReduce
        data = self._buffer
        return call(data, data, ctypes.c_size_t(8), _FLOAT32, _SUM, self.comm, None) == 0

    def pause(self, *steps):
        for step in steps:
            step()

    def destroy(self):
        if self.available and not self.disabled:
            for child in self._stream_comms.values():
                child.destroy()
            self.nccl.lib.ncclCommDestroy(self.comm)
            self.available = False
            self.disabled = True
