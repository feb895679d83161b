"""Inside a rank: how a case makes its communicators, and the call that tears them down."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from .._base.background_call import BackgroundCall
from .._base.clock import Clock
from .._calls import destroy_process_group, teardown
from .._cli.workload import Rank
from .._communicators.communicator import Communicator
from . import stall
from .cases import ALL_AT_ONCE, GRACE, ONE_ABORT, OURS, RAW_STACKS, Case
from .layout import Layout

Timed = Callable[[], object]
Steps = tuple[Callable[[], list[Any]], Callable[[list[Any]], Timed]]


def _is_raw(case: Case) -> bool:
    return case.stack in RAW_STACKS or case.contender in (ONE_ABORT, ALL_AT_ONCE)


def warm_up(case: Case, rank: Rank) -> None:
    """Takes the memory that no teardown gives back: torch's context, and its allocator's block."""
    if not _is_raw(case):
        import torch

        torch.cuda.set_device(rank.device)
        torch.empty(8, device="cuda")


def of(case: Case, rank: Rank, layout: Layout) -> Steps:
    """`make()` can be called again after the teardown. `prepare(made)` returns the call to time."""
    if _is_raw(case):
        count, blocking = (
            1 if case.contender == ONE_ABORT else case.count,
            case.stack != "nonblocking",
        )
        return (
            lambda: [rank.connect(str(n), blocking=blocking) for n in range(count)],
            functools.partial(_raw, case, rank),
        )
    if case.stack == "megatron":
        return functools.partial(_make_megatron, layout), functools.partial(_megatron, case)
    return functools.partial(_make_groups, case, rank, layout), functools.partial(
        _torch, case, rank
    )


def _options(case: Case) -> dict[str, Any]:
    """The default grace, wherever the ranks can prove that the work is stuck."""
    is_provable = case.scenario == "stuck" and case.stack not in RAW_STACKS
    return {
        "timeout": 2 * GRACE
        if case.scenario == "stalled"
        else 30
        if is_provable
        else case.cut_off - 1,
        "grace": None if case.scenario == "healthy" or is_provable else GRACE,
        "mode": "abort" if "abort" in case.contender else "auto",
        "wake_proxies": case.contender.endswith("+wake"),
    }


def _stuck(case: Case, rank: Rank, everything: list[Any]) -> list[Any]:
    """Two, because aborting in turn gets past one."""
    return everything[-2:] if case.scenario in ("stuck", "dead-peer") and rank.rank == 0 else []


def _raw(case: Case, rank: Rank, comms: list[Communicator]) -> Timed:
    for comm in _stuck(case, rank, comms):
        rank.all_reduce(comm)
    if case.scenario == "stalled":
        stall.stall(rank.streams[comms[0]], rank.folder)
    if case.contender in OURS:
        return functools.partial(teardown, comms, **_options(case))
    is_graceful = case.scenario == "healthy" and case.contender == "raw in turn"
    free = rank.nccl.ncclCommDestroy if is_graceful else rank.nccl.ncclCommAbort
    handles = [ctypes.c_void_p(comm.handle) for comm in comms]
    for comm in comms:
        comm._native.disown()
    if case.contender != ALL_AT_ONCE:
        return lambda: [free(handle) for handle in handles]

    def at_once() -> None:
        calls = [BackgroundCall(Clock(), "abort", functools.partial(free, one)) for one in handles]
        for call in calls:
            Clock().after(case.cut_off).wait(call.ended)

    return at_once


def use(groups: list[Any]) -> list[Any]:
    """One finished collective on each group, so that all of them have a communicator."""
    import torch
    import torch.distributed as dist

    tensor = torch.empty(8, device="cuda")
    for group in groups:
        dist.all_reduce(tensor, group=group)
    torch.cuda.synchronize()
    return groups


def _make_groups(case: Case, rank: Rank, layout: Layout) -> list[Any]:
    import torch.distributed as dist

    dist.init_process_group(case.stack)
    made = [(ranks, dist.new_group(ranks)) for ranks in layout.subgroups(case.count - 1)]
    return use([dist.group.WORLD, *(group for ranks, group in made if rank.rank in ranks)])


def _torch(case: Case, rank: Rank, groups: list[Any]) -> Timed:
    import torch
    import torch.distributed as dist

    for group in _stuck(case, rank, groups):
        dist.all_reduce(torch.empty(8, device="cuda"), group=group, async_op=True)
    if case.scenario == "stalled":
        stall.stall(ctypes.c_void_p(torch.cuda.current_stream().cuda_stream), rank.folder)
    if case.contender in OURS:
        return functools.partial(destroy_process_group, **_options(case))
    if case.contender == "NVRx abort":
        from nvidia_resiliency_ext.inprocess.abort import AbortTorchDistributed

        return functools.partial(AbortTorchDistributed(), None)
    aborts = case.contender == "torch abort"
    stock: Timed = (
        dist.distributed_c10d._abort_process_group if aborts else dist.destroy_process_group
    )
    return stock


def _make_megatron(layout: Layout) -> list[Any]:
    import torch.distributed as dist
    from megatron.core import parallel_state

    if not dist.is_initialized():
        dist.init_process_group("nccl")
    parallel_state.initialize_model_parallel(layout.tensor, layout.pipeline)
    made = parallel_state._global_process_group_list
    return use([group for group in made if dist.get_backend(group) != "gloo"])


def _megatron(case: Case, groups: list[Any]) -> Timed:
    from megatron.core import parallel_state

    if case.contender in OURS:
        from ..integrations import megatron

        megatron.install(wake_proxies=case.contender.endswith("+wake"))
    destroy: Timed = parallel_state.destroy_model_parallel
    return destroy
