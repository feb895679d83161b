"""What the ranks of one machine tell each other without the store, which may be gone."""

from __future__ import annotations

import math
from collections.abc import Callable

from .._base import timing
from .._base.clock import Deadline
from .._world.context import Context


class Sign:
    """One thing that this rank can show its neighbours, with the seconds that it asks them to wait.

    Any thread or signal handler may call, and only `wait_for_others` blocks.
    """

    def __init__(self, context: Context, kind: str) -> None:
        self._context, self._system, self._kind = context, context.system, kind
        self._job: str | None = None
        self._wanted: str | None = None
        self._marks: dict[str, int | None] = {}

    def join(self, job: str) -> None:
        self._job = job

    def show(self, seconds: float) -> None:
        if self._job is not None:
            self._want(f"{self._job}/{self._kind}/{self._system.pid()}/{math.ceil(seconds)}")

    def hide(self) -> None:
        self._want(None)

    def _want(self, name: str | None) -> None:
        """It takes no lock, so it repeats until no other caller has come in between."""
        self._wanted = name
        while True:
            wanted = self._wanted
            is_missing = wanted is not None and wanted not in self._marks
            if wanted and is_missing and (new := self._system.show_mark(wanted)) is not None:
                self._marks[wanted] = new
            for other in [other for other in tuple(self._marks) if other != wanted]:
                if (mark := self._marks.pop(other, None)) is not None:
                    self._system.hide_mark(mark)
            if self._wanted == wanted:
                return

    def wait_for_others(self, meanwhile: Callable[[], None]) -> None:
        """Until no neighbour shows it, or each one's time is up, or SIGTERM's is."""
        clock, hurry, system = self._context.clock, self._context.hurry, self._system
        limits: dict[str, Deadline] = {}

        def is_awaited(name: str) -> bool:
            pid, _, seconds = name.partition("/")
            if not (pid.isdecimal() and seconds.isdecimal()):
                return False
            limit = limits.setdefault(name, clock.after(min(int(seconds), timing.FOREVER)))
            # A rank that started this one may be waiting for it to exit.
            is_other = int(pid) not in (system.pid(), system.parent_pid())
            return is_other and not (limit.passed() or system.is_stopped(int(pid)))

        def is_over() -> bool:
            names = system.marks_shown(f"{self._job}/{self._kind}/")
            if hurry.is_out_of_time() or not [name for name in names if is_awaited(name)]:
                return True
            meanwhile()
            return False

        if self._job is not None:
            clock.never().poll(is_over, timing.THREAD_LOOK)
