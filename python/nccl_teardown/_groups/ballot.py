"""The protocol by which ranks reach one verdict.

Each voter adds itself to a counter. The one that completes the count writes "destroy"; anyone who
cannot wait for that writes "abort". The first write stands, and every voter follows it. A rank
makes the same few requests however many voters there are.
"""

from __future__ import annotations

from collections.abc import Mapping

from .._policy import Cause
from .messages import Action, Message
from .session import Session

# A vote with objections adds this as well, so the last voter knows of them without a request.
_OBJECTING = 1 << 32


class Ballot:
    """One decision among `voters` ranks. **Every method can block for ever.**"""

    def __init__(self, session: Session, name: str, voters: int) -> None:
        self._session, self._voters = session, voters
        self.arrivals = f"{name}/arrived"
        self.gate = f"{name}/gate"  # Exists once nobody waits for late ranks any more.
        self.verdict = f"{name}/verdict"
        self._name = name

    def arrive(self) -> None:
        if self._session.count(self.arrivals, 1) >= self._voters:
            self.open_gate()

    def open_gate(self) -> None:
        self._session.client.put_once(self._session.key(self.gate), "open")

    def vote(self, objections: Mapping[str, Cause]) -> None:
        """Votes to destroy every group but those in `objections`."""
        session = self._session
        for group, cause in objections.items():
            session.write_once(f"{self._name}/against/{group}", Message.abort(session.rank, cause))
        total = session.count(f"{self._name}/votes", 1 + (_OBJECTING if objections else 0))
        if total % _OBJECTING == self._voters:
            action = Action.MIXED if total > _OBJECTING else Action.DESTROY
            session.write_once(self.verdict, Message(action, session.rank))

    def decide(self, proposal: Message) -> Message:
        """Ends the ballot without waiting. Returns the verdict that stands."""
        verdict = self._session.write_once(self.verdict, proposal)
        self.open_gate()
        return verdict

    def verdict_on(self, group: str, verdict: Message) -> Message:
        if verdict.action is not Action.MIXED:
            return verdict
        return self._session.read(f"{self._name}/against/{group}") or verdict
