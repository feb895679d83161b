"""SIGTERM: the program's own handler still runs, and the end comes in time even if it cannot."""

from __future__ import annotations

import logging
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from .. import _core, _exit
from .._calls import Call
from .._errors import describe, exit_code
from .._groups import devices
from .._patching import Function, Patches
from .._policy import LONGEST, Deadline
from .._report import log

SIGTERM_EXIT_CODE = 128 + signal.SIGTERM

_active: list[Preemption] = []


class Preemption:
    """Chains the program's handler, also one that is set later. Make it on the main thread.

    Python runs handlers on the main thread only, so a watcher takes over when that thread is
    blocked in native code. It calls `end(code)`, which must not return. `enforce` says that the
    process is ours to end at `limit` even if the program's handler chose to carry on.
    """

    def __init__(self, limit: float, end: Callable[[int], None], *, enforce: bool) -> None:
        self.limit = limit
        # While set, an exit that the signal asks for is kept in `pending` instead of raised.
        self.deferring = False
        self.pending: SystemExit | None = None
        # Set once the interpreter is exiting, where it would ignore a SystemExit.
        self.leaving = False
        self._end, self._enforce = end, enforce
        self._handled = threading.Event()
        self._stopped = threading.Event()
        self._called_aside = False
        self._set_handler = signal.signal
        self._theirs: Any = signal.getsignal(signal.SIGTERM)
        self._patches = Patches()
        if self._theirs is None:  # Set from C, so it cannot be chained.
            return
        _core.forget_sigterm()
        self._chain(self._theirs)
        self._patches.wrap(signal, "signal", self._signal)
        self._patches.wrap(signal, "getsignal", self._getsignal)
        _active[:] = [self]
        self._watcher = Call(self._watch)

    def _chain(self, theirs: Any) -> None:
        self._set_handler(signal.SIGTERM, theirs if theirs == signal.SIG_IGN else self._handle)
        self._theirs = theirs
        _core.watch_sigterm(self.limit if self._is_fatal() else LONGEST)

    def _is_fatal(self) -> bool:
        return self._enforce or not callable(self._theirs)

    def _signal(self, original: Function, signalnum: int, handler: Any) -> Any:
        valid = callable(handler) or handler in (signal.SIG_DFL, signal.SIG_IGN)
        if signalnum != signal.SIGTERM or not valid:
            return original(signalnum, handler)
        previous = self._theirs
        self._chain(handler)
        return previous

    def _getsignal(self, original: Function, signalnum: int) -> Any:
        handler = original(signalnum)
        return self._theirs if handler == self._handle else handler

    def _handle(self, signalnum: int, frame: FrameType | None) -> None:
        _core.acknowledge_sigterm()
        if self.leaving and not callable(self._theirs):
            return  # The watcher ends the process.
        self._handled.set()
        if self._called_aside:
            self._called_aside = False
            return
        try:
            if not callable(self._theirs):
                if self.pending is not None:
                    return  # A second signal must not cut the first one's clean-up short.
                self.pending = SystemExit(SIGTERM_EXIT_CODE)
                raise self.pending
            self._theirs(signalnum, frame)
        except SystemExit as request:
            if not self.deferring:
                raise
            self.pending = request

    def remaining(self) -> float | None:
        """Seconds until the process must be gone, or None if no signal came."""
        age = _core.sigterm_age() if self in _active else -1
        return None if age < 0 else max(self.limit - age, 0.0)

    def _until(self, fraction: float) -> float:
        return max(self.limit * fraction - _core.sigterm_age(), 0.0)

    def _watch(self) -> None:
        while not self._stopped.wait(0.2):
            if _core.sigterm_age() >= 0:
                _core.acknowledge_sigterm()
                self._see_it_through()

    def _see_it_through(self) -> None:
        theirs, fatal = self._theirs, self._is_fatal()
        if fatal:
            _exit.arm(self._until(1), SIGTERM_EXIT_CODE)
        patience = self._until(0.25) if callable(theirs) else min(self._until(0.25), 1.0)
        if not self._handled.wait(patience):
            code = self._call_aside(theirs) if callable(theirs) else SIGTERM_EXIT_CODE
            if code is not None or (fatal and not self._handled.wait(self._until(0.5))):
                log(logging.WARNING, None, "SIGTERM came while the main thread was blocked")
                self._finish(SIGTERM_EXIT_CODE if code is None else code)
        if self._stopped.wait(self._until(0.95 if fatal else 0.7)):
            return
        if fatal:
            log(logging.ERROR, None, f"still running {self.limit:g} s after SIGTERM")
            self._finish(SIGTERM_EXIT_CODE)
        elif not self.deferring:  # The program has chosen to go on, so its end is in no hurry.
            self._handled.clear()
            _core.forget_sigterm()

    def _finish(self, code: int) -> None:
        _exit.arm(self._until(1), SIGTERM_EXIT_CODE)
        self._end(code)

    def _call_aside(self, theirs: Function) -> int | None:
        """Runs the program's handler here. Returns the exit code if it asked for one."""

        def handle() -> None:
            devices.try_to_bind(devices.current())
            theirs(signal.SIGTERM, None)

        self._called_aside = True
        call = Call(handle)
        if not call.wait(Deadline.after(self._until(0.9))) or call.error is None:
            return None
        if not isinstance(call.error, SystemExit):
            log(logging.ERROR, None, f"the SIGTERM handler raised {describe(call.error)}")
        return exit_code(call.error)

    def restore(self) -> None:
        if self not in _active:
            return
        _active.clear()
        self._patches.undo()
        ours = signal.getsignal(signal.SIGTERM) == self._handle
        if ours and threading.current_thread() is threading.main_thread():
            self._set_handler(signal.SIGTERM, self._theirs)

    def stop(self) -> None:
        if self in _active:
            self.restore()
            _core.acknowledge_sigterm()
            self._stopped.set()
            self._watcher.wait(Deadline.after(0.05))


# A forked worker dies of SIGTERM as it would without us.
os.register_at_fork(after_in_child=lambda: _active[0].restore() if _active else None)
