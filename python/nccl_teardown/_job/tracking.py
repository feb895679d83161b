"""Puts saves that are in flight into the queue of hooks."""

from __future__ import annotations

import concurrent.futures
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from .. import _policy
from .._calls import poll
from .._policy import Deadline, Seconds
from .hooks import SAVE_TIMEOUT, Hook

T = TypeVar("T")


def track(future: T, *, timeout: Seconds = SAVE_TIMEOUT) -> T:
    """Makes the world's teardown wait for a save or upload in flight. Returns `future`.

    It takes a concurrent.futures or torch future, or whatever dcp.async_save returned. `timeout`
    starts when the teardown begins to wait.
    """
    limit = _policy.seconds("timeout", timeout)
    inner: Any = getattr(future, "upload_completion", future)
    outcome = getattr(inner, "result", None) or getattr(inner, "wait", None)
    if not (callable(getattr(inner, "done", None)) and callable(outcome)):
        raise TypeError(f"track needs a future with done() and result(), not {future!r}")
    if (earlier := getattr(inner, "_nccl_teardown_hook", None)) is not None:
        earlier.remove()  # The latest timeout holds.
    _track(inner, outcome, type(future).__name__, limit)
    return future


def _track(future: Any, outcome: Callable[[], object], name: str, timeout: float) -> Hook:
    def wait() -> None:
        poll(future.done, Deadline.after(_policy.LONGEST))
        outcome()

    def forget_if_saved(done: concurrent.futures.Future[Any]) -> None:
        saved = not done.cancelled() and concurrent.futures.Future.exception(done) is None
        if saved and not hook.started:
            hook.remove()  # Otherwise a long job would hold every checkpoint's result.

    hook = Hook(name, wait, timeout=timeout, always=True, is_save=True)
    if isinstance(future, concurrent.futures.Future):
        future._nccl_teardown_hook = hook  # type: ignore[attr-defined]
        future.add_done_callback(forget_if_saved)
    return hook


def track_unasked(future: concurrent.futures.Future[Any]) -> None:
    """Tracks a save that the program started. A failure that it has looked at is its own affair."""
    hook = _track(future, future.result, "dcp.async_save", SAVE_TIMEOUT)

    def seen(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            if future.done():
                hook.remove()

    for name in ("result", "exception"):
        setattr(future, name, functools.partial(seen, getattr(future, name)))
