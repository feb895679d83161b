"""The owner of everything that lasts as long as one default process group."""

from __future__ import annotations

import re
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from .._base import arguments, interpreter, timing
from .._base.background_call import BackgroundCall
from .._base.clock import Deadline, Latch
from .._base.stop import Cause, StopSignal
from .._diagnosis.evidence import ENDING, FINISHED, SAVING, TRAINING
from .._errors import PeerFailedError, TeardownError, describe, underlying
from .._report import DiagnosisKind, Outcome, Reason, Report, Result, log_escalations
from .._torch.registries import Group
from .._torch.target import Target
from .context import Context
from .farewell import Farewell
from .handover import Handover
from .inquiries import Inquiries
from .inquiry import Inquiry
from .messages import Action
from .monitor import as_error
from .peers import Peers
from .request import Request
from .teardown import GroupTeardown
from .witness import View, Witness

_POINT_TO_POINT = re.compile("send|recv|coalesced")
_ESCALATED = Cause(Reason.INTERRUPTED, "another call asked for an abort")


class Owner(Protocol):
    """What a world tells and asks the job layer. None of it blocks."""

    def world_failed(self, world: World) -> None: ...
    def world_explained(self, world: World) -> None: ...
    def is_saving(self) -> bool: ...
    def known_trouble(self) -> dict[str, Any]: ...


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


class World:
    """The Process owns it. Any thread may call, and so may a signal handler.

    It does not keep torch's group alive, and making one starts nothing. Its lock is taken only by
    the threads of its teardowns, where no signal handler can run or raise.
    """

    def __init__(self, context: Context, handover: Handover, group: Group, owner: Owner) -> None:
        self._owner = owner
        self.discarded = ""  # As in Ending, if that leaves the job without a result.
        self._context, self.clock, self._torch = context, context.clock, context.torch
        self.rank: int = group.rank()
        self.size: int = group.size()
        self.stop = StopSignal(context.hurry)  # Fails when the job has.
        # Also fails when a peer aborts the world over an exception, although the job may try again.
        self.usable = self.stop.child()
        self.closed, self.watched_for_stalls = Latch[None](), Latch[None]()
        store = self._torch.store_of(group) if self.size > 1 else None
        self.peers: Peers | None = None
        if store is not None:
            self.peers = Peers(
                context,
                handover,
                store,
                self.stop,
                self.usable,
                self.rank,
                self.size,
                self._place_if_training,
                self.device,
                self._failed,
            )
        self.departure = self.peers.monitor.departure if self.peers else Latch[Cause]()
        self._group = weakref.ref(group, self._group_died)
        self._lock = threading.Lock()
        self._running: list[GroupTeardown] = []
        self._ended = False  # Whether one of our teardowns has taken the whole world.
        self._guarded = False
        self._past = Report(rank=self.rank)
        # The thread that trains, and its device, which no other thread can ask CUDA for.
        self._trainer: tuple[threading.Thread, int | None] | None = None
        self._device_at_end: int | None = None
        view = View(
            self.training_thread,
            self._trainers_device,
            self._targets,
            self._phase,
            self._being_freed,
            owner.known_trouble,
        )
        witness = Witness(context, view, self.rank, self.size)
        self.inquiries = Inquiries(context, witness, self.peers, self.rank, self._explained)
        if self.peers is not None:
            self.peers.monitor.asked = self.inquiries.asked

    def is_of(self, group: Group | None) -> bool:
        return group is not None and self._group() is group

    # Threads and devices.

    def note_training_thread(self) -> None:
        self._trainer = (threading.current_thread(), self._torch.current_device())

    def is_training_thread(self) -> bool:
        return self._trainer is not None and self._trainer[0] is threading.current_thread()

    def training_thread(self) -> threading.Thread:
        return threading.main_thread() if self._trainer is None else self._trainer[0]

    def uses_nccl(self) -> bool:
        return any(target.uses_nccl for target in self._targets())

    def _place_if_training(self) -> interpreter.Place | None:
        return None if self._running else self._context.system.place_of(self.training_thread())

    def _targets(self) -> list[Target]:
        groups = self._torch.groups() if self.is_of(self._torch.world()) else []
        try:
            return [self._torch.target_of(group, "auto") for group in groups]
        except KeyError:  # Another thread is destroying them.
            return []

    def trains_on_another_thread(self) -> bool:
        """One that Python will wait for."""
        thread = None if self._trainer is None or self.is_training_thread() else self._trainer[0]
        return thread is not None and thread.is_alive() and not thread.daemon

    def device(self) -> int | None:
        """The device for work that is done on the calling thread's behalf."""
        if self._trainer is None or self.is_training_thread():
            return self._torch.current_device()
        return self._torch.current_device(self._trainer[1])

    def _trainers_device(self) -> int | None:
        return self.device() if self._device_at_end is None else self._device_at_end

    def _being_freed(self) -> set[str]:
        return {key for teardown in self._running for key in teardown.keys}

    def _phase(self) -> str:
        if any(t.whole_world and not t.has_error for t in self._running) or (
            self._ended and not self._running
        ):
            return FINISHED
        return ENDING if self._running else SAVING if self._owner.is_saving() else TRAINING

    # Teardowns.

    def tear_down(self, request: Request, running_hooks: Callable[[], list[str]] = list) -> Ending:
        """Returns within `timing.worst_destroy`.

        The calling thread changes nothing: it starts a thread, which claims the groups under the
        lock. So wherever a signal interrupts this, each group has one teardown or none.
        """
        began, leaks = self.clock.now(), self._context.leaks.count()
        limit = self.clock.after(
            timing.worst_destroy(request.budget.timeout, request.peer_timeout or 0)
        )
        if request.whole_world:
            self.unregister_freed_groups()
        claim, device = Latch[_Claim](), self.device()
        self._device_at_end = device
        if request.whole_world and request.error is not None:
            self.note_error(request.error)
        call = BackgroundCall(
            self.clock,
            "teardown",
            lambda: self._claim_and_run(request, device, running_hooks, claim),
        )
        limit.wait(claim, call.ended)
        if claim.value is None:
            return Ending(self._untouched(request, call.error, self.clock.now() - began))
        report, failure, discarded = Report(rank=self.rank), None, ""
        for teardown in claim.value.teardowns:
            part = self._wait_for(teardown, limit)
            report.results += [r for r in part.results if r.name in claim.value.names]
            report.notes += part.notes
            report.diagnosis = report.diagnosis or part.diagnosis
            report.phases, failure = part.phases, failure or teardown.aborted_for_peer
            discarded = discarded or teardown.discarded
        order = {name: index for index, name in enumerate(claim.value.names)}
        report.results.sort(key=lambda result: order[result.name])
        # This teardown may have released some of the earlier leaks.
        report.earlier_leaks = min(leaks, self._context.leaks.count())
        report.seconds = self.clock.now() - began
        report.doomed = self._context.leaks.doomed
        self.discarded = self.discarded or discarded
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
        report = Report(results, seconds=seconds, rank=self.rank)
        log_escalations(report)
        return report

    def _asked_for(self, request: Request) -> list[Group]:
        live = self._torch.groups() if self.is_of(self._torch.world()) else []
        return live if request.groups is None else [g for g in request.groups if g in live]

    def _claim_and_run(
        self,
        request: Request,
        device: int | None,
        running_hooks: Callable[[], list[str]],
        claim: Latch[_Claim],
    ) -> None:
        with self._lock:
            others, names, targets = self._divide(request)
            teardown = None
            if targets:
                teardown = GroupTeardown(
                    self._context,
                    request,
                    targets,
                    rank=self.rank,
                    device=device,
                    peers=self.peers,
                    stop=self.usable,
                    running_hooks=running_hooks,
                    inquiries=self.inquiries,
                )
                self._running = [*self._running, teardown]
                self._ended |= request.whole_world
        claim.set(_Claim([*others, teardown] if teardown else others, names))
        del targets
        if teardown is not None:
            teardown.run(self._forget)

    def _divide(self, request: Request) -> tuple[list[GroupTeardown], list[str], list[Any]]:
        """The teardowns that already have some of the groups, all names, and the other groups."""
        others: dict[GroupTeardown, None] = {}
        names, targets = [], []
        for group in self._asked_for(request):
            mode = request.mode_of(group)
            owner = next((t for t in self._running if id(group) in t.modes), None)
            if owner is not None:
                others[owner] = None
                names.append(owner.modes[id(group)][0])
                if arguments.cause_to_abort(mode, request.error):
                    owner.stop.fail(_ESCALATED)
            elif not self._ended:
                targets.append(self._torch.target_of(group, mode))
                names.append(targets[-1].name)
        return list(others), names, targets

    def _forget(self, teardown: GroupTeardown, groups: list[Group]) -> list[object]:
        with self._lock:
            self._past = _merged(self._past, teardown.report(), self.clock.now() - teardown.began)
            self._torch.records.forget(name for name, _ in teardown.modes.values())
            try:
                return self._torch.forget(groups, whole_world=teardown.whole_world)
            finally:
                self._running = [other for other in self._running if other is not teardown]

    def report(self) -> Report:
        """Every teardown of this world so far, whether or not its caller waited for it."""
        running, report = self._running, self._past
        for teardown in running:
            report = _merged(report, teardown.report(), self.clock.now() - teardown.began)
        return report

    def is_being_torn_down(self) -> bool:
        return bool(self._running)

    def is_ending(self) -> bool:
        """Whether a teardown of the whole world is under way."""
        return any(t.whole_world and not t.finished.is_set for t in self._running)

    # Failures.

    def start_monitor(self, silence: float) -> None:
        self._guarded = True
        if self.peers and not self._ended:
            self.peers.monitor.start(silence)

    def listen_for_failures(self) -> None:
        if self.peers and not (self._ended or self._guarded):
            self.peers.monitor.start_late()

    def withdraw(self) -> None:
        """Stops the monitor, and tells the peers that this rank is not guarded any more."""
        self._guarded = False
        if self.peers and self.peers.monitor.is_on:
            self.clock.after(timing.MONITOR_END).wait(self.peers.withdraw())

    def fail_if_waiting_for_departed(self) -> bool:
        """For a rank that is blocked. **This can block for ever,** since it asks the device."""
        if (departed := self.departure.value) is None:
            return False
        if departed.group is None:
            self._torch.try_to_bind(self.device())
            pending = self._torch.pending_work()
            # A send or a receive may be between two ranks that are both still there.
            if not any(
                departed.rank in target.ranks
                and target.name in pending
                and (target.size == 2 or not _POINT_TO_POINT.search(pending[target.name]))
                for target in self._targets()
            ):
                return False
        self.fail(departed.detail, departed.rank)
        return True

    def note_error(self, error: BaseException) -> None:
        notice = self.stop.hurry.notice.value
        by_signal = notice.number.name if notice and isinstance(error, SystemExit) else ""
        self.inquiries.witness.note_error(underlying(error), by_signal)

    def _failed(self) -> None:
        if (cause := self.stop.failure.value) is not None:
            alone = self.peers is None or not self.peers.failure_may_follow()
            self.inquiries.about_failure(cause, alone=alone)
        self._owner.world_failed(self)

    def _explained(self, inquiry: Inquiry | None) -> None:
        answer = None if inquiry is None else inquiry.answer.value
        if answer is not None and self.rank in answer.finding.stuck:
            found = answer.finding.diagnosis
            if found.kind is DiagnosisKind.UNEVEN:  # The rank that this one needs has finished.
                self.departure.set(Cause(Reason.PEER_ABORTED, found.summary, found.culprits[0], ""))
        self._owner.world_explained(self)

    def fail(self, text: str, rank: int | None = None, traceback: str = "") -> None:
        """Says that the job has failed, on this rank by default, unless that is known already."""
        cause = self.inquiries.witness.cause(text, traceback)
        if rank is not None:
            cause = Cause(Reason.ERROR, text, rank)
        if not self.stop.failure.is_set and self.peers and self.peers.failure_may_follow():
            self.peers.monitor.tell_peers(cause)
        if self.peers and not self.stop.failure.is_set:  # The store has not answered.
            self.peers.monitor.learn(self.peers.aborted_over() or cause)
        self.stop.fail(cause)
        self._failed()

    def _farewell(self) -> Farewell | None:
        """None unless the peers can be hearing of a failure."""
        cause, peers = self.stop.failure.value, self.peers
        if cause is None or cause.rank is None or peers is None or not peers.failure_may_follow():
            return None
        return peers.farewell

    def tell_saving(self, saving: bool) -> None:
        """After a failure, says whether this rank has a save in flight. Never blocks."""
        if farewell := self._farewell():
            farewell.tell(saving=saving)

    def say_farewell(self, *, exiting: bool) -> None:
        """Call last after a failure. Waits until every rank has heard of it and has saved."""
        if exiting and (groups := [target.group for target in self._targets()]):
            close = self._torch.close_gloo
            BackgroundCall(self.clock, "close-gloo", lambda: [close(group) for group in groups])
        if farewell := self._farewell():
            farewell.wait(self.stop.hurry)

    def left_peers_blocked(self) -> str:
        """The diagnosis, if this rank has finished while peers wait for it on NCCL for ever."""
        inquiry = self.inquiries.of_end()
        answer = None if inquiry is None else inquiry.answer.value
        if answer is None or not (answer.finding.stuck and self._device_at_end is not None):
            return ""
        found = answer.finding.diagnosis
        return (
            found.summary
            if found.kind is DiagnosisKind.UNEVEN and self.rank not in answer.finding.stuck
            else ""
        )

    def failure_elsewhere(self, *, wait: bool = False) -> PeerFailedError | TeardownError | None:
        """With `wait`, news that may be on its way after the teardown gets a moment."""
        if wait and self.peers:
            self.peers.wait_for_fatal_news()
        cause = self.stop.failure.value
        return None if cause is None or cause.rank == self.rank else as_error(cause)

    # The end.

    def is_needed_after_teardown(self) -> bool:
        """Whether a failure could still be told or heard."""
        return self.peers is not None and self.peers.failure_may_follow()

    def group_unregistered(self) -> None:
        """Call when torch has no default group any more. Never blocks."""
        if not self._ended and self.peers and self.peers.monitor.is_on:
            # After an exception the peers go on waiting, to hear whether it is fatal.
            failing = interpreter.handled_failure() is not None
            self.peers.withdraw() if failing else self.peers.leave_to_torch(Action.ABORT)

    def leave_to_torch(self, *, destroying: bool) -> None:
        """Call when the world is about to end in torch's own destroy, or with the process."""
        if not self._ended and self.peers and self.peers.monitor.is_on:
            action = Action.FOLLOW if destroying else Action.ABORT
            self.clock.after(timing.MONITOR_END).wait(self.peers.leave_to_torch(action))

    def _group_died(self, _: object) -> None:
        # torch's own destroy has ended it, and the store must not outlive it on our account.
        if not (self._ended or self._guarded):
            self.close(wait=False)

    def close(self, *, wait: bool = True) -> None:
        """Lets go of the store. Harmless if repeated."""
        self.closed.set(None)
        if self.peers:
            self.clock.after(timing.MONITOR_END if wait else 0).wait(self.peers.close())


def _merged(past: Report, new: Report, seconds: float) -> Report:
    """A name that comes back replaces its namesake, unless that one has leaked."""
    names = {result.name for result in new.results}
    fresh = set(map(id, new.results))
    kept = [
        result
        for result in past.results
        if id(result) not in fresh and (result.name not in names or not result.released)
    ]
    notes = list(dict.fromkeys([*past.notes, *new.notes]))
    merged = Report([*kept, *new.results], [], seconds, new.phases, notes, past.rank)
    merged.diagnosis = new.diagnosis or past.diagnosis
    return merged
