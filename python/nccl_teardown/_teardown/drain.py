"""Finds out which groups have finished their work, and what work an abort discards."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from .._base import timing
from .._base.background_call import BackgroundCall
from .._base.clock import Deadline, Latch
from .._base.stop import Cause, StopSignal
from .._communicators.teardown import RawTeardown
from .._context import Context
from .._errors import describe
from .._report import Outcome, Reason, Result
from .._torch.target import Kind, Target
from .decision import Decision
from .request import Request, still_running


def _unfinished(target: Target, operation: str | None = None) -> Cause:
    return Cause(Reason.GRACE_EXPIRED, "its work did not finish", None, target.name, operation)


class Drain:
    """For the one thread that runs the teardown. No method blocks much past its deadline.

    An idle device proves that every group is drained, graph replays included. While it is busy,
    torch's flight recorder says which groups are to blame. If it cannot, all of them are, unless
    the `raw` communicators of the same call may be what keeps the device busy.
    """

    def __init__(
        self,
        context: Context,
        targets: Sequence[Target],
        device: int | None,
        raw: RawTeardown | None = None,
    ) -> None:
        self._raw = raw
        self._clock, self._torch, self._device = context.clock, context.torch, device
        self._targets = [target for target in targets if target.uses_nccl]
        self._gloo = {t.name for t in targets if t.uses_gloo and t.is_registered}
        self._has_graphs: bool | None = None
        self._sync: BackgroundCall[None] | None = None
        self._asked = self._clock.after(0)
        self._nothing_to_drain = Latch[float]()
        self._nothing_to_drain.set(self._clock.now())

    @property
    def _idle(self) -> BackgroundCall[None] | None:
        """The device is asked only when that is needed, since it spoils a graph capture."""
        if self._sync is None and self._targets:
            self._asked = self._clock.after(0)
            self._sync = BackgroundCall(self._clock, "drain", self._torch.synchronize)
        return self._sync

    @property
    def ended(self) -> Latch[float]:
        """Set once the device is idle, or has an error."""
        return self._nothing_to_drain if self._idle is None else self._idle.ended

    def ends_at_once(self, deadline: Deadline) -> bool:
        return self._ends_within(timing.IDLE_DEVICE, deadline)

    def _ends_within(self, seconds: float, deadline: Deadline) -> bool:
        """Counted from when the device was asked."""
        ended = self.ended
        return min(deadline, self._asked.shifted(seconds)).wait(ended)

    def work_in_flight(self, deadline: Deadline, *, ask_device: bool) -> dict[str, str] | None:
        """None if there is none. Otherwise what is on record, which can be nothing.

        Without `ask_device`, a clean record is enough. The record lags, so it never proves work.
        """
        ask_device |= self._sync is not None
        if ask_device and self.ends_at_once(deadline):
            return None
        pending = BackgroundCall(self._clock, "read-records", self._pending)
        deadline.within(timing.DRAIN_LOOK).wait(pending.ended)
        if not (ask_device or pending.value):
            return None
        idle = self._ends_within(timing.IDLE_DEVICE_BUSY_HOST, deadline)
        return None if idle else pending.value or {}

    def has_gloo_work(self) -> bool:
        """Whether a collective is on record as pending. Takes DRAIN_LOOK at most."""
        if not self._gloo:
            return False
        look = BackgroundCall(self._clock, "read-records", self._torch.pending_gloo_collectives)
        self._clock.after(timing.DRAIN_LOOK).wait(look.ended)
        return not self._gloo.isdisjoint(look.value or ())

    def is_worth_waiting_for(self, *, whole_device: bool) -> bool:
        """Whether the groups may have work left, and none has an error. Other work on the device
        counts only with `whole_device`. Takes about DRAIN_LOOK at most."""
        if self.ends_at_once(self._clock.never()):
            return False
        limit = self._clock.after(timing.DRAIN_LOOK)
        look = BackgroundCall(self._clock, "read-records", lambda: self._look(False, limit))
        limit.wait(look.ended, self.ended)
        errors, busy = look.value or ({}, self._targets)
        return not (self.ended.is_set or errors) and (whole_device or bool(busy))

    def _pending(self) -> dict[str, str]:
        self._torch.bind_for_reading(self._device)
        return self._torch.pending_work()

    def _trouble(self, target: Target) -> Cause | None:
        if error := self._torch.recorded_error(target):
            return Cause(Reason.NCCL_ERROR, f"torch recorded {error}", None, target.name)
        if self._torch.was_aborted(target):
            return Cause(Reason.REQUESTED, "the program had aborted it", None, target.name)
        return None

    def _look(self, idle: bool, deadline: Deadline) -> tuple[dict[str, Cause], dict[str, Cause]]:
        """The groups that have an error, and those that are busy."""
        self._torch.try_to_bind(self._device)
        errors = {t.key: cause for t in self._targets if (cause := self._trouble(t))}
        if idle:
            return errors, {}
        pending = self._pending()
        is_explained = bool(pending) or self._raw_may_be_busy()
        if is_explained and self._has_graphs is None:
            self._has_graphs = self._torch.live_graphs(deadline.remaining()) != []
        return errors, {
            target.key: _unfinished(target, pending.get(target.name))
            for target in self._targets
            if target.name in pending
            or not (is_explained and target.is_registered)
            or self._has_graphs
        }

    def _raw_may_be_busy(self) -> bool:
        if self._raw is None or not self._raw.unfinished():
            return False
        return bool(self._torch.finished_counts(nccl=True))  # Or the recorder is off.

    def wait(
        self, wanted: set[str], deadline: Deadline, stop: StopSignal, *decided: Latch[Any]
    ) -> dict[str, Cause]:
        """Waits for the groups with keys in `wanted`. Returns why some cannot be destroyed."""
        busy = {t.key: _unfinished(t) for t in self._targets if t.key in wanted}
        errors: dict[str, Cause] = {}
        while self._idle is not None and busy:
            stop.wait(deadline.within(timing.DRAIN_LOOK), self._idle.ended, *decided)
            idle = self._idle.ended.is_set
            if idle and self._idle.error is not None:
                return dict.fromkeys(busy, Cause(Reason.NCCL_ERROR, describe(self._idle.error)))
            last = deadline.passed() or stop.cause is not None or any(d.is_set for d in decided)
            look = BackgroundCall(
                self._clock, "read-records", functools.partial(self._look, idle, deadline)
            )
            least = self._clock.after(timing.DRAIN_LOOK)
            stop.wait(deadline, look.ended, *decided)
            least.wait(look.ended)
            if look.value is not None:
                errors |= {key: cause for key, cause in look.value[0].items() if key in wanted}
                busy = {key: c for key, c in look.value[1].items() if key in wanted - errors.keys()}
            if last or idle or not look.ended.is_set:
                break
        return busy | errors


class Losses:
    """For the one thread that runs the teardown. `notes` are the report's."""

    def __init__(
        self,
        request: Request,
        rank: int,
        stop: StopSignal,
        notes: list[str],
    ) -> None:
        self._rank, self._stop, self._overran, self._notes = rank, stop, request.overran, notes
        self._whole_world = request.whole_world
        # An explicit call tells its caller, who may go on after a subgroup or an exception.
        is_patched = request.keep_gloo_open and request.work_timeout is not None
        is_last = request.whole_world and request.error is None
        self._can_fail_job = request.proven_error is None and (is_patched or is_last)
        self._is_weighed = False
        self._in_flight: dict[str, str] | None = None
        # The failure of a peer over which work in flight was aborted.
        self.aborted_for_peer: Cause | None = None
        self._discarded = ""

    @property
    def had_work_in_flight(self) -> bool:
        """Known once it has been weighed."""
        return self._in_flight is not None

    def discarded(self, *, is_drained: bool) -> str:
        """What was lost to an abort that the program did not ask for. If the caller has given the
        teardown up before it could tell, that is whatever had not drained."""
        is_unknown = self._can_fail_job and not (self._is_weighed or is_drained)
        return "work on the device is not known to have finished" if is_unknown else self._discarded

    def weigh(
        self, targets: Sequence[Target], decision: Decision, drain: Drain, end: Deadline
    ) -> str:
        """Call before the frees. Returns the reason to leave NCCL's backends alone, if any."""
        aborted = [t for t in targets if t.uses_nccl and decision.cause_for(t, Kind.NCCL)]
        if all(target.mode == "abort" for target in aborted):  # The program knows what it discards.
            return ""
        hooks = still_running(self._overran)
        in_flight = drain.work_in_flight(end, ask_device=bool(hooks))
        if in_flight is None:
            return ""
        if hooks:
            return f"not aborted, because {hooks[0]} is still running and would go on with garbage"
        self._in_flight = in_flight
        self._notes.append("work was in flight, so its output must not be used")
        failure = self._stop.cause
        by_peer = failure and failure.reason is Reason.ERROR and failure.rank != self._rank
        self.aborted_for_peer = decision.peer_failure() or (failure if by_peer else None)
        return ""

    def count(self, targets: Sequence[Target], results: list[Result], *, dead: bool) -> None:
        in_flight, self._is_weighed = self._in_flight, True
        if not self._can_fail_job:
            return
        for target, result in zip(targets, results, strict=True):
            if target.mode == "abort" or result.clean or not target.uses_nccl:
                continue
            was_aborted = result.outcome is Outcome.ABORTED
            if dead:
                self._discarded = "the device has an error"
            elif in_flight and target.name in in_flight and was_aborted:
                operation = in_flight[target.name].rpartition(":")[2]
                self._discarded = f"{operation} on group {target.label!r} never finished"
            elif in_flight is not None and (self._whole_world or (was_aborted and not in_flight)):
                self._discarded = self._discarded or "work on the device never finished"
