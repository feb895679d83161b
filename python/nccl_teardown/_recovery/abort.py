"""One abort of the targets of one or more blocks.

It uses the same two teardowns as `nccl_teardown.teardown`. What differs is that a thread may still
be making calls on the targets. So their work is stopped at once, and the frees wait for the blocks'
ends. Only then does `timeout` start.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
from typing import TYPE_CHECKING, Any

from .._base import graphs, timing
from .._base.arguments import Budget
from .._base.background_call import BackgroundCall
from .._base.clock import Latch
from .._base.stop import Cause
from .._communicators.handle import RawHandle
from .._communicators.teardown import RawTeardown
from .._context import Context, Users, idle_answers
from .._errors import describe
from .._report import Outcome, Reason, Report, Result, log
from .targets import Targets

if TYPE_CHECKING:
    from .lookout import Lookout


class Abort:
    """The blocks whose fate it is share it. One thread adds their targets and starts it. Any thread
    may call the rest, of which only `report` blocks."""

    def __init__(
        self, context: Context, cause: Cause, timeout: float, lookout: Lookout | None
    ) -> None:
        self.cause = cause
        self.began = context.clock.now()
        self._context = context
        self._clock = context.clock
        self._timeout = timeout
        self._lookout = lookout
        self._users = Users()
        self._left: set[int] = set()  # The threads whose blocks have ended.
        self._groups: dict[Any, str] = {}  # With their names, until the start.
        self._meshes_and_backends: list[Any] = []
        self._names: list[str] = []
        self._raw: dict[RawHandle, str] = {}  # With their modes.
        self._call: BackgroundCall[Report] | None = None
        self._started = Latch[None]()
        self._report = Latch[Report]()

    def add(self, targets: Targets, thread: int, *, has_left: bool) -> None:
        """From now on no block can be entered with one of these targets."""
        claims = self._context.claims
        self._users.threads.add(thread)
        if has_left:
            self._left.add(thread)
        for handle in targets.raw:
            if handle not in self._raw:
                handle.abort_for(self.cause)
                self._raw[handle] = "abort"
        self._meshes_and_backends += targets.named.of_torch
        for probe in targets.probes:
            if probe.group not in claims.destroyed:
                claims.aborted.update([probe.group, *probe.backends])
                idle_answers.clear()
                self._stop_watching(probe.backends)
                self._groups[probe.group] = probe.name

    def _stop_watching(self, backends: list[Any]) -> None:
        from .._teardown.worlds import current_worlds  # A block on raw communicators needs none.

        for participant in current_worlds().participants:
            participant.stop_watching(backends)

    def start(self) -> None:
        groups = list(self._groups)
        self._names = list(self._groups.values())
        self._groups = {}
        named, self._meshes_and_backends = self._meshes_and_backends, []
        self._note_who_is_left()
        if groups:
            tear_down = functools.partial(self._tear_down, groups, named)
            self._call = BackgroundCall(self._clock, "abort-groups", tear_down)
        self._started.set(None)
        self._note_who_is_left()
        names = ", ".join(map(repr, [*self._names, *(handle.name for handle in self._raw)][:6]))
        log(logging.WARNING, None, f"aborting {names or 'nothing'}: {self.cause.detail}")

    def _note_who_is_left(self) -> None:
        if self._users.threads <= self._left:
            self._users.gone.set(None)

    def _tear_down(self, groups: list[Any], named: list[Any]) -> Report:
        from .._teardown.ending import end
        from .._teardown.request import Request, aliases_among
        from .._teardown.worlds import current_worlds

        torch = self._context.torch
        request = Request.checked(torch, groups, timeout=self._timeout, mode="abort")
        aliases = aliases_among(torch, named)
        request = dataclasses.replace(request, users=self._users, runs_hooks=False, aliases=aliases)
        return end(current_worlds(), request).report

    def report(self, thread: int) -> Report:
        """For a block's own thread, which makes no more calls on the targets."""
        limit = self._clock.after(self._timeout)
        self._left.add(thread)
        self._clock.after(timing.WAKING_THREAD).wait(self._started)
        self._note_who_is_left()
        self._users.report_is_wanted.set(None)
        raw = RawTeardown(self._context, dict(self._raw), Budget.of(self._timeout))
        raw.begin()  # This ends every use of them by this thread.
        if self._call is not None:
            limit.shifted(timing.worst_abort_after(0)).wait(self._call.ended)

        # A program that goes on may need its graphs, and the free would wait for them.
        patience = limit.within(timing.GRAPH_PATIENCE + timing.UNKNOWN_GRAPH)
        if not patience.wait_in_slices(raw.step) and not graphs.any_captured(limit.remaining()):
            raw.wait_until_over()
        if not self._report.is_set:
            report = self._of_groups()
            results = [*map(self._with_cause, report.results), *raw.report(logs=False).results]
            seconds = self._clock.now() - self.began
            if self._lookout is not None:
                report = dataclasses.replace(report, diagnosis=self._lookout.diagnosis())
            self._report.set(dataclasses.replace(report, results=results, seconds=seconds))
        assert self._report.value is not None
        return self._report.value

    def _of_groups(self) -> Report:
        call, leaks = self._call, self._context.leaks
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
