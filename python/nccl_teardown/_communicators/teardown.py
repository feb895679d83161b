"""The teardown of raw communicators under one deadline.

Each handle's native worker takes it from the graceful wait to the free, and keeps `grace` itself.
So this needs no thread, and works while the interpreter exits. Whoever waits also takes the steps
that only Python can: it says what the wait is for, ends that wait on proof, and finds the cause of
any trouble. A teardown that is over within a second never loads that diagnosis.
"""

from __future__ import annotations

import dataclasses
import logging
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .. import _load_teardown_if_out_of_descriptors
from .._base import arguments, graphs
from .._base.arguments import Budget
from .._base.background_call import BackgroundCall
from .._base.clock import Latch
from .._base.stop import Cause
from .._context import Context
from .._errors import describe
from .._report import Report, log, log_escalations
from .handle import Closing, RawHandle

if TYPE_CHECKING:
    from .diagnosis import Investigation

_QUIET_TIME = 1.0  # A healthy teardown is over by then.


def _can_diagnose(is_finalizing: Callable[[], bool] = sys.is_finalizing) -> bool:
    """The diagnosis needs imports and threads, which an interpreter that is ending refuses."""
    return not is_finalizing()


class RawTeardown:
    """Making one touches nothing. Any thread may call, and nothing waits past the deadline.

    `modes` has each handle's mode. `peer_timeout` lengthens the graceful path, and no abort.
    """

    def __init__(
        self,
        context: Context,
        modes: Mapping[RawHandle, str],
        budget: Budget,
        *,
        error: BaseException | None = None,
        peer_timeout: float | None = None,
        graphs: Sequence[Any] = (),
        wake_proxies: bool = True,
    ) -> None:
        self._context = context
        self._clock = context.clock
        self._modes = modes
        self._budget = budget
        self._error = error
        self._peer_timeout = peer_timeout or 0.0
        self._graphs = list(graphs)
        self._wake_proxies = wake_proxies
        self._began = self._clock.after(0)
        self._has_begun: Latch[None] = Latch()
        self._closings: list[Closing] = []
        self._pointers: dict[RawHandle, int] = {}  # As they were before the teardown.
        self._all_aborting_since: Latch[float] = Latch()
        self._graph_reset: BackgroundCall[None] | None = None
        self._investigation: Investigation | None = None
        self._lock = threading.RLock()  # For the investigation and the report.
        self._report: Report | None = None

    def note_exception(self, error: BaseException, *, is_proof: bool) -> None:
        """Call before `begin`, if the program is handling one. Its work then gets `grace` alone,
        and none if the exception proves that the job has failed."""
        self._peer_timeout = 0.0
        if is_proof:
            self._error = error

    def begin(self) -> None:
        """Harmless if repeated, and never blocks."""
        if not self._has_begun.set(None):
            return
        self._began = self._clock.after(0)
        modes = dict(self._modes)
        for handle, mode in self._modes.items():
            for child in handle.with_children():
                modes.setdefault(child, mode)
        grace = self._peer_timeout + self._budget.grace
        for handle, mode in modes.items():
            self._pointers[handle] = handle.pointer()
            cause = arguments.cause_to_abort(mode, self._error)
            self._closings.append(handle.begin_teardown(mode, cause, grace, self._wake_proxies))
        if self._graphs and self._closings:
            self._graph_reset = BackgroundCall(self._clock, "reset-graphs", self._reset_graphs)

    def _reset_graphs(self) -> None:
        self._closings[0].handle.native.bind_thread()
        graphs.reset(self._graphs)

    def abort_for(self, cause: Cause) -> None:
        """Ends the graceful wait of those that are still in it. Never blocks."""
        for closing in self.unfinished():
            if not closing.handle.native.is_aborted():
                closing.cause = cause
                closing.handle.abort_for(cause)

    def unfinished(self) -> list[Closing]:
        return [closing for closing in self._closings if not closing.wait(0)]

    # Waiting.

    def step(self, seconds: float) -> bool:
        """Waits that long at most. Returns whether all are freed, or the deadline has passed."""
        until = self._clock.after(min(seconds, self._time_left()))
        if all(closing.wait(until.remaining()) for closing in self._closings):
            return self._graph_reset is None or self._graphs_are_reset(until.remaining())
        waiting = [c for c in self.unfinished() if not c.handle.native.is_aborted()]
        if not waiting:
            self._all_aborting_since.set(self._clock.now())
        is_slow = self._began.shifted(min(_QUIET_TIME, self._budget.grace / 2)).passed()
        if is_slow and _can_diagnose():
            self._investigate(waiting)
        return self._time_left() == 0

    def _graphs_are_reset(self, seconds: float) -> bool:
        assert self._graph_reset is not None
        return self._clock.after(seconds).wait(self._graph_reset.ended) or self._time_left() == 0

    def _time_left(self) -> float:
        start = self._began.at + self._peer_timeout
        if (aborting_since := self._all_aborting_since.value) is not None:
            start = min(start, aborting_since)
        return self._clock.at(start + self._budget.timeout).remaining()

    def _investigate(self, waiting: list[Closing]) -> None:
        with self._lock:
            investigation = self._investigation_so_far()
            investigation.look_before_deadline(self._time_left())
            if waiting:
                investigation.look_before_abort()
            if waiting and self._peer_timeout:
                proof = investigation.follow_wait([closing.handle for closing in waiting])
                if proof is not None:
                    self.abort_for(proof)

    def _investigation_so_far(self) -> Investigation:
        if self._investigation is None:
            _load_teardown_if_out_of_descriptors()
            from .diagnosis import Investigation

            self._investigation = Investigation(
                self._context, self._pointers, self._began, self._budget, self._peer_timeout
            )
        return self._investigation

    def wait_until_over(self) -> None:
        """Ctrl-C interrupts the wait, and not the teardown."""
        self._clock.never().wait_in_slices(self.step)

    def wait_unless_aborted(self) -> bool:
        """Waits until it is over, or until an abort has begun. Returns whether it is over."""

        def has_abort() -> bool:
            return any(closing.handle.native.is_aborted() for closing in self._closings)

        self._clock.never().wait_in_slices(lambda seconds: has_abort() or self.step(seconds))
        return self.step(0)

    def wait(self) -> Report:
        self.wait_until_over()
        return self.report()

    # The report.

    def report(self, *, logs: bool = True) -> Report:
        """Call when the wait is over. The first call's report stands."""
        with self._lock:
            if self._report is None:
                self._report = self._build_report()
                if logs:
                    self._log(self._report)
            return self._report

    def _build_report(self) -> Report:
        results = [closing.result() for closing in self._closings]
        longest = max((result.seconds for result in results), default=0.0)
        report = Report(results, seconds=min(longest, self._clock.now() - self._began.at))
        report.doomed = self._context.leaks.doomed
        if self._graph_reset is not None and (error := self._graph_reset.error):
            report.notes.append(f"could not reset a CUDA graph: {describe(error)}")
        if report.clean or (report.released and self._error is not None) or not _can_diagnose():
            return report
        investigation = self._investigation_so_far()
        explained = list(map(investigation.with_holders, results))
        diagnosis = investigation.diagnosis(results)
        return dataclasses.replace(report, results=explained, diagnosis=diagnosis)

    def _log(self, report: Report) -> None:
        log_escalations(report)
        if report.diagnosis is not None and report.diagnosis.culprits:
            log(logging.ERROR, None, f"diagnosis: {report.diagnosis}")
