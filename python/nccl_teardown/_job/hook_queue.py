"""The queue of hooks and saves, and the rules for when each runs and how long it is waited for."""

from __future__ import annotations

import contextvars
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass

from .._base import timing
from .._base.background_call import BackgroundCall
from .._base.clock import Deadline, Latch
from .._base.stop import StopSignal
from .._report import HookResult, log, lost_saves
from .._world.context import Context
from .hooks import Hook, Work

_UNKNOWN_EXIT = (
    "Python does not reveal whether the script succeeded, as after sys.exit; "
    "call nccl_teardown.destroy_process_group() at its end, or use a guard or the runner"
)


@dataclass(frozen=True)
class Occasion:
    """One run of the queue. `patience` is what a hook that may need a peer gets after a failure."""

    success: bool
    stop: StopSignal
    device: int | None
    patience: float
    saves_only: bool = False
    # For a call in a program that has no world and no guard, whose attempts cannot be seen. A
    # later call of that kind is taken for a retry.
    bare: bool = False
    # For an exit whose code is hidden: a "success" hook runs only if a clean teardown put it off.
    unsure: bool = False


class HookQueue:
    """The Process owns it. Any thread or signal handler may call, and only `run` blocks.

    It takes no lock, since each change is one dictionary operation. Work stays queued while it
    runs, so that a second teardown waits for it too. Work that was skipped stays queued for the
    next attempt. `on_result` may be told of one result more than once.
    """

    def __init__(
        self,
        context: Context,
        on_result: Callable[[HookResult], None],
        saves_changed: Callable[[float], None],
    ) -> None:
        self._saves_changed = saves_changed  # Given the timeout of a new local save, or else 0.
        self._local_saves: dict[Work, None] = {}
        self._runs: dict[object, None] = {}
        self._context, self._clock, self._on_result = context, context.clock, on_result
        self._queue: dict[Work, None] = {}
        self._skips: dict[Work, HookResult] = {}
        self._barred: dict[Work, bool] = {}  # Skipped in this attempt; true if by a bare call.
        self._put_off: set[Work] = set()
        self._given_up: dict[Work, None] = {}
        self._exit_is_unsure = False
        self._inside = contextvars.ContextVar("inside a hook", default=False)

    def add(self, work: Work) -> Hook:
        self._queue[work] = None
        if work.is_save and work.always:
            self._local_saves[work] = None
            self._saves_changed(work.timeout)
        return Hook(work, self._remove)

    def _remove(self, work: Work) -> None:
        self._queue.pop(work, None)
        self._skips.pop(work, None)
        self._put_off.discard(work)
        self._barred.pop(work, None)
        if self._local_saves.pop(work, False) is None:
            self._saves_changed(0)

    def new_attempt(self) -> None:
        """Call when a world begins or a guard is entered."""
        self._barred = {}

    def put_off(self, *, success: bool) -> None:
        """Call after a teardown that left the queue alone."""
        for work in tuple(self._queue):
            if success:
                self._put_off.add(work)
            elif not (work.always or work.is_save):
                self._put_off.discard(work)
                self._skip(work)

    def not_run(self) -> list[HookResult]:
        """What would be lost if the process ended now."""
        why = _UNKNOWN_EXIT if self._exit_is_unsure else "the process ended first"
        return [
            self._skips.get(work) or HookResult(work.name, "skipped", 0.0, why)
            for work in tuple(self._queue)
            if work.unsaved is None or work.unsaved()
        ]

    def still_running(self, *, saves_only: bool = False) -> list[str]:
        """The names of the hooks that were given up and have not ended."""
        running = (work for work in tuple(self._given_up) if not work.ended.is_set)
        return [work.name for work in running if work.is_save or not saves_only]

    def awaits_save(self) -> bool:
        return any(work.is_save and work.began.is_set for work in tuple(self._queue))

    def has_local_saves(self) -> bool:
        return bool(self._local_saves)

    def local_work(self, failed_at: float, *, queued: bool) -> list[Work]:
        """What needs no peer, and is under way and within its time. With `queued`, or while the
        queue is being run, hooks that have yet to start count too."""

        def counts(work: Work) -> bool:
            began = work.began.value
            if not (work.is_save or queued or self._runs or began is not None):
                return False
            deadline = self._clock.at((failed_at if began is None else began) + work.timeout)
            return work.always and not (work.ended.is_set or deadline.passed() or work.is_done())

        return [work for work in tuple(self._queue) if counts(work)]

    def is_running(self) -> bool:
        return bool(self._runs)

    def may_need_peers(self) -> bool:
        return any(not work.always for work in tuple(self._queue))

    def run(self, occasion: Occasion) -> list[HookResult]:
        """First in, first out. Each round of it takes `timing.worst_hooks` at most."""
        if self._inside.get():  # A hook that tears the world down must not wait for itself.
            return []
        token = object()
        try:
            self._runs[token] = None
            return self._run(occasion)
        finally:
            self._runs.pop(token, None)

    def _run(self, occasion: Occasion) -> list[HookResult]:
        results: list[HookResult] = []
        seen: set[Work] = set()
        self._exit_is_unsure |= occasion.unsure
        for rounds_left in range(timing.HOOK_ROUNDS, -1, -1):
            due = [w for w in tuple(self._queue) if w not in seen and self._is_due(w, occasion)]
            seen.update(due)
            waited_for_saves = 0.0
            for work in due:
                if work not in self._queue:
                    continue
                began = self._clock.now()
                if rounds_left:
                    result = self._settle(work, occasion, waited_for_saves)
                else:
                    result = self._report(work, _failed(work, "hooks kept adding hooks"))
                waited_for_saves += (self._clock.now() - began) * work.is_save
                results += [result] if result else []
        return results

    def _is_due(self, work: Work, occasion: Occasion) -> bool:
        if work.thread is threading.current_thread():  # It would wait for itself.
            return False
        if work.is_save or occasion.saves_only:
            return work.is_save
        return work.always or not occasion.unsure or work in self._put_off

    def _settle(self, work: Work, occasion: Occasion, waited_for_saves: float) -> HookResult | None:
        barred = work in self._barred and not (self._barred[work] and occasion.bare)
        failed = barred or not occasion.success or occasion.stop.has_failed
        if failed and not (work.always or work.began.is_set):
            if work.unsaved is None:
                return self._skip(work, bare=occasion.bare and not barred)
            if work.unsaved():
                return self._report(work, _failed(work, "it needs every rank"))
            self._remove(work)
            return None
        began = self._clock.now() if work.began.value is None else work.began.value
        work.start(self._context, occasion.device, self._inside)
        # Saves are in flight together, so the time spent on one counts for the next.
        deadline = self._clock.at(began + work.timeout - waited_for_saves * work.is_save)
        self._clock.after(timing.QUICK_HOOK).wait(work.ended)
        detail = self._wait(work, deadline, occasion)
        seconds = self._clock.now() - began
        overran = HookResult(
            work.name, "overran", seconds, f"still running after {seconds:.1f} s{detail}"
        )
        return self._report(work, work.ended.value or overran)

    def _wait(self, work: Work, deadline: Deadline, occasion: Occasion) -> str:
        """Returns why it stopped early, to go into the report."""
        hurry, done = occasion.stop.hurry, (work.ended, work.reported)
        if work.always:  # It needs no peer, so a failure is no reason to stop.
            hurry.wait(deadline, *done)
            return ""
        if occasion.success and not hurry.wait(deadline, *done, *occasion.stop.failures):
            return ""
        deadline = deadline.within(occasion.patience)
        while not hurry.wait(deadline.within(timing.DRAIN_LOOK), *done):
            if deadline.passed() or hurry.is_out_of_time():
                break
            if self._device_is_stuck(deadline, occasion, done):
                return ", and waiting for the device after the job had failed"
        return ", and the job had failed"

    def _device_is_stuck(
        self, deadline: Deadline, occasion: Occasion, done: tuple[Latch[HookResult], ...]
    ) -> bool:
        if occasion.device is None:
            return False
        idle = BackgroundCall(self._clock, "drain", self._context.torch.synchronize)
        limit = self._clock.after(timing.STUCK_DEVICE)
        return (
            not occasion.stop.hurry.wait(min(limit, deadline), idle.ended, *done) and limit.passed()
        )

    def _skip(self, work: Work, *, bare: bool = False) -> HookResult:
        skip = self._skips.setdefault(work, HookResult(work.name, "skipped", 0.0, "the job failed"))
        self._barred[work] = bare
        self._on_result(skip)
        return skip

    def _report(self, work: Work, proposed: HookResult) -> HookResult:
        """The result is handed on before the work leaves the queue, since a signal handler may
        raise in between."""
        first = work.reported.set(proposed)
        result = work.reported.value or proposed
        if result.status == "overran":
            self._given_up[work] = None
        self._on_result(result)
        self._remove(work)
        if first and lost_saves([result]):
            log(logging.ERROR, None, str(result))
        return result


def _failed(work: Work, why: str) -> HookResult:
    return HookResult(work.name, "failed", 0.0, why)
