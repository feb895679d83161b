"""A world's dealings with its other ranks, from its first ballot to its last request."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

from .._base import timing
from .._base.background_call import BackgroundCall
from .._base.clock import Deadline, Latch
from .._base.stop import Cause, StopSignal
from .._context import Context
from .._report import Reason
from .._torch.registries import Group
from .._torch.stores import WorldStore
from .._torch.target import Target
from .agreement import Agreement
from .ballot import Ballot
from .client import StoreClient
from .counts import CountExchange, finished_key
from .finished import FinishedRank
from .handover import Handover
from .membership import EXPECTED, WORLD, GroupMembership, Membership
from .messages import Action
from .monitor import Monitor

_SETTLED_LOOKS = 4
_CHECKPOINT = "checkpoint"  # The number of the latest that a rank has begun, and when it did.
_ABORTED_EARLIER = Cause(Reason.PEER_ABORTED, "it had aborted this group earlier")


class Peers:
    """The part of a World that exists only if it has a store and more than one rank: the store
    client, the membership and the monitor. Any thread may call. Every wait has a deadline."""

    def __init__(
        self,
        context: Context,
        handover: Handover,
        store: WorldStore,
        stop: StopSignal,
        usable: StopSignal,
        rank: int,
        size: int,
        membership: type[Membership] = Membership,
    ) -> None:
        self._clock, self._handover = context.clock, handover
        self._stop, self._usable = stop, usable
        self._client = StoreClient(context.clock, store)
        self.member = membership(context.clock, context.system, self._client, rank, size)
        self.monitor = Monitor(context, self.member, handover, stop, usable)
        self.job_name, self._has_checkpoint_key = store.job_name, False
        self._context, self._finished = context, Latch[FinishedRank]()
        self._counts = Latch[CountExchange]()
        # Some names can come back after their group is destroyed, and then need a new ballot.
        self._rounds: Counter[str] = Counter()
        self._aborted: dict[str, str] = {}  # The ballot, by the key of its group.
        self._left_open = weakref.WeakSet[Group]()
        self._leaving = Latch[BackgroundCall[None]]()
        self._closing = Latch[BackgroundCall[None]]()
        self._news_is_closed = False

    def seat(self) -> dict[str, Any] | None:
        """What a deputy needs to act for this rank, if it can. Never blocks."""
        with contextlib.suppress(ConnectionError):
            if store := self._client.store.to_dict():
                epoch = self.member.epoch
                return store | {"epoch": epoch, "unread": self.member.news.unread if epoch else 0}
        return None

    def drop_connection(self) -> None:
        """For a deputy, which leaves the seat as it is."""
        self._client.close()

    # Ballots.

    def agree(
        self,
        sizes: Mapping[str, int],
        stop: StopSignal,
        *,
        whole_world: bool,
        stock_peer_waits: Callable[[], bool] = lambda: False,
        may_be_quick: bool = False,
        unique: Container[str] = (),
        stages: Mapping[str, str] | None = None,
    ) -> Agreement:
        """The ballots on the groups with these keys and sizes. The world will not see the keys in
        `unique` again at the same stage."""
        member = self.member
        if whole_world:
            ballots = dict.fromkeys(sizes, Ballot(member, WORLD, member.size))
        else:
            self._rounds.update(key for key in sizes if key not in unique)
            names = {
                k: f"group/{k}/{self._rounds[k] or 1}{(stages or {}).get(k, '')}" for k in sizes
            }
            ballots = {key: Ballot(member, names[key], size) for key, size in sizes.items()}
        quick = may_be_quick and whole_world and self.monitor.can_hear_verdict
        quick = quick and self._client.store.can_wait and not self._aborted
        return Agreement(member, ballots, stop, stock_peer_waits, may_vote_on_arrival=quick)

    def note_ends(self, agreement: Agreement, together: Mapping[str, bool]) -> None:
        """Records the subgroups that this rank did not destroy together with its peers."""
        for key, is_together in together.items():
            self.note_whole(key)
            if not is_together:
                self._aborted[key] = agreement.name_of(key)

    def note_whole(self, key: str) -> None:
        """For a group on which the members are in step again."""
        self._aborted.pop(key, None)

    def note_left_open(self, targets: Iterable[Target]) -> None:
        """Records subgroups that this rank destroyed alone. Their Gloo connections stay open for as
        long as the program holds them."""
        self._left_open.update(target.group for target in targets if not target.has_own_store)

    def close_left_open(self) -> None:
        """At the world's end, so that a member that still has one does not wait in its barrier."""
        groups, close = list(self._left_open), self._context.torch.close_gloo
        if groups:
            BackgroundCall(self._clock, "close-gloo", lambda: [close(group) for group in groups])

    def earlier_objections(self, live: Iterable[str]) -> dict[str, Cause]:
        """A peer may still have such a group, and must not try to destroy it with the world."""
        return dict.fromkeys(self._aborted.keys() - set(live), _ABORTED_EARLIER)

    def _forget_settled(self) -> None:
        """A ballot is deleted once every member has torn its group down, and then no peer can still
        have it. A server may abort groups for ever, so each call looks at the latest few. **This
        can block for ever.**"""
        for key, ballot in list(self._aborted.items())[-_SETTLED_LOOKS:]:
            if not self._client.has(self.member.key(f"{ballot}/arrived")):
                self._aborted.pop(key, None)

    def leave_subgroups(self, agreement: Agreement, deadline: Deadline) -> Latch[float]:
        linger = deadline.within(timing.HOST_LINGER)

        def sign_off() -> None:
            # A group's own store can end with the group, before the other members have read it.
            lingers = isinstance(self.member, GroupMembership) and self._client.is_hosted_here()
            agreement.sign_off_subgroups(linger, lingers=lingers)
            self._forget_settled()

        return BackgroundCall(self._clock, "sign-off", sign_off).ended

    def exchange_counts(
        self,
        agreement: Agreement,
        targets: Sequence[Target],
        *,
        whole_world: bool,
        device: int | None,
        is_drained: Latch[float],
        has_succeeded: bool,
    ) -> CountExchange:
        """For a teardown that may wait for work or for its peers."""
        keys = {
            t.key: finished_key(t) if whole_world else agreement.ballot_of[t.key].fewest
            for t in targets
        }
        counts = CountExchange(
            self._context, self.member, keys, device, is_drained, agreement.is_over
        )
        run = functools.partial(counts.run, list(targets), publishes=has_succeeded)
        agreement.adopt([BackgroundCall(self._clock, "counts", run)])
        if whole_world:
            self._counts.set(counts)
        return counts

    # The end of the world.

    def finish(self, targets: Sequence[Target]) -> FinishedRank:
        """For the world's teardown, which must `stop` what this returns."""
        self._finished.set(finished := FinishedRank(self._context, self.member, targets))
        return finished

    def wait_for_late_ranks(
        self,
        agreement: Agreement,
        deadline: Deadline,
        grace: float,
        finished: FinishedRank | None = None,
    ) -> bool:
        """False if it gave up on ranks that are not guarded, which get `grace`."""

        def meanwhile() -> None:
            if silent := self.monitor.silent_peer():
                agreement.stop.fail(silent)
            if finished is not None:
                finished.tick()

        unguarded_after = grace if self.monitor.since_init else None
        return agreement.wait_for_late_ranks(deadline, unguarded_after, meanwhile)

    def closed_gloo(self) -> set[str]:
        """The keys of the idle groups whose connections this rank closed while it waited."""
        return set() if (finished := self._finished.value) is None else set(finished.closed_gloo)

    def leave_world(
        self, agreement: Agreement, deadline: Deadline, *, at_exit: bool
    ) -> Latch[float]:
        """Starts this rank's last requests. The latch says when they are done."""
        linger = deadline.within(timing.HOST_LINGER)
        leaving = BackgroundCall(
            self._clock, "sign-off", lambda: self._sign_off(agreement, linger, at_exit)
        )
        self._hand_over(leaving)
        return leaving.ended

    def prepare_next_init(self) -> None:
        """For a world that torch's own abort has ended. Never blocks."""
        if self._handover.is_on_every_rank:
            self._hand_over(
                BackgroundCall(self._clock, "mark", lambda: self._handover.mark(self.member))
            )

    def _hand_over(self, leaving: BackgroundCall[None]) -> None:
        self._leaving.set(leaving)
        self._handover.expect_mark(leaving.ended)
        with contextlib.suppress(ConnectionError):
            if (server := self._client.store.server_started_by_torch()) is not None:
                self._handover.keep_serving(server)

    def _sign_off(self, agreement: Agreement, linger: Deadline, at_exit: bool) -> None:
        member, ballot = self.member, Ballot(self.member, WORLD, self.member.size)
        quiet = agreement.finish(linger)
        verdict = member.verdict
        if verdict is None and quiet:
            return  # Every request has failed, so the store is gone.
        if verdict is None or verdict.action is not Action.FOLLOW:
            self._handover.mark(member)  # A stock peer would not use the fresh prefix.
        everyone_voted = verdict is not None and verdict.everyone_voted
        if everyone_voted:
            self._news_is_closed = True
            self.monitor.stop()
            if not (member.news.is_over or self.monitor.wait_for_end(self._clock.after(0))):
                member.post(Action.CLOSED)
            quiet &= self.monitor.wait_for_end(linger)
        # A job that is exiting need not tidy the store, and a launcher's does not end with a rank.
        tidies = everyone_voted and not at_exit
        if everyone_voted and at_exit and self._client.is_launchers:
            return
        if tidies:
            with contextlib.suppress(RuntimeError):  # Not every store can delete.
                self.monitor.delete_keys()
                for writer in (self._finished.value, self._counts.value):
                    if writer is not None:
                        writer.delete_keys()
                if self._has_checkpoint_key:
                    self._client.delete(member.key(_CHECKPOINT))
                member.give_up_seat()
        if not at_exit:
            self._handover.delete_leftovers(member)
        host_until = linger if self._client.is_hosted_here() else None
        is_last = ballot.sign_off(
            still_reading=not quiet, host_until=host_until, all_came=everyone_voted
        )
        self._handover.note_keys(member, member.key(ballot.readers))
        if is_last and tidies and ballot.is_read_by_all():
            member.retire_epoch()
            member.news.delete()
            self._client.delete(member.key(EXPECTED))
            ballot.delete()

    def sign_off_limit(self) -> float:
        """How long the world's teardown waits for `leave_world`."""
        return timing.STORE_PATIENCE + (timing.HOST_LINGER if self._client.is_hosted_here() else 0)

    # Failures.

    def failure_may_follow(self) -> bool:
        """False after any other verdict than an abort over an exception, since the peers have
        then left the store."""
        verdict = self.member.verdict
        return not self._client.is_closed and (verdict is None or verdict.is_failure)

    def aborted_over(self) -> Cause | None:
        """The exception over which the world was aborted, on this rank or another."""
        verdict = self.member.verdict
        return verdict.cause if verdict is not None and verdict.is_failure else None

    def wait_for_outcome(self, limit: float) -> None:
        """A peer that has aborted over an exception says so if that was fatal. Otherwise it lets go
        of this world, or takes the store along."""
        cause, member = self._usable.failure.value or self.aborted_over(), self.member
        if cause is None or cause.rank == member.rank or not self.monitor.is_on:
            return
        deadline = self._clock.after(limit)

        def is_over() -> bool:
            seat = self._client.glance(member.key(f"seat/{cause.rank}"))
            is_dead = seat is not None and member.system.is_running(seat) is False
            has_left = is_dead or self._client.has(member.key(f"left/{cause.rank}"))
            return has_left or self._stop.has_failed

        pause = max(timing.crowd(member.size), timing.LONGEST_POLL)
        poll = functools.partial(deadline.poll, is_over, timing.HEARTBEAT, pause)
        self._stop.wait(deadline, BackgroundCall(self._clock, "await-outcome", poll).ended)

    # Checkpoints that every rank takes part in.

    def note_checkpoint(self, number: int) -> None:
        """Says that this rank has begun that one. Never blocks."""
        text, self._has_checkpoint_key = f"{number} {self._clock.wall():.0f}", True
        BackgroundCall(
            self._clock, "checkpoint", lambda: self._client.put(self.member.key(_CHECKPOINT), text)
        )

    def has_begun_checkpoint(self, number: int, within: float) -> bool:
        """Whether some rank has, in the last `within` seconds. Waits STORE_PATIENCE at most."""

        def read() -> bool:
            latest, at = map(
                int, (self._client.glance(self.member.key(_CHECKPOINT)) or b"").split()
            )
            return latest == number and self._clock.wall() - at <= within + 1

        call = BackgroundCall(self._clock, "checkpoint", read)
        return self._clock.after(timing.STORE_PATIENCE).wait(call.ended) and bool(call.value)

    def withdraw(self) -> Latch[float]:
        """Stops the monitor, and tells the peers not to expect this rank's vote."""
        self.monitor.stop()
        self.member.attend(False)
        return BackgroundCall(self._clock, "withdraw", self.member.tell_attendance).ended

    def leave_to_torch(self, action: Action) -> Latch[float]:
        """Says that this rank's world is ending without a teardown of ours, so that no peer waits
        for it. FOLLOW means torch's own destroy, which may need the peers to destroy too."""
        text = f"rank {self.member.rank} has left without a teardown"
        cause = Cause(Reason.PEER_MISSING, text) if action is Action.ABORT else None

        def leave() -> None:
            self.monitor.end_waits(action, cause)
            self.member.tell_attendance()

        self.monitor.stop()
        self.member.attend(False)
        return BackgroundCall(self._clock, "withdraw", leave).ended

    def close(self) -> Latch[float]:
        """Starts to let go of the store, for good. The latch says when that is done."""
        self.monitor.stop()
        if not self._closing.is_set:
            self._closing.set(BackgroundCall(self._clock, "close-store", self._close))
        assert self._closing.value is not None
        return self._closing.value.ended

    def _close(self) -> None:
        member = self.member
        try:
            if self._leaving.value is not None:
                self._clock.after(timing.MARK_LIMIT).wait(self._leaving.value.ended)
            if self._news_is_closed or self._stop.failure.is_set:
                return  # Every monitor has had its last news.
            member.attend(False)
            member.tell_attendance()
            if member.epoch is not None and self._client.is_hosted_here():
                member.post(Action.CLOSED)  # Or the peers' monitors would log a lost connection.
        finally:
            self._client.close()
