"""What a rank does at the world's end while it waits for its peers or its work."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from .._base import timing
from .._base.background_call import BackgroundCall
from .._base.ranks import named
from .._context import Context
from .._report import log
from .._torch.target import Target
from .membership import WORLD, Membership

_ROSTER = f"{WORLD}/waiting"
_ROSTER_COUNT = f"{_ROSTER}/count"
# So many of the first ranks to arrive say whom they wait for. The others would only repeat it.
_SPEAKERS = 4


class FinishedRank:
    """For the one thread that runs the teardown, which calls `tick` as it waits. Nothing blocks.

    Under plain torch this rank would be gone by now, and a peer that needs it would fail. So it
    must not wait for such a peer. It closes its Gloo connections as its exit would, once its own
    work on them is done. NCCL gives a peer no sign of an exit, which is what `counts` is for.
    """

    def __init__(self, context: Context, member: Membership, targets: Sequence[Target]) -> None:
        self._clock, self._torch, self._member = context.clock, context.torch, member
        self._open = [t for t in targets if t.uses_gloo]
        self.closed_gloo: set[str] = set()  # The keys of groups that were idle, and so were closed.
        self._began = self._clock.after(0)
        self._next_log = self._began.shifted(timing.FIRST_REMINDER)
        self._published = self._speaks = False
        self._calls: dict[str, BackgroundCall[None]] = {}

    def tick(self, *, has_succeeded: bool = True) -> None:
        """Peers that took a failing rank for a finished one would leave before they had heard."""
        if not self._began.shifted(timing.LATE).passed():
            return
        for name, due, work in (
            ("close-gloo", has_succeeded and bool(self._open), self._close_gloo),
            ("say-finished", has_succeeded and not self._published, self._publish),
            ("say-waiting", self._speaks and self._next_log.passed(), self._say_who_is_late),
        ):
            if due and (name not in self._calls or self._calls[name].ended.is_set):
                self._calls[name] = BackgroundCall(self._clock, name, work)

    def stop(self) -> list[BackgroundCall[None]]:
        """Lets go of the groups. Returns the calls that it has started."""
        self._open = []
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
        member.client.append(member.key(_ROSTER), f"{member.rank} ")
        self._speaks = member.count(_ROSTER_COUNT, 1) <= _SPEAKERS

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
            for name in (_ROSTER, _ROSTER_COUNT):
                self._member.client.delete(self._member.key(name))
