"""`status` for torch's groups, which never touches their communicators.

The phase comes from the claims of our own teardowns, and from torch's registry. The error is what
torch's watchdog last saw. The age of the work comes from `_torch/backlog.py`. Finding a group idle
takes milliseconds, so that answer is kept for as long as nothing new has been enqueued.
"""

from __future__ import annotations

import weakref
from typing import Any

from .. import _targets
from .._communicators import status as statuses
from .._communicators.status import Phase, Status
from .._context import Context, idle_answers
from .._errors import NcclResult
from .._forks import inheritance
from .._report import Outcome, Reason, Result
from .._torch.registries import Group

_IDLE = Status(Phase.READY, NcclResult.SUCCESS, 0.0)
_CLOSING = Status(Phase.CLOSING, NcclResult.SUCCESS)
_IDLE_LASTS = 0.25  # An error, or an abort behind our back, shows after this at the latest.
# torch does not keep NCCL's own code.
_CODES = {"TIMEOUT": NcclResult.TIMEOUT, "REMOTE_ERROR": NcclResult.REMOTE_ERROR}
_FREED_BY_TORCH = "torch has freed it, and does not say whether its work had finished"


def status_of_groups(context: Context, target: object, stream: Any) -> Status:
    """Any thread may call. It takes DRAIN_LOOK if torch or the driver is stuck, and then none."""
    torch = context.torch
    world = torch.world()
    if world is not None and world is inheritance.world:
        raise RuntimeError("these process groups were inherited across a fork")
    if target is None and world is None:
        return _closed_by_us(context.claims.world_result)
    named = [world] if target is None else _targets.groups_of(torch, target)
    if named is None:
        raise _targets.refusal(target)
    address = (
        None if stream is None else statuses.stream_address(stream, _device_of(context, stream))
    )

    if (ended := _if_ended(context, named)) is not None:
        return ended
    groups = named
    is_world = target is None or target is world
    if is_world:
        groups = [group for group in torch.groups() if _if_ended(context, [group]) is None]
    status, keep = _of_open_groups(context, groups, stream, address)
    # Asked again, since an abort may be what ended the work.
    if (ended := _if_ended(context, named)) is not None:
        return ended
    # A subgroup that is closing has not been read, and its work may be unfinished.
    if is_world and status.busy_for == 0:
        closing = [group for group in torch.groups() if _end_of(context, group) is _CLOSING]
        if closing:
            age = max(_closing_for(context, group) for group in closing)
            return Status(Phase.READY, NcclResult.SUCCESS, age)
    if keep is not None and target is not None and named:
        _remember(context, target, named, keep)
    return status


def _device_of(context: Context, stream: Any) -> int:
    index = getattr(stream, "device_index", None)
    return (context.torch.current_device() or 0) if index is None else int(index)


def _of_open_groups(
    context: Context, groups: list[Group], stream: Any, address: int | None
) -> tuple[Status, Any]:
    """Also what gives that status again while it holds, if it is one to keep."""
    torch = context.torch
    try:
        backlog = torch.backlog_of(groups)
        busy_for = backlog.busy_for
        if address is not None and (library := torch.nccl_library()) is not None:
            on_stream = statuses.stream_busy_for(library, _device_of(context, stream), address)
            busy_for = max(backlog.on_record, on_stream)
    except RuntimeError as error:
        return statuses.after_device_error(Phase.READY, error), None

    # The classic backend records no error for an abort, and marks a destroy in the same way.
    if backlog.was_aborted and len(groups) == 1 and torch.recorded_error_of(groups[0]) is None:
        return _CLOSING if backlog.on_record else statuses.closed(Outcome.ABORTED), None
    # Asked last, since torch's watchdog may have aborted the work over it.
    for group in groups:
        if (name := torch.recorded_error_of(group)) is not None:
            message = f"torch recorded {name} on group {torch.name_of(group)!r}"
            message += "" if name == "TIMEOUT" else statuses.nccls_hint(torch.nccl_library())
            code = _CODES.get(name, NcclResult.SYSTEM_ERROR)
            return Status(Phase.READY, code, busy_for or None, message=message), None
    if backlog.was_aborted and not backlog.on_record:
        return Status(Phase.READY, NcclResult.SUCCESS, message="a group has been aborted"), None
    if busy_for != 0:
        return Status(Phase.READY, NcclResult.SUCCESS, busy_for), None
    return _IDLE, backlog.while_idle(_IDLE, _IDLE_LASTS)


def _remember(context: Context, target: object, named: list[Group], keep: Any) -> None:
    key = id(target)
    idle_answers[key] = (keep, weakref.ref(target, lambda _, pop=idle_answers.pop: pop(key, None)))  # type: ignore[misc]
    # A teardown that has begun meanwhile may have cleared the answers just before that.
    if any(_is_being_freed(context, group) for group in named):
        idle_answers.pop(key, None)


# Groups whose end has begun.


def _if_ended(context: Context, groups: list[Group]) -> Status | None:
    """None while all are open. A mesh is closed only once all its groups are."""
    found = [_end_of(context, group) for group in groups]
    ended = [status for status in found if status is not None]
    if not ended:
        return None
    if len(ended) < len(found) or any(status.phase is Phase.CLOSING for status in ended):
        return _CLOSING
    return min(ended, key=lambda status: status.outcome is Outcome.DESTROYED)


def _closing_for(context: Context, group: Group) -> float:
    claim = context.claims.owner_of(group)
    age = 0.0 if claim is None else context.clock.now() - claim[0].began
    return max(float(age), statuses.JUST_BEGUN)


def _is_being_freed(context: Context, group: Group) -> bool:
    claims = context.claims
    if claims.is_done(group):
        return False
    return group in claims.announced or group in claims.aborted or bool(claims.owner_of(group))


def _end_of(context: Context, group: Group) -> Status | None:
    torch = context.torch
    claims = context.claims
    result = claims.result_of(group)
    has_ended = group in claims.aborted or group in claims.destroyed or torch.is_released(group)
    if result is not None and has_ended:
        if result.outcome is not Outcome.ABANDONED:
            return _closed_by_us(result)
        if claims.leak_of(group) is not None:
            return _CLOSING
        return statuses.closed(Outcome.ABORTED if group in claims.aborted else Outcome.DESTROYED)
    if _is_being_freed(context, group):
        return _CLOSING
    return _closed_by_torch(context, group)


def _closed_by_us(result: Result | None) -> Status:
    if result is None:
        return statuses.closed(Outcome.DESTROYED, message="there is no world")
    if result.reason is Reason.NCCL_ERROR:
        return statuses.closed(result.outcome, NcclResult.SYSTEM_ERROR, result.detail)
    return statuses.closed(result.outcome)


def _closed_by_torch(context: Context, group: Group) -> Status | None:
    torch = context.torch
    if torch.was_unregistered(group):
        has_error = torch.recorded_error_of(group) is not None
        outcome = Outcome.ABORTED if has_error else Outcome.DESTROYED
        return statuses.closed(outcome, message=_FREED_BY_TORCH)
    return None
