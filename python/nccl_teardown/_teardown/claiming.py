"""Gives each group to one teardown, and waits for the teardowns that cover a request."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from .._base import arguments, timing
from .._base.background_call import BackgroundCall
from .._base.clock import Deadline, Latch
from .._base.stop import Cause, StopSignal
from .._context import Context
from .._errors import describe
from .._report import Outcome, Reason, Report, Result, log_escalations
from .._store.handover import Handover
from .._store.membership import GroupMembership
from .._store.peers import Peers
from .._torch.registries import Group
from .._torch.target import Target
from .._world.rank import TeardownLog
from .._world.world import World
from . import doom
from .request import Request, Sweeping
from .teardown import GroupTeardown

_ESCALATED = Cause(Reason.INTERRUPTED, "another call asked for an abort")


@dataclass(frozen=True)
class Ending:
    """What one call came to. `aborted_for_peer` is the peer's failure, if work was lost to it."""

    report: Report = field(default_factory=Report)
    aborted_for_peer: Cause | None = None
    discarded: str = ""  # What was lost to an abort that the program had not asked for.
    swept: list[Result] = field(default_factory=list)  # Those of the results that a sweep gave.


@dataclass(frozen=True)
class _Claim:
    """The teardowns that cover one request, and the names of the groups that it asked for."""

    teardowns: list[GroupTeardown]
    names: list[str]


class Teardowns:
    """For one call, on a world's groups or on one that stands apart. Any thread may make that
    call, and so may a signal handler.

    The claims' lock is taken only by the threads of its teardowns, where no signal handler can run
    or raise.
    """

    def __init__(
        self,
        context: Context,
        rank: int,
        peers: Peers | None,
        usable: StopSignal,
        world: World | None,
        log: TeardownLog,
        live_groups: Callable[[], list[Group]],
        target_of: Callable[[Group, str], Target] | None = None,
    ) -> None:
        self._context, self.clock, self._torch = context, context.clock, context.torch
        self._rank, self._peers, self._usable = rank, peers, usable
        self._world, self._live_groups = world, live_groups
        self._claims, self._target_of = context.claims, target_of or context.torch.target_of
        self._log = log

    def run(self, request: Request, device: int | None) -> Ending:
        """Returns within `timing.worst_destroy`.

        The calling thread changes nothing: it starts a thread, which claims the groups under the
        lock. So wherever a signal interrupts this, each group has one teardown or none.
        """
        began, leaks = self.clock.now(), self._context.leaks.count()
        limit = self.clock.after(timing.worst_destroy(request.budget.timeout, request.lead_time))
        if request.whole_world:
            self._log.unregister_freed_groups()
        claim = Latch[_Claim]()
        call = BackgroundCall(
            self.clock,
            "teardown",
            lambda: self._claim_and_run(request, device, claim),
        )
        limit.wait(claim, call.ended)
        if claim.value is None:
            return Ending(self._untouched(request, call.error, self.clock.now() - began))
        report, failure, discarded = Report(rank=self._rank), None, ""
        for teardown in claim.value.teardowns:
            part = self._wait_for(teardown, limit, device)
            report.results += [r for r in part.results if r.name in claim.value.names]
            report.notes += part.notes
            report.diagnosis = report.diagnosis or part.diagnosis
            report.phases, failure = part.phases, failure or teardown.losses.aborted_for_peer
            discarded = discarded or teardown.discarded()
        order = {name: index for index, name in enumerate(claim.value.names)}
        report.results.sort(key=lambda result: order[result.name])
        # This teardown may have released some of the earlier leaks.
        report.earlier_leaks = min(leaks, self._context.leaks.count())
        report.seconds = self.clock.now() - began
        report.doomed = self._context.leaks.doomed
        return Ending(report, failure, discarded)

    def _wait_for(self, teardown: GroupTeardown, limit: Deadline, device: int | None) -> Report:
        limit.within(timing.LOOK).wait(teardown.finished, teardown.deadline)
        while True:
            if teardown.deadline.value is not None:
                limit = min(limit, teardown.deadline.value.shifted(timing.BACKSTOP))
            if limit.within(timing.LOOK).wait(teardown.finished) or limit.passed():
                return teardown.logged_report()
            if (cause := self._doom(device)) is not None:
                teardown.stop.fail(cause)
                limit = limit.within(doom.TIME_LEFT)

    def _doom(self, device: int | None) -> Cause | None:
        """Any group's watchdog can end the process, and not only that of a group of ours."""
        groups = dict.fromkeys([*self._live_groups(), *self._torch.groups()])
        return doom.look_for_doom(self._context, list(groups), device)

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
        claim: Latch[_Claim],
    ) -> None:
        with self._lock_after_releases(request):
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
                    world=self._world,
                )
                self._claims.take(teardown, targets)
                self._log.add(teardown)
        claim.set(_Claim([*others, teardown] if teardown else others, names))
        del targets
        if teardown is not None:
            teardown.run(self._forget)

    @contextlib.contextmanager
    def _lock_after_releases(self, request: Request) -> Iterator[None]:
        """A release leaves its groups alive, so it covers no request to end them."""
        while True:
            with self._claims.lock:
                claimed = {
                    g: c[0] for g in self._asked_for(request) if (c := self._claims.owner_of(g))
                }
                releases = {g: owner for g, owner in claimed.items() if owner.keeps_groups}
                if request.keeps_groups or not releases:
                    yield
                    return
            for group, owner in releases.items():
                if arguments.cause_to_abort(request.mode_of(group), request.proven_error):
                    owner.stop.fail(_ESCALATED)
            for owner in releases.values():
                self.clock.never().wait(owner.finished)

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
                if arguments.cause_to_abort(mode, request.proven_error):
                    owner.stop.fail(_ESCALATED)
            elif not (self._log.have_ended_world or self._claims.is_done(group)):
                target = self._target_of(group, mode)
                if request.keeps_groups:
                    target.backends = [pair for pair in target.backends if pair[0].is_nccl]
                if target.backends:
                    targets.append(target)
                    names.append(target.name)
        return list(others), names, targets

    def _forget(self, teardown: GroupTeardown, targets: list[Target]) -> list[object]:
        with self._claims.lock:
            self._log.keep_report_of(teardown)
            self._torch.records.forget(t.name for t in targets if t.is_registered)
            self._claims.give_up(targets)
            try:
                if teardown.keeps_groups:
                    return list(map(self._put_aside, targets))
                groups = [target.group for target in targets]
                return self._torch.forget(groups, whole_world=teardown.whole_world)
            finally:
                self._log.remove(teardown)

    def _put_aside(self, target: Target) -> object:
        held = self._torch.put_aside(target)
        self._claims.revive(target.group)
        return held


class ApartTeardown:
    """For a group whose members agree on its own store. It starts at once, beside any other
    teardown. For the calling thread, and only `wait` blocks."""

    def __init__(
        self,
        context: Context,
        handover: Handover,
        request: Request,
        group: Group,
        device: int | None,
    ) -> None:
        self._context, self._clock, self._torch = context, context.clock, context.torch
        self._handover, self._device = handover, device
        self._name, self._mode = self._torch.name_of(group), request.mode_of(group)
        self._began = self._clock.now()
        self._limit = self._clock.after(
            timing.worst_destroy(request.budget.timeout, request.lead_time) + timing.BACKSTOP
        )
        own = dataclasses.replace(
            request, groups=[group], apart=[], stay_registered=False, sweep=None
        )
        self._call = BackgroundCall(self._clock, "teardown", lambda: self._run(own, group))

    def _run(self, request: Request, group: Group) -> Ending:
        context, torch, claims = self._context, self._torch, self._context.claims
        if claims.owner_of(group) is None:
            parts = torch.backends_of(group)
            if claims.is_done(group) or (parts and all(map(claims.is_done, parts))):
                leak = next(filter(None, map(claims.leak_of, (group, *parts))), None)
                return Ending(Report([leak] if leak else []))
            torch.try_to_bind(self._device)
            if (
                not torch.is_registered(group)
                and torch.is_gone(group)
                and not claims.owner_of(group)
            ):
                return Ending()
        rank, size, stop, peers = group.rank(), group.size(), StopSignal(context.hurry), None
        if size > 1 and (store := torch.store_of(group)) is not None:
            peers = Peers(
                context, self._handover, store, stop, stop, rank, size, membership=GroupMembership
            )

        def target_of(group: Group, mode: str) -> Target:
            target = torch.target_of(group, mode)
            # Its name and its ranks' numbers can differ between its members.
            key = f"of-{target.size}"
            unclaimed = [
                (kind, backend)
                for kind, backend in target.backends
                if not (claims.is_done(backend) or claims.owner_of(backend))
            ]
            return dataclasses.replace(
                target, key=key, has_own_store=False, backends=unclaimed or target.backends
            )

        try:
            log = TeardownLog(self._clock, rank)
            teardowns = Teardowns(context, rank, peers, stop, None, log, lambda: [group], target_of)
            return teardowns.run(request, self._device)
        finally:
            if peers is not None:
                peers.close()

    def wait(self) -> Ending:
        self._limit.wait(self._call.ended)
        if self._call.value is not None:
            return self._call.value
        state = (Outcome.ABANDONED, Reason.DEADLINE, "a call into torch is stuck")
        if (error := self._call.error) is not None:
            detail = f"its teardown could not begin, so it is as it was: {describe(error)}"
            state = (Outcome.FAILED, Reason.CALL_FAILED, detail)
        seconds = self._clock.now() - self._began
        report = Report([Result(self._name, self._mode, *state[:2], seconds, state[2])])
        log_escalations(report)
        return Ending(report)


def _joined(first: Ending, others: list[Ending]) -> Ending:
    parts = [first, *others]
    report = dataclasses.replace(
        first.report,
        results=[result for part in parts for result in part.report.results],
        notes=list(dict.fromkeys(note for part in parts for note in part.report.notes)),
        phases=next((part.report.phases for part in parts if part.report.phases), {}),
        doomed=any(part.report.doomed for part in parts),
    )
    return Ending(
        report,
        next((part.aborted_for_peer for part in parts if part.aborted_for_peer), None),
        next((part.discarded for part in parts if part.discarded), ""),
        [result for part in parts for result in part.swept],
    )


def _swept(context: Context, request: Request, sweep: Sweeping, stop: StopSignal) -> Ending:
    if not sweep.has_begun:  # There is no world, or another call is tearing it down.
        clock, limit = context.clock, request.budget.grace
        if request.proven_error is None and request.mode != "abort":
            if request.work_timeout is not None:
                clock.after(request.work_timeout).poll(
                    lambda: stop.has_failed or not sweep.has_work() or sweep.is_stuck(None)
                )
                limit = 0
            sweep.clear_the_way(clock.after(limit), stop)
        sweep.start_frees(clock.after(request.budget.timeout - limit))
    # The exit frees them anyway.
    report = sweep.report(timing.ABORT_RESERVE if request.at_exit else timing.FOREVER)
    log_escalations(report)
    return Ending(report, discarded=sweep.discarded, swept=report.results)


def tear_down(
    context: Context, handover: Handover, world: World | None, request: Request
) -> Ending:
    """Returns within `timing.worst_destroy`, and DEVICE_LOOK more if the driver is stuck."""
    torch, leaks = context.torch, context.leaks
    ending = Ending(Report(earlier_leaks=leaks.count(), doomed=leaks.doomed))
    if request.ends_a_mesh(torch):
        torch.clear_mesh_caches()
    device = torch.current_device() if world is None else world.local.device()
    apart = [ApartTeardown(context, handover, request, group, device) for group in request.apart]
    if world is not None and (request.groups is None or request.groups or not apart):
        world.local.device_at_end = device
        parts = (world.peers, world.usable, world, world.teardowns, world.local.groups)
        ending = Teardowns(context, world.rank, *parts).run(request, device)
    others = [teardown.wait() for teardown in apart]
    if request.sweep is not None:
        stop = StopSignal(context.hurry) if world is None else world.usable
        others.append(_swept(context, request, request.sweep, stop))
    ending = _joined(ending, others)
    ending.report.rank = None if world is None else world.rank
    return ending
