"""The contenders on raw communicators: NCCL's bare calls, nccl4py, and this package.

They differ in who makes a communicator and who frees it. Every communicator spans all ranks, and
gets the same bare all-reduce on a stream of its own.
"""

from __future__ import annotations

import threading
from ctypes import c_void_p
from typing import Any

import nccl_teardown as nt

from .._cli.workload import Rank
from .bare import Nccl
from .cases import Case
from .device import Device
from .entry import Entry
from .layout import Layout
from .timers import Timers


class InTurn(Entry):
    """Frees one after the other, as `comm_ops_perf` frees its one: Finalize and Destroy, or Abort
    where those would hang. Subclasses replace the calls."""

    def __init__(self, case: Case, rank: Rank, layout: Layout, device: Device) -> None:
        super().__init__(case, rank, layout, device)
        self.nccl = Nccl(rank.nccl)
        self.blocking = case.stack != "nonblocking"
        self.comms: list[Any] = []

    def init(self, identity: bytes) -> Any:
        return self.nccl.init(identity, self.rank.rank, self.rank.size, blocking=self.blocking)

    def handle(self, comm: Any) -> int:
        return int(comm)

    def finalize(self, comm: Any) -> None:
        self.nccl.finalize(comm)

    def destroy(self, comm: Any) -> None:
        self.nccl.destroy(comm)

    def abort(self, comm: Any) -> None:
        self.nccl.abort(comm)

    def make(self, timers: Timers) -> None:
        self.comms = []
        for index in range(self.count):
            identity = self.rank.meet(self.nccl.unique_id() if self.rank.rank == 0 else b"")
            with timers.time("init"):
                self.comms.append(self.init(identity))
            with timers.time("all-reduce"):
                stream = self.enqueue(index)
            with timers.time("synchronize"):
                self.device.synchronize(stream)

    def enqueue(self, index: int) -> c_void_p:
        stream = self.device.stream(index)
        self.nccl.all_reduce(self.handle(self.comms[index]), self.device.buffer, stream)
        return stream

    def free(self, timers: Timers) -> nt.Report | None:
        for comm in self.comms:
            if self.case.way.aborts or self.case.scenario != "healthy":
                with timers.time("abort"):
                    self.abort(comm)
            else:
                with timers.time("finalize"):
                    self.finalize(comm)
                with timers.time("destroy"):
                    self.destroy(comm)
        return None


class DestroyAlone(InTurn):
    """ncclCommDestroy with no Finalize before it, as most programs call it."""

    def free(self, timers: Timers) -> None:
        for comm in self.comms:
            with timers.time("destroy"):
                self.destroy(comm)


class AbortsAtOnce(InTurn):
    """ncclCommAbort, on a thread for each communicator."""

    def free(self, timers: Timers) -> None:
        errors: list[nt.NcclError] = []

        def abort(comm: int) -> None:
            self.device.bind()
            try:
                with timers.time("abort"):
                    self.abort(comm)
            except nt.NcclError as error:
                errors.append(error)

        threads = [threading.Thread(target=abort, args=(comm,)) for comm in self.comms]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(self.case.cut_off)
        if errors:
            raise errors[0]


class Nccl4py(InTurn):
    def __init__(self, case: Case, rank: Rank, layout: Layout, device: Device) -> None:
        import nccl.core

        super().__init__(case, rank, layout, device)
        self._core = nccl.core

    def init(self, identity: bytes) -> Any:
        unique_id = self._core.UniqueId.from_bytes(identity)
        config = self._core.NCCLConfig(blocking=self.blocking)
        comm = self._core.Communicator.init(self.rank.size, self.rank.rank, unique_id, config)
        self.nccl.settle(comm.ptr)
        return comm

    def handle(self, comm: Any) -> int:
        return int(comm.ptr)

    def finalize(self, comm: Any) -> None:
        comm.finalize()
        self.nccl.settle(comm.ptr)

    def destroy(self, comm: Any) -> None:
        comm.destroy()

    def abort(self, comm: Any) -> None:
        comm.abort()


class Ours(InTurn):
    """`Communicator.create`, and one `teardown` of them all."""

    def init(self, identity: bytes) -> nt.Communicator:
        comm = nt.Communicator.create(
            identity, self.rank.rank, self.rank.size, blocking=self.blocking
        )
        comm.wait_ready()
        return comm

    def handle(self, comm: nt.Communicator) -> int:
        return comm.handle

    def free(self, timers: Timers) -> nt.Report:
        return nt.teardown(self.comms, **self.teardown_options())


class OursFirstCall(InTurn):
    """The bare calls make them, and the timed call adopts them too."""

    def free(self, timers: Timers) -> nt.Report:
        adopted = [nt.Communicator.adopt(comm, device=self.rank.device) for comm in self.comms]
        return nt.teardown(adopted, **self.teardown_options())
