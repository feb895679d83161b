"""One teardown of process groups: wait for peers, release graphs, drain, agree, free, clear."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

from .. import _core
from .._base import arguments, early_wake, timing
from .._base.background_call import BackgroundCall
from .._base.clock import Deadline, Latch
from .._base.stop import Cause, StopSignal
from .._context import Context
from .._errors import describe
from .._report import Outcome, Reason, Report, Result, log, log_escalations
from .._store.agreement import Agreement, Verdicts
from .._store.counts import CountExchange
from .._store.finished import FinishedRank
from .._store.peers import Peers
from .._torch.target import Kind, Target
from .._world.progress import ProgressMeter, awaits_peer
from .._world.world import World
from .decision import Decision, Explainer, as_seen_by
from .drain import Drain, Losses
from .free import BackendFrees
from .obstacles import Obstacles, Revocation, account_for_stuck_threads
from .request import Request

# Takes the groups out of torch's registries, and returns what must be dropped with care.
Forget = Callable[["GroupTeardown", list[Target]], list[object]]


class GroupTeardown:
    """Its World owns it. `run` is for the one thread that has claimed the groups, so the teardown
    goes on after Ctrl-C. Any thread may use the rest, and none of the rest blocks."""

    def __init__(
        self,
        context: Context,
        request: Request,
        targets: list[Target],
        *,
        rank: int,
        device: int | None,
        peers: Peers | None,
        stop: StopSignal,
        world: World | None,
    ) -> None:
        self._sweep = request.sweep
        self._drain = Drain(context, targets, device, request.communicators)
        self.is_draining, self.is_stuck = False, Latch[None]()
        self._is_drained = not any(
            target.uses_nccl and target.mode != "abort" for target in targets
        )
        self._explainer = world and Explainer(context, world, request, targets)
        self._revocation = Revocation(context, device)
        self._counts: CountExchange | None = None
        self.has_error = request.error is not None
        self.keys = [] if self.has_error else [target.key for target in targets]
        self._context, self._clock, self._torch = context, context.clock, context.torch
        self._request, self._targets, self._rank, self._device = request, targets, rank, device
        self._peers = peers
        self.whole_world, self.stays_registered = request.whole_world, request.stay_registered
        self.keeps_groups = request.keeps_groups
        self.modes = {target.name: target.mode for target in targets}
        self.is_awaited = Latch[None]()  # Set once another call has asked for one of its groups.
        self.stop = stop.child()
        self.deadline = Latch[Deadline]()  # Not known while late peers are awaited.
        self.finished = Latch[None]()
        self._logged = Latch[Report]()
        self.began = self._clock.now()
        self._report = Report(rank=rank)
        self.losses = Losses(request, rank, self.stop, self._report.notes)
        self._obstacles = Obstacles(context, request, device, peers, self._report.notes)
        self._step, self._step_began = "start", self.began
        self._postponed: list[Callable[[], None]] = []

    def report(self) -> Report:
        """The report so far. Until the frees have their results, every group is abandoned."""
        report, limit = self._report, self.deadline.value
        results = report.results
        if not results:
            overdue = limit is not None and limit.passed()
            detail = "a call into torch is stuck" if overdue else "its teardown is still under way"
            elapsed = self._clock.now() - self.began
            state = (Outcome.ABANDONED, Reason.DEADLINE, elapsed, f"{detail}, in step {self._step}")
            results = [Result(name, mode, *state) for name, mode in self.modes.items()]
        notes, phases = list(report.notes), dict(report.phases)
        if self._step != "start":  # The world takes its copy in the middle of the last one.
            phases.setdefault(self._step, self._clock.now() - self._step_began)
        return dataclasses.replace(report, results=list(results), notes=notes, phases=phases)

    def discarded(self) -> str:
        return self.losses.discarded(is_drained=self._is_drained)

    def logged_report(self) -> Report:
        """`report`, which the first call also logs."""
        report = self.report()
        if self._logged.set(report):
            results = report.results
            lost = [
                r for r in results if (r.outcome, r.reason) == (Outcome.ABORTED, Reason.STORE_LOST)
            ]
            if lost and self._peers:
                self._peers.monitor.log_lost_store(lost[0].detail)
                results = [result for result in results if result not in lost]
            log_escalations(dataclasses.replace(report, results=results))
        return report

    @contextlib.contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        self._step_began, self._step = self._clock.now(), name
        yield
        phases = self._report.phases
        phases[name] = phases.get(name, 0.0) + self._clock.now() - self._step_began

    @contextlib.contextmanager
    def _draining(self) -> Iterator[None]:
        try:
            with self._phase("drain"):
                yield
        finally:
            self.is_draining = False

    def run(self, forget: Forget) -> None:
        try:
            self._run(forget)
        except BaseException as error:
            self._report.notes.append(f"the teardown itself failed: {describe(error)}")
        finally:
            report, told = self.logged_report(), self._logged.value
            if told is not None and told.results != report.results:
                log(logging.WARNING, self._rank, f"after the deadline, the {report}")
            self.finished.set(None)

    def _run(self, forget: Forget) -> None:
        peers, library, agreement = self._peers, None, None
        wakes = self._request.wake_proxies and self._context.wake_proxies
        try:
            if any(target.uses_nccl for target in self._targets):
                library = self._torch.nccl_library()
            if wakes and library is not None:
                early_wake.prepare(library)  # A poll that ends meanwhile is the last long one.
            agreement = self._open_ballots(library)
            decision, hold_back = self._decide(agreement, library)
        except Exception as error:
            decision, hold_back = self._abort_everything(agreement, error), ""
        if self._explainer:
            self._explainer.before_frees(decision, agreement, self._end)
        with self._phase("free"), early_wake.while_freeing(library, wakes):
            if peers and self.whole_world:
                peers.close_left_open()
            if self._sweep:
                self._sweep.start_frees(self._end)
            self._abort_what_may_be_queued_behind(decision)
            frees = self._start_frees(decision, library, hold_back)
            try:
                left = None
                if peers and agreement:
                    left = self._start_leaving(peers, agreement)
                self._obstacles.wait_for(frees, self._targets, self._end)
            except Exception as error:  # The frees have begun, so their results must still be told.
                self._report.notes.append(f"the teardown itself failed: {describe(error)}")
                frees.wait(self._end)
            results = [frees.result(target, self.began) for target in self._targets]
            frees.record_leaks(self._targets, results)
            results = account_for_stuck_threads(self._context, self._targets, results, self._end)
            self.losses.count(self._targets, results, dead=frees.device_is_dead())
            for target, result in zip(self._targets, results, strict=True):
                self._context.claims.note_result(target, result)
            self._report.results = results
            if self._explainer:
                self._report.diagnosis = self._explainer.after_frees(results, self._end)
        with self._phase("clear"):
            try:
                if peers and agreement and left:
                    self._leave_store(peers, agreement, left, results)
            finally:  # Even after an error, or the groups would stay registered for good.
                if self.stays_registered:
                    self._postponed.append(functools.partial(self._clear, results, forget))
                else:
                    self._clear(results, forget)

    def take_postponed_clearing(self) -> Callable[[], None] | None:
        """For `stay_registered`. Only one caller gets it, and must run it in a background call."""
        try:
            clear = self._postponed.pop()
        except IndexError:
            return None
        self._end = self._clock.after(timing.DROP_LIMIT)
        return clear

    def _start_clock(self, start: float, grace: float) -> None:
        if self.deadline.is_set:
            return
        timeout = self._request.budget.timeout
        self._end = self._clock.at(start + timeout - min(timing.RETURN_MARGIN, timeout / 10))
        self._grace_end = min(self._clock.at(start + grace), self._end)
        self.deadline.set(self._clock.at(start + timeout))

    # Deciding.

    def _open_ballots(self, library: _core.Library | None) -> Agreement | None:
        if self._peers is None:
            return None
        request = self._request
        self._peers.monitor.is_finishing |= self.whole_world
        return self._peers.agree(
            {target.key: target.size for target in self._targets},
            self.stop,
            whole_world=self.whole_world,
            stock_peer_waits=functools.partial(self._torch.stock_peer_waits, library),
            may_be_quick=not (request.error or request.graphs or self._sweep)
            and all(target.mode != "abort" for target in self._targets),
            unique={target.key for target in self._targets if self._torch.is_unique(target.name)},
            stages={target.key: target.stage for target in self._targets},
        )

    @property
    def _hopeless(self) -> Latch[Cause]:
        """Set once none of the work that is left can finish."""
        return Latch() if self._counts is None else self._counts.all_is_hopeless

    def _objections(self) -> dict[str, Cause]:
        """Why this rank aborts some groups, whatever their work and its peers do."""
        error = self._request.error
        causes = {t.key: arguments.cause_to_abort(t.mode, error) for t in self._targets}
        objections = {key: cause for key, cause in causes.items() if cause}
        if error is None or not self.whole_world:
            return objections
        from .._world.evidence import cause_of  # The diagnosis is loaded only on trouble.

        told = cause_of(self._context, self._rank, error)
        told = dataclasses.replace(told, is_provisional=self._request.is_provisional)
        return {key: told if c.reason is Reason.ERROR else c for key, c in objections.items()}

    def _decide(
        self, agreement: Agreement | None, library: _core.Library | None
    ) -> tuple[Decision, str]:
        """The decision, and the reason to leave NCCL's backends alone, if there is one."""
        request, drain, objections = self._request, self._drain, self._objections()
        wanted = {target.key for target in self._targets} - objections.keys()
        start, grace = self.began, request.budget.grace
        may_wait = wanted or (
            request.is_provisional and any(t.mode != "abort" for t in self._targets)
        )
        if self._peers and agreement and may_wait:
            self._counts = self._peers.exchange_counts(
                agreement,
                self._targets,
                whole_world=self.whole_world,
                device=self._device,
                is_drained=drain.ended,
                has_succeeded=not self.has_error,
            )
        if request.peer_timeout is not None and agreement and wanted:
            self._report.phases["peers"] = 0.0  # It stays so if no rank is late.
        if (
            agreement
            and agreement.may_vote_on_arrival
            and (verdicts := self._agree_at_once(agreement, wanted))
        ):
            self._start_clock(start if request.peer_timeout is None else self._clock.now(), grace)
            decision = Decision(self._rank, {}, {}, verdicts)
            return decision, self.losses.weigh(self._targets, decision, drain, self._end)
        # A vote that brought no verdict was the start of the wait for peers.
        if "peers" in self._report.phases:
            self._report.phases["peers"] = self._report.phases.pop("agree", 0.0)
        has_time_for_work = True
        if may_wait:
            has_time_for_work, has_time_for_peers = self._wait(agreement, wanted)
            grace = grace if has_time_for_work else min(grace, timing.STANDSTILL)
            grace = grace if has_time_for_peers else min(grace, timing.VOTE_LEAD)
            start = self._clock.now() if request.lead_time else start
        if request.users is None:
            self._start_clock(start, grace)
        if agreement:
            agreement.arrive()
        if agreement and not wanted:
            self._announce(agreement, objections, is_failure=request.error is not None)
        if request.users is not None:
            with self._phase("revoke"):
                self._revocation.let_other_aborts_end(self._targets)
                gone = request.users.gone.is_set
                if not gone and self._revocation.stop_work(self._targets, library):
                    self._revocation.wait_for(request.users, self.stop, self.is_awaited)
            self._start_clock(self._clock.now(), 0)
        if request.graphs:
            with self._phase("graphs"):
                self._obstacles.reset_graphs(request.graphs, self._end.within(timing.GRAPH_RESET))
        until = self._grace_end.shifted(-min(timing.VOTE_LEAD, grace / 4))
        until = until if has_time_for_work else self._clock.after(0)
        if self._sweep and request.proven_error is None and (wanted or request.is_provisional):
            self._sweep.clear_the_way(until.within(until.remaining() / 2), self.stop)
            until = max(until, self._grace_end.within(timing.DRAIN_LOOK))
        decision = Decision(self._rank, objections)
        if wanted:
            with self._draining():
                self.is_draining = True
                undrained = self._find_undrained(agreement, wanted, until)
            self._is_drained = not undrained
            if (
                undrained
                and (until.passed() or self._hopeless.is_set or self.is_stuck.is_set)
                and self._explainer
            ):
                self._explainer.note_out_of_time(is_busy=not drain.ended.is_set)
            decision = self._agree(agreement, objections, undrained)
        return decision, self.losses.weigh(self._targets, decision, drain, self._end)

    def _agree_at_once(self, agreement: Agreement, wanted: set[str]) -> Verdicts | None:
        """None unless this rank's work is done and no rank is late."""
        request, drain = self._request, self._drain
        limit = self._clock.at(self.began + (request.peer_timeout or request.budget.grace / 2))
        with self._phase("drain"):
            is_idle = limit.within(timing.IDLE_DEVICE_BUSY_HOST).wait(drain.ended)
            self._is_drained = is_idle and not drain.wait(wanted, limit, self.stop)
            is_done = self._is_drained and not (request.work_timeout and drain.has_gloo_work())
        if not is_done or self.stop.cause:
            return None
        with self._phase("agree"):
            return agreement.vote_on_arrival(limit)

    def _wait(self, agreement: Agreement | None, wanted: set[str]) -> tuple[bool, bool]:
        """The waits that come before the deadline: for this rank's work, and then for late ranks.
        A rank whose work is slow is late itself. Returns whether each wait ended well."""
        request, peers = self._request, self._peers
        finished = peers.finish(self._targets) if peers and self.whole_world else None
        limit = request.work_timeout or request.budget.grace * request.is_provisional
        try:
            if limit and not self._wait_for_work(
                agreement, finished, self._clock.at(self.began + limit)
            ):
                return False, True
            if (
                not (peers and agreement and wanted)
                or request.peer_timeout is None
                or request.alone
            ):
                return True, True
            with self._phase("peers"):
                deadline = self._clock.at(self.began + request.peer_timeout)
                return True, peers.wait_for_late_ranks(
                    agreement, deadline, request.budget.grace, finished
                )
        finally:
            if finished and agreement:
                agreement.adopt(finished.stop())

    def _wait_for_work(
        self, agreement: Agreement | None, finished: FinishedRank | None, deadline: Deadline
    ) -> bool:
        """False if the work is proven never to end, or has had its time."""
        request, drain, meter = self._request, self._drain, ProgressMeter(self._context)

        def has_work() -> bool:
            on_device = drain.is_worth_waiting_for(whole_device=self.whole_world)
            on_gloo = not (on_device or request.alone) and drain.has_gloo_work()
            return on_device or on_gloo or bool(self._sweep and self._sweep.has_work())

        def is_stuck() -> bool:
            if self.is_stuck.is_set or self._hopeless.is_set:
                return True
            if (
                self._counts
                and self._counts.some_is_hopeless.is_set
                and meter.look(None).stands_still
            ):
                return True  # The rest may be queued behind that.
            if self._sweep and self._sweep.is_stuck(finished):
                return True
            # Such a peer may have done its part, and torch's record of that lags.
            gone = [latch.value for latch in (agreement or self).stop.failures]
            if self._peers and (verdict := self._peers.member.verdict):
                gone.append(verdict.cause)
            gone += [self._peers.monitor.departure.value] if self._peers else []
            ranks = [cause.rank for cause in gone if cause and cause.rank not in (None, self._rank)]
            return (
                bool(ranks)
                and meter.look(None).stands_still
                and any(
                    awaits_peer(self._context, self._targets, self._device, rank) for rank in ranks
                )
            )

        def is_aborted() -> bool:
            by_peer = agreement and agreement.peer_has_aborted.value
            if by_peer and by_peer.is_provisional:
                self.stop.fail(by_peer)
            return bool(self.stop.proven_failure or (by_peer and not by_peer.is_provisional))

        with self._draining():
            while not is_aborted() and has_work():
                if deadline.passed() or is_stuck():
                    return False
                self.is_draining = True
                if agreement:
                    agreement.keep_in_touch() if request.alone else agreement.listen()
                if finished:
                    finished.tick(has_succeeded=not self.has_error)
                news: list[Latch[Any]] = [drain.ended, *self.stop.failures]
                wakers = [latch for latch in news if not latch.is_set]
                waited = self._clock.now() - self.began
                pause = min(max(waited / 8, timing.FIRST_POLL), timing.HEARTBEAT)
                deadline.within(pause).wait(self.is_stuck, self._hopeless, *wakers)
        self._is_drained = self._is_drained or drain.ended.is_set
        return True

    def _find_undrained(
        self, agreement: Agreement | None, wanted: set[str], until: Deadline
    ) -> dict[str, Cause]:
        drain, proofs = self._drain, (self._hopeless, self.is_stuck)
        if agreement is None:
            return drain.wait(wanted, until, self.stop)
        if not (self._request.alone or drain.ends_at_once(until)):
            agreement.listen()
        if self._request.alone or self._request.peer_timeout is not None:
            # Missing peers and a lost store are no reason to discard work that may yet finish.
            return drain.wait(wanted, until, self.stop, agreement.peer_has_aborted, *proofs)
        return drain.wait(wanted, until, agreement.stop, agreement.verdicts, *proofs)

    def _agree(
        self, agreement: Agreement | None, objections: dict[str, Cause], undrained: dict[str, Cause]
    ) -> Decision:
        if agreement is None or self._peers is None or self._request.alone:
            return self._decide_alone(agreement, objections, undrained)
        against = objections | undrained
        if self.whole_world:
            against |= self._peers.earlier_objections(
                t.key for t in self._targets if not t.is_released
            )
        share = (self._end.at - self._grace_end.at) / 4
        patience = timing.store_patience(max(target.size for target in self._targets))
        slack = min(patience, max(share, timing.SHORTEST_STORE_PATIENCE))
        with self._phase("agree"):
            verdicts = agreement.settle(against, self._grace_end, slack)
        return Decision(self._rank, objections, undrained, verdicts)

    def _decide_alone(
        self, agreement: Agreement | None, objections: dict[str, Cause], undrained: dict[str, Cause]
    ) -> Decision:
        stopped = self.stop.cause and as_seen_by(self._rank, self.stop.cause)
        causes = {key: stopped or cause for key, cause in undrained.items()}
        if agreement is None:
            return Decision(self._rank, objections, causes)
        if stopped:  # NCCL's destroy could wait for a peer that has failed.
            causes = {target.key: stopped for target in self._targets if target.uses_nccl}
        uses_nccl = any(target.uses_nccl for target in self._targets)
        patience = self._end.within(timing.SHORTEST_STORE_PATIENCE * uses_nccl)
        verdicts = agreement.settle_alone(objections | causes, patience)
        return Decision(self._rank, objections, causes, verdicts if uses_nccl else {})

    def _announce(
        self, agreement: Agreement, objections: dict[str, Cause], *, is_failure: bool
    ) -> None:
        posted = agreement.announce(objections)
        if is_failure:
            # The abort can fail the peers, and their errors must not be taken for the first.
            patience = min(timing.STORE_PATIENCE, self._request.budget.timeout / 10)
            self._end.within(patience).wait(posted)

    def _abort_everything(self, agreement: Agreement | None, error: Exception) -> Decision:
        self._start_clock(self._clock.now(), 0)
        cause = Cause(Reason.ERROR, f"the teardown itself failed: {describe(error)}")
        objections = {target.key: cause for target in self._targets}
        if agreement:
            self._announce(agreement, objections, is_failure=True)
        return Decision(self._rank, objections)

    # Acting.

    def _abort_what_may_be_queued_behind(self, decision: Decision) -> None:
        """Work on a raw communicator of the same call would go on with the aborted work's output,
        and would then count as finished."""
        raw = self._request.communicators
        if raw is None or not self.losses.had_work_in_flight:
            return
        for target in self._targets:
            cause = decision.cause_for(target, Kind.NCCL)
            if target.uses_nccl and cause is not None and not decision.is_asked_for(target):
                text = f"its work may depend on that of group {target.label!r}, which was aborted"
                raw.abort_for(Cause(cause.reason, text))
                return

    def _start_frees(
        self, decision: Decision, library: _core.Library | None, hold_back: str
    ) -> BackendFrees:
        nccl = [target for target in self._targets if target.uses_nccl]
        names = [target.name for target in nccl if not decision.cause_for(target, Kind.NCCL)]
        are_all_gone = names and len(names) == len(nccl) and not self.keeps_groups
        if are_all_gone and self._torch.has_team_pools():
            release = functools.partial(self._release_team_pools, names)
            self._end.within(timing.TEAM_POOLS).wait(
                BackgroundCall(self._clock, "nvshmem", release).ended
            )
        moment = self._end.within(min(timing.GLOO_MOMENT, self._end.remaining() / 2))
        return BackendFrees(
            self._context,
            self._targets,
            decision.cause_for,
            library=library,
            device=self._device,
            grace_end=max(self._grace_end, moment),
            stop=self.stop,
            hold_back=hold_back,
            alone=self._request.alone,
            idle_gloo=self._idle_gloo_groups(decision),
            keep_gloo_open=self._request.keep_gloo_open,
            revokes=self._revocation.under_way,
        )

    def _release_team_pools(self, names: list[str]) -> None:
        self._torch.try_to_bind(self._device)
        self._torch.release_team_pools(names)

    def _idle_gloo_groups(self, decision: Decision) -> set[str]:
        drained = [
            target
            for target in self._targets
            if target.uses_gloo
            and not (self._request.alone or decision.cause_for(target, Kind.GLOO))
        ]
        if not drained:
            return set()
        look = BackgroundCall(
            self._clock, "read-records", lambda: self._torch.idle_gloo_groups(drained)
        )
        self._end.within(timing.DRAIN_LOOK).wait(look.ended)
        return (look.value or set()) | (self._peers.closed_gloo() if self._peers else set())

    def _start_leaving(self, peers: Peers, agreement: Agreement) -> Latch[float]:
        agreement.arrive()
        if self.whole_world:
            return peers.leave_world(agreement, self._end, at_exit=self._request.at_exit)
        return peers.leave_subgroups(agreement, self._end)

    def _leave_store(
        self, peers: Peers, agreement: Agreement, left: Latch[float], results: list[Result]
    ) -> None:
        limit = peers.sign_off_limit() if self.whole_world else timing.STORE_PATIENCE
        alone = self._request.alone
        self._end.within(0 if alone else limit).wait(left)
        # A destroy that is still waiting for the other members needs them to destroy too.
        fine = (Outcome.DESTROYED, Outcome.ABANDONED) if alone else (Outcome.DESTROYED,)
        pairs = zip(self._targets, results, strict=True)
        peers.note_ends(agreement, {t.key: r.outcome in fine for t, r in pairs})
        if alone:
            peers.note_left_open(self._targets)

    def _clear(self, results: list[Result], forget: Forget) -> None:
        torch, device = self._torch, self._device
        # The destructor of a group that was not released would hang, or free it a second time.
        if leaked := [t for t, r in zip(self._targets, results, strict=True) if not r.released]:
            torch.leak(leaked)
        if broken := [t.backends for t in self._targets if torch.has_sleeping_watchdog(t)]:
            self._context.leaks.has_failed_watchdog = True
            # Or the program would wait for it wherever it drops the group.
            sleep = self._clock.after(timing.TORCH_ERROR_SLEEP)
            BackgroundCall(self._clock, "keep-group", lambda: sleep.wait() or len(broken))
        held = [*forget(self, self._targets), self._targets, self._request, self._drain]
        self._targets = []
        del self._request, self._drain
        names = [result.name for result in results if result.released and not self.keeps_groups]

        def drop() -> None:
            torch.try_to_bind(device)
            torch.release_extras(names, held)
            held.clear()

        call = BackgroundCall(self._clock, "drop", drop)
        if not self._end.within(timing.DROP_LIMIT).wait(call.ended):
            self._context.leaks.add_destructors(call)
