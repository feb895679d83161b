"""Inside a rank: sets a case up, and returns the call to time."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import nccl_teardown as nt
from nccl_teardown._cli.workload import Rank

from . import stall
from .cases import GRACE, OURS, RAW_STACKS, Case

Timed = Callable[[], object]


def prepare(case: Case, rank: Rank) -> Timed:
    if case.stack in RAW_STACKS:
        return _raw(case, rank)
    return _megatron(case, rank) if case.stack == "megatron" else _torch(case, rank)


def _options(case: Case) -> dict[str, Any]:
    return {
        "timeout": 2 * GRACE if case.scenario == "stalled" else case.cut_off - 1,
        "grace": None if case.scenario == "healthy" else GRACE,
        "mode": "abort" if "abort" in case.contender else "auto",
        "wake_proxies": case.contender.endswith("+wake"),
    }


def _stuck(case: Case, rank: Rank, everything: list[Any]) -> list[Any]:
    """Two, because aborting in turn gets past one."""
    return everything[-2:] if case.scenario in ("stuck", "dead-peer") and rank.rank == 0 else []


def _raw(case: Case, rank: Rank) -> Timed:
    comms = [rank.connect(str(n), blocking=case.stack == "blocking") for n in range(case.count)]
    for comm in _stuck(case, rank, comms):
        rank.all_reduce(comm)
    if case.scenario == "stalled":
        stall.stall(rank.streams[comms[0]], rank.folder)
    if case.contender in OURS:
        return functools.partial(nt.teardown, comms, **_options(case))
    free = rank.nccl.ncclCommDestroy if case.scenario == "healthy" else rank.nccl.ncclCommAbort
    return lambda: [free(ctypes.c_void_p(comm.handle)) for comm in comms]


def _use(groups: list[Any]) -> Any:
    """One finished collective on each group, so that all of them have a communicator."""
    import torch
    import torch.distributed as dist

    tensor = torch.empty(8, device="cuda")
    for group in groups:
        dist.all_reduce(tensor, group=group)
    torch.cuda.synchronize()
    return tensor


def _torch(case: Case, rank: Rank) -> Timed:
    import torch
    import torch.distributed as dist

    torch.cuda.set_device(rank.device)
    dist.init_process_group(case.stack)
    groups = [dist.group.WORLD, *(dist.new_group() for _ in range(case.count - 1))]
    tensor = _use(groups)
    for group in _stuck(case, rank, groups):
        dist.all_reduce(tensor, group=group, async_op=True)
    if case.scenario == "stalled":
        stall.stall(ctypes.c_void_p(torch.cuda.current_stream().cuda_stream), rank.folder)
    if case.contender in OURS:
        return functools.partial(nt.destroy_process_group, **_options(case))
    if case.contender == "NVRx abort":
        from nvidia_resiliency_ext.inprocess.abort import AbortTorchDistributed

        return functools.partial(AbortTorchDistributed(), None)
    aborts = case.contender == "torch abort"
    stock: Timed = (
        dist.distributed_c10d._abort_process_group if aborts else dist.destroy_process_group
    )
    return stock


def _megatron(case: Case, rank: Rank) -> Timed:
    import torch
    import torch.distributed as dist
    from megatron.core import parallel_state

    if case.contender in OURS:
        from nccl_teardown.integrations import megatron

        megatron.install(wake_proxies=case.contender.endswith("+wake"))
    torch.cuda.set_device(rank.device)
    dist.init_process_group("nccl")
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
    made = parallel_state._global_process_group_list
    _use([group for group in made if dist.get_backend(group) != "gloo"])
    destroy: Timed = parallel_state.destroy_model_parallel
    return destroy
