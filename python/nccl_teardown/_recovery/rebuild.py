"""Gives released and aborted groups new backends."""

from __future__ import annotations

from typing import Any

from .._base import arguments, timing
from .._base.arguments import Budget, Seconds
from .._base.background_call import BackgroundCall
from .._base.clock import Deadline
from .._context import Context
from .._errors import TeardownError
from .._exit import watch_exit
from .._store.monitor import as_error
from .._teardown.worlds import Worlds, current_worlds
from .._torch import registries, releases
from .._torch.registries import Group
from .._torch.target import Kind
from .._world.world import World
from .attempt import Attempt, needs_rebuild
from .release import check_torch, named_groups, release_in


def _why_not(context: Context, group: Group) -> str:
    """For a group that has been released, or has had a teardown."""
    torch, claims = context.torch, context.claims
    if claims.owner_of(group) is not None:
        return "its teardown is still under way"
    if not needs_rebuild(context, group) or group in claims.destroyed:
        return "it has been destroyed, or torch has dropped it"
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


def _broken(context: Context, groups: list[Group]) -> list[Group]:
    """Those that torch's own abort, or an error, has left with a dead communicator."""
    torch, device = context.torch, context.torch.current_device()

    def is_broken(group: Group) -> bool:
        def look() -> bool:
            torch.try_to_bind(device)
            target = torch.target_of(group, "abort")
            return bool(torch.recorded_error(target)) or torch.was_aborted(target)

        call = BackgroundCall(context.clock, "read-records", look)
        is_aborting = any(
            id(backend) in context.claims.background_aborts for backend in torch.backends_of(group)
        )
        context.clock.after(timing.OTHER_ABORT * (not is_aborting)).wait(call.ended)
        return is_aborting or bool(call.value)

    return list(filter(is_broken, groups))


def _rebuildable(worlds: Worlds, groups: object, timeout: float) -> list[Group]:
    """Raises for whatever is wrong before it touches anything."""
    context = worlds.context
    torch, claims = context.torch, context.claims
    if groups is None:
        released = named_groups(worlds, torch.releases.released())
        return [g for g in released if not (claims.is_done(g) or _why_not(context, g))]
    if not (named := named_groups(worlds, groups)) and torch.world() is None:
        raise ValueError("cannot rebuild a world that has ended; call init_process_group again")
    chosen = [
        group
        for group in named
        if needs_rebuild(context, group)
        or group in claims.destroyed
        or (not torch.is_registered(group) and registries.was_unregistered(group))
    ]
    for group in chosen:
        if reason := _why_not(context, group):
            raise ValueError(f"cannot rebuild group {torch.name_of(group)!r}: {reason}")
    if chosen:
        check_torch("rebuild")
    if broken := _broken(context, [group for group in named if group not in chosen]):
        release_in(worlds, broken, Budget.of(min(timeout, timing.TEARDOWN_TIMEOUT), None), "abort")
    return chosen + [group for group in broken if torch.releases.is_released(group)]


def _why_hopeless(worlds: Worlds, world: World | None, attempt: Attempt) -> str:
    """Whether a member is known not to come, or this process is on its way out."""
    if (exiting := worlds.context.hurry.exiting.value) is not None or world is None:
        return "" if exiting is None else f"this rank got {exiting.detail}"
    failure = world.stop.failure.value
    gone = world.departure.value
    follows = any(participant.exits_after_any_failure() for participant in worlds.participants)
    if failure and (follows or failure.rank in attempt.members):
        return str(as_error(failure))
    return gone.detail if gone and gone.rank in attempt.members else ""


def _wait(worlds: Worlds, world: World | None, attempts: list[Attempt], end: Deadline) -> None:
    clock, peers = worlds.context.clock, world.peers if world and world.is_monitored else None
    renewal = clock.after(timing.STANDSTILL)
    while not end.passed():
        for attempt in attempts:
            if why := _why_hopeless(worlds, world, attempt):
                attempt.given_up.set(why)
        going = [a for a in attempts if not (a.ended.is_set or a.given_up.is_set)]
        if not going:
            return
        if peers and renewal.passed():
            BackgroundCall(clock, "ask-for-life", peers.member.ask_for_life)
            renewal = clock.after(timing.WATCH_RENEWAL)
        end.within(timing.PEER_LOOK).wait(going[0].ended)


def rebuild(groups: Any = None, timeout: Seconds = 600) -> None:
    """Gives new communicators to groups that were released, or aborted as by `abort_after`.

    None means every released group, and a group that works is skipped. Only a group's own
    members take part, and all groups connect at once. They keep their options and timeouts.

    Each group is rebuilt on all its members or on none. If some are not within `timeout`, or a
    member has failed, it raises TeardownError, which names the missing ranks. Those groups are as
    they were, and the call can be made again.
    """
    seconds = arguments.seconds("timeout", timeout)
    worlds = current_worlds()
    context = worlds.context
    end, attempts = context.clock.after(seconds), list[Attempt]()
    if not (chosen := _rebuildable(worlds, groups, seconds)):
        return
    if context.torch.is_capturing():
        raise TeardownError("cannot rebuild groups during the capture of a CUDA graph")
    watch_exit(context)
    world = worlds.current()
    device = context.torch.current_device() if world is None else world.local.device()
    try:
        attempts += (Attempt(worlds, world, group, device) for group in chosen)
        _wait(worlds, world, attempts, end)
    finally:
        for attempt in attempts:
            attempt.given_up.set("")
    last_word = context.clock.after(2 * timing.store_patience(world.size if world else 0))
    alike: dict[str, list[str]] = {}
    for attempt in attempts:
        if not last_word.wait(attempt.ended) or attempt.trouble:
            alike.setdefault(attempt.trouble, []).append(repr(attempt.label))
    if cut := [g for g, attempt in zip(chosen, attempts, strict=True) if attempt.had_backward_cut]:
        releases.reset_wrappers(cut)
    if alike:
        parts = (f"{', '.join(names[:6])}: {why}" for why, names in list(alike.items())[:6])
        when = f" within {seconds:g} s" * end.passed()
        cause = None if world is None else world.failure_elsewhere()
        raise TeardownError(f"could not rebuild{when}, for group {'; '.join(parts)}") from cause
