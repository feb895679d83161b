"""Looks after a rank that stays blocked while it handles an exception, as in a `finally`."""

from __future__ import annotations

import logging
import threading
import traceback
from collections.abc import Callable

from .._base import timing
from .._diagnosis import errors
from .._report import log
from .._world.blockage import Blockage
from .._world.context import Context
from .._world.world import World


class StallWatch:
    """For one side thread, and one world. It only reads the training thread's state, until that has
    been handling one exception for STANDSTILL seconds."""

    def __init__(
        self,
        context: Context,
        world: World,
        is_guarded: Callable[[], bool],
        end: Callable[[BaseException], None],
    ) -> None:
        self._context, self._world, self._is_guarded, self._end = context, world, is_guarded, end
        self._clock, self._system = context.clock, context.system
        self._over = (world.closed, world.stop.failure)

    def run(self) -> None:
        world, last, since = self._world, 0, self._clock.now()
        pause, shown = timing.STANDSTILL, False
        while not self._clock.after(timing.HEARTBEAT).wait(*self._over):
            thread = world.training_thread()
            handled = id(
                self._system.handled_by(thread)
            )  # Holding it would keep its tensors alive.
            if handled != last:
                last, since, pause, shown = handled, self._clock.now(), timing.STANDSTILL, False
            elif handled != id(None) and self._is_guarded() and self._clock.now() >= since + pause:
                shown = self._look_into(thread, pause, shown=shown)
                since, pause = (
                    self._clock.now(),
                    min(2 * pause, timing.REMINDER) if shown else pause,
                )

    def _look_into(self, thread: threading.Thread, pause: float, *, shown: bool) -> bool:
        """Returns whether the exception has been printed."""
        world, error = self._world, self._system.handled_by(thread)
        if error is None or not errors.is_own_failure(error) or not self._is_blocked(thread):
            return shown
        if not shown:
            text = "".join(traceback.format_exception(error)).rstrip()
            log(
                logging.WARNING,
                world.rank,
                f"blocked while handling this exception, perhaps only for a slow peer\n{text}",
            )
        answer = world.inquiries.about_stall(pause).wait(self._context.hurry)
        if (
            answer
            and world.rank in answer.finding.stuck
            and self._system.handled_by(thread) is error
        ):
            self._end(error)
        return True

    def _is_blocked(self, thread: threading.Thread) -> bool:
        if self._context.blocks.hold(thread):
            return False
        place = self._system.place_of(thread)
        if place.module.startswith("torch.distributed"):
            self._clock.after(timing.STILL_THREAD).wait(*self._over)
            return self._system.place_of(thread) == place
        if self._world.teardowns.are_running() or not self._world.uses_nccl():
            return False
        return Blockage(self._context).holds(thread, self._world.closed)
