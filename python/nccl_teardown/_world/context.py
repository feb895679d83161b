"""What a World borrows from the Process."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from .._base.background_call import BackgroundCall
from .._base.clock import Clock, Deadline
from .._base.stop import Hurry
from .._base.system import System
from .._torch.seam import Torch
from .blocks import Blocks
from .claims import Claims


class Leaks:
    """The backends that a teardown in this process has not freed. Any thread may call."""

    def __init__(self) -> None:
        self._frees: list[BackgroundCall[Any] | None] = []
        self._destructors: list[BackgroundCall[Any]] = []
        self.has_failed_watchdog = False  # Of a classic backend, whose destructor was put off.
        self.doomed = False  # As in Report. Nothing undoes it.

    def add(self, free: BackgroundCall[Any] | None) -> None:
        """`free` may yet succeed. None stands for a backend whose free was never started."""
        self._frees.append(free)

    def add_destructors(self, call: BackgroundCall[Any]) -> None:
        """For groups that have been freed, but whose destructors are still running."""
        self._destructors.append(call)

    def wait_for_destructors(self, deadline: Deadline) -> None:
        """Call at exit. The classic backend's destructor joins its watchdog."""
        for call in tuple(self._destructors):
            deadline.wait(call.ended)

    def count(self) -> int:
        return sum(free is None or not free.succeeded() for free in self._frees)

    def any_stuck(self) -> bool:
        """Whether one may hold up the exit. A free that has failed cannot."""
        return any(free is None or not free.ended.is_set for free in self._frees)


@dataclass(frozen=True)
class Context:
    clock: Clock = field(default_factory=Clock)
    system: System = field(default_factory=System)
    torch: Torch = field(default_factory=Torch)
    hurry: Hurry = field(default_factory=Hurry)
    leaks: Leaks = field(default_factory=Leaks)
    claims: Claims = field(default_factory=Claims)
    blocks: Blocks = field(default_factory=Blocks)
