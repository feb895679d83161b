"""A point that every rank passes, and at which only a rank that needs to waits for the others."""

from __future__ import annotations

from collections.abc import Callable

from .._policy import Cause, Deadline
from .._report import Reason
from . import session as sessions
from .agreement import Agreement


class Rendezvous:
    """Making one counts as arriving. `no_need()` ends a wait, and so does a peer's failure."""

    def __init__(self, name: str, no_need: Callable[[], bool]) -> None:
        session = sessions.current()
        self._agreement = session and Agreement(
            session,
            {name: session.size},
            whole_world=False,
            interruption=lambda: Cause(Reason.INTERRUPTED) if no_need() else None,
            stock_peer_waits=lambda: False,
        )

    def wait(self, limit: float, grace: float) -> None:
        """Waits `limit` for late ranks, and `grace` for ranks that are unguarded."""
        if self._agreement:
            self._agreement.gather(Deadline.after(limit), grace)
