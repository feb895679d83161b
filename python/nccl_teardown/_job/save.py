"""One piece of work that the end of a job waits for: a hook, a tracked future, or a save that some
thread is making now."""

from __future__ import annotations

import contextvars
import inspect
import signal
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from .._base import threads
from .._base.background_call import BackgroundCall
from .._base.clock import Clock, Latch
from .._context import Context
from .._diagnosis import errors
from .._diagnosis.evidence import CAUSE
from .._errors import describe
from .._report import HookResult
from .._torch.calls import Activity
from .._torch.target import Target
from .._world.progress import ProgressMeter, awaits_peer

_SAVE = contextvars.ContextVar("is inside a hook", default=False)


def is_inside_hook() -> bool:
    return _SAVE.get()


def _call_to_its_end(function: Callable[[], object]) -> None:
    """Calling an `async def` or a generator function runs none of its body."""
    work: Any = function()
    if inspect.isgenerator(work):
        for _ in work:
            pass
    elif inspect.iscoroutine(work) or inspect.isasyncgen(work):
        import asyncio  # Here, because it is slow to import and few hooks need it.

        asyncio.run(work if inspect.iscoroutine(work) else _exhaust(work))


async def _exhaust(items: AsyncIterator[object]) -> None:
    async for _ in items:
        pass


class Save:
    """The queue owns it. Any thread or signal handler may call, and only `look` blocks.

    `always` says that it needs no peer, and `is_in_flight` that it is under way without our call.
    `unsaved`, for one that does need its peers, says whether skipping it would lose anything.
    `is_done` says that it has ended before anybody has waited for it.
    """

    def __init__(
        self,
        name: str,
        function: Callable[[], object] | None,
        *,
        timeout: float,
        always: bool,
        is_in_flight: bool = False,
        unsaved: Callable[[], bool] | None = None,
        is_done: Callable[[], object] = lambda: False,
    ) -> None:
        self.name, self._function, self.timeout = name, function, timeout
        self.always, self.is_in_flight, self.unsaved = always, is_in_flight, unsaved
        self.is_done = is_done
        self._signal_mask = signal.pthread_sigmask(signal.SIG_BLOCK, ()) if function else set()
        self.thread: threading.Thread | None = None  # Known only if it may wait for a peer.
        self.new_threads: list[threading.Thread] = []  # Those that its function has left running.
        self._meter: ProgressMeter | None = None
        self.began = Latch[float]()  # When the end of the job first called it or waited for it.
        self.ended = Latch[HookResult]()
        self.is_blocked = Latch[None]()  # On a rank that has failed.
        self.reported = Latch[HookResult]()  # This stands, even if the work ends later.
        self.may_use_threads = True
        self.has_own_error = False  # Whether it failed with an error that is no symptom.

    def start(self, context: Context, device: int | None) -> None:
        """Harmless if repeated: of the threads that are started for it, only one runs it."""
        clock = context.clock

        def run() -> None:
            if not self.began.set(clock.now()):
                return
            _SAVE.set(True)
            # Our threads block signals, and a process that the hook starts would inherit that.
            signal.pthread_sigmask(signal.SIG_SETMASK, self._signal_mask)
            self.thread = None if self.always else context.system.current_thread()
            before, failure = threads.of_program(), None
            try:
                context.torch.try_to_bind(device)
                with context.system.as_ordinary_thread():
                    _call_to_its_end(self._function or (lambda: None))
            except BaseException as error:
                failure = error
            self._function = None  # It holds its module's variables.
            if not self.is_in_flight:
                self.new_threads = [new for new in threads.of_program() if new not in before]
            self.end(clock, failure)

        if not self.began.is_set and (error := BackgroundCall(clock, "hook", run).error):
            self.end(clock, error)

    def end(self, clock: Clock, error: BaseException | None) -> None:
        seconds = 0.0 if self.began.value is None else clock.now() - self.began.value
        if error is None:
            self.ended.set(HookResult(self.name, "finished", seconds))
        else:
            self.has_own_error = errors.classify(error)[0] == CAUSE
            self.ended.set(HookResult(self.name, "failed", seconds, describe(error)))

    def look(self, context: Context, targets: Sequence[Target], device: int | None) -> None:
        """Call now and then once a peer has failed. A long copy from the device is no wait for
        that peer, so here the device counts only if it may have NCCL work."""
        if self.thread is None or self.ended.is_set or self.is_blocked.is_set:
            return
        self._meter = self._meter or ProgressMeter(context)
        progress = self._meter.look(self.thread)
        if progress.is_blocked and (
            progress.activity is Activity.PEERS or awaits_peer(context, targets, device, None)
        ):
            self.is_blocked.set(None)


class SaveBlock(Save):
    """A save that the calling thread is making. One that the program has not told us of is
    `is_unasked`: it is waited for like any other, but its errors stay the program's business."""

    def __init__(
        self,
        context: Context,
        name: str,
        timeout: float,
        *,
        is_unasked: bool,
        is_one_file: bool = False,
    ) -> None:
        super().__init__(name, None, timeout=timeout, always=True, is_in_flight=True)
        self.may_use_threads = not is_one_file
        self.thread, self.is_unasked = context.system.current_thread(), is_unasked
        self._limit = context.clock.after(timeout)
        # Another thread's save must not keep the program from a handler that ends its training.
        self.holds_signals = not is_unasked or self.thread is context.system.main_thread()

    def start(self, context: Context, device: int | None) -> None:
        self.began.set(context.clock.now())

    def remaining(self) -> float:
        return 0 if self.ended.is_set or self.is_blocked.is_set else self._limit.remaining()


class Hook:
    """What `nt.before_teardown` returns."""

    def __init__(self, save: Save, unqueue: Callable[[Save], None]) -> None:
        self._save, self._unqueue = save, unqueue

    @property
    def started(self) -> bool:
        """Whether its function has been called."""
        return self._save.began.is_set

    def remove(self) -> None:
        """Takes it out of the queue. Harmless if it has run or been removed."""
        self._unqueue(self._save)
