"""A point that every rank passes, and at which only a rank that needs to waits for the others."""

from __future__ import annotations

from .._base.stop import Cause
from .._report import Reason
from .world import World


class OptionalBarrier:
    """Making one counts as arriving. For one thread, except for `release`."""

    def __init__(self, world: World, name: str) -> None:
        self._peers, self._clock, self._stop = world.peers, world.clock, world.usable.child()
        self._agreement = world.peers and world.peers.agree(
            {name: world.size}, self._stop, whole_world=False
        )

    def release(self) -> None:
        """Says that this rank has no need to wait."""
        self._stop.fail(Cause(Reason.INTERRUPTED))

    def wait(self, limit: float, grace: float) -> None:
        """Waits `limit` for late ranks, and `grace` for ranks that are unguarded."""
        if self._peers and self._agreement:
            self._peers.wait_for_late_ranks(self._agreement, self._clock.after(limit), grace)

    def leave(self) -> None:
        if self._peers and self._agreement:
            self._peers.leave_subgroups(self._agreement, self._clock.never())
