"""Takes one teardown through its ballots, with every store call under a deadline."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._calls import Call
from .._errors import describe
from .._policy import Cause, Deadline
from .._report import Reason
from .ballot import Ballot
from .messages import Action, Message
from .session import WORLD, WORLD_VERDICT, Session

# How long a peer must be missing before we look for it in torch's own destroy.
_STOCK_PATIENCE = 2.0
# How long the store's host stays for the ranks that have yet to read the verdict.
_LINGER = 2.0
_MISSING = Cause(Reason.PEER_MISSING, "not every rank arrived and finished its work in time")
_SILENT = Cause(Reason.STORE_LOST, "the store does not answer")

Verdicts = dict[str, Message]


class Agreement:
    """For the one thread that runs the teardown. No method blocks past the deadline it is given.

    `groups` maps the key of each group to its size. The world is one ballot for all its groups;
    otherwise each group has its own, since ranks may name different groups.
    """

    def __init__(
        self,
        session: Session,
        groups: Mapping[str, int],
        *,
        whole_world: bool,
        interruption: Callable[[], Cause | None],
        stock_peer_waits: Callable[[], bool],
    ) -> None:
        self._session = session
        self._interruption = interruption
        self._stock_peer_waits = stock_peer_waits
        self._world = Ballot(session, WORLD, session.size) if whole_world else None
        self._ballot_of: dict[str, Ballot] = {}
        for key, size in groups.items():
            session.ballots[key] += 1  # A name can come back after its group is destroyed.
            name = f"group/{key}/{session.ballots[key]}"
            self._ballot_of[key] = self._world or Ballot(session, name, size)
        self._ballots = list(dict.fromkeys(self._ballot_of.values()))
        self._began = time.monotonic()
        self._next_look = 0.0
        self._listener: Call[Verdicts] | None = None
        self._early: Message | None = None  # A reason to stop waiting, found along the way.
        self._arrival = self._world_look = Call(self._arrive)
        self._next_world_look = self._began + 1
        self._calls: list[Call[Any]] = [self._arrival]

    # These run inside calls.

    def _arrive(self) -> None:
        self._session.join()
        if not self._world:
            self._look_at_world()
        for ballot in self._ballots:
            ballot.arrive()

    def _look_at_world(self) -> None:
        """A peer that has aborted the world will come to no subgroup's ballot."""
        ended = self._session.read(WORLD_VERDICT)
        if ended is not None and ended.action is Action.ABORT:
            self._early = ended

    def _await(self, names: Sequence[str]) -> None:
        self._session.client.wait([self._session.key(name) for name in names])

    def _collect(self, verdict_of: Callable[[Ballot], Message | None]) -> Verdicts:
        verdicts = {ballot: verdict_of(ballot) or self._abort(_SILENT) for ballot in self._ballots}
        if self._world:
            self._session.verdict = verdicts[self._world]
        return {key: b.verdict_on(key, verdicts[b]) for key, b in self._ballot_of.items()}

    def _listen(self) -> Verdicts:
        self._await([ballot.verdict for ballot in self._ballots])
        return self._collect(lambda ballot: self._session.read(ballot.verdict))

    def _vote(self, objections: Mapping[str, Cause]) -> None:
        if self._world:
            alone = Cause(Reason.PEER_ABORTED, "it had aborted this group earlier")
            earlier = self._session.aborted - self._ballot_of.keys()  # A name can come back.
            self._world.vote(dict.fromkeys(earlier, alone) | dict(objections))
            return
        for key, ballot in self._ballot_of.items():
            if key in objections:
                ballot.decide(self._abort(objections[key]))
            else:
                ballot.vote({})

    def _open_gates(self) -> None:
        for ballot in self._ballots:
            ballot.open_gate()

    def _only_unguarded_are_missing(self) -> bool:
        joined = self._session.count("joined")
        if joined >= self._session.size:
            return False
        return not self._world or self._session.count(self._world.arrivals) >= joined

    # These run on the teardown's thread.

    def _abort(self, cause: Cause) -> Message:
        return Message.abort(self._session.rank, cause)

    def _start(self, function: Callable[[], Any]) -> Call[Any]:
        self._calls.append(Call(function))
        return self._calls[-1]

    def _broken(self) -> BaseException | None:
        return next((call.error for call in self._calls if call.done() and call.error), None)

    def _must_stop(self) -> bool:
        # For the world one look is enough: it leaves a connection open for forcing the verdict.
        if time.monotonic() >= self._next_world_look and self._world_look.done():
            self._next_world_look = math.inf if self._world else time.monotonic() + 1
            self._world_look = Call(self._look_at_world)
        if self._early is None and self._session.failure is not None:
            self._early = self._session.failure
        if self._early is None and (cause := self._interruption()):
            self._early = self._abort(cause)
        return self._early is not None or self._broken() is not None

    def _sees_stock_peer(self, patience: float) -> bool:
        now = time.monotonic()
        if now < max(self._began + patience, self._next_look):
            return False
        self._next_look = now + 0.25
        return self._stock_peer_waits()

    def gather(self, deadline: Deadline, grace: float) -> bool:
        """Waits for late ranks. False if it waited out `grace` for ranks that will never vote."""
        session = self._session
        self._arrival.wait(deadline, self._must_stop)
        gate = self._start(lambda: self._await([ballot.gate for ballot in self._ballots]))
        session.waiting += 1
        try:
            while not gate.wait(deadline.within(0.5), self._must_stop):
                if self._must_stop():
                    return True
                if deadline.passed():
                    self._start(self._open_gates)
                    return True
                stock = self._sees_stock_peer(_STOCK_PATIENCE)
                if stock or (session.enrols and time.monotonic() >= self._began + grace):
                    check = self._start(self._only_unguarded_are_missing)
                    if check.wait(deadline, self._must_stop) and check.value:
                        return False
                    if check.succeeded():
                        self._calls.remove(check)
            return True
        finally:
            session.waiting -= 1

    def is_over(self) -> bool:
        """Whether waiting for local work has lost its point. Never blocks."""
        if self._listener is None and time.monotonic() > self._began + 0.05:
            self._listener = self._start(self._listen)
        return self._must_stop() or (self._listener is not None and self._listener.done())

    def _heard(self) -> Verdicts | None:
        return self._listener.value if self._listener else None

    def cast(self, objections: Mapping[str, Cause], until: Deadline) -> Call[Verdicts] | None:
        """Votes. Returns the call that waits for the verdicts, or None if it is too late."""
        # In turn, so that a healthy teardown needs one connection.
        if not self._arrival.wait(until, self._must_stop) or self._must_stop():
            return None
        self._start(lambda: self._vote(objections)).wait(until, self._must_stop)
        self._listener = self._listener or self._start(self._listen)
        return self._listener

    def settle(self, objections: Mapping[str, Cause], until: Deadline, slack: float) -> Verdicts:
        """Votes, and waits `until` for the verdicts. Forcing them can take `slack` seconds more."""
        if len(objections) == len(self._ballot_of) and not self.is_over():
            self.announce(objections)
            return {key: self._abort(cause) for key, cause in objections.items()}

        # Following a stock peer commits everyone, so any third rank gets time to object first.
        patience = until.remaining() / 2
        if self._session.size == 2:
            patience = min(patience, _STOCK_PATIENCE)
        if listener := self.cast(objections, until):
            listener.wait(until, lambda: self._must_stop() or self._sees_stock_peer(patience))
        if heard := self._heard():
            return heard

        error = self._broken()
        cause = Cause(Reason.STORE_LOST, describe(error)) if error else _MISSING
        proposal = self._early or self._abort(cause)
        if self._early is None and not objections and self._stock_peer_waits():
            proposal = Message(Action.FOLLOW, self._session.rank)
        forced = self._start(lambda: self._collect(lambda ballot: ballot.decide(proposal)))
        forced.wait(Deadline.after(slack), self._heard)
        if verdicts := forced.value or self._heard():
            return verdicts
        if proposal.reason is Reason.PEER_MISSING:
            proposal = self._abort(_SILENT)
        return dict.fromkeys(self._ballot_of, proposal)

    def announce(self, objections: Mapping[str, Cause]) -> Call[Verdicts]:
        """Starts to post that this rank aborts everything, and waits for nobody."""
        # The cause that says most about the job speaks for the world.
        causes = sorted(objections.values(), key=lambda cause: cause.reason is not Reason.ERROR)
        cause_of = {self._ballot_of[key]: cause for key, cause in objections.items()}
        if self._world:
            cause_of[self._world] = causes[0]
        return self._start(
            lambda: self._collect(lambda ballot: ballot.decide(self._abort(cause_of[ballot])))
        )

    def leave(self, deadline: Deadline) -> Call[None]:
        """Starts this rank's last requests. The call ends when the store is no longer needed."""
        calls = list(self._calls)

        def sign_off() -> None:
            linger = deadline.within(_LINGER)
            for call in calls:
                call.wait(linger)
            if self._world and self._broken() is None:
                verdict = self._session.verdict
                if verdict is None or verdict.action is not Action.FOLLOW:
                    self._session.mark_used()  # A stock peer would not use the fresh prefix.
                self._session.sign_off(WORLD, self._world.arrivals, linger)

        return Call(sign_off)
