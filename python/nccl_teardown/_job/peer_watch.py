"""For on_peer_failure="exit": decides when a rank whose peer has failed is to be ended."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._base import timing
from .._base.clock import Latch
from .._errors import PeerFailedError
from .._world.device_probe import DeviceProbe
from .._world.world import World
from .process import Process


class PeerWatch:
    """For one side thread, and one world. It stands down once `ended` is set.

    A rank that is blocked on communication can never go on, and is ended at once. One that is
    doing its own work gets `patience` seconds, and then a SystemExit, so that its `finally` blocks
    and atexit handlers run.
    """

    def __init__(
        self,
        process: Process,
        world: World,
        patience: float,
        ended: Latch[Any],
        in_charge: Callable[[], bool],
    ) -> None:
        self._process, self._world, self._clock = process, world, process.clock
        self._patience, self._ended, self._in_charge = patience, ended, in_charge
        self._probe = DeviceProbe(process.clock, process.torch)

    def wait(self) -> PeerFailedError | None:
        """Returns the failure if the process must now be ended from the side."""
        world, sigterm = self._world, self._process.sigterm
        blocked = self._wait_for_failure()
        if (error := world.peer_failure()) is None:
            return None
        deadline, interrupted = self._clock.after(self._patience), False
        while self._in_charge() and not self._ended.is_set:
            # After SIGTERM the peers are expected to go, and this rank has its own deadline. That
            # lapses if the program chooses to carry on.
            if sigterm.notice() is None:
                if blocked or self._is_blocked():
                    self._process.abandon_saves_of(world.training_thread())
                    return error if self._in_charge() else None
                if deadline.passed() and not sigterm.is_held():
                    if interrupted or not sigterm.interrupt_main_thread(SystemExit(1)):
                        return error
                    deadline, interrupted = self._clock.after(self._patience), True
            self._clock.after(timing.THREAD_LOOK).wait(self._ended)
        return None

    def _wait_for_failure(self) -> bool:
        """A peer that has left is a failure only for a rank that turns out to be blocked on it.
        Returns whether that was the case."""
        world, over = self._world, (self._world.stop.failure, self._world.closed, self._ended)
        self._clock.never().wait(*over, world.departure)
        while not self._clock.after(0).wait(*over):
            if self._in_charge() and self._is_blocked() and world.fail_if_waiting_for_departed():
                return True
            self._clock.after(timing.HEARTBEAT).wait(*over)
        return False

    def _is_blocked(self) -> bool:
        """Whether the training thread stays in one place, while the device is stuck or that place
        is a call to NCCL. A call to Gloo raises by itself when the peer goes."""
        process, thread = self._process, self._world.training_thread()
        place = process.context.system.place_of(thread)

        def stays(seconds: float, unless: Latch[Any]) -> bool:
            return not self._clock.after(seconds).poll(
                lambda: (
                    unless.is_set
                    or self._ended.is_set
                    or process.context.system.place_of(thread) != place
                ),
                timing.THREAD_LOOK,
            )

        if not (self._world.uses_nccl() and stays(timing.STILL_THREAD, self._ended)):
            return False
        if process.torch.is_communicating(place.module):
            return stays(timing.STUCK_DEVICE - timing.STILL_THREAD, self._ended)
        return stays(timing.STUCK_DEVICE - timing.STILL_THREAD, self._probe.idle())
