"""Gives each of a world's groups to one teardown, and keeps what came of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from .._base import arguments, timing
from .._base.background_call import BackgroundCall
from .._base.clock import Deadline, Latch
from .._base.stop import Cause, StopSignal
from .._errors import describe
from .._report import Outcome, Reason, Report, Result, log_escalations
from .._torch.registries import Group
from .._torch.target import Target
from .context import Context
from .inquiries import Inquiries
from .peers import Peers
from .request import Request
from .teardown import GroupTeardown

_RESULTS_KEPT = 256
_ESCALATED = Cause(Reason.INTERRUPTED, "another call asked for an abort")


@dataclass(frozen=True)
class Ending:
    """What one call came to. `aborted_for_peer` is the peer's failure, if work was lost to it."""

    report: Report = field(default_factory=Report)
    aborted_for_peer: Cause | None = None
    discarded: str = ""  # What was lost to an abort that the program had not asked for.


@dataclass(frozen=True)
class _Claim:
    """The teardowns that cover one request, and the names of the groups that it asked for."""

    teardowns: list[GroupTeardown]
    names: list[str]


class Teardowns:
    """Its World owns it, or one call does, for a group that stands apart. Any thread may call, and
    so may a signal handler.

    The claims' lock is taken only by the threads of its teardowns, where no signal handler can run
    or raise.
    """

    def __init__(
        self,
        context: Context,
        rank: int,
        peers: Peers | None,
        usable: StopSignal,
        inquiries: Inquiries | None,
        live_groups: Callable[[], list[Group]],
        target_of: Callable[[Group, str], Target] | None = None,
    ) -> None:
        self._context, self.clock, self._torch = context, context.clock, context.torch
        self._rank, self._peers, self._usable = rank, peers, usable
        self._inquiries, self._live_groups = inquiries, live_groups
        self._claims, self._target_of = context.claims, target_of or context.torch.target_of
        self._running: list[GroupTeardown] = []
        self._past = Report(rank=rank)
        self.have_ended_world = False  # Whether one of them has taken the whole world.

    def run(
        self, request: Request, device: int | None, running_hooks: Callable[[], list[str]]
    ) -> Ending:
        """Returns within `timing.worst_destroy`.

        The calling thread changes nothing: it starts a thread, which claims the groups under the
        lock. So wherever a signal interrupts this, each group has one teardown or none.
        """
        began, leaks = self.clock.now(), self._context.leaks.count()
        limit = self.clock.after(timing.worst_destroy(request.budget.timeout, request.lead_time))
        if request.whole_world:
            self.unregister_freed_groups()
        claim = Latch[_Claim]()
        call = BackgroundCall(
            self.clock,
            "teardown",
            lambda: self._claim_and_run(request, device, running_hooks, claim),
        )
        limit.wait(claim, call.ended)
        if claim.value is None:
            return Ending(self._untouched(request, call.error, self.clock.now() - began))
        report, failure, discarded = Report(rank=self._rank), None, ""
        for teardown in claim.value.teardowns:
            part = self._wait_for(teardown, limit)
            report.results += [r for r in part.results if r.name in claim.value.names]
            report.notes += part.notes
            report.diagnosis = report.diagnosis or part.diagnosis
            report.phases, failure = part.phases, failure or teardown.losses.aborted_for_peer
            discarded = discarded or teardown.losses.discarded
        order = {name: index for index, name in enumerate(claim.value.names)}
        report.results.sort(key=lambda result: order[result.name])
        # This teardown may have released some of the earlier leaks.
        report.earlier_leaks = min(leaks, self._context.leaks.count())
        report.seconds = self.clock.now() - began
        report.doomed = self._context.leaks.doomed
        return Ending(report, failure, discarded)

    def has_freed_groups_registered(self) -> bool:
        return any(teardown.stays_registered for teardown in self._running)

    def unregister_freed_groups(self) -> None:
        """Ends the teardowns that were asked to leave their groups in torch's registries."""
        for teardown in self._running:
            if (clear := teardown.take_postponed_clearing()) is not None:
                call = BackgroundCall(self.clock, "unregister", clear)
                self.clock.after(timing.DROP_LIMIT + timing.BACKSTOP).wait(call.ended)

    def _wait_for(self, teardown: GroupTeardown, limit: Deadline) -> Report:
        limit.wait(teardown.finished, teardown.deadline)
        if teardown.deadline.value is not None:
            limit = min(limit, teardown.deadline.value.shifted(timing.BACKSTOP))
        limit.wait(teardown.finished)
        return teardown.logged_report()

    def _untouched(self, request: Request, error: BaseException | None, seconds: float) -> Report:
        state = (Outcome.ABANDONED, Reason.DEADLINE, seconds, "its teardown has yet to begin")
        if error is not None:
            detail = f"its teardown could not begin, so it is as it was: {describe(error)}"
            state = (Outcome.FAILED, Reason.CALL_FAILED, seconds, detail)
        groups = self._asked_for(request)
        results = [Result(self._torch.name_of(g), request.mode_of(g), *state) for g in groups]
        report = Report(results, seconds=seconds, rank=self._rank)
        log_escalations(report)
        return report

    def _asked_for(self, request: Request) -> list[Group]:
        live = self._live_groups()
        return live if request.groups is None else [g for g in request.groups if g in live]

    def _claim_and_run(
        self,
        request: Request,
        device: int | None,
        running_hooks: Callable[[], list[str]],
        claim: Latch[_Claim],
    ) -> None:
        with self._claims.lock:
            others, names, targets = self._divide(request)
            teardown = None
            if targets:
                teardown = GroupTeardown(
                    self._context,
                    request,
                    targets,
                    rank=self._rank,
                    device=device,
                    peers=self._peers,
                    stop=self._usable,
                    running_hooks=running_hooks,
                    inquiries=self._inquiries,
                )
                self._claims.take(teardown, targets)
                self._running = [*self._running, teardown]
                self.have_ended_world |= request.whole_world
        claim.set(_Claim([*others, teardown] if teardown else others, names))
        del targets
        if teardown is not None:
            teardown.run(self._forget)

    def _divide(self, request: Request) -> tuple[list[GroupTeardown], list[str], list[Target]]:
        """The teardowns that already have some of the groups, all names, and the other groups."""
        others: dict[GroupTeardown, None] = {}
        names, targets = [], []
        for group in self._asked_for(request):
            mode = request.mode_of(group)
            if (claimed := self._claims.owner_of(group)) is not None:
                owner, name = claimed
                others[owner] = None
                names.append(name)
                owner.is_awaited.set(None)
                if arguments.cause_to_abort(mode, request.error):
                    owner.stop.fail(_ESCALATED)
            elif not (self.have_ended_world or self._claims.is_done(group)):
                targets.append(self._target_of(group, mode))
                names.append(targets[-1].name)
        return list(others), names, targets

    def _forget(self, teardown: GroupTeardown, targets: list[Target]) -> list[object]:
        with self._claims.lock:
            self._past = _merged(self._past, teardown.report(), self.clock.now() - teardown.began)
            self._torch.records.forget(t.name for t in targets if t.is_registered)
            try:
                groups = [target.group for target in targets]
                return self._torch.forget(groups, whole_world=teardown.whole_world)
            finally:
                self._claims.give_up(targets)
                self._running = [other for other in self._running if other is not teardown]

    def report(self) -> Report:
        """Every teardown of this world so far, whether or not its caller waited for it."""
        running, report = self._running, self._past
        for teardown in running:
            report = _merged(report, teardown.report(), self.clock.now() - teardown.began)
        return report

    def are_running(self) -> bool:
        return bool(self._running)

    def are_ending_world(self) -> bool:
        """Whether a teardown of the whole world is under way."""
        return any(t.whole_world and not t.finished.is_set for t in self._running)

    def keys_being_freed(self) -> set[str]:
        return {key for teardown in self._running for key in teardown.keys}

    def have_finished_job(self) -> bool:
        """Whether the world is ending with no error at hand, or has ended."""
        running = self._running
        return any(t.whole_world and not t.has_error for t in running) or (
            self.have_ended_world and not running
        )


def _merged(past: Report, new: Report, seconds: float) -> Report:
    """A name that comes back replaces its namesake, unless that one has leaked. Of the other groups
    that were freed, only the latest are kept, since a server may make new ones for ever."""
    names = {result.name for result in new.results}
    fresh = set(map(id, new.results))
    kept = [
        result
        for result in past.results
        if id(result) not in fresh and (result.name not in names or not result.released)
    ]
    stale = set(map(id, [result for result in kept if result.released][:-_RESULTS_KEPT]))
    kept = [result for result in kept if id(result) not in stale]
    notes = list(dict.fromkeys([*past.notes, *new.notes]))
    merged = Report([*kept, *new.results], [], seconds, new.phases, notes, past.rank)
    merged.diagnosis = new.diagnosis or past.diagnosis
    return merged
