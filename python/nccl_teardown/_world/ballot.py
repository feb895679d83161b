"""The protocol by which ranks reach one verdict.

Each voter adds itself to a counter. The one that completes the count writes "destroy"; anyone who
cannot wait for that writes "abort". The first write stands, and every voter follows it. A rank
makes the same few requests however many voters there are.
"""

from __future__ import annotations

from collections.abc import Mapping

from .._base.clock import Deadline
from .._base.stop import Cause
from .membership import WORLD, Membership
from .messages import Action, Message

# These ride on a counter, above the count, so that its last writer learns them without a request.
_COUNT_LIMIT = 1 << 20
_OBJECTING = _HOST = _COUNT_LIMIT
_STILL_READING = 1 << 40


class Ballot:
    """One decision among `voters` ranks. **Every method can block for ever.**"""

    def __init__(self, member: Membership, name: str, voters: int) -> None:
        self._member, self.name, self._voters = member, name, voters
        self.arrivals = f"{name}/arrived"
        self.gate = f"{name}/gate"  # Exists once nobody waits for late ranks any more.
        self.verdict = f"{name}/verdict"
        self._votes, self._readers = f"{name}/votes", f"{name}/read"

    def arrive(self) -> None:
        if self._member.count(self.arrivals, 1) >= self._voters:
            self.open_gate()

    def open_gate(self) -> None:
        self._member.client.put_once(self._member.key(self.gate), "open")

    def vote(self, objections: Mapping[str, Cause]) -> None:
        """Votes to destroy every group but those in `objections`."""
        member = self._member
        for group, cause in objections.items():
            member.write_once(f"{self.name}/against/{group}", member.message(Action.ABORT, cause))
        total = member.count(self._votes, 1 + (_OBJECTING if objections else 0))
        if total % _COUNT_LIMIT == self._voters:
            action = Action.MIXED if total > _OBJECTING else Action.DESTROY
            member.write_once(self.verdict, member.message(action))

    def decide(self, proposal: Message) -> Message:
        """Ends the ballot without waiting. Returns the verdict that stands."""
        verdict = self._member.write_once(self.verdict, proposal)
        self.open_gate()
        is_mine = (verdict.rank, verdict.at) == (proposal.rank, proposal.at)
        if self.name == WORLD and is_mine and not verdict.is_failure:
            self._member.post(Action.LEFT)
        return verdict

    def verdict_on(self, group: str, verdict: Message) -> Message:
        if verdict.action is not Action.MIXED:
            return verdict
        return self._member.read(f"{self.name}/against/{group}") or verdict

    def sign_off(self, *, still_reading: bool, host_until: Deadline | None = None) -> bool:
        """Says that this rank has the verdict. Returns whether it is for this rank to delete the
        keys: one rank is told so, once no rank has a request left that needs them.

        The store's host passes `host_until`, and waits that long for the ranks that have arrived.
        """
        flags = (_STILL_READING if still_reading else 0) + (_HOST if host_until else 0)
        total = self._member.count(self._readers, 1 + flags)

        def all_have_read() -> bool:
            nonlocal total
            total = self._member.count(self._readers)
            return total % _COUNT_LIMIT >= self._member.count(self.arrivals)

        if host_until and total % _COUNT_LIMIT < self._voters:
            host_until.poll(all_have_read)
        return total == self._voters + flags and not still_reading

    def delete(self) -> None:
        for name in (self.arrivals, self._readers, self._votes, self.gate, self.verdict):
            self._member.client.delete(self._member.key(name))
