"""The blocks of `abort_after` that are open, for whatever must not act on their behalf."""

from __future__ import annotations

import contextvars
import math
import threading
from typing import Any, Protocol

from .._base.clock import Alarm, Latch


class OpenBlock(Protocol):
    thread: int

    def uses(self, target: object) -> bool: ...


class Blocks:
    """The Process owns it. Any thread or signal handler may call, and nothing here waits.

    A block has a deadline of its own and expects trouble. So neither an error on its groups nor a
    wait inside it means that the job has failed.
    """

    def __init__(self) -> None:
        self.open: dict[Any, None] = {}
        self.innermost = contextvars.ContextVar[Any]("block", default=None)
        # The thread that keeps the deadlines sleeps on `alarm` until `next_look`.
        self.has_keeper, self.alarm, self.next_look = Latch[None](), Alarm(), math.inf
        self.were_used = False

    def _listed(self) -> tuple[OpenBlock, ...]:
        return tuple(self.open)

    def cover(self, target: object) -> bool:
        """Whether one has this group or backend among its targets."""
        return any(block.uses(target) for block in self._listed())

    def hold(self, thread: threading.Thread) -> bool:
        return any(block.thread == thread.ident for block in self._listed())
