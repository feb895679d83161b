"""Takes one teardown through its ballots, with every store request under a deadline."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from .._base import timing
from .._base.background_call import BackgroundCall
from .._base.clock import Deadline, Latch
from .._base.stop import Cause, StopSignal
from .._errors import describe
from .._report import Reason
from .ballot import Ballot
from .membership import EXPECTED, WORLD, WORLD_VERDICT, Membership
from .messages import Action, Message

T = TypeVar("T")
Verdicts = dict[str, Message]

_MISSING = Cause(Reason.PEER_MISSING, "not every rank arrived and finished its work in time")
_STOPPED_WAITING = (Reason.PEER_MISSING, Reason.STORE_LOST, Reason.INTERRUPTED)
_SILENT = Cause(Reason.STORE_LOST, "the store does not answer")


class Agreement:
    """For the one thread that runs the teardown. No method blocks past the deadline it is given.

    `ballot_of` gives each group's ballot, by the group's key. The world is one ballot for all its
    groups; otherwise each group has its own, since ranks may name different groups. The
    peers take this rank for late until it calls `arrive` or `vote_on_arrival`.
    """

    def __init__(
        self,
        member: Membership,
        ballot_of: Mapping[str, Ballot],
        stop: StopSignal,
        stock_peer_waits: Callable[[], bool] = lambda: False,
        *,
        may_vote_on_arrival: bool = False,
    ) -> None:
        self._member, self._clock, self.ballot_of = member, member.clock, ballot_of
        self._ballots = list(dict.fromkeys(ballot_of.values()))
        self._whole_world = self._ballots[0].name == WORLD
        self._stock_peer_waits = stock_peer_waits
        # Also stopped by a store error, and by a peer that has aborted the whole world.
        self.stop = stop.child()
        self.verdicts = Latch[Verdicts]()
        # Set if a peer has aborted for a reason of its own. After one that has only stopped
        # waiting, this rank's work may still finish.
        self.peer_has_aborted = Latch[Cause]()
        self._began = self._clock.after(0)
        self.is_over = Latch[None]()
        self._listening = self._keeping_in_touch = self._voted = False
        self._calls: list[BackgroundCall[Any]] = []
        self._arriving: BackgroundCall[None] | None = None
        self.may_vote_on_arrival = may_vote_on_arrival

    def arrive(self) -> Latch[float]:
        """Harmless if repeated. The latch says when the request is done."""
        self._arriving = self._arriving or self._start("arrive", self._arrive)
        return self._arriving.ended

    def vote_on_arrival(self, deadline: Deadline) -> Verdicts | None:
        """For a rank whose work is done and whose monitor is listening. If no rank is late, one
        request brings the verdict. Otherwise the vote is taken back, and this rank has just
        arrived."""
        member, ballot, self._voted = self._member, self._ballots[0], True
        epoch = member.epoch
        self._hear_verdict()
        vote = self._arriving = self._start("vote", lambda: ballot.arrive(voting=True))
        if self.stop.wait(deadline, vote.ended, self.verdicts):
            patience = deadline.within(max(timing.LATE, 5 * timing.crowd(member.size)))
            self.stop.wait(patience, self.verdicts, member.news.verdict_is_mixed)

        def take_back() -> None:
            self._clock.never().wait(vote.ended)
            if vote.error is None:
                ballot.take_vote_back() if member.join() == epoch else ballot.arrive()
                self._voted = False

        if not self.verdicts.is_set:
            self._arriving = self._start("arrive", take_back)
        return self.verdicts.value

    def _hear_verdict(self) -> None:
        self._member.news.on_verdict = lambda verdict: self._collect(lambda _: verdict)

    def _start(self, name: str, function: Callable[[], T]) -> BackgroundCall[T]:
        def attempt() -> T:
            try:
                return function()
            except Exception as error:
                self.stop.fail(Cause(Reason.STORE_LOST, describe(error)))
                raise

        call = BackgroundCall(self._clock, name, attempt)
        if call.error is not None:
            self.stop.fail(Cause(Reason.STORE_LOST, describe(call.error)))
        self._calls = [*(c for c in self._calls if not c.ended.is_set), call]
        return call

    # These run in background calls.

    def _arrive(self) -> None:
        self._member.attend(True)
        self._member.join()
        self._hear_verdict() if self._whole_world else self._look_at_world()
        for ballot in self._ballots:
            ballot.arrive()

    def _look_at_world(self) -> None:
        """A peer that has aborted the world will come to no subgroup's ballot."""
        ended = self._member.read(WORLD_VERDICT)
        if ended is not None and ended.action is Action.ABORT:
            self._note_abort(ended)
            self.stop.fail(ended.cause)

    def _note_abort(self, verdict: Message) -> None:
        if verdict.action is Action.ABORT and verdict.reason not in _STOPPED_WAITING:
            self.peer_has_aborted.set(verdict.cause)

    def _keep_in_touch(self) -> None:
        """While this rank waits, has the monitors tell dead peers from late ones."""
        renewal, looked = self._began.shifted(timing.LATE), False
        while not self.stop.wait(renewal.within(timing.WORLD_LOOK), self.is_over, self.verdicts):
            if self.stop.cause:
                return
            if renewal.passed():
                self._member.ask_for_life()
                renewal = max(self._member.news.renewal(), self._clock.after(timing.WORLD_LOOK))
            # For the world one look is enough: it leaves a connection open for forcing the verdict.
            if not (self._whole_world and looked):
                self._look_at_world()
                looked = True
            for ballot in () if self._listening or self._whole_world else self._ballots:
                if (verdict := self._member.read(ballot.verdict)) is not None:
                    self._note_abort(verdict)

    def _await(self, names: list[str]) -> None:
        self._member.client.wait([self._member.key(name) for name in names])

    def _collect(self, verdict_of: Callable[[Ballot], Message]) -> None:
        verdicts = {ballot: verdict_of(ballot) for ballot in self._ballots}
        if self._whole_world:
            self._member.note_verdict(verdicts[self._ballots[0]])
        for verdict in verdicts.values():
            self._note_abort(verdict)
        self.verdicts.set({k: b.verdict_on(k, verdicts[b]) for k, b in self.ballot_of.items()})

    def _listen(self) -> None:
        self._await([ballot.verdict for ballot in self._ballots])
        self._collect(lambda ballot: self._member.get(ballot.verdict))

    def _vote(self, objections: Mapping[str, Cause]) -> None:
        if self._whole_world:
            self._ballots[0].vote(objections)
            return
        for key, ballot in self.ballot_of.items():
            if key in objections:
                ballot.decide(self._abort(objections[key]))
            else:
                ballot.vote({})

    def _open_gates(self) -> None:
        for ballot in self._ballots:
            ballot.open_gate()

    def _only_unguarded_are_missing(self) -> bool:
        expected = self._member.count(EXPECTED)
        if expected >= self._member.size:
            return False
        return not self._whole_world or self._ballots[0].arrivals() >= expected

    # These run on the teardown's thread.

    def _abort(self, cause: Cause) -> Message:
        return self._member.message(Action.ABORT, cause)

    def _wait_for_peers(
        self, latch: Latch[Any], deadline: Deadline, give_up: Callable[[], bool]
    ) -> bool:
        """Returns whether `give_up()`, which is asked now and then, ended the wait."""
        while not self.stop.wait(deadline.within(timing.PEER_LOOK), latch, self.verdicts):
            if self.stop.cause or deadline.passed():
                break
            self.keep_in_touch()
            if give_up():
                return True
        return False

    def keep_in_touch(self) -> None:
        """For a rank that is about to wait for long. Harmless if repeated."""
        if not self._keeping_in_touch:
            self._keeping_in_touch = True
            self._start("ask-for-life", self._keep_in_touch)

    def _sees_stock_peer(self, patience: float) -> bool:
        return self._began.shifted(patience).passed() and self._stock_peer_waits()

    def wait_for_late_ranks(
        self,
        deadline: Deadline,
        unguarded_after: float | None,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> bool:
        """False if it gave up on ranks that will never vote, because they are not guarded.

        Ranks are known to be unguarded only if the guarded ones took their seats at init. Then
        they are given `unguarded_after` seconds. `meanwhile()` is called now and then.
        """

        next_count = self._clock.after(0)

        def only_unguarded() -> bool:
            nonlocal next_count
            meanwhile()
            due = unguarded_after is not None and self._began.shifted(unguarded_after).passed()
            if not (due or self._sees_stock_peer(timing.STOCK_PATIENCE)):
                return False
            if not next_count.passed():  # Every waiting rank counts, so many must do it seldom.
                return False
            next_count = self._clock.after(5 * timing.crowd(self._member.size))
            count = self._start("count-peers", self._only_unguarded_are_missing)
            return self.stop.wait(deadline, count.ended) and bool(count.value)

        if not self.stop.wait(deadline, self.arrive()) or self.stop.cause or self.verdicts.is_set:
            return True
        gate = self._start("wait-peers", lambda: self._await([b.gate for b in self._ballots]))
        if self._wait_for_peers(gate.ended, deadline, only_unguarded):
            return False
        if not (gate.ended.is_set or self.stop.cause or self.verdicts.is_set):
            self._start("open-gate", self._open_gates)
        return True

    def listen(self, *, in_touch: bool = True) -> None:
        """Starts to wait for `verdicts`, which a peer can force before this rank has voted."""
        if not self._listening:
            self._listening = True
            self._start("wait-verdict", self._listen)
        if in_touch:
            self.keep_in_touch()

    def cast(self, objections: Mapping[str, Cause], deadline: Deadline) -> None:
        """Votes and starts to listen, unless it is too late for that."""
        # In turn, so that a healthy teardown needs one connection.
        if self.stop.wait(deadline, self.arrive()) and not (
            self.stop.cause or self.verdicts.is_set
        ):
            self._voted = True
            self.stop.wait(deadline, self._start("vote", lambda: self._vote(objections)).ended)
            self.listen(in_touch=False)

    def settle(self, objections: Mapping[str, Cause], deadline: Deadline, slack: float) -> Verdicts:
        """Votes, and waits for the verdicts. Forcing them can take `slack` seconds more."""
        objects_to_all = all(key in objections for key in self.ballot_of)
        if objects_to_all and not (self.stop.cause or self.verdicts.is_set):
            own = {key: objections[key] for key in self.ballot_of}
            self.announce(own)
            return {key: self._abort(cause) for key, cause in own.items()}

        # Following a stock peer commits everyone, so any third rank gets time to object first.
        patience = deadline.remaining() / 2
        if self._member.size == 2:
            patience = min(patience, timing.STOCK_PATIENCE)
        self.cast(objections, deadline)
        self._wait_for_peers(self.verdicts, deadline, lambda: self._sees_stock_peer(patience))
        return self.verdicts.value or self._force(objections, slack)

    def settle_alone(self, objections: Mapping[str, Cause], patience: Deadline) -> Verdicts:
        """Votes for the sake of any member that is waiting, and itself waits for none. Returns
        the verdicts to abort that the store has already, if it answers in time."""

        def vote() -> Verdicts:
            self._clock.never().wait(self.arrive())
            self._vote(objections)
            found = {key: self._member.read(b.verdict) for key, b in self.ballot_of.items()}
            return {key: v for key, v in found.items() if v and v.action is Action.ABORT}

        call = self._start("vote", vote)
        return (call.value or {}) if self.stop.wait(patience, call.ended) else {}

    def _force(self, objections: Mapping[str, Cause], slack: float) -> Verdicts:
        cause = self.stop.cause or _MISSING
        proposal = self._abort(cause)
        # A stock peer that hosts the store takes it along.
        healthy = not objections and cause.reason in (Reason.PEER_MISSING, Reason.STORE_LOST)
        if healthy and cause.rank is None and self._stock_peer_waits():
            proposal = self._member.message(Action.FOLLOW)
        forced = self._start("decide", lambda: self._collect(lambda b: b.decide(proposal)))
        if self._clock.after(slack).wait(self.verdicts, forced.ended) and self.verdicts.value:
            return self.verdicts.value
        # The peers may have agreed on something else, and only a lost store excuses that.
        # A failure of the job settles the world's ballot, but not a subgroup's.
        settles = cause.reason is Reason.STORE_LOST or (
            self._whole_world and cause.reason is not Reason.INTERRUPTED
        )
        unsure = cause is _MISSING or (self._voted and not settles)
        if unsure and proposal.action is Action.ABORT:
            proposal = self._abort(_SILENT)
        return dict.fromkeys(self.ballot_of, proposal)

    def announce(self, objections: Mapping[str, Cause]) -> Latch[float]:
        """Starts to post that this rank aborts everything. The latch says when that is done."""
        # An exception says most about the job, so it is written last and speaks for the world.
        ordered = sorted(objections.items(), key=lambda item: item[1].reason is Reason.ERROR)
        cause_of = {self.ballot_of[key]: cause for key, cause in ordered}

        def decide(ballot: Ballot) -> Message:
            verdict = ballot.decide(self._abort(cause_of[ballot]))
            if self._whole_world and verdict.is_failure and verdict.rank == self._member.rank:
                self._member.post(Action.ABORTED, verdict.cause)
            return verdict

        return self._start("announce", lambda: self._collect(decide)).ended

    def name_of(self, key: str) -> str:
        """The same on every member, and never used again."""
        return self.ballot_of[key].name

    def adopt(self, calls: Iterable[BackgroundCall[Any]]) -> None:
        """Makes `finish` wait for these requests too."""
        self._calls = [*self._calls, *calls]

    def finish(self, deadline: Deadline) -> bool:
        """Waits for this rank's requests. Returns whether all have ended. Any thread may call."""
        self.is_over.set(None)
        if self._whole_world and self._member.epoch is not None:
            self._member.news.on_verdict = lambda verdict: None
        return all(deadline.wait(call.ended) for call in self._calls)

    def sign_off_subgroups(self, deadline: Deadline, *, lingers: bool) -> None:
        """The last member to do so deletes a ballot's keys. **This can block for ever.**"""
        if self.finish(deadline):
            for ballot in self._ballots:
                if ballot.sign_off(still_reading=False, host_until=deadline if lingers else None):
                    ballot.delete()
