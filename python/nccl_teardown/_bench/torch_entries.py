"""The contenders on torch's process groups: torch, NVRx, Megatron, and this package.

The groups are the world and its subgroups, in the case's layout. torch makes a group's communicator
in its first collective, so that is part of "all-reduce", and "init" is only torch's own call.
"""

from __future__ import annotations

from ctypes import c_void_p
from typing import Any

import torch
import torch.distributed as dist

import nccl_teardown as nt

from .._cli.workload import Rank
from .cases import Case
from .device import Device
from .entry import Entry
from .layout import Layout
from .timers import Timers


def use(groups: list[Any], timers: Timers) -> None:
    """Finishes one collective on each group, so that all of them have a communicator."""
    tensor = torch.empty(8, device="cuda")
    for group in groups:
        with timers.time("all-reduce"):
            dist.all_reduce(tensor, group=group)
    with timers.time("synchronize"):
        torch.cuda.synchronize()


class TorchDestroy(Entry):
    """`dist.destroy_process_group()`. Subclasses replace that call."""

    def __init__(self, case: Case, rank: Rank, layout: Layout, device: Device) -> None:
        super().__init__(case, rank, layout, device)
        self.groups: list[Any] = []
        torch.cuda.set_device(rank.device)
        # This takes the memory that no teardown gives back: the allocator's first block.
        self._tensor = torch.empty(8, device="cuda")

    def make(self, timers: Timers) -> None:
        with timers.time("init"):
            dist.init_process_group(self.case.stack)
        self.groups = [dist.group.WORLD]
        for members in self.layout.subgroups(self.count - 1):
            is_member = self.rank.rank in members
            if is_member:
                with timers.time("init"):
                    self.groups.append(dist.new_group(members))
            else:
                dist.new_group(members)
        use(self.groups, timers)

    def enqueue(self, index: int) -> c_void_p:
        work = dist.all_reduce(self._tensor, group=self.groups[index], async_op=True)
        stream = self.device.stream(index)
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.value)):
            work.wait()  # Only that stream waits.
        return stream

    def working_stream(self) -> c_void_p:
        return c_void_p(torch.cuda.current_stream().cuda_stream)

    def free(self, timers: Timers) -> nt.Report | None:
        dist.destroy_process_group()
        return None


class TorchAbort(TorchDestroy):
    def free(self, timers: Timers) -> None:
        dist.distributed_c10d._abort_process_group()


class NvrxAbort(TorchDestroy):
    def __init__(self, case: Case, rank: Rank, layout: Layout, device: Device) -> None:
        from nvidia_resiliency_ext.inprocess.abort import AbortTorchDistributed

        super().__init__(case, rank, layout, device)
        self._abort = AbortTorchDistributed()

    def free(self, timers: Timers) -> None:
        self._abort(None)


class Ours(TorchDestroy):
    """`nt.destroy_process_group()`, after `install()` unless it is to be the first call."""

    def __init__(self, case: Case, rank: Rank, layout: Layout, device: Device) -> None:
        super().__init__(case, rank, layout, device)
        if not case.way.is_first_call:
            nt.install(**self.wake_option())

    def free(self, timers: Timers) -> nt.Report | None:
        return nt.destroy_process_group(**self.teardown_options())


class OursPatched(Ours):
    """torch's own call, after `install()`. It gives no report."""

    def free(self, timers: Timers) -> None:
        try:
            dist.destroy_process_group()
        except (nt.PeerFailedError, nt.TeardownError):  # How it says that work was discarded.
            if self.case.scenario == "healthy":
                raise


class Megatron(TorchDestroy):
    """`destroy_model_parallel()`, as it is or after our integration's `install()`."""

    def __init__(self, case: Case, rank: Rank, layout: Layout, device: Device) -> None:
        from megatron.core import parallel_state

        from nccl_teardown.integrations import megatron

        super().__init__(case, rank, layout, device)
        self._state = parallel_state
        if case.contender != "megatron":
            megatron.install(**self.wake_option())

    def make(self, timers: Timers) -> None:
        if not dist.is_initialized():
            dist.init_process_group("nccl")
        with timers.time("init"):
            self._state.initialize_model_parallel(self.layout.tensor, self.layout.pipeline)
        made = self._state._global_process_group_list
        self.groups = [group for group in made if dist.get_backend(group) != "gloo"]
        use(self.groups, timers)

    def free(self, timers: Timers) -> nt.Report | None:
        report: nt.Report | None = self._state.destroy_model_parallel()
        return report
