"""What a rank does at the world's end while it waits for its peers or its work."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence

from .._base import timing
from .._base.background_call import BackgroundCall
from .._base.clock import Latch
from .._base.ranks import named
from .._base.stop import Cause
from .._context import Context
from .._report import Reason, log
from .._torch.target import Target
from .membership import WORLD, Membership

_ROSTER = f"{WORLD}/waiting"
_ROSTER_COUNT = f"{_ROSTER}/count"
# So many of the first ranks to arrive say whom they wait for. The others would only repeat it.
_SPEAKERS = 4


def _key(target: Target) -> str:
    """Holds the finished member that started the fewest collectives on that group, and how many."""
    return f"finished/{target.key}"


def _read(value: bytes | None) -> tuple[int, int] | None:
    rank, _, count = (value or b"")[:40].partition(b" ")
    return (int(rank), int(count)) if rank.isdigit() and count.isdigit() else None


class Counts:
    """Compares this rank's collectives with a finished peer's. For one thread at a time."""

    def __init__(self, context: Context, member: Membership) -> None:
        self._torch, self._member = context.torch, member
        self._last: dict[str, int | None] = {}
        self._pause, self._next_comparison = 0.0, member.clock.after(0)

    def find_finished_peer(self, targets: Sequence[Target]) -> Cause | None:
        """One that never joined a collective that this rank has started. **This can block for
        ever.**"""
        member, before = self._member, self._last
        self._last = {target.key: self._torch.collectives_started(target) for target in targets}
        if self._last != before:  # It is still starting collectives, and need not ask the store.
            self._pause, self._next_comparison = timing.crowd(member.size), member.clock.after(0)
            return None
        if not self._next_comparison.passed():
            return None
        self._pause = min(max(2 * self._pause, timing.PEER_LOOK), timing.WATCH_RENEWAL)
        self._next_comparison = member.clock.after(self._pause)
        for target in (target for target in targets if self._last[target.key]):
            theirs = _read(member.client.glance(member.key(_key(target))))
            if theirs is not None and theirs[1] < (self._last[target.key] or 0):
                text = f"rank {theirs[0]} finished without joining collective {theirs[1] + 1}"
                text += f" of group {target.label!r}"
                return Cause(Reason.PEER_ABORTED, text, theirs[0], target.name)
        return None


class FinishedRank:
    """For the one thread that runs the teardown, which calls `tick` as it waits. Nothing blocks.

    Under plain torch this rank would be gone by now, and a peer that needs it would fail. So it
    must not wait for such a peer. It closes its Gloo connections as its exit would, once its own
    work on them is done. NCCL gives a peer no sign of an exit, so it says in the store how far it
    got, and a peer that has gone further ends the wait.
    """

    def __init__(self, context: Context, member: Membership, targets: Sequence[Target]) -> None:
        self._clock, self._torch, self._member = context.clock, context.torch, member
        self._targets, self._comparison = list(targets), Counts(context, member)
        self._counts = {_key(t): self._torch.collectives_started(t) for t in targets}
        self._open = [t for t in targets if t.uses_gloo]
        self.closed_gloo: set[str] = set()  # The keys of groups that were idle, and so were closed.
        self.is_ahead = Latch[Cause]()  # Of a finished peer, so that its own work can never end.
        self._began = self._clock.after(0)
        self._next_log = self._began.shifted(timing.FIRST_REMINDER)
        self._published = self._speaks = False
        self._calls: dict[str, BackgroundCall[None]] = {}

    def tick(self, *, has_work: bool = False, has_succeeded: bool = True) -> None:
        """Peers that took a failing rank for a finished one would leave before they had heard."""
        if not self._began.shifted(timing.LATE).passed():
            return
        for name, due, work in (
            ("close-gloo", has_succeeded and bool(self._open), self._close_gloo),
            ("say-finished", has_succeeded and not self._published, self._publish),
            ("compare", has_work, self._compare),
            ("say-waiting", self._speaks and self._next_log.passed(), self._say_who_is_late),
        ):
            if due and (name not in self._calls or self._calls[name].ended.is_set):
                self._calls[name] = BackgroundCall(self._clock, name, work)

    def stop(self) -> list[BackgroundCall[None]]:
        """Lets go of the groups. Returns the calls that it has started."""
        self._open = self._targets = []
        return list(self._calls.values())

    def all_have_finished(self) -> bool:
        """**This can block for ever.**"""
        return self._published and self._member.count(_ROSTER_COUNT) >= self._member.size

    # These run in background calls.

    def _close_gloo(self) -> None:
        targets = self._open
        unsure = self._torch.unrecorded_gloo_sends(targets)
        idle = self._torch.idle_gloo_groups(targets)
        for target in [target for target in targets if target.key in idle | unsure]:
            targets.remove(target)
            if target.key not in unsure:
                self.closed_gloo.add(target.key)
                self._torch.close_gloo(target.group)

    def _publish(self) -> None:
        member, self._published = self._member, True
        for name, count in self._counts.items():
            seen = b""
            while count is not None and count < (_read(seen) or (0, math.inf))[1]:
                expected = seen.decode()
                seen = member.client.swap(member.key(name), expected, f"{member.rank} {count}")
                if _read(seen) is None or seen.decode() == expected:  # Damaged, or deleted.
                    break
        member.client.append(member.key(_ROSTER), f"{member.rank} ")
        self._speaks = member.count(_ROSTER_COUNT, 1) <= _SPEAKERS

    def _compare(self) -> None:
        if peer := self._comparison.find_finished_peer(self._targets):
            self.is_ahead.set(peer)

    def _say_who_is_late(self) -> None:
        member, self._next_log = self._member, self._clock.after(timing.REMINDER)
        waiting = set((member.client.glance(member.key(_ROSTER)) or b"").split())
        late = [rank for rank in range(member.size) if b"%d" % rank not in waiting]
        seconds, whom = (
            self._clock.now() - self._began.at,
            named(late) if late else "work in flight",
        )
        log(logging.WARNING, member.rank, f"finished, and waiting {seconds:.0f} s for {whom}")

    def delete_keys(self) -> None:
        """Only once every rank has voted. **This can block for ever.**"""
        if self._published:
            groups = [name for name, count in self._counts.items() if count is not None]
            for name in (_ROSTER, _ROSTER_COUNT, *groups):
                self._member.client.delete(self._member.key(name))
