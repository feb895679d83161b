"""One abort of the targets of one or more blocks."""

from __future__ import annotations

import dataclasses
import functools
import logging
from typing import Any

from .._base import timing
from .._base.background_call import BackgroundCall
from .._base.clock import Latch
from .._base.stop import Cause
from .._communicators.closing import Closing
from .._communicators.communicator import Communicator
from .._errors import describe
from .._job.ending import end
from .._job.process import Process
from .._report import Outcome, Reason, Report, Result, log
from .._teardown.request import Request, Users
from .lookout import Lookout
from .targets import Targets

_GRAPH = "a live CUDA graph may hold a communicator, whose free goes on once that graph is reset"


class Abort:
    """The blocks whose fate it is share it. One thread adds their targets and starts it. Any thread
    may call the rest, of which only `report` blocks."""

    def __init__(
        self, process: Process, cause: Cause, timeout: float, lookout: Lookout | None
    ) -> None:
        self._process, self._clock, self._lookout = process, process.clock, lookout
        self.cause, self._timeout, self.began = cause, timeout, process.clock.now()
        self._users, self._left = Users(), set[int]()
        self._groups: dict[Any, str] = {}
        self._raw: dict[Communicator, Closing] = {}
        self._call: BackgroundCall[Report] | None = None
        self._names: list[str] = []
        self._started, self._report = Latch[None](), Latch[Report]()

    def add(self, targets: Targets, thread: int, *, has_left: bool) -> None:
        """From now on no block can be entered with one of these targets."""
        context = self._process.context
        self._users.threads.add(thread)
        if has_left:
            self._left.add(thread)
        for probe in targets.probes:
            if probe.group not in context.claims.destroyed:
                context.claims.aborted.update([probe.group, *probe.backends])
                self._process.watchdog.release(probe.backends)
                self._groups[probe.group] = probe.name
        for comm in targets.raw:
            if comm not in self._raw:
                self._raw[comm] = comm._abort_for(self.cause)

    def start(self) -> None:
        groups, self._names, self._groups = list(self._groups), list(self._groups.values()), {}
        self._note_who_is_left()
        if groups:
            tear_down = functools.partial(self._tear_down, groups)
            self._call = BackgroundCall(self._clock, "abort-groups", tear_down)
        self._started.set(None)
        self._note_who_is_left()
        names = ", ".join(map(repr, [*self._names, *(comm.name for comm in self._raw)][:6]))
        log(logging.WARNING, None, f"aborting {names or 'nothing'}: {self.cause.detail}")

    def _note_who_is_left(self) -> None:
        if self._users.threads <= self._left:
            self._users.gone.set(None)

    def _tear_down(self, groups: list[Any]) -> Report:
        torch = self._process.torch
        request = Request.checked(torch, groups, timeout=self._timeout, mode="abort")
        request = dataclasses.replace(request, users=self._users)
        return end(self._process, request, runs_saves=False).report

    def report(self, thread: int) -> Report:
        """For a block's own thread, which makes no more calls on the targets."""
        limit = self._clock.after(self._timeout)
        self._left.add(thread)
        self._clock.after(timing.WAKING_THREAD).wait(self._started)
        self._note_who_is_left()
        self._users.report_is_wanted.set(None)
        closings = list(self._raw.values())
        for comm in list(self._raw):
            comm._native.request_abort(True)  # This ends every use of it by this thread.
        if self._call is not None:
            limit.shifted(timing.worst_abort_after(0)).wait(self._call.ended)

        def all_are_freed(seconds: float) -> bool:
            return all(closing.wait(seconds / len(closings)) for closing in closings)

        notes = []
        if not limit.within(timing.GRAPH_PATIENCE + timing.UNKNOWN_GRAPH).wait_in_slices(
            all_are_freed
        ):
            if self._process.torch.has_captured_graphs(limit.remaining()):
                notes = [_GRAPH]
            else:
                limit.wait_in_slices(all_are_freed)
        if not self._report.is_set:
            report = self._of_groups()
            results = [*map(self._with_cause, report.results), *(c.result() for c in closings)]
            seconds = self._clock.now() - self.began
            if self._lookout is not None:
                report = dataclasses.replace(report, diagnosis=self._lookout.diagnosis())
            self._report.set(
                dataclasses.replace(
                    report, results=results, seconds=seconds, notes=report.notes + notes
                )
            )
        assert self._report.value is not None
        return self._report.value

    def _of_groups(self) -> Report:
        call, leaks = self._call, self._process.context.leaks
        if call is not None and call.value is not None:
            return call.value
        state = (Outcome.ABANDONED, Reason.DEADLINE, 0.0, "its teardown is still under way")
        if call is not None and call.error is not None:
            state = (Outcome.FAILED, Reason.CALL_FAILED, 0.0, describe(call.error))
        results = [Result(name, "abort", *state) for name in self._names]
        return Report(results, earlier_leaks=leaks.count(), doomed=leaks.doomed)

    def _with_cause(self, result: Result) -> Result:
        """To the peers this is an abort that the program asked for, which needs no inquiry."""
        if result.outcome is Outcome.ABORTED and result.reason is Reason.REQUESTED:
            return dataclasses.replace(result, reason=self.cause.reason, detail=self.cause.detail)
        return result
