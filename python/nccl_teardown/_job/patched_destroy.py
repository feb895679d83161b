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
from .._diagnosis import errors
from .._errors import PeerFailedError, TeardownError
from .._report import Report
from .._teardown.ending import end_for_caller
from .._teardown.request import Request
from .current import current
from .options import Options
from .process import Process
from .save_queue import Standing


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
    in_hand = interpreter.handled_failure() is not None
    process.run_saves(Standing.IN_DOUBT if in_hand else Standing.WELL, in_flight_only=True)


def tear_down_groups(
    process: Process,
    groups: Any,
    *,
    error: BaseException | None = None,
    within: float = timing.FOREVER,
    alone: bool = False,
    is_restart: bool = False,
) -> Report:
    """Raises if the program must not go on with what it has. `is_restart` is for a caller that has
    a deadline of its own, and expects work to be lost."""
    options, handled = process.options or Options(), interpreter.handled_failure()
    # An exception in hand may be on its way out, and this call all that keeps the peers from it.
    waits_for_peers = handled is None and not is_restart
    waits_for_work = not (is_restart or error or (handled and errors.proves_failure(handled)))
    grace = None
    if groups is not None and handled is not None and not is_restart:
        grace = min(timing.HANDLED_GRACE, options.teardown_timeout / 2)
        if alone:  # NCCL's destroy can wait for a peer that is blocked.
            within = min(within, 2 * timing.HANDLED_GRACE)
    request = Request.checked(
        process.torch,
        groups,
        timeout=options.teardown_timeout,
        grace=grace,
        error=error,
        peer_timeout=options.peer_timeout if waits_for_peers else None,
        wake_proxies=options.wake_proxies,
    )
    request = dataclasses.replace(
        request,
        budget=request.budget.within(within),
        work_timeout=options.peer_timeout if waits_for_work else None,
        alone=alone and not request.whole_world,
        keep_gloo_open=True,
    )
    # Another thread may be about to make a new world, so the hooks stay for the job's real end.
    from_side, world = is_restart or process.is_side_thread(), process.world()
    ending = end_for_caller(process.worlds, dataclasses.replace(request, runs_hooks=not from_side))
    if from_side and request.whole_world:
        is_well = handled is None and world is not None and not world.usable.has_failed
        process.saves.leave_for_later(success=is_well and ending.report.clean)
    lost_to, can_raise = ending.aborted_for_peer, handled is None and not from_side
    # A peer's failure alone is no reason to raise: the next line may be this rank's last save.
    if can_raise and lost_to is not None and lost_to.rank is not None:
        raise PeerFailedError(lost_to.rank, lost_to.detail)
    if can_raise and ending.discarded and process.job is not None:
        raise TeardownError(f"{ending.discarded}, so its output must not be used")
    if ending.discarded:
        process.exit.note_discarded(ending.discarded, is_restart=not can_raise)
    return ending.report


def _is_called_by_torch(process: Process) -> bool:
    """shrink_group destroys the world on its way to the next, and the job is not ending."""
    modules = (
        str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe())
    )
    caller = next((name for name in modules if not name.startswith("nccl_teardown.")), "")
    return process.torch.is_communicating(caller)


def patched_destroy_process_group(original: Function, group: Any = None) -> Any:
    process = current()
    if process.worlds.is_inherited():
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
    tear_down_groups(process, group, alone=alone)
    return None
