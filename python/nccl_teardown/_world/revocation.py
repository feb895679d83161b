"""Stops the work of groups that a thread may still be using, so that the free can wait for it."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from .. import _core
from .._base import timing
from .._base.background_call import BackgroundCall
from .._base.clock import Latch
from .._base.stop import StopSignal
from .._errors import NcclResult
from .._torch.target import Kind, Target
from .context import Context
from .request import Users


class Revocation:
    """For the one thread that runs the teardown.

    A revoke lowers the abort flag as it ends, and joins the threads that an abort would join. So no
    abort may begin before every latch in `under_way` is set.
    """

    def __init__(self, context: Context, device: int | None) -> None:
        self._clock, self._torch, self._device = context.clock, context.torch, device
        self.under_way: list[Latch[float]] = []
        self._was_refused = False

    def let_other_aborts_end(self, targets: Sequence[Target]) -> None:
        """ProcessGroupNCCL2 crashes if two aborts overlap, and records the same error for an abort
        as for a lost peer. But only an abort, by torch's watchdog or the program, ends the work."""

        def wait() -> None:
            self._torch.try_to_bind(self._device)
            if not self._torch.may_be_aborting(targets):
                return
            mark = self._torch.mark_work()
            if mark is None or mark.wait(timing.IDLE_DEVICE_BUSY_HOST) is not None:
                limit.poll(lambda: not self._torch.may_be_aborting(targets))

        limit = self._clock.after(timing.OTHER_ABORT)
        limit.wait(BackgroundCall(self._clock, "await-abort", wait).ended)

    def stop_work(self, targets: Sequence[Target], library: _core.Library | None) -> bool:
        """False if only torch's abort can do that. Returns within DRAIN_LOOK."""
        for target in targets:
            if target.uses_gloo:
                close = functools.partial(self._torch.close_gloo, target.group)
                BackgroundCall(self._clock, "close-gloo", close)
        if all(kind is Kind.GLOO for target in targets for kind, _ in target.backends):
            return True
        if library is None or not library.can_revoke:
            return False
        look = BackgroundCall(self._clock, "read-records", lambda: self._handles(targets))
        self._clock.after(timing.DRAIN_LOOK).wait(look.ended)
        if (handles := look.value) is None:
            return False
        for handle in handles:
            revoke = functools.partial(self._revoke, library, handle)
            self.under_way.append(BackgroundCall(self._clock, "revoke", revoke).ended)
        return True

    def _handles(self, targets: Sequence[Target]) -> list[int] | None:
        self._torch.try_to_bind(self._device)
        return self._torch.revocable(targets)

    def _revoke(self, library: _core.Library, handle: int) -> None:
        self._torch.try_to_bind(self._device)
        if NcclResult(library.revoke(handle)).is_error:
            self._was_refused = True

    def wait_for(self, users: Users, stop: StopSignal, awaited: Latch[None]) -> None:
        """Until they have gone, unless somebody needs the free sooner or they are still blocked."""
        stop.wait(self._clock.after(timing.WAKING_THREAD), users.gone, awaited)
        while not (users.gone.is_set or awaited.is_set or stop.cause):
            if users.report_is_wanted.is_set or self._was_refused:
                return
            calls = self._torch.calls_in_progress()
            inside = [call for call in calls if call.thread.ident in users.threads]
            stop.wait(self._clock.after(timing.WAKING_THREAD), users.gone, awaited)
            if any(not call.has_moved() for call in inside):
                return
