"""What happens when a guarded block ends, in each way that it can."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator

from .._base import arguments, timing
from .._errors import TeardownError, underlying
from .._report import HookResult, lost_saves
from .._teardown.ending import end
from .._teardown.request import Request
from .attachment import close_job, open_job, torch_patches
from .options import Options
from .process import Process
from .report_file import ReportFile
from .reports import Recorder
from .save_queue import Standing
from .signals import stop_here
from .supervisor import log_traceback

Show = Callable[[int | None, BaseException], object]


class DiscardedWorkError(TeardownError):
    """The program ran to its end, but work that it had started did not."""


class Job(Recorder):
    """Belongs to the thread that opened it. A side thread calls only to write its report.

    `owns_process` marks the runner's job, and `until_exit` any other whose end begins the exit.
    `show` prints the error that ends it.
    """

    def __init__(
        self,
        process: Process,
        options: Options,
        *,
        owns_process: bool = False,
        until_exit: bool = False,
        show: Show = log_traceback,
        file: ReportFile | None = None,
    ) -> None:
        super().__init__(process, file)
        self.options, self.owns_process = options, owns_process
        self.show, self._until_exit = show, until_exit or owns_process
        self.is_ending, self._left_to_atexit = False, False
        self.error: BaseException | None = None
        self.in_doubt: BaseException | None = None  # An exception that may have ended the program.

    def open(self) -> bool:
        """False if another job is in charge, and then this one does nothing."""
        return open_job(self.process, self, torch_patches(self.process))

    @property
    def chosen(self) -> Options:
        """Its options, with what the other ways in have been given."""
        return self.process.options_over(self.options)

    @property
    def is_open(self) -> bool:
        """False in the child of a fork too."""
        return self in self.process.jobs and self.process.is_current

    # The end of the block.

    @contextlib.contextmanager
    def _ending(self) -> Iterator[list[SystemExit]]:
        """Gives the exits that the program's signal handlers ask for meanwhile."""
        self.is_ending = True
        try:
            with self.process.signals.deferring_exits() as asked:
                yield asked
        finally:
            self.is_ending = False

    def _give_way_to_side_exit(self) -> None:
        if self.process.exit.has_begun.is_set:
            stop_here(self.process.clock)

    def run_hooks_before_exit(self) -> bool:
        """For a job that lasts until the exit. Returns whether the rest of its end can wait for
        atexit, where the program's threads and handlers no longer need the groups. Raises a failing
        exit that a signal handler asks for."""
        process, world = self.process, self.process.last_world()
        # If another thread is still training, only the saves are due.
        trainer = None if world is None else world.local.training_thread()
        trains_on = trainer not in (None, process.context.system.current_thread()) and not getattr(
            trainer, "daemon", True
        )
        with self._ending() as asked:
            self._give_way_to_side_exit()
            process.run_saves(self._standing(), in_flight_only=process.job is not self or trains_on)
        _raise_failing_exit(asked)
        self._left_to_atexit = not self._lost()
        return self._left_to_atexit

    def finish(self, error: BaseException | None) -> None:
        """Raises only if the block succeeded, and either the job did not or a signal handler asked
        for an exit meanwhile. Returns within `timing.worst_guard_exit`."""
        if not self.is_open:
            return
        process = self.process
        self.error = error = arguments.failure(error)
        try:
            with self._ending() as asked:
                if error is not None:
                    self._show_error(error)
                self._give_way_to_side_exit()
                if error is not None:
                    self._fail(error)
                else:
                    try:
                        self._succeed(asked)
                    except BaseException as late:
                        self.error = error = late
                        self._fail(late)
                        raise
        finally:
            self._give_way_to_side_exit()
            try:
                self.conclude(error)
            finally:
                notice, self.error = process.context.hurry.notice.value, None
                close_job(process, self)
        if asked and error is None:
            raise asked[-1]
        if asked and notice:  # The exception goes on unchanged. If it is caught, the exit is owed.
            process.owed_exits = asked[-1:]
            process.exit.bound(notice.end.remaining() + timing.FINALIZE_LIMIT)

    def finalize_program(self) -> None:
        """The interpreter would run the program's finalizers later, when the world is gone."""
        process = self.process
        has_world = process.is_current and process.torch.world() is not None
        if self.owns_process and has_world and not process.is_forked and process.saves.is_empty():
            self.is_ending, was_ending = False, self.is_ending  # They are the program's own code.
            process.context.system.finalize_program(has_failed=not self.is_open)
            self.is_ending = was_ending

    def _standing(self) -> Standing:
        return Standing.SUCCEEDED if self.in_doubt is None else Standing.IN_DOUBT

    def _lost(self) -> list[HookResult]:
        return self.process.saves.untold(lost_saves(self._record.hooks()))

    def _succeed(self, asked: list[SystemExit]) -> None:
        process = self.process
        process.run_saves(self._standing())
        if lost := self._lost():
            process.saves.excuse(self._record.hooks())
            raise TeardownError(f"not everything was saved: {'; '.join(map(str, lost))}")
        _raise_failing_exit(asked)
        if self._left_to_atexit:
            self.finalize_program()
        if breakage := process.watchdog.breakage():
            world = process.last_world()
            raise (world and world.failure_elsewhere()) or TeardownError(breakage.cause.detail)
        discarded = self._tear_down(self.in_doubt, is_provisional=self.in_doubt is not None)
        _raise_failing_exit(asked)
        if (world := process.last_world()) is not None:
            world.wait_for_outcome(timing.FATAL_NEWS)
            if failure := world.failure_elsewhere():
                raise failure
        if discarded := discarded or (world.discarded if world else ""):
            raise DiscardedWorkError(f"{discarded}, so the job has not succeeded")
        # With "report", nothing ends the ranks that are blocked, except the launcher after this.
        reports = self.chosen.on_peer_failure == "report"
        if world is not None and reports and (summary := world.left_peers_blocked()):
            raise TeardownError(summary)

    def _show_error(self, error: BaseException) -> None:
        notice, handled = self.process.context.hurry.notice.value, underlying(error)
        if not isinstance(error, SystemExit):
            self.show(self.report.rank, error)
        elif notice and not isinstance(handled, SystemExit):
            # A handler's exit can cut into the `finally` of an exception that nobody has seen yet.
            why = f"{notice.number.name} came while handling this exception"
            log_traceback(self.report.rank, handled, why, logging.WARNING)

    def _fail(self, error: BaseException) -> None:
        process = self.process
        world = process.fail(error)
        process.run_saves(Standing.FAILED)
        # A peer's failure is on the stop signal already, and is the cause that the report gives.
        self._tear_down(error if world is None or world.failure_elsewhere() is None else None)
        process.exit.wait_for_saves(world, exiting=self.owns_process)

    def _tear_down(self, error: BaseException | None, *, is_provisional: bool = False) -> str:
        """Returns what work was lost, if any was."""
        options = self.chosen
        request = Request.checked(
            self.process.torch,
            None,
            timeout=options.teardown_timeout,
            error=error,
            peer_timeout=options.peer_timeout,
            wake_proxies=options.wake_proxies,
        )
        request = dataclasses.replace(
            request,
            is_provisional=is_provisional,
            at_exit=self.owns_process,
            stay_registered=self._until_exit and not self._left_to_atexit,
            runs_hooks=False,
            ending_job=self,
        )
        return end(self.process.worlds, request).discarded


def _raise_failing_exit(asked: list[SystemExit]) -> None:
    if (failing := next(filter(arguments.failure, asked), None)) is not None:
        raise failing
