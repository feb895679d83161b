"""Preemption: the program's handler still runs, and the end comes in time if it cannot."""

from __future__ import annotations

import logging
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Protocol

from .. import _core
from .._base import timing
from .._base.background_call import BackgroundCall
from .._base.clock import Deadline, Latch
from .._base.patching import Function, Patches, PatchSets
from .._base.stop import Notice, interruption
from .._errors import describe, exit_code
from .._report import log
from .._world.context import Context
from .exit_status import ExitStatus
from .holds import Holds
from .options import Options
from .signal_chain import SignalChain


class Preemptible(Protocol):
    """What the handler needs from a job."""

    options: Options

    def defers_exits(self) -> bool: ...
    def is_left_to_atexit(self) -> bool: ...
    def end_for_sigterm(self, code: int, *, overdue: bool) -> None: ...


class SigtermHandler:
    """The Process owns it. It chains the program's handler, also one that is set later.

    `add` is for the main thread. The innermost job's `preempt_timeout` holds, for the signals of
    every open job. The handler only sets
    the hurry and calls the program's handler. Python runs handlers on the main thread alone, so a
    watcher takes over when that thread is blocked in native code, and asks the job to end.
    """

    def __init__(
        self,
        context: Context,
        exit_status: ExitStatus,
        device: Callable[[], int | None],
        awaits_save: Callable[[], bool],
        has_failed: Callable[[], bool],
        code_for: Callable[[signal.Signals], int],
    ) -> None:
        self._has_failed, self._code_for = has_failed, code_for
        self._context, self._clock, self._hurry = context, context.clock, context.hurry
        self._exit, self._device, self._awaits_save = exit_status, device, awaits_save
        self._jobs: list[Preemptible] = []
        self._chain = SignalChain(self._handle, self._tell_native_timer)
        self._patches = PatchSets()
        self._handled, self._removed = Latch[None](), Latch[None]()
        self._side_call: BackgroundCall[None] | None = None
        self._called_from_side: int | None = None  # The signal for which that was done.
        self._handed_back = False
        self._signal_mask: set[int | signal.Signals] = set()
        self._holds, self._held = Holds(self._clock), dict[int, None]()
        self._paused = Latch[None]()  # Interrupts the watcher when a hold begins.
        self._injected: list[BaseException] = []
        self._carrier = signal.SIGTERM  # The signal that wakes the main thread for that.
        # The exit that the signal asked for. A job that is ending keeps it here until it is done.
        self._asked: SystemExit | None = None
        self._owed: list[SystemExit] = []

    def add(self, job: Preemptible) -> None:
        if job in self._jobs or not self._context.system.can_handle_signals():
            return
        if self._jobs:
            self._jobs = [*self._jobs, job]
            self._follow_jobs()
            return
        self._handled, self._removed, self._asked = Latch(), Latch(), None
        self._side_call, self._signal_mask = None, signal.pthread_sigmask(signal.SIG_BLOCK, ())
        self._jobs = [job]
        self._chain.install()
        self._follow_jobs()
        removed = self._removed
        BackgroundCall(self._clock, "sigterm", lambda: self._watch(removed))

    def remove(self, job: Preemptible) -> SystemExit | None:
        """Returns the exit that the signal asked for while the job was open, if it did."""
        if job not in self._jobs:
            return None
        if self._jobs == [job]:
            self.restore()
            for number in self._chain.theirs:
                _core.acknowledge_signal(number)
            self._hurry.lapse()
        else:
            self._jobs = [other for other in self._jobs if other is not job]
            self._follow_jobs()
        return self._asked

    def signals(self) -> set[signal.Signals]:
        return {number for job in self._jobs for number in job.options.preempt_signals}

    def _follow_jobs(self) -> None:
        if self._context.system.can_handle_signals():
            self._chain.follow(self.signals())
        self._tell_native_timer()

    def has_own_handler(self) -> bool:
        """Whether the program has asked to see a launcher's SIGTERM, or to ignore it."""
        return self._chain.theirs.get(signal.SIGTERM, signal.SIG_DFL) is not signal.SIG_DFL

    def restore(self) -> None:
        """Also for the child of a fork, which must die of SIGTERM as it would without us."""
        if self._jobs:
            self._removed.set(None)
            self._paused.set(None)
            self._chain.restore(can_set_handlers=self._context.system.can_handle_signals())
            self._patches.undo(["loaders"])
            self._jobs = []

    def exit_asked_for(self) -> SystemExit | None:
        return self._asked if self._jobs else None

    def would_have_killed(self, error: BaseException) -> bool:
        """Whether `error` stands for a signal that, without us, ends the process on the spot."""
        notice = self._hurry.notice.value
        is_ours = notice is not None and not callable(self._chain.theirs[notice.number])
        return is_ours and error is self._asked

    def owe_exit(self, asked: SystemExit, notice: Notice) -> None:
        """For an exit that another exception kept from being raised. It comes when the program
        enters a guard again, or else at the notice's end."""
        self._owed = [asked]
        self._bound_exit(notice)

    def raise_owed_exit(self) -> None:
        if self._owed:
            raise self._owed.pop()

    def notice(self) -> Notice | None:
        """What the signal leaves, if it has come. Sets the hurry, if nobody has yet."""
        jobs = self._jobs
        if self._injected or self.is_held():
            return None
        if jobs and (number := self._signal_that_came()):
            limit, age = jobs[-1].options.preempt_timeout, _core.signal_age(number)
            end = self._clock.after(limit - min(age, self._holds.seconds_since_last()))
            reserve = min(limit * timing.ABORT_SHARE, timing.ABORT_RESERVE)
            self._hurry.notice.set(Notice(end.shifted(-reserve), end, number))
        return self._hurry.notice.value

    def _signal_that_came(self) -> signal.Signals | None:
        """Of several, the first that ends the process, or else the first."""
        came = [number for number in self._chain.chained if _core.signal_age(number) >= 0]
        return max(came, key=lambda n: (self._is_fatal(n), _core.signal_age(n)), default=None)

    # Saves.

    def is_held(self) -> bool:
        return self._holds.remaining() > 0

    def hold(self, until: Deadline) -> Callable[[], None]:
        """Keeps the signal back, and stops its clock if it has come. Returns what ends the hold."""
        token = object()
        self._holds.add(token, until)
        self._hurry.lapse()
        self._paused.set(None)
        self._tell_native_timer()
        limit = self._jobs[-1].options.preempt_timeout if self._jobs else timing.PREEMPT_TIMEOUT
        self._exit.postpone(until.remaining() + limit)

        def release() -> None:
            self._holds.remove(token)
            self._tell_native_timer()

        return release

    def deliver_held(self) -> None:
        for number in () if self.is_held() else tuple(self._held):
            if self._held.pop(number, False) is None:
                os.kill(os.getpid(), number)

    def interrupt_main_thread(self, error: BaseException) -> bool:
        """Raises `error` there, even in a sleep. False if that thread does not take it."""
        jobs, chain = self._jobs, self._chain
        usable = [number for number in chain.chained if chain.theirs[number] != signal.SIG_IGN]
        if not jobs or not usable or jobs[-1].is_left_to_atexit():
            return False
        self._carrier = signal.SIGTERM if signal.SIGTERM in usable else max(usable)
        self._injected = [error]
        signal.pthread_kill(threading.main_thread().ident or 0, self._carrier)
        _core.acknowledge_signal(self._carrier)
        return self._clock.after(timing.BLOCKED_MAIN_THREAD).poll(lambda: not self._injected)

    # The handler.

    def _is_fatal(self, number: signal.Signals) -> bool:
        """Whether the process is to end even if the program's handler returns."""
        binding = any(job.options.preempt_is_binding for job in self._jobs)
        # A handler of SIGHUP that returns may only have reloaded a configuration.
        return (binding and number != signal.SIGHUP) or not callable(self._chain.theirs[number])

    def _tell_native_timer(self) -> None:
        jobs = self._jobs
        for number in self._chain.chained if jobs else ():
            theirs = self._chain.theirs[number]
            limit = jobs[-1].options.preempt_timeout if self._is_fatal(number) else timing.FOREVER
            _core.watch_signal(number, limit + self._holds.remaining(), theirs == signal.SIG_DFL)

    def _excuse_loaders(self, patches: Patches) -> None:
        self._context.torch.excuse_loader_workers(patches, lambda: bool(self._signal_that_came()))

    def _handle(self, signalnum: int, frame: FrameType | None) -> None:
        if self._injected and signalnum == self._carrier:
            _core.forget_signal(signalnum)
            raise self._injected.pop()
        _core.acknowledge_signal(signalnum)
        self._patches.apply({"loaders": self._excuse_loaders})
        if self.is_held():
            self._held[signalnum] = None
            return
        self.notice()
        job = self._jobs[-1] if self._jobs else None
        theirs = self._chain.theirs[signal.Signals(signalnum)]
        if job and job.is_left_to_atexit() and not callable(theirs):
            return  # Python would ignore a SystemExit now, so the watcher ends the process.
        self._handled.set(None)
        if self._called_from_side == signalnum:
            self._called_from_side = None
            return
        try:
            if callable(theirs):
                theirs(signalnum, frame)
            elif self._asked is None:  # A second signal must not cut the first one's end short.
                self._asked = SystemExit(self._code_for(signal.Signals(signalnum)))
                raise self._asked
        except SystemExit as request:
            if not (job and job.defers_exits()):
                raise
            self._asked = request
            if exit_code(request):
                self._hurry.exiting.set(interruption(signal.Signals(signalnum)))

    # The watcher.

    def _watch(self, removed: Latch[None]) -> None:
        def pause() -> float:
            """After a failure, the launcher's signal is about to come."""
            return timing.LONGEST_POLL if self._has_failed() else timing.SIGTERM_POLL

        while not self._clock.after(pause()).wait(removed):
            self.deliver_held()  # If a save has run out of time.
            self._paused = paused = Latch[None]()
            if (jobs := self._jobs) and (notice := self.notice()):
                for number in self._chain.chained:
                    if _core.signal_age(number) >= 0:
                        _core.acknowledge_signal(number)
                self._see_it_through(notice, jobs[-1].options.preempt_timeout, paused)

    def _see_it_through(self, notice: Notice, limit: float, paused: Latch[None]) -> None:
        def at(share: float) -> Deadline:
            return notice.end.shifted((share - 1) * limit)

        number, usual_code = notice.number, self._code_for(notice.number)
        theirs, fatal = self._chain.theirs[number], self._is_fatal(number)
        if fatal:
            self._bound_exit(notice)
        patience = at(timing.HANDLER_SHARE)
        if not callable(theirs):
            brief = timing.BLOCKED_AFTER_FAILURE if self._has_failed() else timing.FOREVER
            patience = patience.within(min(brief, timing.BLOCKED_MAIN_THREAD))
        if not patience.wait(self._handled, paused):
            code: int | None = usual_code
            if callable(theirs):
                code = self._call_from_side(number, theirs, at(timing.SIDE_HANDLER_SHARE), paused)
            given_up = at(timing.BLOCKED_SHARE)
            if code is not None or (fatal and not given_up.wait(self._handled, paused)):
                log(logging.WARNING, None, f"{number.name} came while the main thread was blocked")
                self._end_job(notice, usual_code if code is None else code, overdue=False)
        if at(timing.LAST_SHARE if fatal else timing.LAPSE_SHARE).wait(paused):
            return
        if fatal:
            log(logging.ERROR, None, f"still running {limit:g} s after {number.name}")
            self._end_job(notice, usual_code, overdue=True)
        elif (error := self._handlers_own_error()) is not None and not self._handled.is_set:
            self._end_job(notice, exit_code(error), overdue=False)
        elif not any(job.defers_exits() for job in self._jobs):  # The program has chosen to go on.
            self._handled, self._side_call = Latch(), None
            _core.forget_signal(number)
            self._hurry.lapse()
        elif limit == timing.PREEMPT_TIMEOUT and self._awaits_save():
            # Python would finish this save, and the default only guesses when SIGKILL comes.
            until = self._clock.after(timing.SAVE_TIMEOUT)
            release = self.hold(until)
            until.poll(lambda: not self._awaits_save())
            release()

    def _handlers_own_error(self) -> BaseException | None:
        """What it raised on the side thread, unless that was Python's "only in the main thread"."""
        error = None if self._side_call is None else self._side_call.error
        wrong_thread = isinstance(error, ValueError | RuntimeError) and "thread" in describe(error)
        return None if wrong_thread else error

    def _bound_exit(self, notice: Notice) -> None:
        self._exit.note(preempted=True, preempted_by=notice.number)
        self._exit.bound(notice.end.remaining())

    def _end_job(self, notice: Notice, code: int, *, overdue: bool) -> None:
        self._bound_exit(notice)
        if jobs := self._jobs:
            jobs[-1].end_for_sigterm(code, overdue=overdue)

    def _call_from_side(
        self, number: signal.Signals, theirs: Function, deadline: Deadline, paused: Latch[None]
    ) -> int | None:
        """Runs the program's handler on a side thread. Returns the exit code that it asked for."""

        def handle() -> None:
            signal.pthread_sigmask(signal.SIG_SETMASK, self._signal_mask)
            self._context.torch.try_to_bind(self._device())
            theirs(number, self._context.system.place_of(threading.main_thread()).frame)

        if self._side_call is None:  # Otherwise it has been making a save.
            self._called_from_side, self._handed_back = number, False
            self._side_call = BackgroundCall(self._clock, "handler", handle)
        call = self._side_call
        deadline.wait(call.ended, paused)
        if isinstance(call.error, SystemExit):
            return exit_code(call.error)
        if call.error is not None and not self._handed_back:
            # The wrong thread may be the cause, so Python gets to call it as it would without us.
            log(logging.WARNING, None, f"the {number.name} handler raised {describe(call.error)}")
            self._handed_back, was_skipped = True, not self._called_from_side
            self._called_from_side = None
            if was_skipped:
                os.kill(os.getpid(), number)
        return None
