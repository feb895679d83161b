"""Tells a dead peer from a late one, while some rank is waiting."""

from __future__ import annotations

from .._base.stop import Cause
from .._report import Reason
from .membership import WORLD_VERDICT, Membership


class Liveness:
    """One stretch of watching, for one thread. **Every method can block for ever.**

    Each rank watches the next one, so its traffic does not depend on the size of the world. That
    rank is dead if its process is gone or, where that cannot be seen, if it has given no sign of
    life for `silence` seconds.
    """

    def __init__(self, member: Membership, silence: float) -> None:
        self._member, self._silence = member, silence
        self._peer = (member.rank + 1) % member.size
        self._beats: bytes | None = None
        self._patience = member.clock.after(silence)

    def _glance(self, name: str) -> bytes | None:
        return self._member.client.glance(self._member.key(f"{name}/{self._peer}"))

    def beat(self) -> None:
        self._member.count(f"beat/{self._member.rank}", 1)

    def find_death(self) -> Cause | None:
        member, silent_for_long = self._member, self._patience.passed()
        seat = self._glance("seat")
        running = True if seat is None else member.system.is_running(seat)
        beats = self._glance("beat") if running is None else None
        if running or (running is None and beats != self._beats):
            self._beats, self._patience = beats, member.clock.after(self._silence)
            return None
        if running is None and not silent_for_long:
            return None
        if self._glance("left") or member.read(WORLD_VERDICT):
            return None  # It has left in good order.
        text = "its process is gone" if running is False else f"silent for {self._silence:g} s"
        return Cause(Reason.ERROR, text, self._peer)

    def delete(self) -> None:
        self._member.client.delete(self._member.key(f"beat/{self._member.rank}"))
