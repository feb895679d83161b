"""While some rank is waiting, finds the reasons why that wait cannot end well."""

from __future__ import annotations

import math

from .._base import timing
from .._base.stop import Cause
from .._report import Reason
from .._torch.seam import Torch
from .._torch.target import Target
from .finished import finished_key
from .membership import Membership
from .messages import Action


class Liveness:
    """One stretch of watching, for one thread. **Every method can block for ever.**

    Each rank watches the next one, so its traffic does not depend on the size of the world.
    Silence is counted in this rank's own heartbeats, so suspending the whole job adds none.
    """

    def __init__(self, member: Membership, torch: Torch, silence: float) -> None:
        self._member, self._torch, self._silence = member, torch, silence
        self._peer = (member.rank + 1) % member.size
        self._beats: bytes | None = None
        self._missed = 0
        self._counts: dict[str, int | None] = {}
        self._next_comparison = member.clock.after(0)

    def _glance(self, name: str) -> bytes | None:
        return self._member.client.glance(self._member.key(name))

    def beat(self) -> None:
        self._member.count(f"beat/{self._member.rank}", 1)

    def suspect_peer(self) -> tuple[Action, Cause] | None:
        """Neither is a failure: a process that is gone may have finished, and a silent one may be
        holding the GIL."""
        peer, seat = self._peer, self._glance(f"seat/{self._peer}")
        running = True if seat is None else self._member.system.is_running(seat)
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

    def find_finished_peer(self, targets: list[Target]) -> Cause | None:
        """A rank that has finished without joining a collective that this rank has started."""
        clock, before = self._member.clock, self._counts
        self._counts = {t.key: self._torch.collectives_started(t) for t in targets}
        # A rank that is still starting collectives is not blocked, and need not ask the store.
        if self._counts != before:
            self._next_comparison = clock.after(0)
            return None
        if not self._next_comparison.passed():
            return None
        self._next_comparison = clock.after(timing.WATCH_RENEWAL)
        for target in targets:
            if count := self._counts[target.key]:
                rank, _, theirs = (self._glance(finished_key(target)) or b"")[:40].partition(b" ")
                if rank.isdigit() and theirs.isdigit() and int(theirs) < count:
                    text = f"rank {int(rank)} finished without joining collective {int(theirs) + 1}"
                    text += f" of group {target.label!r}"
                    return Cause(Reason.PEER_ABORTED, text, int(rank), target.name)
        return None

    def delete(self) -> None:
        self._member.client.delete(self._member.key(f"beat/{self._member.rank}"))
