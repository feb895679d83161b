"""Puts one handler in front of the program's own, for each signal that asks a job to end."""

from __future__ import annotations

import signal
from collections.abc import Callable
from types import FrameType
from typing import Any

from .. import _core
from .._base.patching import Function, Patches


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
        self._get_handler: Function = signal.getsignal
        self.chained: frozenset[signal.Signals] = frozenset()
        # A signal that is no longer chained stays in here, since it may still be in hand.
        self.theirs: dict[signal.Signals, Any] = {}

    def install(self) -> None:
        self._set_handler, self._get_handler = signal.signal, signal.getsignal
        self.chained, self.theirs = frozenset(), {}
        self._patches.wrap(signal, "signal", self._signal)
        self._patches.wrap(signal, "getsignal", self._getsignal)

    def follow(self, wanted: set[signal.Signals]) -> None:
        """Chains exactly these. For the main thread."""
        for number in self.chained - wanted:
            self._unchain(number)
        for number in wanted - self.chained:
            if (theirs := signal.getsignal(number)) is not None:  # One from C cannot be chained.
                _core.forget_signal(number)
                self._chain(number, theirs)

    def restore(self, *, can_set_handlers: bool) -> None:
        self._patches.undo()
        for number in self.chained if can_set_handlers else ():
            self._unchain(number)

    def _unchain(self, number: signal.Signals) -> None:
        self.chained -= {number}
        if self._get_handler(number) == self._handle:
            self._set_handler(number, self.theirs[number])
        _core.acknowledge_signal(number)

    def _chain(self, number: signal.Signals, theirs: Any) -> None:
        self.theirs = {number: theirs, **self.theirs}  # The signal may come at once.
        self._set_handler(number, theirs if theirs == signal.SIG_IGN else self._handle)
        self.theirs, self.chained = {**self.theirs, number: theirs}, self.chained | {number}
        self._changed()

    def _signal(self, original: Function, signalnum: int, handler: Any) -> Any:
        valid = callable(handler) or handler in (signal.SIG_DFL, signal.SIG_IGN)
        if signalnum not in tuple(self.chained) or not valid:
            return original(signalnum, handler)
        previous = self.theirs[signal.Signals(signalnum)]
        self._chain(signal.Signals(signalnum), handler)
        return previous

    def _getsignal(self, original: Function, signalnum: int) -> Any:
        handler = original(signalnum)
        return self.theirs[signal.Signals(signalnum)] if handler == self._handle else handler
