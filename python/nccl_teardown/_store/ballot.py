"""The protocol by which ranks reach one verdict.

Each voter adds itself to a counter. The one that completes the count writes "destroy"; anyone who
cannot wait for that writes "abort". The first write stands, and every voter follows it. A rank
makes the same few requests however many voters there are. The world's verdict also goes into the
news, which the monitors are waiting for already.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from .._base.background_call import BackgroundCall
from .._base.clock import Deadline
from .._base.stop import Cause
from .membership import WORLD, Membership
from .messages import Action, Message

# These ride on a counter, above the count, so that its last writer learns them without a request.
_COUNT_LIMIT = 1 << 20
_VOTE = _HOST = _COUNT_LIMIT
_OBJECTING = _STILL_READING = 1 << 40


def count_in(total: int) -> int:
    return total % _COUNT_LIMIT


class Ballot:
    """One decision among `voters` ranks. **Every method can block for ever.**"""

    def __init__(self, member: Membership, name: str, voters: int) -> None:
        self._member, self.name, self._voters = member, name, voters
        self._counter = f"{name}/arrived"  # It also counts the votes, and those that object.
        self.gate = f"{name}/gate"  # Exists once nobody waits for late ranks any more.
        self.verdict, self.fewest = f"{name}/verdict", f"{name}/fewest"
        self.readers, self._all_read = f"{name}/read", f"{name}/all-read"
        self._host_waits = False

    def arrivals(self) -> int:
        return self._member.count(self._counter) % _COUNT_LIMIT

    def arrive(self, *, voting: bool = False) -> None:
        """With `voting`, it votes to destroy in the same request."""
        total = self._member.count(self._counter, 1 + _VOTE * voting)
        if not (voting and self._conclude(total)) and total % _COUNT_LIMIT >= self._voters:
            self.open_gate()

    def take_vote_back(self) -> None:
        """For a rank that must wait for late ones, and may not outlive that wait. If the count was
        complete already, the verdict stands."""
        if self._member.count(self._counter, -_VOTE) % _COUNT_LIMIT >= self._voters:
            self.open_gate()

    def open_gate(self) -> None:
        self._member.client.put_once(self._member.key(self.gate), "open")

    def vote(self, objections: Mapping[str, Cause]) -> None:
        """Votes to destroy every group but those in `objections`."""
        member = self._member
        for group, cause in objections.items():
            member.write_once(f"{self.name}/against/{group}", member.message(Action.ABORT, cause))
        self._conclude(member.count(self._counter, _VOTE + (_OBJECTING if objections else 0)))

    def _conclude(self, total: int) -> bool:
        """Writes the verdict if `total` has every vote. Returns whether that is the one to
        stand."""
        if total // _VOTE % _COUNT_LIMIT != self._voters:
            return False
        member = self._member
        action = Action.MIXED if total >= _OBJECTING else Action.DESTROY
        verdict = member.write_once(self.verdict, member.message(action))
        if self.name == WORLD and verdict.everyone_voted:
            member.news.post(verdict)
        return verdict.everyone_voted

    def decide(self, proposal: Message) -> Message:
        """Ends the ballot without waiting. Returns the verdict that stands."""
        verdict = self._member.write_once(self.verdict, proposal)
        is_mine = (verdict.rank, verdict.at) == (proposal.rank, proposal.at)
        if self.name == WORLD and is_mine and not verdict.is_failure:
            action = Action.LEFT if verdict.action is Action.ABORT else verdict.action
            self._member.news.post(dataclasses.replace(verdict, action=action))
        self.open_gate()
        return verdict

    def verdict_on(self, group: str, verdict: Message) -> Message:
        if verdict.action is not Action.MIXED:
            return verdict
        return self._member.read(f"{self.name}/against/{group}") or verdict

    def sign_off(
        self, *, still_reading: bool, host_until: Deadline | None = None, all_came: bool = False
    ) -> bool:
        """Says that this rank has the verdict. Returns whether it is for this rank to delete the
        keys: one rank is told so, once no rank has a request left that needs them.

        The store's host passes `host_until`, and waits that long for the ranks that have arrived.
        If `all_came`, the last of them wakes it.
        """
        member = self._member
        flags = (_STILL_READING if still_reading else 0) + (_HOST if host_until else 0)
        total = member.count(self.readers, 1 + flags)

        def all_have_read() -> bool:
            nonlocal total
            total = member.count(self.readers)
            return total % _COUNT_LIMIT >= self.arrivals()

        if total % _COUNT_LIMIT >= self._voters:
            if all_came and not host_until and total % _STILL_READING >= _HOST:
                late = total >= _STILL_READING
                member.client.put_once(member.key(self._all_read), "late" if late else "all")
        elif host_until and all_came:
            return self._await_readers(host_until) and not still_reading
        elif host_until:
            host_until.poll(all_have_read)
        return total == self._voters + flags and not still_reading

    def _await_readers(self, deadline: Deadline) -> bool:
        client, key, self._host_waits = self._member.client, self._member.key(self._all_read), True
        wait = BackgroundCall(deadline.clock, "wait-readers", lambda: client.wait([key]))
        if deadline.wait(wait.ended):
            return True
        client.put_once(key, "late")
        return False

    def is_read_by_all(self) -> bool:
        """For the rank that `sign_off` chose: whether no other still has a request under way."""
        if not self._host_waits:
            return True
        return self._member.client.get(self._member.key(self._all_read)) == b"all"

    def delete(self) -> None:
        names = (self._counter, self.readers, self.gate, self.verdict)
        for name in (
            *names,
            *[self._all_read] * self._host_waits,
            *[self.fewest] * (self.name != WORLD),
        ):
            self._member.client.delete(self._member.key(name))
