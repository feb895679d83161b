"""Puts the program's hooks, its futures and the saves that it is making into the queue."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeVar

from .._base import arguments, interpreter, timing
from .._base.arguments import Seconds
from .._exit import watch_exit
from .current import current
from .options import Options
from .process import Process
from .save import Hook, Save, SaveBlock, is_inside_hook
from .shutdown import watch_main_thread
from .signals import stop_here
from .supervisor import supervise

T = TypeVar("T")


def follow_signals(process: Process) -> None:
    """Chains the signals of whoever is in charge, or the usual ones for an unguarded save."""
    in_charge = [process.options or Options(), *(j.options for j in process.jobs if j.owns_process)]
    is_guarded = process.options is not None and process.may_be_rank()
    listed = in_charge if is_guarded or process.saves.blocks() else []
    wanted = {number for options in listed for number in options.preempt_signals}
    process.signals.follow(wanted, (process.options or Options()).preempt_timeout)
    supervise(process)


def add_save(process: Process, save: Save) -> Hook:
    watch_main_thread(process)
    hook = process.saves.add(save)
    process.signals.tell_native_timer()
    return hook


def before_teardown(
    function: Callable[[], object],
    *,
    when: Literal["success", "always"] = "success",
    timeout: Seconds = timing.SAVE_TIMEOUT,
) -> Hook:
    """Calls `function()` once, before the world is torn down. Returns a handle with `remove()`.

    It runs on a thread of its own, on the caller's GPU, and is abandoned after `timeout`. It may be
    an `async def` or a generator. With `when="always"` it runs after a failure too, and must then
    not need any peer. Otherwise a failure leaves it queued for the next attempt, and an exception
    that is being handled puts it off until the job is known to have succeeded.
    """
    if not callable(function):
        raise TypeError(f"before_teardown needs a function, not {function!r}")
    always = arguments.choice("when", when, ("success", "always")) == "always"
    name = getattr(function, "__qualname__", type(function).__name__)
    limit = arguments.seconds("timeout", timeout)
    return add_save(current(), Save(name, function, timeout=limit, always=always))


def track(future: T, *, timeout: Seconds = timing.SAVE_TIMEOUT) -> T:
    """Makes the world's teardown wait for a save or upload in flight. Returns `future`.

    It takes a concurrent.futures or torch future, or whatever dcp.async_save returned. `timeout`
    starts when the teardown begins to wait for saves.
    """
    limit = arguments.seconds("timeout", timeout)
    inner: Any = getattr(future, "upload_completion", future)
    outcome = getattr(inner, "result", None) or getattr(inner, "wait", None)
    if not (callable(getattr(inner, "done", None)) and callable(outcome)):
        raise TypeError(f"track needs a future with done() and result(), not {future!r}")
    if (earlier := getattr(inner, "_nccl_teardown_hook", None)) is not None:
        earlier.remove()  # The latest timeout holds.
    _track(inner, outcome, type(future).__name__, limit)
    return future


def _track(future: Any, outcome: Callable[[], object], name: str, timeout: float) -> Hook:
    process = current()

    def wait() -> None:
        process.clock.never().poll(future.done)
        outcome()

    save = Save(name, wait, timeout=timeout, always=True, is_in_flight=True, is_done=future.done)
    hook = add_save(process, save)

    def forget_if_saved(done: Any) -> None:
        if _succeeded(done) and not hook.started:
            hook.remove()  # Otherwise a long job would hold every checkpoint's result.

    if isinstance(future, concurrent.futures.Future):
        future._nccl_teardown_hook = hook  # type: ignore[attr-defined]
        future.add_done_callback(forget_if_saved)
    elif type(future).__module__.startswith("torch") and hasattr(future, "add_done_callback"):
        future.add_done_callback(forget_if_saved)
    return hook


def _succeeded(done: Any) -> bool:
    if isinstance(done, concurrent.futures.Future):
        # Through the class, so that this does not count as the program's own look at it.
        return not done.cancelled() and concurrent.futures.Future.exception(done) is None
    try:
        done.value()
    except Exception:
        return False
    return True


def track_unasked(future: concurrent.futures.Future[Any]) -> None:
    """Tracks a save that the program started. A failure that it has looked at is its own affair."""
    hook = _track(future, future.result, "dcp.async_save", timing.SAVE_TIMEOUT)

    def seen(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            if future.done():
                hook.remove()

    for name in ("result", "exception"):
        setattr(future, name, functools.partial(seen, getattr(future, name)))


@contextlib.contextmanager
def save_block(process: Process, block: SaveBlock) -> Iterator[None]:
    failure, is_unasked = None, block.is_unasked
    _stop_if_ending(process, is_start=True)
    try:
        watch_exit(process.context) if is_unasked else watch_main_thread(process)
        process.saves.add(block)
        process.exit.postpone(timing.EXIT_TIMEOUT)
        process.signals.tell_native_timer() if is_unasked else follow_signals(process)
        yield
    except BaseException as error:
        failure = interpreter.as_failure(error)
        raise
    finally:
        block.end(process.clock, failure)
        del failure
        if not block.began.is_set or is_unasked:  # Otherwise whoever waits for it reports it.
            process.saves.remove(block)
        _after_save(process, block)


def is_saving(process: Process) -> bool:
    """Whether the calling thread is inside a block."""
    return any(
        block.thread is process.context.system.current_thread() for block in process.saves.blocks()
    )


def _stop_if_ending(process: Process, *, is_start: bool = False) -> None:
    """While the process is being ended, the program starts nothing between two saves."""
    system, has_begun = process.context.system, process.exit.has_begun.is_set
    if not (has_begun or process.signals.is_dying()) or is_inside_hook() or is_saving(process):
        return
    if not process.is_side_thread():
        # Before that, the main thread may be on its way to a checkpoint that a peer has begun.
        if has_begun:
            stop_here(process.clock)
    elif is_start and not process.saves.may_be_helping(system.current_thread()):
        stop_here(process.clock)


def _after_save(process: Process, block: SaveBlock) -> None:
    process.signals.tell_native_timer() if block.is_unasked else follow_signals(process)
    _stop_if_ending(process)
    process.signals.deliver_held()  # Last, since the program's handler may raise.


def saving(timeout: Seconds = 600) -> contextlib.AbstractContextManager[None]:
    """Marks a block as a save. For `timeout` seconds, SIGTERM and a peer's failure wait for it.

    SIGTERM is delivered when the block ends, and `preempt_timeout` starts again then. A teardown on
    another thread waits for it as for a tracked save. `torch.save`, `dcp.save` and the checkpoints
    of the common frameworks count as such blocks without this.
    """
    return _saving(arguments.seconds("timeout", timeout))


@contextlib.contextmanager
def _saving(timeout: float) -> Iterator[None]:
    process = current()  # Only now, since a decorator outlasts a fork.
    with save_block(process, SaveBlock(process.context, "saving", timeout, is_unasked=False)):
        yield
