"""destroy_process_group: the hooks, and then the groups."""

from __future__ import annotations

import dataclasses
import logging
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

from .. import _exit, _policy
from .._groups import running
from .._groups import session as sessions
from .._groups import torch_internals as internals
from .._groups.request import Request
from .._policy import Cause, Modes, Seconds
from .._report import Report, log
from . import hooks


def handling_failure() -> BaseException | None:
    """The exception that is being handled, or that is ending the interpreter."""
    return _policy.failure(sys.exc_info()[1] or _exit.uncaught())


def is_well() -> bool:
    """Whether this rank knows of no failure in the world that exists now."""
    session = sessions.current()
    return session is None or session.failure is None


def end(
    request: Request,
    interruption: Callable[[], Cause | None] = lambda: None,
    *,
    with_hooks: bool = True,
) -> running.Ending:
    if request.groups is not None or internals.world() is None:
        return running.tear_down(request, interruption)
    began = time.monotonic()
    # Only the world takes the exception being handled for its cause. Code often tears a subgroup
    # down inside an `except`, and carries on.
    error = request.error or handling_failure()
    success = error is None and is_well()
    interim = Report()  # Answers for a lost save if a signal handler raises before the end.
    if with_hooks:
        hooks.run(interim, success=success, cut_off=lambda: interruption() is not None)
    if skipped := [hook.name for hook in interim.hooks if hook.status == "skipped"]:
        # The exception may yet be caught, and then nothing else would tell of this.
        log(logging.WARNING, None, f"skipped because of an error: {', '.join(skipped)}")
    ending = running.tear_down(dataclasses.replace(request, error=error), interruption)
    if not with_hooks:
        hooks.put_off(success=success and ending.report.clean)
    ending.report.hooks = interim.hooks
    ending.report.seconds = time.monotonic() - began
    _exit.fail_on_lost_saves(ending.report)
    interim._raised = True
    return ending


def destroy_process_group(
    group: Any = None,
    *,
    timeout: Seconds = 30,
    grace: Seconds | None = None,
    mode: Modes = "auto",
    error: BaseException | None = None,
    peer_timeout: Seconds | None = None,
    graphs: Iterable[Any] = (),
    wake_proxies: bool = False,
) -> Report:
    """Tears down one torch process group, a sequence of them, or the world, within `timeout`.

    A group is destroyed if all its members arrive within `grace` with their work done and ask for
    that; otherwise all of them abort it. `mode` is "auto", "destroy", "abort", or a mapping from
    groups to these. "auto" aborts at once after an error: `error`, a peer's, or for the world the
    exception being handled. `graphs` are CUDA graphs to reset first.

    Two waits come before the deadline starts: the world's hooks, and `peer_timeout` for late peers.
    Trouble goes into the report. Only wrong arguments raise, and then nothing has been touched.
    """
    request = Request.checked(
        group,
        timeout=timeout,
        grace=grace,
        mode=mode,
        error=error,
        peer_timeout=peer_timeout,
        graphs=graphs,
        wake_proxies=wake_proxies,
    )
    return end(request).report
