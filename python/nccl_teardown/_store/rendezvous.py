"""The protocol by which a group's members give it new backends: all of them, or none.

A round has two ballots. In the first, the members vote that they are here. Only then does anyone
call NCCL, which waits for a missing member for ever. In the second, they vote that they have
connected. A member that runs out of time aborts the ballot that it is in. Those that still have
time go on to the next round, and so does its own next try. The last to read the success deletes
the keys of all rounds.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from .._base import timing
from .._base.background_call import BackgroundCall
from .._base.clock import Latch
from .._base.stop import Cause
from .._errors import describe
from .._report import Reason
from .ballot import Ballot
from .membership import Membership
from .messages import Action, Message

_OUT_OF_TIME = Cause(Reason.PEER_MISSING)
_FLAG_BITS = 21  # Enough to count every member.


class Rendezvous:
    """For one group, whose members have the indexes below `size`. One thread takes it through the
    rounds. **Every method can block for ever.**"""

    def __init__(self, member: Membership, key: str, index: int, size: int, first: int) -> None:
        self._member, self._index, self._size, self._first = member, index, size, first
        self._name = f"rebuild/{key}"
        self._roster = f"{self._name}/called-{first}"

    def _ballot(self, number: int, step: str) -> Ballot:
        return Ballot(self._member, f"{self._name}/{number}/{step}", self._size)

    def _flags(self, number: int) -> str:
        return f"{self._name}/{number}/flags"

    def _settle(self, ballot: Ballot, vote: Callable[[], None], *unless: Latch[Any]) -> Message:
        """The verdict. It outlasts a store that is away, since the others may have acted on it."""
        member, pause = self._member, timing.FIRST_RECONNECT

        def take_part() -> Message:
            vote()
            member.client.wait([member.key(ballot.verdict)])
            return member.get(ballot.verdict)

        call = BackgroundCall(member.clock, "wait-verdict", take_part)
        member.clock.never().wait(call.ended, *unless)
        while call.value is None:
            try:
                return ballot.decide(member.message(Action.ABORT, _OUT_OF_TIME))
            except (OSError, RuntimeError):
                if member.client.is_closed:
                    raise
                member.clock.after(pause).wait()
                pause = min(2 * pause, timing.LONGEST_RECONNECT)
        return call.value

    def gather(self, number: int, flags: list[bool], given_up: Latch[Any]) -> str | None:
        """Once all members are here, a name that no other round has. None if the round is over."""
        member, ballot, has_voted = self._member, self._ballot(number, "here"), Latch[None]()

        def vote() -> None:
            if not member.client.has(member.key(ballot.verdict)):
                member.client.append(member.key(self._roster), f"{self._index}:{number},")
                member.count(
                    self._flags(number), sum(f << i * _FLAG_BITS for i, f in enumerate(flags))
                )
                has_voted.set(None)
                ballot.arrive(voting=True)

        verdict = self._settle(ballot, vote, given_up)
        return (
            f"{verdict.rank}-{verdict.at}" if verdict.everyone_voted and has_voted.is_set else None
        )

    def any_has(self, number: int, flags: list[bool]) -> list[bool]:
        """For each of the flags that were given to `gather`, whether some member has it."""
        total = self._member.count(self._flags(number))
        return [bool((total >> i * _FLAG_BITS) % (1 << _FLAG_BITS)) for i in range(len(flags))]

    def confirm(self, number: int, connect: BackgroundCall[Any], given_up: Latch[Any]) -> Message:
        """Votes as `connect` ends. Returns the verdict."""
        member, ballot, is_over = self._member, self._ballot(number, "connected"), Latch[None]()

        def vote() -> None:
            member.clock.never().wait(connect.ended, is_over)
            if connect.error is not None and not is_over.is_set:
                cause = Cause(Reason.ERROR, describe(connect.error))
                ballot.decide(member.message(Action.ABORT, cause))
            elif not is_over.is_set:
                ballot.arrive(voting=True)

        BackgroundCall(member.clock, "vote", vote)
        try:
            return self._settle(ballot, lambda: None, given_up)
        finally:
            is_over.set(None)

    def missing(self, number: int) -> list[int]:
        """The members that have not called at all, or else those that were not in that round."""
        text = (self._member.client.glance(self._member.key(self._roster)) or b"").decode()
        entries = {tuple(entry.split(":")) for entry in text.split(",")}
        called = {entry[0] for entry in entries}
        others = [index for index in range(self._size) if index != self._index]
        never = [index for index in others if str(index) not in called]
        return never or [index for index in others if (str(index), str(number)) not in entries]

    def sign_off(self, last: int) -> None:
        """After the round `last` has succeeded."""
        member = self._member
        with contextlib.suppress(OSError, RuntimeError):  # Not every store can delete.
            if self._ballot(last, "connected").sign_off(still_reading=False):
                member.client.delete(member.key(self._roster))
                for number in range(self._first, last + 1):
                    member.client.delete(member.key(self._flags(number)))
                    self._ballot(number, "here").delete()
                    self._ballot(number, "connected").delete()
