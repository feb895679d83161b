"""Whether a thread is working or waiting, and for how long nothing has moved.

Nothing here synchronizes a device, so a look cannot spoil a graph capture. A thread that holds the
GIL delays a look, and never misleads it: stillness is what lies between two looks.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass

from .._base import timing
from .._base.background_call import BackgroundCall
from .._context import Context
from .._torch.calls import Activity
from .._torch.target import Target

_POINT_TO_POINT = re.compile("send|recv|coalesced")


@dataclass(frozen=True)
class Progress:
    """For `still_for` seconds, the thread has run no Python and no operation has finished."""

    activity: Activity = Activity.WORKING
    still_for: float = 0.0

    @property
    def is_waiting(self) -> bool:
        return self.activity is not Activity.WORKING

    @property
    def stands_still(self) -> bool:
        """Only a suspicion, since one long kernel looks the same."""
        return self.is_waiting and self.still_for >= timing.STANDSTILL

    @property
    def is_blocked(self) -> bool:
        """For good, if a peer has failed. Gloo would raise, and the program may act on that."""
        return self.stands_still and self.activity is not Activity.GLOO


class ProgressMeter:
    """For one thread that looks again and again. A look takes twice DRAIN_LOOK at most."""

    def __init__(self, context: Context) -> None:
        self._clock, self._system, self._torch = context.clock, context.system, context.torch
        self._steps: object = None
        self._wait: object = None
        self._since = 0.0

    def look(self, thread: threading.Thread | None) -> Progress:
        """With no thread, it looks for a teardown that is waiting for this rank's work."""
        activity = Activity.DEVICE
        if thread is not None:
            before, self._steps = self._steps, (thread, self._system.steps_of(thread))
            if self._steps != before:
                self._wait = None
                return Progress()
            activity = self._torch.activity_of(thread)
        wait = thread, activity, self._finished(activity, both=thread is None)
        if thread is not None:  # The look itself may have woken it.
            self._steps = thread, self._system.steps_of(thread)
        if wait != self._wait:
            self._wait, self._since = wait, self._clock.now()
        return Progress(activity, self._clock.now() - self._since)

    def _finished(self, activity: Activity, *, both: bool) -> object:
        def read() -> object:
            kinds = (True, False) if both else (activity is not Activity.GLOO,)
            return [self._torch.finished_counts(nccl=nccl) for nccl in kinds]

        if activity is Activity.WORKING:
            return None
        call = BackgroundCall(self._clock, "read-counts", read)
        self._clock.after(timing.DRAIN_LOOK).wait(call.ended)
        return call.value


def awaits_peer(
    context: Context, targets: Sequence[Target], device: int | None, peer: int | None
) -> bool:
    """Whether NCCL work is on record that cannot end without `peer`. With None: whether any NCCL
    work may be unfinished, on record or not. Takes DRAIN_LOOK at most."""
    torch = context.torch

    def needs_peer(target: Target, operation: str) -> bool:
        # A send or a receive may be between two other ranks.
        is_for_all = target.size == 2 or not _POINT_TO_POINT.search(operation)
        return peer in target.ranks and is_for_all and not context.blocks.cover(target.group)

    def read() -> bool:
        torch.bind_for_reading(device)
        pending = torch.pending_work()
        if peer is not None:
            return any(needs_peer(t, pending[t.name]) for t in targets if t.name in pending)
        is_off_record = context.communicators.usable() or not torch.finished_counts(nccl=True)
        return bool(pending or is_off_record or torch.captures.holders(t.group for t in targets))

    call = BackgroundCall(context.clock, "read-records", read)
    context.clock.after(timing.DRAIN_LOOK).wait(call.ended)
    return peer is None if call.value is None else call.value


class StallTimer:
    """For how long nothing has moved, kept all the time and at next to no cost: it sends no signal,
    and a native thread reads the counts. One thread looks, and any may read."""

    def __init__(self, context: Context, *, has_world: bool) -> None:
        self._clock, self._system, self._torch = context.clock, context.system, context.torch
        self._has_world, self._steps = has_world, object()
        self._began = self._moved = self._active = context.clock.now()
        self._is_exiting = False

    def look(self, thread: threading.Thread, *, is_exiting: bool) -> None:
        steps, now = self._system.steps_of(thread, exactly=False), self._clock.now()
        if steps != self._steps:
            self._steps, self._moved = steps, now
        if not (is_exiting and self._is_exiting):
            self._active = now
        self._is_exiting = is_exiting

    def _stillness(self) -> tuple[float, float, float]:
        unused = self._clock.now() - self._began
        return self._torch.stillness() if self._has_world else (unused, unused, 0.0)

    def has_pending_work(self) -> bool:
        return self._stillness()[2] >= timing.HEARTBEAT

    def idle_for(self) -> float:
        return min(self._stillness()[:2])

    def exiting_for(self) -> float:
        return min(self._clock.now() - self._active, self.idle_for()) if self._is_exiting else 0.0

    def waited(self, activity: Activity) -> float:
        """Unfinished NCCL work counts whatever the thread does, as it does for torch's timeout."""
        nccl, gloo, pending = self._stillness()
        idle = {Activity.WORKING: 0.0, Activity.GLOO: gloo}.get(activity, nccl)
        return max(pending, min(idle, self._clock.now() - self._moved))

    def suspected(self) -> float:
        """The most that `waited` can be."""
        return max(map(self.waited, (Activity.GLOO, Activity.DEVICE)))
