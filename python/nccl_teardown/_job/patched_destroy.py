"""What torch's and the frameworks' own destroy calls do once they are patched."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from .._base import interpreter, timing
from .._base.patching import Function
from .._errors import PeerFailedError, TeardownError
from .._world.request import Hooks, Request
from .ending import end_for_caller
from .options import Options
from .process import Process, current


@contextlib.contextmanager
def collecting(process: Process) -> Iterator[list[Any]]:
    """Lists the subgroups that this thread asks torch to destroy, and leaves them alive."""
    groups: list[Any] = []
    token = process.collected_groups.set(groups)
    try:
        yield groups
    finally:
        process.collected_groups.reset(token)


def finish_saves(process: Process) -> None:
    process.run_hooks(success=interpreter.handled_failure() is None, saves_only=True)


def tear_down(
    process: Process,
    groups: Any,
    *,
    error: BaseException | None = None,
    within: float = timing.FOREVER,
    alone: bool = False,
) -> None:
    """Raises if the program must not go on with what it has."""
    options, from_side = process.options or Options(), process.is_side_thread()
    # A call during an exception may be all that keeps the peers from hearing of it.
    patient = not from_side and interpreter.handled_failure() is None
    brief = min(timing.EXCEPTION_GRACE, options.teardown_timeout / 2)
    grace = brief if groups is not None and not (from_side or patient) else None
    if alone and grace is not None:  # NCCL's destroy can wait for a peer that is blocked.
        within = min(within, 2 * timing.EXCEPTION_GRACE)
    request = Request.checked(
        process.torch,
        groups,
        timeout=options.teardown_timeout,
        grace=grace,
        error=error,
        peer_timeout=options.peer_timeout if patient else None,
        wake_proxies=options.wake_proxies,
        hooks=Hooks.PUT_OFF if from_side else Hooks.RUN,
    )
    request = dataclasses.replace(
        request,
        budget=request.budget.within(within),
        alone=alone and not request.whole_world,
        keep_gloo_open=True,
        reprieve=brief if error is None else 0,
    )
    ending = end_for_caller(process, request)
    lost_to = ending.aborted_for_peer
    # A peer's failure alone is no reason to raise: the next line may be this rank's last save.
    if patient and lost_to is not None and lost_to.rank is not None:
        raise PeerFailedError(lost_to.rank, lost_to.detail)
    if patient and ending.discarded and process.job is not None:
        raise TeardownError(f"{ending.discarded}, so its output must not be used")


def _is_called_by_torch(process: Process) -> bool:
    """shrink_group destroys the world on its way to the next, and the job is not ending."""
    modules = (
        str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe())
    )
    caller = next((name for name in modules if not name.startswith("nccl_teardown.")), "")
    return process.torch.is_communicating(caller)


def destroy_process_group(original: Function, group: Any = None) -> Any:
    process = current()
    if process.world_is_inherited():
        return None
    world = process.torch.world()
    doomed = world if group is None else group
    if process.options is None or not any(doomed is live for live in process.torch.groups()):
        return original(group)  # Raises torch's own error, if this is one.
    if doomed is world and _is_called_by_torch(process):
        if owner := process.world():
            owner.leave_to_torch(destroying=True)
        return original(group)
    collected = process.collected_groups.get()
    if collected is not None and doomed is not world:
        collected.append(doomed)
        return None
    alone = doomed is not world
    del doomed, world  # The teardown's own thread is to drop the last reference.
    tear_down(process, group, alone=alone)
    return None
