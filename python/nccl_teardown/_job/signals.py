"""Puts one handler in front of the program's own, for each signal that asks a job to end.

A program's handler runs as it would without us, only not in the middle of a save. A program that
has none stops where it is, and the supervisor ends the process. Nothing is raised into it.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any, NoReturn

from .. import _core
from .._base import timing
from .._base.background_call import BackgroundCall
from .._base.clock import Clock, Deadline
from .._base.patching import Function, Patches
from .._base.stop import Notice, interruption
from .._base.threads import Place
from .._context import Context
from .._errors import exit_code
from .._world.world import World
from .save_queue import SaveQueue


class Signals:
    """The Process owns it. `follow` acts only on the main thread, and any thread may call the rest.

    While a signal is chained, the program sees and sets only its own handler. One that it ignores
    stays ignored. A native handler notes each arrival, also while Python cannot run.
    """

    def __init__(self, context: Context, saves: SaveQueue) -> None:
        self._context, self._clock, self._hurry, self._saves = (
            context,
            context.clock,
            context.hurry,
            saves,
        )
        self._patches = Patches()
        self._set_handler: Function = signal.signal
        self._get_handler: Function = signal.getsignal
        self.chained: frozenset[signal.Signals] = frozenset()
        self._theirs: dict[int, Any] = {}  # Also of one that is no longer chained, but in hand.
        self._limit = timing.PREEMPT_TIMEOUT
        self.held: dict[signal.Signals, None] = {}  # They have come, and wait for a save.
        self.world: World | None = None  # Set once its ranks may make checkpoints together.
        self._joining: tuple[int, Deadline] | None = None  # A checkpoint that a peer has begun.
        self._deferrals: list[list[SystemExit]] = []

    # The chain.

    def follow(self, wanted: set[signal.Signals], preempt_timeout: float) -> None:
        """Chains exactly these."""
        self._limit = preempt_timeout
        if self._context.system.can_handle_signals() and wanted != self.chained:
            if not self.chained:
                self._patches.undo()
                self._set_handler, self._get_handler = signal.signal, signal.getsignal
                self._patches.wrap(signal, "signal", self._signal)
                self._patches.wrap(signal, "getsignal", self._getsignal)
            for number in self.chained - wanted:
                self._unchain(number)
            for number in wanted - self.chained:
                # A handler that native code has set cannot be chained, and keeps its signal.
                theirs = signal.getsignal(number)
                if callable(theirs) or not (theirs is None or _core.has_handler(number)):
                    self._chain(number, theirs)
            if not self.chained:
                self._patches.undo()
        self.tell_native_timer()

    def _chain(self, number: signal.Signals, theirs: Any) -> None:
        self._theirs = {number: theirs, **self._theirs}  # The signal may come at once.
        self._set_handler(number, theirs if theirs == signal.SIG_IGN else self._handle_signal)
        self._theirs, self.chained = {**self._theirs, number: theirs}, self.chained | {number}
        self.tell_native_timer()
        _core.watch_signal(number)

    def _unchain(self, number: signal.Signals) -> None:
        self.chained -= {number}
        if self._get_handler(number) == self._handle_signal:
            self._set_handler(number, self._theirs[number])
        self._theirs[number] = signal.SIG_IGN  # So that the program's handler can be collected.
        _core.forget_signal(number)
        if self.held.pop(number, False) is None:
            signal.raise_signal(number)

    def _signal(self, original: Function, signalnum: int, handler: Any) -> Any:
        valid = callable(handler) or handler in (signal.SIG_DFL, signal.SIG_IGN)
        signalnum = operator.index(signalnum)  # As Python does.
        if signalnum not in self.chained or not valid:
            return original(signalnum, handler)
        previous = self._theirs[signalnum]
        self._chain(signal.Signals(signalnum), handler)
        return previous

    def _getsignal(self, original: Function, signalnum: int) -> Any:
        handler = original(signalnum)
        return (
            self._theirs[operator.index(signalnum)] if handler == self._handle_signal else handler
        )

    def _is_fatal(self, number: int) -> bool:
        return bool(self._theirs.get(number, signal.SIG_DFL) == signal.SIG_DFL)

    def has_own_handler(self) -> bool:
        """Whether the program has asked to see a launcher's SIGTERM, or to ignore it."""
        return signal.SIGTERM in self.chained and not self._is_fatal(signal.SIGTERM)

    def tell_native_timer(self) -> None:
        """Says how long a fatal signal may wait for the GIL. Call when the saves have changed."""
        limit = self._limit + max((block.remaining() for block in self._saves.blocks()), default=0)
        _core.note_saves(not self._saves.is_empty() or bool(self._saves.blocks()))
        if self._saves.is_empty():
            limit = min(limit, timing.SIGNAL_WITHOUT_PYTHON)
        for number in self.chained:
            is_fatal = self._is_fatal(number)
            _core.limit_signal(number, limit if is_fatal else timing.FOREVER, is_fatal)

    # Saves.

    def _is_held(self, number: signal.Signals) -> bool:
        if self._hurry.fatal_notice is not None:
            return False
        if any(block.holds_signals for block in self._saves.blocks()):
            return True
        joining, world = self._joining, self.world
        return bool(
            joining and world and world.checkpoints < joining[0] and not joining[1].passed()
        )

    def _look_for_checkpoint(self, number: signal.Signals) -> None:
        """If a peer has begun a checkpoint, it is whole only with this rank's part."""
        if (world := self.world) and world.peers and not (self._joining or world.closed.is_set):
            self._clock.after(timing.SIGNAL_SPREAD - _core.signal_age(number)).wait()
            if world.peers.has_begun_checkpoint(following := world.checkpoints + 1, self._limit):
                self._joining = following, self._clock.after(self._limit)

    def deliver_held(self) -> None:
        """Call when a save has ended. The signal's time starts now."""
        for number in tuple(self.held):
            if not self._is_held(number) and self.held.pop(number, False) is None:
                if self._context.system.can_handle_signals() and not self._is_fatal(number):
                    _core.forget_signal(number)
                    self._handle_signal(number, sys._getframe())
                    continue
                _core.forget_signal(number)
                signal.pthread_kill(threading.main_thread().ident or 0, number)

    # Arrivals.

    def waiting(self) -> list[signal.Signals]:
        """Those that have come, and take effect once the saves in flight have ended."""
        notice = self._hurry.fatal_notice
        return list(self.held) if notice is None else [notice.number]

    def is_dying(self) -> bool:
        """Whether plain Python would have been killed by now."""
        has_come = (n for n in self.chained if n in self.held or _core.signal_age(n) >= 0)
        return self._hurry.fatal_notice is not None or any(map(self._is_fatal, has_come))

    def has_come(self) -> bool:
        """Also one that the main thread has yet to see."""
        return self._hurry.notice.is_set or any(_core.signal_age(n) >= 0 for n in self.chained)

    def look(self) -> None:
        """For the supervisor, since the main thread may be blocked in native code."""
        for number in (number for number in self.chained if _core.signal_age(number) >= 0):
            _core.acknowledge_signal(number)
            if self._is_fatal(number) or _core.signal_age(number) < self._limit:
                self._arrive(number)
        self.deliver_held()
        notice = self._hurry.notice.value
        if notice is not None and not notice.is_fatal and notice.end.passed():
            self._hurry.lapse()

    def _arrive(self, number: signal.Signals) -> bool:
        """Sets the hurry. False if the signal is held instead."""
        is_fatal, hurry = self._is_fatal(number), self._hurry
        if is_fatal and not (self._is_held(number) or hurry.fatal_notice):
            self._look_for_checkpoint(number)
        if self._is_held(number):
            self.held[number] = None
        elif number not in self.held:
            if is_fatal and not hurry.fatal_notice:
                hurry.lapse()
            end = self._clock.after(self._limit - max(_core.signal_age(number), 0))
            hurry.notice.set(
                Notice(end.shifted(-self._limit * timing.SIGNAL_RESERVE), end, number, is_fatal)
            )
        return number not in self.held

    def _handle_signal(self, signalnum: int, frame: FrameType | None) -> None:
        number = signal.Signals(signalnum)
        is_due = self._arrive(number)
        self._context.changed.ring()
        if not is_due:
            return
        if self._is_fatal(number):
            # Stopping in `logging` would keep its locks from the hooks and from us.
            modules = (Place(caller).module for caller, _ in traceback.walk_stack(frame))
            if frame is not None and any(name.partition(".")[0] == "logging" for name in modules):
                BackgroundCall(self._clock, "signal", functools.partial(self._repeat, number))
                return
            stop_here(self._clock)
        _core.forget_signal(number)
        try:
            if callable(theirs := self._theirs[number]):
                theirs(signalnum, frame)
        except SystemExit as request:
            if not self._deferrals:
                raise
            self._deferrals[-1].append(request)
            if exit_code(request):
                self._hurry.exiting.set(interruption(number))

    def _repeat(self, number: signal.Signals) -> None:
        self._clock.after(timing.FIRST_POLL).wait()
        signal.pthread_kill(threading.main_thread().ident or 0, number)

    @contextlib.contextmanager
    def deferring_exits(self) -> Iterator[list[SystemExit]]:
        """For the end of a job, which a handler's sys.exit must not cut short. Gives those."""
        asked: list[SystemExit] = []
        self._deferrals = [*self._deferrals, asked]
        try:
            yield asked
        finally:
            self._deferrals = [other for other in self._deferrals if other is not asked]


def stop_here(clock: Clock) -> NoReturn:
    """Keeps the calling thread from the program's code while another ends the process."""
    while True:
        with contextlib.suppress(Exception, KeyboardInterrupt, SystemExit):  # Other handlers'.
            clock.never().wait()
