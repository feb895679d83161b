"""One piece of work that must end before the world is torn down: a function, or a tracked save."""

from __future__ import annotations

import contextvars
import inspect
import signal
import threading
from collections.abc import AsyncIterator, Callable
from typing import Any

from .._base.background_call import BackgroundCall
from .._base.clock import Latch
from .._errors import describe
from .._report import HookResult
from .._world.context import Context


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


class Work:
    """The queue owns it. Any thread or signal handler may call, and nothing here blocks.

    `always` says that it needs no peer. `unsaved`, for a save that does need its peers, says
    whether anything would be lost by skipping it. `thread` is the one that is doing the saving, and
    `is_done` says that a save has ended before anybody has waited for it.
    """

    def __init__(
        self,
        name: str,
        function: Callable[[], object],
        *,
        timeout: float,
        always: bool,
        is_save: bool = False,
        unsaved: Callable[[], bool] | None = None,
        thread: threading.Thread | None = None,
        is_done: Callable[[], object] = lambda: False,
    ) -> None:
        self.thread, self.is_done = thread, is_done
        self._signal_mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        self.name, self._function, self.timeout = name, function, timeout
        self.always, self.is_save, self.unsaved = always, is_save, unsaved
        self.began = Latch[float]()
        self.ended = Latch[HookResult]()
        self.reported = Latch[HookResult]()  # This stands, even if the work ends later.

    def start(
        self, context: Context, device: int | None, inside: contextvars.ContextVar[bool]
    ) -> None:
        """Harmless if repeated: of the threads that are started for it, only one runs it."""
        clock = context.clock

        def run() -> None:
            began = clock.now()
            if not self.began.set(began):
                return
            inside.set(True)
            # Our threads block signals, and a process that the hook starts would inherit that.
            signal.pthread_sigmask(signal.SIG_SETMASK, self._signal_mask)
            try:
                context.torch.try_to_bind(device)
                _call_to_its_end(self._function)
            except BaseException as error:
                result = HookResult(self.name, "failed", clock.now() - began, describe(error))
            else:
                result = HookResult(self.name, "finished", clock.now() - began)
            self.ended.set(result)

        if not self.began.is_set and (error := BackgroundCall(clock, "hook", run).error):
            self.ended.set(HookResult(self.name, "failed", 0.0, describe(error)))


class Hook:
    """What `nt.before_teardown` returns."""

    def __init__(self, work: Work, unqueue: Callable[[Work], None]) -> None:
        self._work, self._unqueue = work, unqueue

    @property
    def started(self) -> bool:
        """Whether its function has been called."""
        return self._work.began.is_set

    def remove(self) -> None:
        """Takes it out of the queue. Harmless if it has run or been removed."""
        self._unqueue(self._work)
