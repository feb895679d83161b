"""Signs of life, which ranks give while some rank waits for its peers."""

from __future__ import annotations

import math

from .._base import timing
from .._base.stop import Cause
from .._report import Reason
from .membership import Membership
from .messages import Action


class Liveness:
    """Tells a dead peer from a late one, for one thread. **Every method can block for ever.**

    Each rank watches the next one, so its traffic does not depend on the size of the world.
    Silence is counted in this rank's own heartbeats, so suspending the whole job adds none.
    """

    def __init__(self, member: Membership, silence: float) -> None:
        self._member, self._silence = member, silence
        self._peer = (member.rank + 1) % member.size
        self._beats: bytes | None = None
        self._missed = 0
        self._seats: dict[int, bytes | None] = {}

    def _glance(self, name: str) -> bytes | None:
        return self._member.client.glance(self._member.key(name))

    def _is_running(self, rank: int) -> bool | None:
        """None if only its heartbeats can tell."""
        seat = self._seats[rank] = self._seats.get(rank) or self._glance(f"seat/{rank}")
        return True if seat is None else self._member.system.is_running(seat)

    def beat(self) -> None:
        """Only for a watcher that cannot see this process."""
        member = self._member
        if not self._is_running((member.rank - 1) % member.size):
            member.client.put(member.key(f"beat/{member.rank}"), str(member.clock.now()))

    def suspect_peer(self) -> tuple[Action, Cause] | None:
        """Neither is a failure: a process that is gone may have finished, and a silent one may be
        holding the GIL."""
        peer, running = self._peer, self._is_running(self._peer)
        beats = self._glance(f"beat/{peer}") if running is None else None
        alive = running or (running is None and beats != self._beats)
        self._beats, self._missed = beats, 0 if alive else self._missed + 1
        allowed = self._silence / timing.heartbeat(self._member.size)
        silent = self._missed >= math.ceil(max(allowed, timing.SHORTEST_SILENCE / timing.HEARTBEAT))
        if not (running is False or silent) or self._glance(f"left/{peer}"):
            return None
        if running is False:
            return Action.GONE, Cause(Reason.PEER_MISSING, f"rank {peer}'s process is gone", peer)
        text = f"rank {peer} has been silent for {self._silence:g} s"
        return Action.SILENT, Cause(Reason.PEER_MISSING, text, peer)

    def delete(self) -> None:
        self._member.client.delete(self._member.key(f"beat/{self._member.rank}"))
