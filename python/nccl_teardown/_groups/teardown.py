"""One teardown of process groups: release graphs, drain, agree, act, clear."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterator

from .. import _core, _policy
from .._calls import Call, wait_for
from .._communicators.library import proxy_waker
from .._errors import describe
from .._policy import Cause, Deadline
from .._report import Outcome, Reason, Report, Result, log_escalations
from . import devices, graphs, reinit, stock_peers
from . import session as sessions
from . import torch_internals as internals
from .act import Act
from .agreement import Agreement
from .decision import Decision
from .drain import Drain
from .messages import Message
from .request import Request
from .target import Kind, Target

_GRAPH_PATIENCE = 2.0
# What a store that has stopped answering may cost, at each point where it can.
_STORE_PATIENCE = 0.5
_LEAVE_LIMIT = 2.5
_DROP_LIMIT = 1.0
# A reset that takes longer goes on beside the rest, which may be what it is waiting for.
_RESET_LIMIT = 0.5
# Kept back from the timeout for clearing the registries and returning.
_MARGIN = 0.05
# The drain ends this much before grace does, so that the vote reaches the peers within theirs.
_VOTE_LEAD = 0.25

# The frees, in any teardown of this process, that had not succeeded by their deadline.
_leaks: list[Call[Cause | None]] = []


def count_leaks() -> int:
    return sum(not call.succeeded() for call in _leaks)


class GroupTeardown:
    """Runs on a thread of its own, so it goes on after Ctrl-C. Any thread may use the rest."""

    def __init__(self, request: Request, targets: list[Target], device: int | None) -> None:
        self._request, self._targets, self._device = request, targets, device
        self._whole_world = request.groups is None
        self._began = time.monotonic()
        self._session = sessions.current()
        self._interruption: Cause | None = None
        self._names = [(target.name, target.mode) for target in targets]
        self._rank: int = internals.world().rank()  # type: ignore[union-attr]
        self._report = Report(rank=self._rank)
        # The failure of a peer over which work in flight was aborted.
        self.spoiled_by: Message | None = None
        # Provisional while late peers are awaited.
        self._start_clock(self._began + (request.peer_timeout or 0), 0)

    def interrupt(self, cause: Cause) -> None:
        """Stops waiting, and aborts whatever has not been decided yet."""
        self._interruption = self._interruption or cause

    def report(self) -> Report:
        """True at any time: what has not ended is abandoned."""
        if not self._report.results:
            elapsed = time.monotonic() - self._began
            stuck = (Outcome.ABANDONED, Reason.DEADLINE, elapsed, "a call into torch is stuck")
            results = [Result(name, mode, *stuck) for name, mode in self._names]
            return Report(results, seconds=elapsed, rank=self._rank)
        return self._report

    @contextlib.contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._report.phases[name] = time.monotonic() - start

    def run(self) -> None:
        uses_nccl = any(target.uses_nccl for target in self._targets)
        library = devices.torch_nccl() if uses_nccl else None
        agreement = self._open_ballots(library)
        try:
            decision = self._decide(agreement)
        except Exception as error:
            decision = self._abort_everything(agreement, error)
        leaving = agreement.leave(self._end) if agreement else None
        with self._phase("free"):
            results = self._report.results = self._free(decision, library)
        del agreement  # It holds the store.
        with self._phase("clear"):
            try:
                if leaving is not None:
                    self._leave_store(leaving, results)
            finally:  # A group that stayed registered would be freed again by the next call.
                self._clear(results)
        log_escalations(self._report)

    def _start_clock(self, start: float, grace: float) -> None:
        timeout = self._request.budget.timeout
        self.deadline = Deadline(start + timeout)
        self._end = Deadline(self.deadline.at - min(_MARGIN, timeout / 10))
        self._grace_end = min(Deadline(start + grace), self._end)

    def _open_ballots(self, library: _core.Library | None) -> Agreement | None:
        if self._session is None:
            return None
        return Agreement(
            self._session,
            {target.key: target.size for target in self._targets},
            whole_world=self._whole_world,
            interruption=lambda: self._interruption,
            stock_peer_waits=functools.partial(stock_peers.waiting_in_destroy, library),
        )

    def _decide(self, agreement: Agreement | None) -> Decision:
        request, drain = self._request, Drain(self._targets, self._device)
        objections = {
            target.key: cause
            for target in self._targets
            if (cause := _policy.cause_to_abort(target.mode, request.error))
        }
        wanted = {target.key for target in self._targets} - objections.keys()
        start, grace = self._began, request.budget.grace
        if agreement and not wanted:
            self._announce(agreement, objections, is_failure=request.error is not None)
        elif agreement and request.peer_timeout is not None:
            with self._phase("peers"):
                everyone = agreement.gather(Deadline.after(request.peer_timeout), grace)
            start, grace = time.monotonic(), grace if everyone else min(grace, _VOTE_LEAD)
        self._start_clock(start, grace)
        if request.graphs:
            with self._phase("graphs"):
                self._reset_graphs(request.graphs, self._end.within(_RESET_LIMIT))

        decision = Decision(self._rank, objections)
        if wanted:
            with self._phase("drain"):
                until = Deadline(self._grace_end.at - min(_VOTE_LEAD, grace / 4))
                is_over = agreement.is_over if agreement else lambda: bool(self._interruption)
                undrained = drain.wait(wanted, until, is_over)
            decision = self._agree(agreement, objections, undrained)
        aborts = any(t.uses_nccl and decision.cause_for(t, Kind.NCCL) for t in self._targets)
        if aborts and drain.work_in_flight():
            self._report.notes.append("work was in flight, so its output must not be used")
            self.spoiled_by = decision.peer_failure()
        return decision

    def _announce(
        self, agreement: Agreement, objections: dict[str, Cause], *, is_failure: bool
    ) -> None:
        posted = agreement.announce(objections)
        if is_failure:
            # The abort can fail the peers, and their errors must not be taken for the first.
            posted.wait(self._end.within(min(_STORE_PATIENCE, self._request.budget.timeout / 10)))

    def _abort_everything(self, agreement: Agreement | None, error: Exception) -> Decision:
        self._start_clock(min(time.monotonic(), self.deadline.at - self._request.budget.timeout), 0)
        cause = Cause(Reason.ERROR, f"the teardown itself failed: {describe(error)}")
        objections = {target.key: cause for target in self._targets}
        if agreement:
            self._announce(agreement, objections, is_failure=True)
        return Decision(self._rank, objections)

    def _agree(
        self, agreement: Agreement | None, objections: dict[str, Cause], undrained: dict[str, Cause]
    ) -> Decision:
        if agreement is None:
            causes = {key: self._interruption or cause for key, cause in undrained.items()}
            return Decision(self._rank, objections, causes)
        slack = min(_STORE_PATIENCE, max(self._end.at - self._grace_end.at, 0.2) / 4)
        with self._phase("agree"):
            verdicts = agreement.settle(objections | undrained, self._grace_end, slack)
        return Decision(self._rank, objections, undrained, verdicts)

    def _free(self, decision: Decision, library: _core.Library | None) -> list[Result]:
        # Gloo drains now, and needs a moment even if the verdict came late.
        moment = self._end.within(min(0.5, self._end.remaining() / 2))
        act = Act(
            self._targets,
            decision.cause_for,
            library=library,
            device=self._device,
            grace_end=max(self._grace_end, moment),
            interruption=lambda: self._interruption,
        )
        try:
            self._hurry(act, library)
        except Exception as error:  # The frees have begun, so their results must still be told.
            self._report.notes.append(f"the teardown itself failed: {describe(error)}")
            wait_for(act.wait, self._end, None)
        _leaks.extend(act.unreleased())
        return [act.result(target, self._began) for target in self._targets]

    def _hurry(self, act: Act, library: _core.Library | None) -> None:
        """Waits for the frees, and removes what it can of what holds them up."""
        wake = proxy_waker(library) if library and self._request.wake_proxies else None
        patience = self._end.within(min(_GRAPH_PATIENCE, self._end.remaining() / 2))
        if not wait_for(act.wait, patience, wake):
            if self._whole_world and act.nccl_is_stuck() and (live := graphs.live()):
                note = f"reset {len(live)} live CUDA graph(s); pass graphs= to save the wait"
                self._report.notes.append(note)
                self._reset_graphs(live, self._end)
            wait_for(act.wait, self._end, wake)

    def _reset_graphs(self, doomed: list[object], deadline: Deadline) -> None:
        def reset() -> None:
            devices.bind(self._device)
            graphs.reset(doomed)

        call = Call(reset)
        if call.wait(deadline) and call.error:
            self._report.notes.append(f"could not reset a CUDA graph: {describe(call.error)}")

    def _leave_store(self, leaving: Call[None], results: list[Result]) -> None:
        session = self._session
        assert session is not None
        hosting = self._whole_world and session.client.is_hosted_here()
        leaving.wait(self._end.within(_LEAVE_LIMIT if hosting else _STORE_PATIENCE))
        if not self._whole_world:
            pairs = zip(self._targets, results, strict=True)
            session.aborted |= {t.key for t, r in pairs if r.outcome is not Outcome.DESTROYED}
            return
        reinit.expect_mark(leaving)
        if hosting and internals.store_was_made_by_torch():
            reinit.keep_serving(session.client.shared)
        if not session.enrols:
            session.client.close()

    def _clear(self, results: list[Result]) -> None:
        # The destructor of a group that was not released would hang, or free it a second time.
        if leaked := [t for t, r in zip(self._targets, results, strict=True) if not r.released]:
            _core.leak(leaked)
        held = internals.forget([t.group for t in self._targets], whole_world=self._whole_world)
        held += [self._targets, self._session, self._request]
        self._targets, self._session = [], None
        del self._request
        sessions.current()  # Lets go of a world that is gone.
        names = [result.name for result in results if result.released]

        def drop() -> None:
            devices.try_to_bind(self._device)
            internals.release_extras(names, held)
            held.clear()

        Call(drop).wait(self._end.within(_DROP_LIMIT))
