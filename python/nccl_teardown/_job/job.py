"""What happens when a guarded block ends, in each way that it can."""

from __future__ import annotations

import dataclasses
import enum
import functools
import logging
import traceback
from collections.abc import Callable

from .._base import arguments
from .._base.background_call import BackgroundCall
from .._base.clock import Latch
from .._errors import TeardownError, exit_code, underlying
from .._report import HookResult, Report, Result, log, lost_saves
from .._world.request import Hooks, Request
from .._world.world import World
from . import attachment
from .ending import end
from .job_report import JobReport
from .options import Options
from .process import Process
from .side_exit import end_process, wait_for_peer_failure


def log_traceback(rank: int | None, error: BaseException) -> None:
    text = "".join(traceback.format_exception(error)).rstrip()
    log(logging.ERROR, rank, f"the job failed\n{text}")


class DiscardedWorkError(TeardownError):
    """The program ran to its end, but work that it had started did not."""


class _Ender(enum.Enum):
    BLOCK = enum.auto()
    SIDE_THREAD = enum.auto()


class Job:
    """Belongs to the thread that opened it. Side threads call only to end it.

    The block can end, a peer can fail and SIGTERM can come, all at once. One compare-and-set
    decides which of them ends the job. `owns_process` marks the runner's job, and `until_exit` any
    other whose end begins the exit. `on_end` gets the final report and the error, also when the
    process is ended from the side. `on_world` gets each world as it begins, and when it has new
    evidence.
    """

    def __init__(
        self,
        process: Process,
        options: Options,
        *,
        owns_process: bool = False,
        until_exit: bool = False,
        show: Callable[[int | None, BaseException], object] = log_traceback,
        on_end: Callable[[Report, BaseException | None], None] = lambda report, error: None,
        on_world: Callable[[World], None] = lambda world: None,
        on_exit_code: Callable[[int], None] = lambda code: None,
    ) -> None:
        self.process, self.options, self.owns_process = process, options, owns_process
        self._show, self._on_end, self._until_exit = show, on_end, until_exit or owns_process
        self._record, self._on_world = JobReport(process), on_world
        self.on_exit_code = on_exit_code
        self.report = self._record.report  # Complete once the job has ended.
        self._ender = Latch[_Ender]()
        self._winding_down = self._left_to_atexit = False

    def open(self, *, sigterm_needs_world: bool = False) -> bool:
        """False if another job is in charge, and then this one does nothing."""
        opened = self.process.open_job(self, attachment.torch_patches(self.process))
        if opened and not sigterm_needs_world:
            self.process.sigterm.add(self)
        return opened

    @property
    def is_open(self) -> bool:
        """False in the child of a fork too."""
        return self in self.process.jobs and self.process.is_current()

    # What the process and the SIGTERM handler call.

    def note_world(self, world: World) -> None:
        if self._record.note_world(world):
            self._on_world(world)
            if self.options.on_peer_failure == "exit":
                wait = functools.partial(self._exit_on_peer_failure, world)
                BackgroundCall(world.clock, "await-failure", wait)
        self.process.sigterm.add(self)

    def note_evidence(self, world: World) -> None:
        self._on_world(world)

    def note_hook(self, result: HookResult) -> None:
        self._record.note_hook(result)

    def note_results(self, results: list[Result]) -> None:
        self._record.note_communicators(results)

    def show_with(self, show: Callable[[int | None, BaseException], object]) -> None:
        self._show = show

    def defers_exits(self) -> bool:
        return self._winding_down or self._ender.is_set

    def is_left_to_atexit(self) -> bool:
        return self._left_to_atexit and not self._ender.is_set

    # The end of the block.

    def run_hooks_before_exit(self) -> bool:
        """For a job that lasts until the exit. Returns whether the rest of its end can wait for
        atexit, where the program's threads and handlers no longer need the groups."""
        world = self.process.last_world()
        # If another thread is still training, only the saves are due.
        early = self.process.job is not self or bool(world and world.trains_on_another_thread())
        self._winding_down = True
        try:
            self.process.run_hooks(success=True, saves_only=early)
        finally:
            self._winding_down = False
        self._left_to_atexit = not (self._lost() or self.process.sigterm.exit_asked_for())
        return self._left_to_atexit

    def finish(self, error: BaseException | None) -> None:
        """Raises only if the block succeeded, and either the job did not or SIGTERM's handler asked
        for an exit meanwhile. Returns within `timing.worst_guard_exit`."""
        if not self.is_open:
            return
        process, error = self.process, arguments.failure(error)
        self._ender.set(_Ender.BLOCK)
        try:
            if error is not None:
                self._show_error(error)
            if self._ender.value is _Ender.SIDE_THREAD:
                process.clock.never().wait()  # That thread ends the process after the saves.
            if error is not None:
                self._fail(error)
            else:
                try:
                    self._succeed()
                except BaseException as late:
                    error = late
                    self._fail(late)
                    raise
        finally:
            asked = self._close(error)
        if asked is not None and error is None:
            raise asked

    def _lost(self) -> list[HookResult]:
        return self.process.exit.untold(lost_saves(self._record.hooks()))

    def _succeed(self) -> None:
        process = self.process
        process.run_hooks(success=True)
        if lost := self._lost():
            process.exit.excuse(self._record.hooks())
            raise TeardownError(f"not everything was saved: {'; '.join(map(str, lost))}")
        self._raise_if_preempted()
        if breakage := process.watchdog.breakage():
            world = process.last_world()
            raise (world and world.failure_elsewhere()) or TeardownError(breakage.cause.detail)
        discarded = self._tear_down(None)
        self._raise_if_preempted()
        if (world := process.last_world()) and (failure := world.failure_elsewhere(wait=True)):
            raise failure
        if discarded := discarded or (world.discarded if world else ""):
            raise DiscardedWorkError(f"{discarded}, so the job has not succeeded")
        # With "report", nothing ends the ranks that are blocked, except the launcher after this.
        reports = self.options.on_peer_failure == "report"
        if world is not None and reports and (summary := world.left_peers_blocked()):
            raise TeardownError(summary)

    def _raise_if_preempted(self) -> None:
        if (asked := arguments.failure(self.process.sigterm.exit_asked_for())) is not None:
            raise asked

    def _show_error(self, error: BaseException) -> None:
        # torchrun's SIGTERM can cut into the `finally` of an exception that nobody has seen yet.
        shown = underlying(error) if self.process.sigterm.notice() else error
        if not isinstance(shown, SystemExit):
            self._show(self.report.rank, shown)

    def _fail(self, error: BaseException) -> None:
        process = self.process
        world = process.fail(error)
        process.run_hooks(success=False)
        # A peer's failure is on the stop signal already, and is the cause that the report gives.
        if world is None or world.failure_elsewhere() is None:
            self._tear_down(error)
        elif self.owns_process and process.sigterm.would_have_killed(error):
            # The launcher is waiting, and the exit frees everything. The abort only has to begin,
            # so that no thread or atexit handler waits for the peers.
            process.exit.skips_finalization = True
            BackgroundCall(process.clock, "abort-world", lambda: self._tear_down(None))
        else:
            self._tear_down(None)
        process.aftermath.wait_for_saves(world, exiting=self.owns_process)

    def _tear_down(self, error: BaseException | None) -> str:
        """Returns what work was lost, if any was."""
        options = self.options
        request = Request.checked(
            self.process.torch,
            None,
            timeout=options.teardown_timeout,
            error=error,
            peer_timeout=options.peer_timeout,
            wake_proxies=options.wake_proxies,
            hooks=Hooks.DONE,
        )
        before_atexit = self._until_exit and not self._left_to_atexit
        request = dataclasses.replace(
            request, at_exit=self.owns_process, stay_registered=before_atexit
        )
        return end(self.process, request, self).discarded

    def _close(self, error: BaseException | None) -> SystemExit | None:
        process = self.process
        try:
            self._record.complete(process_exits=process.exit.skips_finalization)
            self._on_end(self.report, error)
        finally:
            process.close_job(self)
            notice = process.sigterm.notice()
            asked = process.sigterm.remove(self)
        if notice and asked and error is not None and error is not asked:
            # The exception goes on unchanged. If it is caught, the exit must still come.
            process.sigterm.owe_exit(asked, notice)
        return asked

    # Ends from a side thread.

    def claim_end_from_side(self) -> bool:
        """False if another thread is ending the job."""
        return self._ender.set(_Ender.SIDE_THREAD)

    def _exit_on_peer_failure(self, world: World) -> None:
        process, seconds = self.process, self.options.preempt_timeout

        def in_charge() -> bool:
            return process.job is self and process.last_world() is world

        error = wait_for_peer_failure(process, world, seconds, self._ender, in_charge)
        if error is not None and self.claim_end_from_side():
            process.exit.note(ending=1)
            end_process(process, error)

    def end_in_deadlock(self, error: BaseException) -> None:
        """For a rank that can never get to let `error` out."""
        if self.claim_end_from_side():
            end_process(self.process, error, exit_code(error))

    def end_for_sigterm(self, code: int, *, overdue: bool) -> None:
        """Does not return, unless another thread is ending the job and there is time for that."""
        if self.claim_end_from_side() or overdue:
            end_process(self.process, SystemExit(code), code)

    def conclude_from_side(self, error: BaseException) -> None:
        self._record.complete(process_exits=True)
        self._on_end(self.report, error)
        self.on_exit_code(self.process.exit.code())
