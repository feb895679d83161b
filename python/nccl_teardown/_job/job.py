"""What happens when the outermost guarded block ends, in each way that it can."""

from __future__ import annotations

import dataclasses
import logging
import os
import threading
import traceback
from collections.abc import Callable

from .. import _exit, _policy
from .._calls import poll
from .._errors import PeerFailedError, TeardownError, describe
from .._groups import running
from .._groups import session as sessions
from .._groups import torch_internals as internals
from .._policy import ABORT_RESERVE, Budget, Cause, Deadline
from .._report import HookResult, Outcome, Reason, Report, Result, log, lost_saves
from . import attachment, hooks, patched_destroy
from .options import Options
from .preemption import SIGTERM_EXIT_CODE, Preemption
from .supervisor import supervisor


def log_traceback(rank: int | None, error: BaseException) -> None:
    text = "".join(traceback.format_exception(error)).rstrip()
    log(logging.ERROR, rank, f"the job failed\n{text}")


class Job:
    """Belongs to the thread that made it. Only `peer_failed` and `end_process` come from others.

    `owns_process` lets SIGTERM's deadline end the process whatever the program's handler does.
    `on_end` gets the final report and the error, also when the process is ended from the side.
    """

    def __init__(
        self,
        options: Options,
        *,
        owns_process: bool = False,
        wait_for_world: bool = False,
        show: Callable[[int | None, BaseException], None] = log_traceback,
        on_end: Callable[[Report, BaseException | None], None] = lambda report, error: None,
    ) -> None:
        self.options = options
        self.report = Report()
        self.show = show
        self._owns_process, self._on_end = owns_process, on_end
        self._pid = os.getpid()
        self._parts: list[Report] = []
        self._closing = False
        self._preemption: Preemption | None = None
        if not wait_for_world:
            self._watch_sigterm()
        supervisor.job = self
        try:
            attachment.attach()
        except BaseException:
            self._release()
            raise

    @property
    def is_open(self) -> bool:
        return supervisor.job is self and self._pid == os.getpid()

    def _watch_sigterm(self) -> None:
        if self._preemption is None and threading.current_thread() is threading.main_thread():
            limit = self.options.preempt_timeout
            self._preemption = Preemption(limit, self.end_process, enforce=self._owns_process)

    def _time_left(self) -> float | None:
        return self._preemption.remaining() if self._preemption else None

    # What the supervisor and the patched destroy call.

    def world_began(self) -> None:
        self.report.rank = internals.world().rank()  # type: ignore[union-attr]
        self._watch_sigterm()

    def record(self, report: Report) -> None:
        """Adds a teardown, by the job or inside it. A new world's replaces the last world's."""
        if report.results:
            fresh = {result.name for result in report.results}
            kept = [result for result in self.report.results if result.name not in fresh]
            self.report.results = kept + report.results
            self.report.phases, self.report.seconds = report.phases, report.seconds
        self.report.hooks += report.hooks
        self.report.notes += report.notes
        self.report.earlier_leaks = report.earlier_leaks
        if lost_saves(report.hooks):
            self._parts.append(report)

    def interruption(self) -> Cause | None:
        left = self._time_left()
        if left is not None and left <= min(self.options.preempt_timeout / 4, ABORT_RESERVE):
            return Cause(Reason.INTERRUPTED, "SIGTERM")
        return None

    def peer_failed(self, error: PeerFailedError) -> None:
        if self.options.on_peer_failure != "exit":
            return
        # After SIGTERM the peers are expected to go, and this rank has its own deadline. That
        # lapses if the program chooses to carry on.
        limit = Deadline.after(self.options.preempt_timeout)
        if poll(lambda: self._closing or self._time_left() is None, limit) and not self._closing:
            self.end_process(1, error)

    # The ends.

    def run_hooks(self, *, success: bool) -> list[HookResult]:
        monitor = supervisor.monitor
        success = success and (monitor is None or monitor.session.failure is None)
        return hooks.run(
            self.report, success=success, cut_off=lambda: self.interruption() is not None
        )

    def leave_open(self) -> None:
        """Call when the interpreter begins to exit and the job is to be finished in atexit."""
        if self._preemption is not None:
            self._preemption.leaving = True

    def finish(self, error: BaseException | None) -> None:
        """Raises only if the block succeeded and the job did not."""
        if not self.is_open:
            return
        self._closing = True
        if self._preemption is not None:
            self._preemption.deferring, self._preemption.leaving = True, False
        error = _policy.failure(error)
        try:
            if error is not None:
                self._fail(error)
                return
            try:
                self._succeed()
            except BaseException as late:
                error = late
                self._fail(late, show=False)
                raise
        finally:
            for part in self._parts:  # The job's report answers for them from here on.
                part._raised = True
            _exit.fail_on_lost_saves(self.report)
            self._release()
            self._on_end(self.report, error)

    def _succeed(self) -> None:
        self.run_hooks(success=True)
        if lost := lost_saves(self.report.hooks):
            self.report._raised = True
            raise TeardownError(f"not everything was saved: {'; '.join(map(str, lost))}")
        self._raise_if_preempted()
        self._tear_down(None)
        self._raise_if_preempted()
        if supervisor.monitor is not None and (failure := supervisor.monitor.peer_failure()):
            raise failure

    def _raise_if_preempted(self) -> None:
        request = self._preemption and self._preemption.pending
        if request and _policy.failure(request):
            raise request

    def _fail(self, error: BaseException, *, show: bool = True) -> None:
        # `except Exception: sys.exit(1)` hides the error that peers should hear of.
        cause = (error.__context__ or error) if isinstance(error, SystemExit) else error
        # torchrun's SIGTERM can cut into the `finally` of an exception that nobody has seen yet.
        shown = cause if self._time_left() is not None else error
        if show and not isinstance(shown, SystemExit):
            self.show(self.report.rank, shown)
        self._tell_peers(cause)
        self.run_hooks(success=False)
        self._tear_down(None if isinstance(error, PeerFailedError) else error)
        if supervisor.monitor is not None:
            supervisor.monitor.linger()

    def _tell_peers(self, error: BaseException) -> None:
        monitor = supervisor.monitor
        if monitor is None or monitor.session.failure is not None:
            return
        verdict = monitor.session.verdict
        if verdict is None or verdict.is_failure:  # Otherwise the ranks have parted.
            preempted = isinstance(error, SystemExit) and self._time_left() is not None
            monitor.tell_peers("it got SIGTERM" if preempted else describe(error))

    def _tear_down(self, error: BaseException | None) -> None:
        if sessions.world_is_inherited():
            return
        request = patched_destroy.request_for(None, error)
        request = dataclasses.replace(request, peer_timeout=self.options.peer_timeout)
        left = self._time_left()
        if left is not None and left < request.budget.timeout:
            request = dataclasses.replace(request, budget=Budget.of(0.9 * left))
        self.record(running.tear_down(request, self._stop_waiting).report)

    def _stop_waiting(self) -> Cause | None:
        if self._preemption is not None and _policy.failure(self._preemption.pending):
            return Cause(Reason.INTERRUPTED, "SIGTERM")
        return self.interruption()

    def end_process(self, code: int, error: BaseException | None = None) -> None:
        """Ends the process from a side thread, once local saves have had their budget.

        Nothing is aborted: that would wake the main thread with garbage in its tensors, and the
        end of the process frees the communicators anyway.
        """
        try:
            self._tell_peers(error or SystemExit(code))
            unfinished = [h for h in self.run_hooks(success=False) if h.status != "finished"]
            if unfinished or lost_saves(self.report.hooks):
                code = code or SIGTERM_EXIT_CODE
            left = (Outcome.ABANDONED, Reason.PROCESS_EXIT, 0.0, "freed by the end of the process")
            names = map(internals.name_of, internals.groups())
            self.report.results += [Result(name, "auto", *left) for name in names]
            self._on_end(self.report, error or SystemExit(code))
            if supervisor.monitor is not None:
                supervisor.monitor.linger()
        finally:
            _exit.end_now(code)

    def _release(self) -> None:
        supervisor.job = None
        attachment.attach()
        if self._preemption is not None:
            self._preemption.stop()
