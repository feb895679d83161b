"""The queue of hooks and saves: when each runs, how long it is waited for, and which were lost."""

from __future__ import annotations

import enum
import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .._base import threads, timing
from .._base.clock import Deadline, Latch
from .._base.stop import StopSignal
from .._context import Context
from .._report import HookResult, Report, log, lost_saves
from .._torch.target import Target
from .save import Hook, Save, SaveBlock, is_inside_hook
from .save_barrier import Sign

_UNKNOWN_EXIT = (
    "Python does not reveal whether the script succeeded, as after sys.exit; "
    "call nccl_teardown.destroy_process_group() at its end, or use a guard or the runner"
)


class Standing(enum.Enum):
    """What is known of the job's outcome when the queue is run."""

    WELL = enum.auto()  # A teardown with no exception in hand.
    IN_DOUBT = enum.auto()  # An exception is in hand, and may yet be caught.
    SUCCEEDED = enum.auto()
    FAILED = enum.auto()
    HIDDEN = enum.auto()  # At an exit whose code Python hides.


@dataclass(frozen=True)
class Occasion:
    """One run of the queue."""

    standing: Standing
    stop: StopSignal
    device: int | None
    targets: Callable[[], Sequence[Target]] = list
    in_flight_only: bool = False
    # For a call in a program that has no world and no guard, whose attempts cannot be seen. A
    # later call of that kind is taken for a retry.
    bare: bool = False


class _Skip(NamedTuple):
    is_put_off: bool  # Only until the job is known to have succeeded.
    was_bare: bool


class SaveQueue:
    """The Process owns it. Any thread or signal handler may call, and only `run` and
    `join_new_threads` block.

    It takes no lock, since each change is one dictionary operation. A save stays queued while it
    runs, so that a second teardown waits for it too. One that was skipped stays queued for the
    next attempt.
    """

    def __init__(self, context: Context) -> None:
        self._context, self._clock = context, context.clock
        self._queue: dict[Save, None] = {}
        self._in_flight: dict[Save, None] = {}  # Those that need no peer.
        self._runs: dict[object, None] = {}
        self._skips: dict[Save, HookResult] = {}
        self._barred: dict[Save, _Skip] = {}  # For this attempt.
        self._after_clean_end: set[Save] = set()
        self._given_up: dict[Save, None] = {}
        self._new_threads: dict[threading.Thread, Deadline] = {}
        self._exit_is_hidden = False
        # The sign goes up before any failure, so it is there even if this rank is too busy to hear.
        self.sign, self._longest = Sign(context, "saving"), 0.0
        # All by id. A result is a value, and two can be equal.
        self.results: dict[int, HookResult] = {}
        self._lost: dict[int, HookResult] = {}
        self._own_losses: dict[int, HookResult] = {}  # Those for which no peer is to blame.
        self._excused: dict[int, HookResult] = {}
        self._reports: dict[int, Report] = {}
        self._failed_attempts: list[Report] = []

    def add(self, save: Save) -> Hook:
        self._queue[save] = None
        if save.is_in_flight and save.always:
            self._in_flight[save], self._longest = None, max(self._longest, save.timeout)
            self.sign.show(self._longest)
        return Hook(save, self.remove)

    def remove(self, save: Save) -> None:
        self._queue.pop(save, None)
        self._skips.pop(save, None)
        self._after_clean_end.discard(save)
        self._barred.pop(save, None)
        if self._in_flight.pop(save, False) is None and not self._in_flight:
            self._longest = 0.0
            self.sign.hide()

    def new_attempt(self) -> None:
        """Call when a world begins or a guard is entered."""
        self._barred = {}

    def leave_for_later(self, *, success: bool) -> None:
        """Call after a teardown that left the queue alone."""
        for save in tuple(self._queue):
            if success:
                self._after_clean_end.add(save)
            elif not (save.always or save.is_in_flight):
                self._after_clean_end.discard(save)
                self._skip(save, _Skip(is_put_off=True, was_bare=False))

    # Who is saving.

    def is_empty(self) -> bool:
        return not self._queue

    def is_running(self) -> bool:
        return bool(self._runs)

    def may_need_peers(self) -> bool:
        return any(not save.always for save in tuple(self._queue))

    def blocks(self) -> list[SaveBlock]:
        """Those that are open, and within their time."""
        return [s for s in tuple(self._in_flight) if isinstance(s, SaveBlock) and s.remaining()]

    def has_open_block(self) -> bool:
        """Also one that is past its time."""
        return any(isinstance(s, SaveBlock) and not s.ended.is_set for s in tuple(self._in_flight))

    def may_be_helping(self, thread: threading.Thread) -> bool:
        """Whether a save that `thread` starts may be part of one that is under way."""
        begun = (s for s in tuple(self._queue) if s.is_in_flight or s.began.is_set)
        is_shared = any(s.may_use_threads and not (s.ended.is_set or s.is_done()) for s in begun)
        return is_shared or thread in self._new_threads

    def under_way(self, since: float, *, queued: bool) -> list[Save]:
        """What needs no peer, and is within its time. With `queued`, or while the queue is being
        run, hooks that have yet to start count too."""

        def counts(save: Save) -> bool:
            began = save.began.value
            if not (save.is_in_flight or queued or self._runs or began is not None):
                return False
            deadline = self._clock.at((since if began is None else began) + save.timeout)
            is_over = save.ended.is_set or save.is_blocked.is_set or deadline.passed()
            return save.always and not (is_over or save.is_done())

        return [save for save in tuple(self._queue) if counts(save)]

    def overran(self, *, in_flight_only: bool = False) -> list[tuple[str, Latch[HookResult]]]:
        """The name and the end of each that was given up, and has not ended."""
        running = (save for save in tuple(self._given_up) if not save.ended.is_set)
        return [
            (save.name, save.ended) for save in running if save.is_in_flight or not in_flight_only
        ]

    def join_new_threads(self) -> None:
        """For an exit at which Python would not wait for the threads that hooks have started."""
        for thread, limit in tuple(self._new_threads.items()):
            limit.poll(lambda t=thread: not threads.is_working(t) or self._is_out_of_time())  # type: ignore[misc]

    def _is_out_of_time(self) -> bool:
        notice = self._context.hurry.fatal_notice
        return notice is not None and notice.cutoff.passed()

    # What was lost.

    def not_run(self) -> list[HookResult]:
        """What would be lost if the process ended now."""
        why = _UNKNOWN_EXIT if self._exit_is_hidden else "the process ended first"
        return [
            self._skips.get(save) or HookResult(save.name, "skipped", 0.0, why)
            for save in tuple(self._queue)
            if not getattr(save, "is_unasked", False) and (save.unsaved is None or save.unsaved())
        ]

    def own_losses(self, results: Iterable[HookResult] | None = None) -> list[HookResult]:
        """Those that failed or overran for a reason of their own."""
        own = self._own_losses
        return list(own.values()) if results is None else [r for r in results if id(r) in own]

    def note_report(self, report: Report) -> None:
        """If the program raises `report`, it has been told of the hooks in it."""
        if any(hook.status != "finished" for hook in report.hooks):
            self._reports[id(report)] = report

    def excuse(self, results: Iterable[HookResult]) -> None:
        self._excused.update((id(result), result) for result in results)

    def note_attempt(self, report: Report, *, failed: bool) -> None:
        """A training run that succeeds makes up for the saves that its failed attempts lost."""
        if failed:
            self._failed_attempts.append(report)
        while not failed and self._failed_attempts:
            self.excuse(self._failed_attempts.pop().hooks)

    def untold(self, results: Iterable[HookResult]) -> list[HookResult]:
        """Those of which no exception has told the program."""
        raised = [report for report in tuple(self._reports.values()) if report._raised]
        told = {id(hook) for report in raised for hook in report.hooks} | self._excused.keys()
        return [result for result in results if id(result) not in told]

    def unsaved(self) -> list[HookResult]:
        return self.untold([*self._lost.values(), *self.not_run()])

    # Running it.

    def run(self, occasion: Occasion) -> list[HookResult]:
        """First in, first out. Each round of it takes `timing.worst_hooks` at most."""
        if is_inside_hook():  # A hook that tears the world down must not wait for itself.
            return []
        token = object()
        try:
            self._runs[token] = None
            return self._run(occasion)
        finally:
            self._runs.pop(token, None)

    def _run(self, occasion: Occasion) -> list[HookResult]:
        results: list[HookResult | None] = []
        seen: set[Save] = set()
        self._exit_is_hidden |= occasion.standing is Standing.HIDDEN
        for rounds_left in range(timing.HOOK_ROUNDS, -1, -1):
            due = [s for s in tuple(self._queue) if s not in seen and self._is_due(s, occasion)]
            seen.update(due)
            waited_for_saves = 0.0
            for save in (save for save in due if save in self._queue):
                began = self._clock.now()
                if rounds_left:
                    results.append(self._settle(save, occasion, waited_for_saves))
                elif not getattr(save, "is_unasked", False):
                    results.append(self._fail(save, "hooks kept adding hooks", is_own=True))
                waited_for_saves += (self._clock.now() - began) * save.is_in_flight
        return [result for result in results if result is not None]

    def _is_due(self, save: Save, occasion: Occasion) -> bool:
        if save.thread is self._context.system.current_thread():  # It would wait for itself.
            return False
        if save.is_in_flight or occasion.in_flight_only:
            return save.is_in_flight
        is_hidden = occasion.standing is Standing.HIDDEN
        return save.always or not is_hidden or save in self._after_clean_end

    def _reason_to_skip(self, save: Save, occasion: Occasion) -> _Skip | None:
        standing, earlier = occasion.standing, self._barred.get(save)
        if save.always or save.began.is_set:
            return None
        if standing is Standing.FAILED or occasion.stop.proven_failure:
            return _Skip(is_put_off=False, was_bare=occasion.bare and not earlier)
        is_retry = earlier and earlier.was_bare and occasion.bare
        if earlier and not (is_retry or (earlier.is_put_off and standing is Standing.SUCCEEDED)):
            return earlier
        in_doubt = standing is Standing.IN_DOUBT or occasion.stop.has_failed
        return _Skip(is_put_off=True, was_bare=occasion.bare) if in_doubt else None

    def _settle(self, save: Save, occasion: Occasion, waited_for_saves: float) -> HookResult | None:
        if (skip := self._reason_to_skip(save, occasion)) is not None:
            if save.unsaved is None:
                return self._skip(save, skip)
            if save.unsaved():
                return self._fail(save, "it needs every rank", is_own=False)
            self.remove(save)
            return None
        began = self._clock.now() if save.began.value is None else save.began.value
        save.start(self._context, occasion.device)
        # Saves are in flight together, so the time spent on one counts for the next.
        deadline = self._clock.at(began + save.timeout - waited_for_saves * save.is_in_flight)
        self._wait(save, deadline, occasion)
        if (result := save.ended.value) is not None:
            self._new_threads |= dict.fromkeys(save.new_threads, deadline)
            if not getattr(save, "is_unasked", False):
                return self._report(save, result, is_own=save.has_own_error)
            return None
        seconds, blocked = self._clock.now() - began, save.is_blocked.is_set
        detail = f"still running after {seconds:.1f} s"
        detail += ", and blocked, waiting for a rank that has failed" if blocked else ""
        is_own = not (blocked or (occasion.stop.has_failed and not save.always))
        return self._report(save, HookResult(save.name, "overran", seconds, detail), is_own=is_own)

    def _wait(self, save: Save, deadline: Deadline, occasion: Occasion) -> None:
        """Only its own timeout, proof, or a signal that the program does not handle ends this."""
        over, failed = (save.ended, save.reported, save.is_blocked), Standing.FAILED
        self._clock.after(timing.QUICK_HOOK).wait(*over)
        while not deadline.within(timing.LOOK).wait(*over) and not deadline.passed():
            if self._is_out_of_time() and not isinstance(save, SaveBlock):
                return
            if occasion.stop.has_failed or occasion.standing is failed:
                save.look(self._context, occasion.targets(), occasion.device)

    def _skip(self, save: Save, skip: _Skip) -> HookResult:
        why = "an exception was being handled" if skip.is_put_off else "the job failed"
        result = self._skips.setdefault(save, HookResult(save.name, "skipped", 0.0, why))
        self._barred[save], self.results[id(result)] = skip, result
        return result

    def _fail(self, save: Save, why: str, *, is_own: bool) -> HookResult:
        return self._report(save, HookResult(save.name, "failed", 0.0, why), is_own=is_own)

    def _report(self, save: Save, proposed: HookResult, *, is_own: bool) -> HookResult:
        """The result is kept before the save leaves the queue, since a signal handler may raise in
        between."""
        first = save.reported.set(proposed)
        result = save.reported.value or proposed
        if result.status == "overran":
            self._given_up[save] = None
        self.results[id(result)] = result
        if lost_saves([result]):
            self._lost[id(result)] = result
            self._own_losses |= {id(result): result} if is_own else {}
        self.remove(save)
        if first and lost_saves([result]):
            log(logging.ERROR, None, str(result))
        return result
