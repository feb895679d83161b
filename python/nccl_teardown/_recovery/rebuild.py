"""Gives released and aborted groups new backends."""

from __future__ import annotations

from typing import Any

from .._base import arguments, timing
from .._base.arguments import Seconds
from .._base.clock import Deadline, Latch
from .._errors import TeardownError
from .._job.current import current
from .._job.process import Process
from .._torch import registries
from .._torch.registries import Group
from .._torch.target import Kind
from .._world.world import World
from .attempt import Attempt, needs_rebuild
from .release import check_torch, named_groups


def _why_not(process: Process, group: Group) -> str:
    """For a group that has been released, or has had a teardown."""
    torch, claims = process.torch, process.context.claims
    if claims.owner_of(group) is not None:
        return "its teardown is still under way"
    if not needs_rebuild(process, group) or group in claims.destroyed:
        return "it has been destroyed"
    if any(kind is Kind.OTHER for kind, _ in torch.target_of(group, "auto").backends):
        return "its backend is neither NCCL nor Gloo"
    if torch.is_registered(group):
        return "its world has ended" if claims.is_done(group) else ""
    history = torch.releases.history_of(group)
    if history.world is None:  # It left the registries with its world, or was never in them.
        is_torchs = registries.was_unregistered(group) or not history.has_own_store
        return "it or its world has been destroyed; make it again" if is_torchs else ""
    if torch.world() is None or history.world() is not torch.world():
        return "its world has ended"
    return "another group has its name now" if registries.has_name(history.identity.name) else ""


def _rebuildable(process: Process, groups: object) -> list[Group]:
    """Raises for whatever is wrong, and touches nothing."""
    torch, claims = process.torch, process.context.claims
    if groups is None:
        released = named_groups(process, torch.releases.released())
        return [g for g in released if not (claims.is_done(g) or _why_not(process, g))]
    named = named_groups(process, groups)
    chosen = [g for g in named if needs_rebuild(process, g) or g in claims.destroyed]
    for group in chosen:
        if reason := _why_not(process, group):
            raise ValueError(f"cannot rebuild group {torch.name_of(group)!r}: {reason}")
    if chosen:
        check_torch("rebuild")
    return chosen


def _is_hopeless(process: Process, world: World | None, attempt: Attempt) -> bool:
    """Whether a member is known not to come, or this rank is about to follow a failed one."""
    if world is None or process.context.hurry.exiting.is_set:
        return process.context.hurry.exiting.is_set
    failure, options = world.stop.failure.value, process.options
    if failure and process.jobs and options and options.on_peer_failure == "exit":
        return True
    return any(gone and gone.rank in attempt.members for gone in (failure, world.departure.value))


def _wait(process: Process, world: World | None, attempts: list[Attempt], end: Deadline) -> None:
    while (going := [attempt for attempt in attempts if not attempt.ended.is_set]) and not (
        end.passed() or any(_is_hopeless(process, world, attempt) for attempt in going)
    ):
        end.within(timing.PEER_LOOK).wait(going[0].ended)


def rebuild(groups: Any = None, timeout: Seconds = 600) -> None:
    """Gives new communicators to groups that were released, or aborted as by `abort_after`.

    None means every released group, and a group that is in use is skipped. Only a group's own
    members take part, and all groups connect at once. They keep their options and timeouts.

    Each group is rebuilt on all its members or on none. If some are not within `timeout`, or a
    member has failed, it raises TeardownError, which names the missing ranks. Those groups are as
    they were, and the call can be made again.
    """
    process, seconds = current(), arguments.seconds("timeout", timeout)
    end, given_up = process.clock.after(seconds), Latch[None]()
    if not (chosen := _rebuildable(process, groups)):
        return
    if process.torch.is_capturing():
        raise TeardownError("cannot rebuild groups during the capture of a CUDA graph")
    process.context.watch_exit()
    world = process.world()
    device = process.torch.current_device() if world is None else world.local.device()
    try:
        attempts = [Attempt(process, world, group, device, given_up) for group in chosen]
        _wait(process, world, attempts, end)
    finally:
        given_up.set(None)
    last_word = process.clock.after(2 * timing.store_patience(world.size if world else 0))
    alike: dict[str, list[str]] = {}
    for attempt in attempts:
        if not last_word.wait(attempt.ended) or attempt.trouble:
            alike.setdefault(attempt.trouble, []).append(repr(attempt.label))
    if alike:
        parts = (f"{', '.join(names[:6])}: {why}" for why, names in list(alike.items())[:6])
        when = f" within {seconds:g} s" * end.passed()
        cause = None if world is None else world.failure_elsewhere()
        raise TeardownError(f"could not rebuild{when}, for group {'; '.join(parts)}") from cause
