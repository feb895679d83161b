"""Starts process-group teardowns, and keeps two calls from acting on the same group."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from .. import _exit, _policy
from .._calls import Call
from .._errors import describe
from .._policy import Cause, Deadline
from .._report import Reason, Report, log_escalations
from . import devices
from . import torch_internals as internals
from .messages import Message
from .request import Request
from .target import Target
from .teardown import GroupTeardown, count_leaks

# A teardown keeps its own deadline. This is for one whose thread is stuck inside torch.
_BACKSTOP = 0.25


@dataclass(eq=False)
class _Running:
    teardown: GroupTeardown
    names: dict[int, str]  # By the id of each group, so that this holds no reference.
    call: Call[None]


@dataclass(frozen=True)
class Ending:
    report: Report
    spoiled_by: Message | None = None  # See GroupTeardown.


_running: list[_Running] = []
_lock = threading.RLock()  # A signal handler may call in.
os.register_at_fork(after_in_child=_running.clear)


def _start(request: Request) -> tuple[list[_Running], list[str]]:
    """The teardowns that cover the request, of which the last may be new, and the groups' names."""
    with _lock:
        _running[:] = [entry for entry in _running if not entry.call.done()]
        live = internals.groups()
        groups = live if request.groups is None else [g for g in request.groups if g in live]
        others = [entry for entry in _running if any(id(g) in entry.names for g in groups)]
        names, targets = [], []
        for group in groups:
            owner = next((entry for entry in others if id(group) in entry.names), None)
            if owner is None:
                targets.append(Target.of(group, request.mode_of(group)))
            elif _policy.cause_to_abort(request.mode_of(group), request.error):
                owner.teardown.interrupt(
                    Cause(Reason.INTERRUPTED, "another call asked for an abort")
                )
            names.append(owner.names[id(group)] if owner else targets[-1].name)
        if not targets:
            return others, names
        _exit.watch()
        teardown = GroupTeardown(request, targets, devices.current())
        entry = _Running(teardown, {id(t.group): t.name for t in targets}, Call(teardown.run))
        _running.append(entry)
        return [*others, entry], names


def tear_down(request: Request, interruption: Callable[[], Cause | None] = lambda: None) -> Ending:
    """Returns by the request's deadline. `interruption()` is polled, and turns it into an abort."""
    began = time.monotonic()
    limit = Deadline.after((request.peer_timeout or 0) + request.budget.timeout + _BACKSTOP)
    leaks = count_leaks()
    entries, names = _start(request)
    del request
    report = Report()
    for entry in entries:

        def overdue(teardown: GroupTeardown = entry.teardown) -> bool:
            if cause := interruption():
                teardown.interrupt(cause)
            return time.monotonic() > teardown.deadline.at + _BACKSTOP

        entry.call.wait(limit, overdue)
        part = entry.teardown.report()
        if not entry.call.succeeded():
            if entry.call.error is not None:
                part.notes.append(f"the teardown itself failed: {describe(entry.call.error)}")
            log_escalations(part)
        report.results += [result for result in part.results if result.name in names]
        report.notes += part.notes
        report.phases, report.rank = dict(part.phases), part.rank
    report.results.sort(key=lambda result: names.index(result.name))
    report.earlier_leaks = min(leaks, count_leaks())  # This teardown may have released some.
    report.seconds = time.monotonic() - began
    return Ending(report, next(filter(None, (e.teardown.spoiled_by for e in entries)), None))
