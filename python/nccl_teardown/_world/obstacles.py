"""Removes what holds one teardown's frees up: CUDA graphs, and sleeping proxy threads."""

from __future__ import annotations

from .. import _core
from .._base import timing
from .._base.background_call import BackgroundCall
from .._base.clock import Deadline
from .._base.library import proxy_waker
from .._errors import describe
from .._torch import graphs
from .context import Context
from .free import BackendFrees
from .peers import Peers
from .request import Request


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

    def wait_for(self, frees: BackendFrees, library: _core.Library | None, end: Deadline) -> None:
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
        if not wait(min(patience, past_polls) if self._at_exit else patience):
            stuck = self._whole_world and frees.nccl_is_stuck()
            if stuck and (live := self._torch.live_graphs(end.remaining())):
                note = f"reset {len(live)} live CUDA graph(s); pass graphs= to save the wait"
                self._notes.append(note)
                self.reset_graphs(live, end)
            wait(end)

    def reset_graphs(self, doomed: list[object], deadline: Deadline) -> None:
        def reset() -> None:
            self._torch.bind(self._device)
            graphs.reset(doomed)

        call = BackgroundCall(self._clock, "reset-graphs", reset)
        if deadline.wait(call.ended) and call.error:
            self._notes.append(f"could not reset a CUDA graph: {describe(call.error)}")
