"""Frees every backend at once, each on a thread of its own, and says what came of it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

from .. import _core
from .._base import timing
from .._base.background_call import BackgroundCall
from .._base.clock import Deadline, Latch
from .._base.stop import Cause, StopSignal
from .._context import Context
from .._errors import DEAD_CONTEXT, describe
from .._report import Outcome, Reason, Result, worst_of
from .._torch.registries import Backend
from .._torch.target import Kind, Target
from . import doom

_HINTS = {
    "shutdown()": "; a live CUDA graph, another stuck group or an absent peer can cause this",
    "abort()": "; a live CUDA graph, another stuck group, or a kernel that no abort stops, such as "
    "one of symmetric memory, can cause this, and so can a peer on this node that has not aborted, "
    "or torch saving its flight recorder after an error",
}


class _DeadContextError(Exception):
    """NCCL only logs the frees that fail on a dead context, and returns success."""


class _NoWayError(Exception):
    """The group has no backend, and no shutdown() or abort() of its own."""


class _HeldByWatchdogError(Exception):
    """torch's watchdog is about to end the process, and until then lets nobody free the group."""


@dataclass(frozen=True)
class _Free:
    key: str
    kind: Kind
    planned: Cause | None
    call: BackgroundCall[Cause | None] | None  # None if it is held back.


def _leak(calls: list[BackgroundCall[Cause | None] | None], result: Result) -> Result | None:
    return None if all(call and call.succeeded() for call in calls) else result


class BackendFrees:
    """Starts the frees. For the one thread that runs the teardown, and only `wait` blocks.

    Each backend gets exactly one of shutdown() and abort(): after either has begun, the other
    would hang or free twice. `cause_for` says why one is aborted, or None. With a reason in
    `hold_back`, NCCL's backends get neither.
    """

    def __init__(
        self,
        context: Context,
        targets: Sequence[Target],
        cause_for: Callable[[Target, Kind], Cause | None],
        *,
        library: _core.Library | None,
        device: int | None,
        grace_end: Deadline,
        stop: StopSignal,
        hold_back: str = "",
        alone: bool = False,
        idle_gloo: Container[str] = (),
        keep_gloo_open: bool = False,
        revokes: Sequence[Latch[float]] = (),
    ) -> None:
        self._revokes = revokes
        self._alone, self._idle_gloo, self._keep_gloo_open = alone, idle_gloo, keep_gloo_open
        self._context, self._library, self._device = context, library, device
        self._grace_end, self._stop, self._hold_back = grace_end, stop, hold_back
        self._flag_deadline = context.clock.after(timing.FLAG_LIMIT)
        steps = [(t, kind, b, cause_for(t, kind)) for t in targets for kind, b in t.backends]
        # Each holds the time from which that backend's abort flag is up, or its destroy is queued.
        self._flags = {
            id(backend): Latch[Deadline]()
            for _, kind, backend, cause in steps
            if (cause and kind.is_nccl) or kind is Kind.NCCL2
        }
        self._frees: list[_Free] = []
        self._began = context.clock.now()
        for target in targets:
            abort = any(cause for other, _, _, cause in steps if other is target)
            context.claims.note_free(target, abort=abort)
        for target, kind, backend, cause in sorted(steps, key=lambda step: step[3] is None):
            call = None
            if not (hold_back and kind.is_nccl):
                free = functools.partial(self._free, target, kind, backend, cause)
                call = BackgroundCall(context.clock, "abort" if cause else "destroy", free)
            self._frees.append(_Free(target.key, kind, cause, call))

    def _flag_is_up(self, backend: Backend, kind: Kind) -> None:
        """A free waits for the whole device, so none starts until every abort flag is up.

        The classic backend raises its flag and frees in one call, which it is about to make. The
        newer one's destroys also start together: each spins until the peer has begun the same one,
        which would take the cores from the threads that have yet to begin theirs.
        """
        if (own := self._flags.get(id(backend))) is not None:
            own.set(self._context.clock.after(timing.FLAG_LEAD * (kind is Kind.NCCL)))
        if own is None or kind is not Kind.NCCL:
            for flag in self._flags.values():
                if self._flag_deadline.wait(flag) and flag.value is not None:
                    flag.value.wait()

    def _free(
        self, target: Target, kind: Kind, backend: Backend, cause: Cause | None
    ) -> Cause | None:
        torch, abort = self._context.torch, cause is not None
        if kind is Kind.RELEASED:
            return None
        if kind is Kind.GLOO:
            if not abort and (self._alone or target.has_own_store):
                return None  # No member will join a barrier. As in torch, the destructor drains it.
            idle = target.key in self._idle_gloo
            return torch.free_gloo(
                backend,
                cause,
                self._grace_end,
                self._stop,
                idle=idle,
                keep_open=self._keep_gloo_open,
            )
        if kind is Kind.OTHER:
            if target.cannot_be_freed:
                raise _NoWayError
            torch.try_to_bind(self._device)
            if not abort:
                torch.finalize_torchcomms(backend)
            backend.abort() if abort else backend.shutdown()
            return cause
        bound = getattr(target.group.bound_device_id, "index", None)
        device = self._device if bound is None else bound
        torch.try_to_bind(device)
        for revoke in self._revokes:
            self._context.clock.never().wait(revoke)
        begun = functools.partial(self._flag_is_up, backend, kind)
        if kind is Kind.NCCL2:
            if doomed := self._leave_to_watchdog(target, backend, device, begun):
                return doomed
            torch.free_nccl2(backend, self._library, torch.log_level_lock, abort=abort, begun=begun)
        else:
            if not abort:
                torch.wait_for_completion_hooks(target.group)
            torch.free_classic(backend, abort=abort, begun=begun)
            # This watchdog outlives the free, and ends the process a minute after an error.
            if torch.recorded_error(target) and torch.watchdogs.is_lethal(target.group):
                self._context.leaks.doomed = True
        if torch.device_is_dead(device):
            raise _DeadContextError
        return cause

    def _leave_to_watchdog(
        self, target: Target, backend: Backend, device: int | None, begun: Callable[[], None]
    ) -> Cause | None:
        """None unless torch's watchdog is ending the process over this backend. Then our own call
        would wait for that thread, so we only wait for the abort that it makes."""
        torch = self._context.torch
        never = self._context.clock.never()
        answer = doom.examine(self._context, target, device)
        if answer is None or not (never.wait(answer) and answer.value):
            return None
        begun()
        if not torch.watchdogs.aborts_before_it_kills():
            raise _HeldByWatchdogError
        never.poll(lambda: not torch.handles_of([backend]))
        return doom.cause_of_doom(target, torch.recorded_error(target) or "an error")

    def device_is_dead(self) -> bool:
        return any(f.call and isinstance(f.call.error, _DeadContextError) for f in self._frees)

    def wait(self, deadline: Deadline) -> bool:
        """Takes no stop signal: the frees are what a stop leads to, and nothing can undo them."""
        return all(deadline.wait(free.call.ended) for free in self._frees if free.call)

    def record_leaks(self, targets: Sequence[Target], results: Sequence[Result]) -> None:
        for target, result in zip(targets, results, strict=True):
            calls = [free.call for free in self._frees if free.key == target.key]
            for call in calls:
                if call is None or not call.succeeded():
                    self._context.leaks.add(call)
            if not result.released:
                self._context.claims.note_leak(target, functools.partial(_leak, calls, result))

    def nccl_is_stuck(self) -> bool:
        return any(f.kind.is_nccl and f.call and not f.call.ended.is_set for f in self._frees)

    def result(self, target: Target, began: float) -> Result:
        """The worst of what happened to the group's backends."""
        results = [self._result(target, began, f) for f in self._frees if f.key == target.key]
        phases: dict[str, float] = {}
        for call, seconds in (pair for result in results for pair in result.phases.items()):
            phases[call] = max(seconds, phases.get(call, 0.0))  # They run at the same time.
        longest = max(result.seconds for result in results)
        return dataclasses.replace(worst_of(results), seconds=longest, phases=phases)

    def _result(self, target: Target, began: float, free: _Free) -> Result:
        call, method = free.call, "shutdown()" if free.planned is None else "abort()"
        ended = None if call is None else call.ended.value
        if call is None:
            outcome, cause = Outcome.ABANDONED, Cause(Reason.DEADLINE, self._hold_back)
        elif ended is None:
            detail = f"still in {method}{_HINTS[method] if free.kind.is_nccl else ''}"
            outcome, cause = Outcome.ABANDONED, Cause(Reason.DEADLINE, detail)
        elif isinstance(call.error, _DeadContextError):
            outcome, cause = Outcome.FAILED, Cause(Reason.CALL_FAILED, DEAD_CONTEXT)
        elif isinstance(call.error, _HeldByWatchdogError):
            cause = doom.cause_of_doom(target, self._context.torch.recorded_error(target) or "")
            outcome = Outcome.ABANDONED
        elif isinstance(call.error, _NoWayError):
            detail = "it has no backend, and no shutdown() or abort() of its own"
            outcome, cause = Outcome.FAILED, Cause(Reason.CALL_FAILED, detail)
        elif call.error is not None:
            detail = f"{method} raised {describe(call.error)}"
            outcome, cause = Outcome.FAILED, Cause(Reason.CALL_FAILED, detail)
        elif call.value is not None:
            outcome, cause = Outcome.ABORTED, call.value
        else:
            outcome, cause = Outcome.DESTROYED, Cause(Reason.REQUESTED)
        detail = cause.detail
        if free.kind is Kind.OTHER and outcome in (Outcome.ABORTED, Outcome.DESTROYED):
            detail = "; ".join(filter(None, [detail, f"unknown backend, whose {method} returned"]))
        ended = self._context.clock.now() if ended is None else ended
        return Result(
            target.name,
            target.mode,
            outcome,
            cause.reason,
            ended - began,
            detail,
            description=target.description,
            members=target.members,
            phases={} if call is None else {method.removesuffix("()"): ended - self._began},
        )
