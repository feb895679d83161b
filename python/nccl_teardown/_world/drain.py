"""Finds out which NCCL groups have finished their work."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from .._base import timing
from .._base.background_call import BackgroundCall
from .._base.clock import Deadline, Latch
from .._base.stop import Cause, StopSignal
from .._errors import describe
from .._report import Reason
from .._torch.target import Target
from .context import Context


def _unfinished(target: Target, operation: str | None = None) -> Cause:
    return Cause(Reason.GRACE_EXPIRED, "its work did not finish", None, target.name, operation)


class Drain:
    """For the one thread that runs the teardown. No method blocks much past its deadline.

    An idle device proves that every group is drained, graph replays included. While it is busy,
    torch's flight recorder says which groups are to blame. If it cannot, all of them are.
    """

    def __init__(self, context: Context, targets: Sequence[Target], device: int | None) -> None:
        self._clock, self._torch, self._device = context.clock, context.torch, device
        self._targets = [target for target in targets if target.uses_nccl]
        self._has_graphs: bool | None = None
        self._sync: BackgroundCall[None] | None = None
        self._nothing_to_drain = Latch[float]()
        self._nothing_to_drain.set(self._clock.now())

    @property
    def _idle(self) -> BackgroundCall[None] | None:
        """The device is asked only when that is needed, since it spoils a graph capture."""
        if self._sync is None and self._targets:
            self._sync = BackgroundCall(self._clock, "drain", self._torch.synchronize)
        return self._sync

    @property
    def ended(self) -> Latch[float]:
        """Set once the device is idle, or has an error."""
        return self._nothing_to_drain if self._idle is None else self._idle.ended

    def ends_at_once(self, deadline: Deadline) -> bool:
        return deadline.within(timing.IDLE_DEVICE).wait(self.ended)

    def work_in_flight(self, deadline: Deadline, *, ask_device: bool) -> dict[str, str] | None:
        """None if there is none. Otherwise what is on record, which can be nothing.

        Without `ask_device`, a clean record is enough. The record lags, so it never proves work.
        """
        ask_device |= self._sync is not None
        if ask_device and self.ends_at_once(deadline):
            return None
        pending = BackgroundCall(self._clock, "read-records", self._pending)
        if not ask_device:
            deadline.within(timing.DRAIN_LOOK).wait(pending.ended)
            if not pending.value:
                return None
        idle = deadline.within(timing.IDLE_DEVICE_BUSY_HOST).wait(self.ended)
        return None if idle else pending.value or {}

    def is_busy(self) -> bool:
        """Whether any of the groups may have work left. Other work on the device does not count."""
        if self.ends_at_once(self._clock.never()):
            return False
        limit = self._clock.after(timing.DRAIN_LOOK)
        look = BackgroundCall(self._clock, "read-records", lambda: self._look(False, limit))
        limit.wait(look.ended, self.ended)
        return not self.ended.is_set and (look.value is None or bool(look.value[1]))

    def _pending(self) -> dict[str, str]:
        self._torch.try_to_bind(self._device)  # The flight recorder queries CUDA events.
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
        if pending and self._has_graphs is None:
            self._has_graphs = self._torch.live_graphs(deadline.remaining()) != []
        return errors, {
            target.key: _unfinished(target, pending.get(target.name))
            for target in self._targets
            if target.name in pending or not (pending and target.is_registered) or self._has_graphs
        }

    def wait(
        self, wanted: set[str], deadline: Deadline, stop: StopSignal, decided: Latch[Any]
    ) -> dict[str, Cause]:
        """Waits for the groups with keys in `wanted`. Returns why some cannot be destroyed."""
        busy = {t.key: _unfinished(t) for t in self._targets if t.key in wanted}
        errors: dict[str, Cause] = {}
        while self._idle is not None and busy:
            stop.wait(deadline.within(timing.DRAIN_LOOK), self._idle.ended, decided)
            idle = self._idle.ended.is_set
            if idle and self._idle.error is not None:
                return dict.fromkeys(busy, Cause(Reason.NCCL_ERROR, describe(self._idle.error)))
            last = deadline.passed() or stop.cause is not None or decided.is_set
            look = BackgroundCall(
                self._clock, "read-records", functools.partial(self._look, idle, deadline)
            )
            least = self._clock.after(timing.DRAIN_LOOK)
            if not stop.wait(deadline, look.ended, decided):
                least.wait(look.ended)
            if look.value is not None:
                errors |= {key: cause for key, cause in look.value[0].items() if key in wanted}
                busy = {key: c for key, c in look.value[1].items() if key in wanted - errors.keys()}
            if last or idle or not look.ended.is_set:
                break
        return busy | errors
