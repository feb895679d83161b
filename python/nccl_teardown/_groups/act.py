"""Frees every backend at once, each on a thread of its own, and says what came of it."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence

from .. import _core
from .._calls import Call, poll
from .._errors import describe
from .._policy import Cause, Deadline
from .._report import Outcome, Reason, Result
from . import devices, gloo_backend, nccl_backend
from . import torch_internals as internals
from .target import Kind, Target
from .torch_internals import Backend

# How long frees are held back for an abort that has not raised its flag.
_FLAG_LIMIT = 0.5
_WORST_FIRST = [Outcome.ABANDONED, Outcome.FAILED, Outcome.ABORTED, Outcome.DESTROYED]


class Act:
    """Starts the frees. For the one thread that runs the teardown, and it never blocks.

    Each backend gets exactly one of shutdown() and abort(): after either has begun, the other
    would hang or free twice. `cause_for` says why one is aborted, or None.
    """

    def __init__(
        self,
        targets: Sequence[Target],
        cause_for: Callable[[Target, Kind], Cause | None],
        *,
        library: _core.Library | None,
        device: int | None,
        grace_end: Deadline,
        interruption: Callable[[], Cause | None],
    ) -> None:
        self._library, self._device = library, device
        self._grace_end, self._interruption = grace_end, interruption
        self._flag_deadline = Deadline.after(_FLAG_LIMIT)
        steps = [
            (target, kind, backend, cause_for(target, kind))
            for target in targets
            for kind, backend in target.backends
        ]
        self._flags_down = {id(b) for _, kind, b, cause in steps if cause and kind.is_nccl}
        self._calls: dict[str, list[tuple[Kind, Cause | None, Call[Cause | None]]]] = {}
        for target, kind, backend, cause in sorted(steps, key=lambda step: step[3] is None):
            call = Call(functools.partial(self._free, target, kind, backend, cause))
            self._calls.setdefault(target.key, []).append((kind, cause, call))

    def _flag_is_up(self, backend: Backend) -> None:
        """A free waits for the whole device, so none starts until every abort flag is up."""
        self._flags_down.discard(id(backend))
        poll(lambda: not self._flags_down, self._flag_deadline)

    def _free(
        self, target: Target, kind: Kind, backend: Backend, cause: Cause | None
    ) -> Cause | None:
        abort = cause is not None
        if kind is Kind.GLOO:
            return gloo_backend.free(backend, cause, self._grace_end, self._interruption)
        if kind is Kind.OTHER:
            devices.try_to_bind(self._device)
            backend.abort() if abort else backend.shutdown()
            return cause
        bound = getattr(target.group.bound_device_id, "index", None)
        try:
            devices.bind(self._device if bound is None else bound)
        except RuntimeError:  # CUDA is in an error state, and the abort is needed all the more.
            abort, cause = True, cause or Cause(Reason.NCCL_ERROR, "CUDA is in an error state")
        begun = functools.partial(self._flag_is_up, backend)
        if kind is Kind.NCCL2:
            nccl_backend.free_nccl2(backend, self._library, abort=abort, begun=begun)
        else:
            if not abort:
                internals.wait_for_completion_hooks(target.group)
            nccl_backend.free_classic(backend, abort=abort, begun=begun)
        return cause

    def wait(self, seconds: float) -> bool:
        deadline = Deadline.after(seconds)
        return all(call.wait(deadline) for steps in self._calls.values() for *_, call in steps)

    def unreleased(self) -> list[Call[Cause | None]]:
        return [
            call for steps in self._calls.values() for *_, call in steps if not call.succeeded()
        ]

    def nccl_is_stuck(self) -> bool:
        steps = (step for steps in self._calls.values() for step in steps)
        return any(kind.is_nccl and not call.done() for kind, _, call in steps)

    def result(self, target: Target, began: float) -> Result:
        """The worst of what happened to the group's backends."""
        results = [_result(target, began, *step) for step in self._calls[target.key]]
        worst = min(results, key=lambda result: _WORST_FIRST.index(result.outcome))
        seconds = max(result.seconds for result in results)
        return Result(
            worst.name, worst.requested, worst.outcome, worst.reason, seconds, worst.detail
        )


def _result(
    target: Target, began: float, kind: Kind, planned: Cause | None, call: Call[Cause | None]
) -> Result:
    method = "shutdown()" if planned is None else "abort()"
    ended = call.ended_at if call.done() else time.monotonic()
    if not call.done():
        hint = "; a live CUDA graph or another stuck group can cause this" if kind.is_nccl else ""
        outcome, cause = Outcome.ABANDONED, Cause(Reason.DEADLINE, f"still in {method}{hint}")
    elif call.error is not None:
        detail = f"{method} raised {describe(call.error)}"
        outcome, cause = Outcome.FAILED, Cause(Reason.CALL_FAILED, detail)
    elif call.value is not None:
        outcome, cause = Outcome.ABORTED, call.value
    else:
        outcome, cause = Outcome.DESTROYED, Cause(Reason.REQUESTED)
    detail = cause.detail
    if kind is Kind.OTHER and call.succeeded():
        detail = "; ".join(filter(None, [detail, f"unknown backend, whose {method} returned"]))
    return Result(target.name, target.mode, outcome, cause.reason, ended - began, detail)
