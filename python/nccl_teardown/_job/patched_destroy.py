"""What torch's and the frameworks' own destroy calls do once they are patched."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from typing import Any

from .._errors import PeerFailedError
from .._groups import running
from .._groups import session as sessions
from .._groups import torch_internals as internals
from .._groups.request import Request
from .._patching import Function
from .._policy import Budget
from . import hooks, world
from .options import Options
from .supervisor import supervisor

# For a subgroup that is destroyed during an exception, while its peers may be blocked.
_HURRIED_GRACE = 2.0

_collected = threading.local()


@contextlib.contextmanager
def collecting() -> Iterator[list[Any]]:
    """Lists the subgroups that this thread asks torch to destroy, and leaves them alive."""
    _collected.groups = groups = list[Any]()
    try:
        yield groups
    finally:
        _collected.groups = None


def finish_saves() -> None:
    report = hooks.finish_saves(success=world.handling_failure() is None and world.is_well())
    if supervisor.job is not None and report.hooks:
        supervisor.job.record(report)


def request_for(groups: Any, error: BaseException | None = None) -> Request:
    options = supervisor.options or Options()
    # A call during an exception may be all that keeps the peers from hearing of it.
    aside = supervisor.called_aside()
    patient = not aside and world.handling_failure() is None
    hurried = groups is not None and not aside and not patient
    return Request.checked(
        groups,
        timeout=options.teardown_timeout,
        grace=min(_HURRIED_GRACE, options.teardown_timeout / 2) if hurried else None,
        error=error,
        peer_timeout=options.peer_timeout if patient else None,
        wake_proxies=options.wake_proxies,
    )


def tear_down(
    groups: Any, *, error: BaseException | None = None, within: float | None = None
) -> None:
    """Raises if the program must not go on with what it has."""
    job = supervisor.job
    request = request_for(groups, error)
    if within is not None and within < request.budget.timeout:
        grace = min(Budget.of(within).grace, request.budget.grace)
        request = dataclasses.replace(request, budget=Budget(within, grace))
    interruption = job.interruption if job else lambda: None
    # After a restart the job goes on, so its hooks stay for its real end.
    ending = world.end(request, interruption, with_hooks=not supervisor.called_aside())
    if job is not None:
        job.record(ending.report)
    if request.peer_timeout is not None:
        _raise_peer_failure(ending)
    if job is None and internals.world() is None:
        supervisor.drop_monitor()


def _raise_peer_failure(ending: running.Ending) -> None:
    if supervisor.job and supervisor.monitor and (failure := supervisor.monitor.peer_failure()):
        raise failure
    if ending.spoiled_by is not None:
        raise PeerFailedError(ending.spoiled_by.rank, ending.spoiled_by.text)


def destroy_process_group(original: Function, group: Any = None) -> Any:
    if sessions.world_is_inherited():
        return None
    doomed = internals.world() if group is None else group
    if supervisor.options is None or not any(doomed is live for live in internals.groups()):
        return original(group)  # Raises torch's own error, if this is one.
    collected = getattr(_collected, "groups", None)
    if collected is not None and doomed is not internals.world():
        collected.append(doomed)
        return None
    del doomed
    tear_down(group)
    return None
