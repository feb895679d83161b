"""One teardown of process groups: release graphs, drain, agree, act, clear."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator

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
from .agreement import Agreement, Verdicts
from .drain import Drain
from .messages import Action
from .request import Request
from .target import Kind, Target

_GRAPH_PATIENCE = 2.0
# What a store that has stopped answering may cost, at each of the two points where it can.
_STORE_PATIENCE = 0.5
_LEAVE_LIMIT = 2.5
_DROP_LIMIT = 1.0
# A reset that takes longer goes on beside the rest, which may be what it is waiting for.
_RESET_LIMIT = 0.5
# Kept back from the timeout for clearing the registries and returning.
_MARGIN = 0.05
_UNCHECKED = Cause(Reason.PEER_MISSING, "a peer used torch's own destroy_process_group")

# The frees, in any teardown of this process, that had not succeeded by their deadline.
_leaks: list[Call[Cause | None]] = []


def count_leaks() -> int:
    return sum(not call.succeeded() for call in _leaks)


class GroupTeardown:
    """Runs on a thread of its own, so it goes on after Ctrl-C. Any thread may use the rest."""

    def __init__(self, request: Request, targets: list[Target], device: int | None) -> None:
        self._request, self._targets, self._device = request, targets, device
        self._whole_world = request.groups is None
        self._budget = request.budget
        self._began = time.monotonic()
        self._session = sessions.current()
        self._interruption: Cause | None = None
        self._names = [(target.name, target.mode) for target in targets]
        self._report = Report(rank=internals.world().rank())  # type: ignore[union-attr]
        self.discarded_work = False
        # Provisional while late peers are awaited.
        self.deadline = Deadline.after((request.peer_timeout or 0) + self._budget.timeout)

    def interrupt(self, cause: Cause) -> None:
        """Stops waiting, and aborts whatever has not been decided yet."""
        self._interruption = self._interruption or cause

    def report(self) -> Report:
        """True at any time: what has not ended is abandoned."""
        if not self._report.results:
            elapsed = time.monotonic() - self._began
            stuck = (Outcome.ABANDONED, Reason.DEADLINE, elapsed, "a call into torch is stuck")
            results = [Result(name, mode, *stuck) for name, mode in self._names]
            return Report(results, seconds=elapsed, rank=self._report.rank)
        return self._report

    @contextlib.contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._report.phases[name] = time.monotonic() - start

    def run(self) -> None:
        request, targets = self._request, self._targets
        library = devices.torch_nccl() if any(t.uses_nccl for t in targets) else None
        objections = {
            target.key: cause
            for target in targets
            if (cause := _policy.cause_to_abort(target.mode, request.error))
        }
        drain = Drain(targets)
        agreement = self._session and Agreement(
            self._session,
            {target.key: target.size for target in targets},
            whole_world=self._whole_world,
            interruption=lambda: self._interruption,
            stock_peer_waits=functools.partial(stock_peers.waiting_in_destroy, library),
        )

        graceful = len(objections) < len(targets)
        grace, start = self._budget.grace, self._began
        if agreement and graceful and request.peer_timeout is not None:
            with self._phase("peers"):
                complete = agreement.gather(Deadline.after(request.peer_timeout), grace)
            grace, start = (grace if complete else min(grace, 0.25)), time.monotonic()
        grace_end = Deadline(start + grace)
        self.deadline = Deadline(start + self._budget.timeout)
        deadline = Deadline(self.deadline.at - min(_MARGIN, self._budget.timeout / 10))
        grace_end = min(grace_end, deadline)

        if agreement and not graceful:
            agreement.announce(objections)
        if request.graphs:
            with self._phase("graphs"):
                self._reset_graphs(request.graphs, deadline.within(_RESET_LIMIT))
        verdicts: Verdicts = {}
        if graceful:
            with self._phase("drain"):
                # Ends early enough for the vote to reach peers whose grace ends with ours.
                until = Deadline(grace_end.at - min(0.25, grace / 4))
                is_over = agreement.is_over if agreement else lambda: bool(self._interruption)
                wanted = {target.key for target in targets} - objections.keys()
                undrained = drain.wait(wanted, until, is_over)
            with self._phase("agree"):
                if agreement:
                    slack = min(_STORE_PATIENCE, max(deadline.at - grace_end.at, 0.2) / 4)
                    verdicts = agreement.settle(objections | undrained, grace_end, slack)
                objections |= self._unexplained(undrained, verdicts)

        leaving = agreement and agreement.leave(deadline)
        cause_for = functools.partial(self._cause_for, objections, verdicts)
        aborts_nccl = any(t.uses_nccl and cause_for(t, Kind.NCCL) for t in targets)
        self.discarded_work = aborts_nccl and drain.work_in_flight()
        with self._phase("free"):
            act = Act(
                targets,
                cause_for,
                library=library,
                device=self._device,
                # Gloo drains now, and needs a moment even if the verdict came late.
                grace_end=max(grace_end, deadline.within(min(0.5, deadline.remaining() / 2))),
                interruption=lambda: self._interruption,
            )
            wake = proxy_waker(library) if library and request.wake_proxies else None
            self._await_frees(act, deadline, wake)
        results = [act.result(target, self._began) for target in targets]
        _leaks.extend(act.unreleased())
        del drain, act, cause_for, targets, request
        with self._phase("clear"):
            self._clear(results, leaving, deadline)
        if self.discarded_work:
            self._report.notes.append("work was in flight, so its output must not be used")
        self._report.seconds = time.monotonic() - self._began
        self._report.results = results
        log_escalations(self._report)

    def _unexplained(self, undrained: dict[str, Cause], verdicts: Verdicts) -> dict[str, Cause]:
        """A drain that was cut short is not the reason for an abort; what cut it short is."""
        if self._session is None:
            return {key: self._interruption or cause for key, cause in undrained.items()}
        return {
            key: cause
            for key, cause in undrained.items()
            if cause.reason is not Reason.GRACE_EXPIRED
            or verdicts[key].action is not Action.ABORT
            or verdicts[key].reason in (Reason.GRACE_EXPIRED, Reason.PEER_MISSING)
        }

    def _cause_for(
        self, objections: dict[str, Cause], verdicts: Verdicts, target: Target, kind: Kind
    ) -> Cause | None:
        verdict = verdicts.get(target.key)
        if target.key in objections or verdict is None or self._session is None:
            return objections.get(target.key)
        if verdict.action is Action.FOLLOW and kind is Kind.GLOO:
            return _UNCHECKED  # That peer will not join the barrier that drains Gloo.
        return verdict.cause_for(self._session.rank)

    def _reset_graphs(self, doomed: list[object], deadline: Deadline) -> None:
        def reset() -> None:
            devices.bind(self._device)
            graphs.reset(doomed)

        call = Call(reset)
        if call.wait(deadline) and call.error:
            self._report.notes.append(f"could not reset a CUDA graph: {describe(call.error)}")

    def _await_frees(self, act: Act, deadline: Deadline, wake: Callable[[], None] | None) -> None:
        patience = deadline.within(min(_GRAPH_PATIENCE, deadline.remaining() / 2))
        if wait_for(act.wait, patience, wake):
            return
        if self._whole_world and act.nccl_is_stuck() and (live := graphs.live()):
            self._report.notes.append(
                f"reset {len(live)} live CUDA graph(s) to release NCCL; pass graphs= to save the wait"
            )
            self._reset_graphs(live, deadline)
        wait_for(act.wait, deadline, wake)

    def _clear(self, results: list[Result], leaving: Call[None] | None, deadline: Deadline) -> None:
        session, targets = self._session, self._targets
        if session is not None and leaving is not None:
            hosting = self._whole_world and session.client.is_hosted_here()
            leaving.wait(deadline.within(_LEAVE_LIMIT if hosting else _STORE_PATIENCE))
            if hosting and internals.store_was_made_by_torch():
                reinit.keep_serving(session.client.shared)
            if self._whole_world:
                reinit.expect_mark(leaving)
                if not session.enrols:
                    session.client.close()
        for target, result in zip(targets, results, strict=True):
            if not result.released:
                _core.leak(target)  # Its destructor would hang, or free it a second time.
            if session is not None and result.outcome is not Outcome.DESTROYED:
                session.aborted.add(target.key)

        held = internals.forget([t.group for t in targets], whole_world=self._whole_world)
        held += [targets, session, self._request]
        self._targets, self._session = [], None
        del self._request, session, targets, target
        sessions.current()
        names = [result.name for result in results if result.released]

        def drop() -> None:
            internals.release_extras(names, held)
            held.clear()

        Call(drop).wait(deadline.within(_DROP_LIMIT))
