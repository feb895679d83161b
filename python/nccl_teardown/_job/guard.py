"""The context manager and decorator that ends a job well."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Generator
from types import TracebackType
from typing import Any, Literal, TypeVar, cast

from .._base.arguments import Seconds, Signals
from .._report import Report
from .current import current
from .job import Job
from .observer import is_switched_off
from .options import DEFAULT, Options
from .reports import file_for

F = TypeVar("F", bound=Callable[..., Any])


def _leave_world_to_next_init() -> None:
    """For a guard that is switched off. Its program may count on the world being gone, and torch
    would refuse to make another."""
    process = current()
    if (world := process.torch.world()) is None:
        return
    left = weakref.ref(world)

    def destroy() -> None:
        if left() is not None and left() is process.torch.world() and process.is_current:
            process.torch.destroy_plainly()

    with process.lock:
        process.patches.undo(["left world"])
        process.patches.apply({"left world": lambda p: process.torch.watch_init_call(p, destroy)})


class Guard(contextlib.ContextDecorator):
    """What `nt.guard` returns.

    Its `report` is None until the block has ended, and for a guard inside another.
    """

    def __init__(self, options: Options) -> None:
        self.report: Report | None = None
        self._options = options
        self._entries: list[tuple[int, Job | None]] = []  # With the thread that entered.

    def __enter__(self) -> Guard:
        if owed := current().owed_exits:
            raise owed.pop()
        process, options, self.report = current(), self._options, None
        if is_switched_off(process, options):
            self._entries.append((threading.get_ident(), None))
            return self
        job = Job(process, options, file=file_for(process, options))
        self._entries.append((threading.get_ident(), job))
        job.open()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        entries = list(self._entries)
        # An ExitStack can be closed by another thread than the one that entered it.
        entry = ([e for e in entries if e[0] == threading.get_ident()] or entries)[-1]
        self._entries.remove(entry)
        if (job := entry[1]) is None:
            self.report = Report()
            _leave_world_to_next_init()
        elif job.is_open:
            self.report = job.report
            # Closing a generator early is how its consumer says that it has had enough.
            job.finish(None if isinstance(error, GeneratorExit) else error)

    def __call__(self, function: F) -> F:
        """The body of an `async def` or a generator runs after the call, and is what is guarded."""

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            with self:
                return (yield from function(*args, **kwargs))

        async def async_generator(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
            with self:
                async with contextlib.aclosing(function(*args, **kwargs)) as items:
                    async for item in items:
                        yield item

        wrappers: list[tuple[Callable[[Any], bool], Callable[..., Any]]] = [
            (inspect.iscoroutinefunction, coroutine),
            (inspect.isgeneratorfunction, generator),
            (inspect.isasyncgenfunction, async_generator),
        ]
        for applies, wrapper in wrappers:
            if applies(function):
                return cast(F, functools.wraps(function)(wrapper))
        return super().__call__(function)


def guard(
    *,
    teardown_timeout: Seconds = DEFAULT.teardown_timeout,
    peer_timeout: Seconds = DEFAULT.peer_timeout,
    on_peer_failure: Literal["report", "exit"] = DEFAULT.report,
    preempt_timeout: Seconds = DEFAULT.preempt_timeout,
    wake_proxies: bool = DEFAULT.on,
    keep_watchdog: bool = DEFAULT.off,
    preempt_signals: Signals = DEFAULT.preempt_signals,
    termination_log: str | os.PathLike[str] | None = DEFAULT.none,
    hang_warning: Seconds | None = DEFAULT.hang_warning,
    hang_timeout: Seconds | None = DEFAULT.none,
) -> Guard:
    """Tears down the world however the block ends. A context manager, and a decorator.

    On success it runs the hooks, waits up to `peer_timeout` for late ranks and slow work, and
    destroys. On an exception
    it logs the traceback, tells the peers, lets local saves finish, and aborts; the
    exception goes on unchanged. If a peer fails, "report" raises PeerFailedError when the block
    ends. "exit" ends the process once it is blocked on communication, and after `peer_timeout` at
    most. The cause of a failure is also written to the file `termination_log`, if you name one.

    If one of `preempt_signals` comes and the program has no handler for it, the program stops where
    it is. Its saves and "always" hooks get `preempt_timeout`, and it then dies of that signal.

    A collective that times out or has an error also ends the job, after its saves. That replaces
    torch's watchdog for the groups that are made inside the block, unless `keep_watchdog` is set.

    Once a rank has been awaited for `hang_warning` with no progress, one rank logs which it is and
    where. After `hang_timeout` the job fails, once its saves have ended. Both also cover a process
    that has finished and cannot exit. None or 0 switches either off.

    Inside the block, torch's own destroy is guarded as by `install`. Of nested guards, the
    outermost acts. Under the runner a guard acts as it does without it. An option that you leave
    out takes its value from `install`, the runner's flag or its NCCL_TEARDOWN_ variable.
    """
    return Guard(
        Options.checked(
            teardown_timeout=teardown_timeout,
            peer_timeout=peer_timeout,
            on_peer_failure=on_peer_failure,
            preempt_timeout=preempt_timeout,
            wake_proxies=wake_proxies,
            keep_watchdog=keep_watchdog,
            preempt_signals=preempt_signals,
            termination_log=termination_log,
            hang_warning=hang_warning,
            hang_timeout=hang_timeout,
        )
    )
