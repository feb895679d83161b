"""The saves for which SIGTERM is being held back."""

from __future__ import annotations

import math

from .._base.clock import Clock, Deadline


class Holds:
    """The SIGTERM handler owns it. Any thread or signal handler may call, and nothing waits."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._open: dict[object, Deadline] = {}
        self._last_end = -math.inf

    def add(self, token: object, until: Deadline) -> None:
        self._open[token] = until

    def remove(self, token: object) -> None:
        if (until := self._open.get(token)) is not None:
            self._last_end = max(self._last_end, min(until.at, self._clock.now()))
            del self._open[token]

    def remaining(self) -> float:
        return max((until.remaining() for until in tuple(self._open.values())), default=0.0)

    def seconds_since_last(self) -> float:
        """Since the last save ended or ran out of time."""
        ends = (until.at for until in tuple(self._open.values()))
        return self._clock.now() - max([self._last_end, *ends])
