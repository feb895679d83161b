"""What a rank does at the world's end while its peers are late."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from .._base import timing
from .._base.background_call import BackgroundCall
from .._base.ranks import named
from .._report import log
from .._torch.target import Kind, Target
from .context import Context
from .membership import WORLD, Membership

_ROSTER = f"{WORLD}/waiting"
ROSTER_COUNT = f"{_ROSTER}/count"
# So many of the first ranks to arrive say whom they wait for. The others would only repeat it.
_SPEAKERS = 4


def finished_key(target: Target) -> str:
    """Holds a member that has finished, and how many collectives it started on that group."""
    return f"finished/{target.key}"


class FinishedRank:
    """For the one thread that runs the teardown, which calls `tick` as it waits. Nothing blocks.

    Under plain torch this rank would be gone by now, and a peer that needs it would fail. So it
    must not wait for such a peer. It closes its Gloo connections as its exit would, once its own
    work on them is done. NCCL gives a peer no sign of an exit, so it says in the store how far it
    got, and a peer that has gone further ends the wait.
    """

    def __init__(self, context: Context, member: Membership, targets: Sequence[Target]) -> None:
        self._clock, self._torch, self._member = context.clock, context.torch, member
        self._counts = {finished_key(t): self._torch.collectives_started(t) for t in targets}
        self._open = [t for t in targets if any(kind is Kind.GLOO for kind, _ in t.backends)]
        self.closed_gloo: set[str] = set()  # The keys of groups that were idle, and so were closed.
        self._began = self._clock.after(0)
        self._next_log = self._began.shifted(timing.FIRST_REMINDER)
        self._published = self._speaks = False
        self._calls: dict[str, BackgroundCall[None]] = {}

    def tick(self) -> None:
        if not self._began.shifted(timing.LATE).passed():
            return
        for name, due, work in (
            ("close-gloo", bool(self._open), self._close_gloo),
            ("say-finished", not self._published, self._publish),
            ("say-waiting", self._speaks and self._next_log.passed(), self._say_who_is_late),
        ):
            if due and (name not in self._calls or self._calls[name].ended.is_set):
                self._calls[name] = BackgroundCall(self._clock, name, work)

    def stop(self) -> list[BackgroundCall[None]]:
        """Lets go of the groups. Returns the calls that it has started."""
        self._open = []
        return list(self._calls.values())

    # These run in background calls.

    def _close_gloo(self) -> None:
        targets = self._open
        idle = self._torch.idle_gloo_groups(targets)
        for target in [target for target in targets if target.key in idle]:
            targets.remove(target)
            self.closed_gloo.add(target.key)
            self._torch.close_gloo(target.group)

    def _publish(self) -> None:
        member, self._published = self._member, True
        for name, count in self._counts.items():
            if count is not None:
                member.client.put_once(member.key(name), f"{member.rank} {count}")
        member.client.append(member.key(_ROSTER), f"{member.rank} ")
        self._speaks = member.count(ROSTER_COUNT, 1) <= _SPEAKERS

    def _say_who_is_late(self) -> None:
        member, self._next_log = self._member, self._clock.after(timing.REMINDER)
        waiting = set((member.client.glance(member.key(_ROSTER)) or b"").split())
        if late := [rank for rank in range(member.size) if b"%d" % rank not in waiting]:
            seconds = self._clock.now() - self._began.at
            whom = named(late)
            log(logging.WARNING, member.rank, f"finished, and waiting {seconds:.0f} s for {whom}")

    def delete_keys(self) -> None:
        """Only once every rank has voted. **This can block for ever.**"""
        if self._published:
            groups = [name for name, count in self._counts.items() if count is not None]
            for name in (_ROSTER, ROSTER_COUNT, *groups):
                self._member.client.delete(self._member.key(name))
