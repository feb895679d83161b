"""A call that may never return, made where it can be abandoned."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar

from .clock import Clock, Latch

T = TypeVar("T")


class BackgroundCall(Generic[T]):
    """Runs `function` on a detached thread called `name`. Any thread may wait for `ended`.

    The thread, not the caller, drops the last reference to `function` and to what it holds, before
    the call counts as ended. Linux shows the first twelve characters of the name.
    """

    def __init__(self, clock: Clock, name: str, function: Callable[[], T]) -> None:
        self.value: T | None = None
        self.error: BaseException | None = None
        self.ended: Latch[float] = Latch()  # Holds the time.
        self._clock, self._function = clock, [function]
        try:
            clock.start_thread(name, self._run)
        except RuntimeError as error:
            self.error = RuntimeError(f"cannot start a thread: {error}")
            self.ended.set(clock.now())

    def _run(self) -> None:
        try:
            self.value = self._function.pop()()
        except BaseException as error:
            self.error = error
        self.ended.set(self._clock.now())

    def succeeded(self) -> bool:
        return self.ended.is_set and self.error is None
