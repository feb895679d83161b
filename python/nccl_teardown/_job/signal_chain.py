"""Puts one handler in front of the program's own, for each signal that asks a job to end."""

from __future__ import annotations

import signal
from collections.abc import Callable
from types import FrameType
from typing import Any

from .._base.patching import Function, Patches
from .._base.stop import PREEMPTING


class SignalChain:
    """The SIGTERM handler owns it. `install` is for the main thread, and nothing here waits.

    While it is installed, the program sees and sets only its own handlers. A signal that the
    program ignores stays ignored. `changed()` is called when the program has set a handler.
    """

    def __init__(
        self, handle: Callable[[int, FrameType | None], None], changed: Callable[[], None]
    ) -> None:
        self._handle, self._changed, self._patches = handle, changed, Patches()
        self._set_handler: Function = signal.signal
        self.theirs: dict[signal.Signals, Any] = {}

    def install(self) -> None:
        self._set_handler, self.theirs = signal.signal, {}
        for number in PREEMPTING:
            if (theirs := signal.getsignal(number)) is not None:  # One from C cannot be chained.
                self._chain(number, theirs)
        self._patches.wrap(signal, "signal", self._signal)
        self._patches.wrap(signal, "getsignal", self._getsignal)

    def restore(self, *, can_set_handlers: bool) -> None:
        self._patches.undo()
        for number, theirs in self.theirs.items():
            if can_set_handlers and signal.getsignal(number) == self._handle:
                self._set_handler(number, theirs)

    def _chain(self, number: signal.Signals, theirs: Any) -> None:
        self._set_handler(number, theirs if theirs == signal.SIG_IGN else self._handle)
        self.theirs = {**self.theirs, number: theirs}
        self._changed()

    def _signal(self, original: Function, signalnum: int, handler: Any) -> Any:
        valid = callable(handler) or handler in (signal.SIG_DFL, signal.SIG_IGN)
        if signalnum not in tuple(self.theirs) or not valid:
            return original(signalnum, handler)
        previous = self.theirs[signal.Signals(signalnum)]
        self._chain(signal.Signals(signalnum), handler)
        return previous

    def _getsignal(self, original: Function, signalnum: int) -> Any:
        handler = original(signalnum)
        return self.theirs[signal.Signals(signalnum)] if handler == self._handle else handler
