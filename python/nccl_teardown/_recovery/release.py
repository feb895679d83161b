"""Frees the NCCL communicators of process groups that live on."""

from __future__ import annotations

import dataclasses
from typing import Any

from .._base import timing
from .._base.arguments import Budget, Seconds
from .._base.background_call import BackgroundCall
from .._context import Context
from .._errors import TeardownError, describe
from .._report import Report
from .._targets import as_list
from .._teardown.ending import end
from .._teardown.request import Request, aliases_among, listed_groups
from .._teardown.worlds import Worlds, current_worlds
from .._torch import releases, slots
from .._torch.registries import Group
from .._torch.target import Kind, Target
from .._torch.watchdogs import is_reconfigurable


def named_groups(worlds: Worlds, groups: object) -> list[Group]:
    """Raises for what is no group, and for groups that are not this process's."""
    torch = worlds.context.torch
    listed = listed_groups(torch, groups)
    if listed and worlds.is_inherited():
        raise RuntimeError("these process groups were inherited across a fork")
    if not all(map(torch.is_group, listed)):
        raise TypeError("a bare backend cannot get a new communicator; pass its ProcessGroup")
    return listed


def check_torch(verb: str) -> None:
    try:
        slots.layout()
    except Exception as error:
        raise TeardownError(
            f"cannot {verb} groups with this torch, which must be 2.11 or later: {describe(error)}"
        ) from error


def _obstacle(context: Context, target: Target) -> str:
    """What the group has that would not follow it to a new communicator."""
    torch, group = context.torch, target.group
    backends = [backend for kind, backend in target.backends if kind.is_nccl]
    if not backends:
        return "its backend is not one of torch's for NCCL"
    if context.blocks.cover(group):
        return "it is the target of an open abort_after block"
    if torch.captures.holders([group]):
        return "a live CUDA graph has captured one of its collectives; reset that graph first"
    if torch.releases.has_pool(group):
        return "it has a registered memory pool; deregister that first"
    if releases.uses_symmetric_memory(group):
        return "it may have symmetric memory, which cannot move to a new communicator"
    if any(map(is_reconfigurable, backends)):
        return "it was made with enable_reconfigure; use torch's reconfigure"
    return "it has a completion hook, which would be lost" if group._has_hooks() else ""


def _releasable(worlds: Worlds, groups: object, budget: Budget) -> list[Group]:
    """Raises for whatever is wrong, and touches nothing."""
    torch, claims = worlds.context.torch, worlds.context.claims
    named = named_groups(worlds, torch.groups() if groups is None else groups)
    kinds = (Kind.NCCL, Kind.NCCL2, *[Kind.OTHER] * (groups is not None))
    targets = [torch.target_of(group, "auto") for group in named if not claims.is_done(group)]
    targets = [target for target in targets if any(kind in kinds for kind, _ in target.backends)]
    if not targets:
        return []
    check_torch("release")
    for target in targets:
        if obstacle := _obstacle(worlds.context, target):
            raise TeardownError(f"cannot release group {target.label!r}: {obstacle}")
    if torch.is_capturing():
        raise TeardownError("cannot release groups during the capture of a CUDA graph")
    if torch.captures.any_unseen(budget.grace):
        raise TeardownError(
            "cannot release groups: a live CUDA graph may have captured one of their collectives. "
            "Reset it, or capture it under the runner, a guard or install(), which can tell"
        )
    return [target.group for target in targets]


def _look(context: Context, groups: list[Group], device: int | None) -> int | None:
    """Notes which groups have a communicator, and returns the device's free memory. Takes
    DEVICE_LOOK at most."""
    torch = context.torch

    def look() -> int | None:
        free = torch.free_bytes(device)
        for group in groups:
            handles = torch.handles_of(torch.backends_of(group))
            torch.releases.history_of(group).was_connected = bool(handles)
        return free

    call = BackgroundCall(context.clock, "read-memory", look)
    context.clock.after(timing.DEVICE_LOOK).wait(call.ended)
    return call.value


def release(groups: Any = None, timeout: Seconds = 30) -> Report:
    """Frees the NCCL communicators of process groups, and keeps the groups for `rebuild`.

    `groups` are process groups, their backends or device meshes; None means every NCCL group of the
    world. All members must call it. It is a teardown as by `destroy_process_group`. The report's
    `freed_bytes` says how much device memory came back. The groups keep their ranks, names and Gloo
    halves, and a collective on the GPU raises ReleasedError. A second release does nothing.

    It raises TeardownError, and touches nothing, if a group has what could not follow it: a live
    CUDA graph, a registered memory pool or symmetric memory.
    """
    return release_in(current_worlds(), groups, Budget.of(timeout, None), "auto")


def release_in(worlds: Worlds, groups: object, budget: Budget, mode: str) -> Report:
    context = worlds.context
    torch = context.torch
    began = context.clock.now()
    given = None if groups is None else as_list(groups)
    chosen = _releasable(worlds, given, budget)
    device = torch.current_device()
    before = _look(context, chosen, device)
    apart = [group for group in chosen if torch.has_own_store(group)]
    request = Request(
        [group for group in chosen if group not in apart],
        budget.within(max(budget.timeout - (context.clock.now() - began), budget.timeout / 2)),
        mode,
        apart=apart,
        keeps_groups=True,
        aliases=aliases_among(torch, given or []),
    )
    report = end(worlds, request).report
    after = _look(context, [], device)
    freed = None if before is None or after is None else max(after - before, 0) * bool(chosen)
    return dataclasses.replace(report, freed_bytes=freed, seconds=context.clock.now() - began)
