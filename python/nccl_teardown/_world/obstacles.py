"""Removes what holds one teardown's frees up: CUDA graphs, and sleeping proxy threads."""

from __future__ import annotations

from collections.abc import Sequence

from .. import _core
from .._base import timing
from .._base.background_call import BackgroundCall
from .._base.clock import Deadline
from .._base.library import proxy_waker
from .._errors import describe
from .._torch import graphs
from .._torch.target import Target
from .context import Context
from .free import BackendFrees
from .peers import Peers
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
            request.wake_proxies,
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
        wake = proxy_waker(library) if library and self._wakes else None

        def is_over(deadline: Deadline) -> bool:
            if wake is not None:
                wake()
            # NCCL's destroy can wait for a member that frees the group only with the world.
            awaited = self._is_alone and self._peers and self._peers.monitor.someone_is_waiting()
            return frees.wait(deadline) or bool(awaited and past_polls.passed())

        def wait(deadline: Deadline) -> bool:
            if wake is None and not self._is_alone:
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
