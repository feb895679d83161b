"""The owner of everything that lasts as long as one default process group."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from .._base import interpreter, timing
from .._base.background_call import BackgroundCall
from .._base.clock import Latch
from .._base.stop import Cause, StopSignal
from .._context import Context
from .._errors import PeerFailedError, TeardownError
from .._report import DiagnosisKind, Reason
from .._store.handover import Handover
from .._store.messages import Action
from .._store.monitor import as_error
from .._store.peers import Peers
from .._torch.registries import Group
from .progress import awaits_peer
from .rank import LocalRank

if TYPE_CHECKING:
    from .._diagnosis.analysis import Finding
    from .evidence import EvidenceTaker
    from .inquiries import Inquiries


class World:
    """`Worlds` owns it. Any thread may call, and so may a signal handler.

    It does not keep torch's group alive, and making one starts nothing.
    """

    def __init__(self, context: Context, handover: Handover, group: Group) -> None:
        self._context, self.clock = context, context.clock
        self.local = LocalRank(context, group, group.rank(), group.size())
        self.rank, self.size, self.teardowns = (
            self.local.rank,
            self.local.size,
            self.local.teardowns,
        )
        self.discarded = ""  # What work a teardown lost, if that leaves the job without a result.
        self.stop = StopSignal(context.hurry)  # Fails when the job has.
        # Also fails when a peer aborts the world over an exception, although the job may try again.
        self.usable = self.stop.child()
        self.closed, self.checkpoints = Latch[None](), 0
        self.peers: Peers | None = None
        if self.size > 1 and (store := context.torch.store_of(group)) is not None:
            self.peers = Peers(
                context, handover, store, self.stop, self.usable, self.rank, self.size
            )
        self.departure = self.peers.monitor.departure if self.peers else Latch[Cause]()
        self._inquiries: Latch[Inquiries] = Latch()
        self._group, self._guarded = weakref.ref(group, self._group_died), False

    # The diagnosis, which is loaded only when somebody needs it.

    @property
    def has_diagnosis_loaded(self) -> bool:
        return self._inquiries.is_set

    @property
    def inquiries(self) -> Inquiries:
        if not self._inquiries.is_set:
            from .evidence import EvidenceTaker
            from .inquiries import Inquiries

            evidence = EvidenceTaker(self._context, self.local, self.stop)
            self._inquiries.set(Inquiries(self._context, evidence, self.peers, self.rank))
        assert self._inquiries.value is not None
        return self._inquiries.value

    @property
    def evidence(self) -> EvidenceTaker:
        return self.inquiries.evidence

    # The monitor.

    @property
    def is_monitored(self) -> bool:
        return self.peers is not None and self.peers.monitor.is_on

    def start_monitor(self, silence: float) -> None:
        self._guarded = True
        if self.peers and not self.teardowns.have_ended_world:
            self.peers.monitor.start(silence)

    def listen_for_failures(self) -> None:
        if self.peers and not (self.teardowns.have_ended_world or self._guarded):
            self.peers.monitor.start_late()

    def withdraw(self) -> None:
        """Stops the monitor, and tells the peers that this rank is not guarded any more."""
        self._guarded = False
        if self.peers and self.is_monitored:
            self.clock.after(timing.MONITOR_END).wait(self.peers.withdraw())

    def follow_news(self) -> None:
        """Joins the search for the cause of a failure, and any that a peer has begun. Harmless if
        repeated, and never blocks."""
        if (cause := self.stop.failure.value) is not None:
            self.inquiries.about_failure(cause, alone=not self.failure_may_follow())
        with contextlib.suppress(IndexError):
            while self.peers:
                self.inquiries.asked(self.peers.monitor.questions.pop(0))
        found = self._finding_of_end()
        if found and self.rank in found.stuck and found.diagnosis.kind is DiagnosisKind.UNEVEN:
            summary, finished = found.diagnosis.summary, found.diagnosis.culprits[0]
            self.departure.set(Cause(Reason.PEER_ABORTED, summary, finished, ""))

    def _finding_of_end(self) -> Finding | None:
        answer = inquiry.answer.value if (inquiry := self.inquiries.of_end()) else None
        return None if answer is None else answer.finding

    # Peers that have finished.

    def has_waiting_peer(self) -> bool:
        """Whether one is waiting for its late peers, or has been of late."""
        peers = self.peers
        return bool(peers and peers.member.verdict is None and peers.monitor.someone_is_waiting())

    def let_finished_peers_go(self) -> None:
        """Ends their wait, as under plain torch they would have gone already. Never blocks."""
        if (peers := self.peers) is not None:
            cause = Cause(
                Reason.PEER_MISSING, "every rank that has not finished is waiting for a peer"
            )
            BackgroundCall(
                self.clock, "decide", lambda: peers.monitor.end_waits(Action.ABORT, cause)
            )

    def needs_departed_peer(self) -> bool:
        """Whether this rank has work that a peer which is gone or has finished must join. Takes
        DRAIN_LOOK at most."""
        if (departed := self.departure.value) is None:
            return False
        targets, device = self.local.targets(), self.local.device()
        return departed.group is not None or awaits_peer(
            self._context, targets, device, departed.rank
        )

    def left_peers_blocked(self) -> str:
        """The diagnosis, if this rank has finished while peers wait for it on NCCL for ever."""
        found = self._finding_of_end()
        if not (found and found.stuck and self.local.device_at_end is not None):
            return ""
        is_awaited = found.diagnosis.kind is DiagnosisKind.UNEVEN and self.rank not in found.stuck
        return found.diagnosis.summary if is_awaited else ""

    # Failures.

    def fail(self, cause: Cause) -> None:
        """Says that the job has failed, unless that is known already. Takes POST_LIMIT at most."""
        if not self.stop.failure.is_set and self.peers and self.failure_may_follow():
            self.peers.monitor.tell_peers(cause)
        if self.peers and not self.stop.failure.is_set:  # The store has not answered.
            earlier = self.peers.aborted_over()
            is_later_error = earlier is None or (earlier.is_provisional and cause.origin)
            self.peers.monitor.learn(cause if is_later_error else earlier or cause)
        self.stop.fail(cause)
        self.follow_news()
        self.inquiries.about_own_end(cause, alone=not self.failure_may_follow())

    def failure_may_follow(self) -> bool:
        """Whether a failure could still be told or heard."""
        return self.peers is not None and self.peers.failure_may_follow()

    def failure_elsewhere(self) -> PeerFailedError | TeardownError | None:
        cause = self.stop.failure.value
        return None if cause is None or cause.rank == self.rank else as_error(cause)

    def wait_for_outcome(self, limit: float) -> None:
        """If a peer has aborted the world over an exception, waits to hear if that is fatal."""
        if self.peers and self.failure_may_follow():
            self.peers.wait_for_outcome(limit)

    # The end.

    def close_gloo(self) -> None:
        """Fails the peers' operations that need this rank, as its exit would. Never blocks."""
        groups, close = (
            [target.group for target in self.local.targets()],
            self._context.torch.close_gloo,
        )
        if groups:
            BackgroundCall(self.clock, "close-gloo", lambda: [close(group) for group in groups])

    def group_unregistered(self) -> None:
        """Call when torch has no default group any more. Never blocks."""
        if not self.teardowns.have_ended_world and self.peers and self.is_monitored:
            # After an exception the peers go on waiting, to hear whether it is fatal.
            failing = interpreter.handled_failure() is not None
            self.peers.prepare_next_init()
            self.peers.withdraw() if failing else self.peers.leave_to_torch(Action.ABORT)

    def leave_to_torch(self, *, destroying: bool) -> None:
        """Call when the world is about to end in torch's own destroy, or with the process."""
        if not self.teardowns.have_ended_world and self.peers and self.is_monitored:
            action = Action.FOLLOW if destroying else Action.ABORT
            self.clock.after(timing.MONITOR_END).wait(self.peers.leave_to_torch(action))

    def _group_died(self, _: object, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # torch's own destroy has ended it, and the store must not outlive it on our account.
        if not (self.teardowns.have_ended_world or self._guarded or is_finalizing()):
            self.close(wait=False)

    def close(self, *, wait: bool = True) -> None:
        """Lets go of the store. Harmless if repeated."""
        self.closed.set(None)
        if self.peers:
            closing = self.peers.close()
            self._context.changed.ring()
            self.clock.after(timing.MONITOR_END if wait else 0).wait(closing)
