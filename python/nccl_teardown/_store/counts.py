"""Proves that a collective cannot finish: a member has entered its teardown without starting it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from .._base import timing
from .._base.clock import Latch
from .._base.stop import Cause
from .._context import Context
from .._report import Reason
from .._torch.target import Target
from .membership import Membership


def finished_key(target: Target) -> str:
    """Holds the finished member that started the fewest collectives on that group, and how many."""
    return f"finished/{target.key}"


def _read(value: bytes | None) -> tuple[int, int] | None:
    rank, _, count = (value or b"")[:40].partition(b" ")
    return (int(rank), int(count)) if rank.isdigit() and count.isdigit() else None


def _peer_behind(member: Membership, key: str, target: Target, started: int) -> Cause | None:
    theirs = _read(member.client.glance(member.key(key)))
    if theirs is None or theirs[1] >= started:
        return None
    text = f"rank {theirs[0]} finished without joining collective {theirs[1] + 1}"
    return Cause(Reason.PEER_ABORTED, f"{text} of group {target.label!r}", theirs[0], target.name)


class Counts:
    """Compares a training rank's collectives with a finished peer's. For one thread at a time."""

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
        started = ((target, count) for target in targets if (count := self._last[target.key]))
        found = (_peer_behind(member, finished_key(t), t, count) for t, count in started)
        return next(filter(None, found), None)


class CountExchange:
    """For a rank that is in a teardown. `keys` has each group's key in the store.

    Once its own work on a group is done, it says how many collectives it has started there. Until
    then it compares. Any thread may read the latches, which hold the first proof.
    """

    def __init__(
        self,
        context: Context,
        member: Membership,
        keys: Mapping[str, str],
        device: int | None,
        is_drained: Latch[float],
        is_over: Latch[None],
    ) -> None:
        self._torch, self._member, self._keys, self._device = context.torch, member, keys, device
        self._claims = context.claims
        self._is_drained, self._is_over = is_drained, is_over
        self._published: list[str] = []
        self.some_is_hopeless, self.all_is_hopeless = Latch[Cause](), Latch[Cause]()

    def run(self, targets: list[Target], *, publishes: bool) -> None:
        """Peers that took a failing rank for a finished one would leave before they had heard, so
        that does not publish. **This can block for ever.**"""
        clock, least = (
            self._member.clock,
            max(timing.COUNTS_DELAY, 5 * timing.crowd(self._member.size)),
        )
        began, pause = clock.now(), least
        while targets and not (
            self.all_is_hopeless.is_set or clock.after(pause).wait(self._is_over)
        ):
            busy = self._busy(targets)
            for target in [target for target in targets if target not in busy] * publishes:
                self._publish(target)
            self._compare(targets := busy)
            pause = min(max(least, (clock.now() - began) / 8), max(least, timing.WATCH_RENEWAL))

    def _busy(self, targets: list[Target]) -> list[Target]:
        torch, is_drained = self._torch, self._is_drained.is_set
        pending = (
            set(torch.pending_gloo_collectives()) if any(t.uses_gloo for t in targets) else set()
        )
        if not is_drained:
            torch.bind_for_reading(self._device)
            torch.note_finished_work(t.group for t in targets if not self._is_being_freed(t))
            is_recorded = bool(torch.finished_counts(nccl=True))
            pending.update(
                torch.pending_work() if is_recorded else (t.name for t in targets if t.uses_nccl)
            )
        return [target for target in targets if target.name in pending]

    def _is_being_freed(self, target: Target) -> bool:
        return target.group in self._claims.aborted or target.group in self._claims.destroyed

    def _publish(self, target: Target) -> None:
        member, name, seen = self._member, self._keys[target.key], b""
        if (count := self._torch.collectives_started(target)) is None or self._is_over.is_set:
            return
        self._published.append(name)
        while count < (_read(seen) or (0, math.inf))[1]:
            expected = seen.decode()
            seen = member.client.swap(member.key(name), expected, f"{member.rank} {count}")
            if _read(seen) is None or seen.decode() == expected:  # Damaged, or deleted.
                break

    def _compare(self, busy: list[Target]) -> None:
        started = ((t, self._torch.collectives_started(t) or 0) for t in busy)
        proofs = [_peer_behind(self._member, self._keys[t.key], t, count) for t, count in started]
        if first := next(filter(None, proofs), None):
            self.some_is_hopeless.set(first)
            if all(proofs):
                self.all_is_hopeless.set(first)

    def delete_keys(self) -> None:
        """Only once every rank has voted. **This can block for ever.**"""
        for name in self._published:
            self._member.client.delete(self._member.key(name))
