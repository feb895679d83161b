"""Notices that torch's own watchdog is about to end the process, so that a call returns before it.

Without the job layer, that watchdog is in charge. After a timeout or a network error the classic
one kills the process a minute later. ProcessGroupNCCL2's takes 15 s, and may abort the communicator
itself first. Our abort() would wait for that thread, and so until the end.

That backend also records an error when the program aborts it. Then its watchdog has stopped, which
shows in that a second abort() returns.
"""

from __future__ import annotations

from .._base import timing
from .._base.background_call import BackgroundCall
from .._base.clock import Latch
from .._base.stop import Cause
from .._context import Context
from .._report import Reason
from .._torch.registries import Backend, Group
from .._torch.target import Kind, Target

_SETTLING = 1.0  # An abort of the program's, or a second one, is over by then.
# From noticing it, which takes twice the above, to the end of the wait for the groups.
TIME_LEFT = timing.TORCH_KILL_DELAY / 3


def cause_of_doom(target: Target, error: str) -> Cause:
    text = (
        f"torch recorded {error} on group {target.label!r}, and its watchdog will end the process"
    )
    return Cause(Reason.NCCL_ERROR, text)


def _is_past_saving(context: Context, backend: Backend, device: int | None) -> bool:
    """For a ProcessGroupNCCL2 with an error. Takes twice _SETTLING at most."""
    torch = context.torch
    clock = context.clock
    torch.try_to_bind(device)
    if not clock.after(_SETTLING).poll(lambda: not torch.handles_of([backend])):
        return True

    def abort_again() -> None:
        torch.try_to_bind(device)
        backend.abort()

    # If this never returns, it also keeps the backend from its destructor, which would wait too.
    return not clock.after(_SETTLING).wait(BackgroundCall(clock, "abort", abort_again).ended)


def examine(context: Context, target: Target, device: int | None) -> Latch[bool] | None:
    """Starts to find out whether this group's watchdog is going to end the process, once for each
    group. None if there is no reason to think so. Never blocks."""
    torch = context.torch
    claims = context.claims
    if (earlier := claims.dooms.get(target.group)) is not None:
        return earlier
    if not (torch.recorded_error(target) and torch.watchdogs.is_lethal(target.group)):
        return None
    if any(id(backend) in claims.background_aborts for _, backend in target.backends):
        return None
    newer = [backend for kind, backend in target.backends if kind is Kind.NCCL2]
    answer = Latch[bool]()

    def find_out() -> None:
        try:
            if all(_is_past_saving(context, backend, device) for backend in newer):
                context.leaks.doomed = True
                answer.set(True)
        finally:
            answer.set(False)

    first = claims.dooms.setdefault(target.group, answer)
    if first is answer and BackgroundCall(context.clock, "examine", find_out).error:
        answer.set(False)
    return first


def look_for_doom(context: Context, groups: list[Group], device: int | None) -> Cause | None:
    """Call now and then while a teardown waits. Never blocks."""
    torch = context.torch
    claims = context.claims
    for group in groups:
        is_ours = group in claims.aborted or group in claims.destroyed  # Our abort leaves an error.
        if is_ours and group not in claims.dooms:
            continue
        if (error := torch.recorded_error_of(group)) is None:
            continue
        target = torch.target_of(group, "auto")
        if (answer := examine(context, target, device)) is not None and answer.value:
            return cause_of_doom(target, error)
    return None
