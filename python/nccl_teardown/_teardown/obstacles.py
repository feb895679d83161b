"""What can hold a teardown's frees up: CUDA graphs, proxy threads, and threads inside a call."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from .. import _core
from .._base import early_wake, graphs, timing
from .._base.background_call import BackgroundCall
from .._base.clock import Deadline, Latch
from .._base.stop import StopSignal
from .._context import Context, Users
from .._errors import NcclResult, describe
from .._report import Outcome, Reason, Result
from .._store.peers import Peers
from .._torch.target import Kind, Target
from .free import BackendFrees
from .request import Request

_UNKNOWN_GRAPH = (
    "a live CUDA graph may hold this group. Its free goes on once that graph is reset or deleted; "
    "pass graphs= to have it reset"
)


class Obstacles:
    """For the one thread that runs the teardown. No method blocks past its deadline. `notes` are
    the report's."""

    def __init__(
        self,
        context: Context,
        request: Request,
        device: int | None,
        peers: Peers | None,
        notes: list[str],
    ) -> None:
        self._clock, self._torch, self._device = context.clock, context.torch, device
        self._peers, self._notes, self._whole_world = peers, notes, request.whole_world
        self._wakes, self._is_alone, self._at_exit = (
            request.wake_proxies and context.wake_proxies,
            request.alone,
            request.at_exit,
        )

    def wait_for(
        self,
        frees: BackendFrees,
        targets: Sequence[Target],
        library: _core.Library | None,
        end: Deadline,
    ) -> None:
        """Waits for the frees, and removes what it can of what holds them up."""
        with early_wake.while_freeing(library, self._wakes):
            self._wait_for(frees, targets, end)

    def _wait_for(self, frees: BackendFrees, targets: Sequence[Target], end: Deadline) -> None:
        def is_over(deadline: Deadline) -> bool:
            # NCCL's destroy can wait for a member that frees the group only with the world.
            awaited = self._is_alone and self._peers and self._peers.monitor.someone_is_waiting()
            return frees.wait(deadline) or bool(awaited and past_polls.passed())

        def wait(deadline: Deadline) -> bool:
            if not self._is_alone:
                return frees.wait(deadline)
            return deadline.wait_in_slices(lambda length: is_over(deadline.within(length)))

        past_polls = self._clock.after(timing.GRAPH_PATIENCE)
        patience = end.within(timing.GRAPH_SHARE * end.remaining())
        if wait(min(patience, past_polls)):
            return
        # A graph that has captured one of these groups could never be replayed again anyway.
        holders = self._torch.captures.holders(target.group for target in targets)
        if holders and frees.nccl_is_stuck():
            self._reset_live(holders, end)
            if wait(end.within(timing.GRAPH_PATIENCE)):
                return
        if not self._whole_world:
            if wait(end.within(timing.UNKNOWN_GRAPH)):
                return
            if frees.nccl_is_stuck() and self._torch.has_captured_graphs(end.remaining()):
                self._notes.append(_UNKNOWN_GRAPH)
                return
        elif (
            not wait(self._clock.after(0) if self._at_exit else patience) and frees.nccl_is_stuck()
        ):
            self._reset_live(self._torch.live_graphs(end.remaining()) or [], end)
        wait(end)

    def _reset_live(self, live: list[object], end: Deadline) -> None:
        if live:
            note = f"reset {len(live)} live CUDA graph(s); pass graphs= to save the wait"
            self._notes.append(note)
            self.reset_graphs(live, end)

    def reset_graphs(self, doomed: list[object], deadline: Deadline) -> None:
        def reset() -> None:
            self._torch.bind(self._device)
            graphs.reset(doomed)

        call = BackgroundCall(self._clock, "reset-graphs", reset)
        if deadline.wait(call.ended) and call.error:
            self._notes.append(f"could not reset a CUDA graph: {describe(call.error)}")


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


def account_for_stuck_threads(
    context: Context, targets: Sequence[Target], results: list[Result], deadline: Deadline
) -> list[Result]:
    """`results`, where a group that a thread is still using counts as abandoned.

    A thread that is making a communicator, as in its first recv, holds one that no abort reaches.
    """
    by_group = {
        id(t.group): i for i, t in enumerate(targets) if t.uses_nccl and results[i].released
    }
    calls = [call for call in context.torch.calls_in_progress() if id(call.group) in by_group]
    deadline.within(timing.WAKING_THREAD).poll(lambda: all(call.has_moved() for call in calls))
    results, never = list(results), context.clock.never()
    for call in (call for call in calls if not call.has_moved()):
        index = by_group[id(call.group)]
        results[index] = dataclasses.replace(
            results[index], outcome=Outcome.ABANDONED, reason=Reason.DEADLINE, detail=str(call)
        )
        comes_out = functools.partial(never.poll, call.has_moved, timing.HEARTBEAT)
        context.leaks.add(BackgroundCall(context.clock, "await-thread", comes_out))
    return results
