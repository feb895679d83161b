"""Puts the program's hooks, and its saves that are in flight, into the queue."""

from __future__ import annotations

import concurrent.futures
import functools
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from .._base import arguments, timing
from .._base.arguments import Seconds
from .hooks import Hook, Work
from .process import current

T = TypeVar("T")


def before_teardown(
    function: Callable[[], object],
    *,
    when: Literal["success", "always"] = "success",
    timeout: Seconds = timing.SAVE_TIMEOUT,
) -> Hook:
    """Calls `function()` once, before the world is torn down. Returns a handle with `remove()`.

    It runs on a thread of its own, on the caller's GPU, and is abandoned after `timeout`. It may be
    an `async def` or a generator. With `when="always"` it runs after a failure too, and must then
    not need any peer. Otherwise a failure leaves it queued for the next attempt.
    """
    if not callable(function):
        raise TypeError(f"before_teardown needs a function, not {function!r}")
    always = arguments.choice("when", when, ("success", "always")) == "always"
    name = getattr(function, "__qualname__", type(function).__name__)
    limit = arguments.seconds("timeout", timeout)
    return current().add_hook(Work(name, function, timeout=limit, always=always))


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

    work = Work(name, wait, timeout=timeout, always=True, is_save=True, is_done=future.done)
    hook = process.add_hook(work)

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
