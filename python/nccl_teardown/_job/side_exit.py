"""Ends a rank from a side thread: decides when that is due, and takes the steps.

Nothing is aborted. That would wake the main thread with garbage in its tensors, and the end of the
process frees the communicators anyway.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from .._base import timing
from .._base.clock import Latch
from .._errors import TeardownError
from .._report import log
from .._world.blockage import Blockage
from .._world.world import World
from .options import Options
from .process import Process
from .watchdog import Breakage


def end_process(process: Process, error: BaseException, code: int | None = None) -> NoReturn:
    try:
        world = process.fail(error)
        process.run_hooks(success=False)
        process.exit.note(program=code)
        for job in process.jobs:
            job.conclude_from_side(error)
        process.aftermath.wait_for_saves(world, exiting=True)
        process.aftermath.before_exit()
    finally:
        process.exit.exit_now()


class Patience:
    """For one side thread. It stands down once `ended` is set.

    A rank that is blocked on communication can never go on, and is ended at once. One that is
    doing its own work gets `seconds`, and then a SystemExit, so that its `finally` blocks and
    atexit handlers run.
    """

    def __init__(
        self, process: Process, world: World | None, seconds: float, ended: Latch[Any]
    ) -> None:
        self._process, self._world, self._clock = process, world, process.clock
        self._seconds, self._ended = seconds, ended
        self._blockage = Blockage(process.context)

    def _thread(self) -> threading.Thread:
        return threading.main_thread() if self._world is None else self._world.training_thread()

    def is_blocked(self) -> bool:
        """A call to Gloo raises by itself when the peer goes."""
        uses_nccl = self._world is None or self._world.uses_nccl()
        return uses_nccl and self._blockage.holds(self._thread(), self._ended)

    def _is_about_to_be_signalled(self) -> bool:
        """A hung rank that waited for that signal would go last, and the launcher blame a peer."""
        process = self._process
        return process.aftermath.is_awaited_by_launcher() and not process.sigterm.has_own_handler()

    def runs_out(
        self,
        in_charge: Callable[[], bool],
        *,
        blocked: bool = False,
        before_interrupt: Callable[[], None] = lambda: None,
    ) -> bool:
        """Whether the process must now be ended from the side."""
        sigterm = self._process.sigterm
        deadline, interrupted = self._clock.after(self._seconds), False
        while in_charge() and not self._ended.is_set:
            # After SIGTERM the peers are expected to go, and this rank has its own deadline. That
            # lapses if the program chooses to carry on.
            if sigterm.notice() is None:
                if blocked or self.is_blocked():
                    self._process.abandon_saves_of(self._thread())
                    return in_charge()
                is_due = deadline.passed() or (not interrupted and self._is_about_to_be_signalled())
                if is_due and not sigterm.is_held():
                    before_interrupt()
                    if interrupted or not sigterm.interrupt_main_thread(SystemExit(1)):
                        return in_charge()
                    deadline, interrupted = self._clock.after(self._seconds), True
            self._clock.after(timing.THREAD_LOOK).wait(self._ended)
        return False


def wait_for_peer_failure(
    process: Process, world: World, seconds: float, ended: Latch[Any], in_charge: Callable[[], bool]
) -> BaseException | None:
    """For on_peer_failure="exit". Returns the failure if the process must now be ended."""
    clock, patience = process.clock, Patience(process, world, seconds, ended)
    over, blocked = (world.stop.failure, world.closed, ended), False
    clock.never().wait(*over, world.departure)
    # A peer that has left is a failure only for a rank that turns out to be blocked on it.
    while not (blocked or clock.after(0).wait(*over)):
        blocked = in_charge() and patience.is_blocked() and world.fail_if_waiting_for_departed()
        clock.after(timing.HEARTBEAT).wait(*over)
    error = world.failure_elsewhere()
    return error if error and patience.runs_out(in_charge, blocked=blocked) else None


def respond_to_breakage(process: Process, breakage: Breakage) -> None:
    """Ends the process where torch's watchdog would have, unless the program first frees the
    broken group itself."""
    clock, world, cause = process.clock, process.last_world(), breakage.cause
    error = TeardownError(cause.detail)
    if not (world and world.stop.has_failed):
        log(logging.ERROR, world.rank if world else None, cause.detail)
    earliest = clock.after(0 if process.jobs else timing.RECOVERY)

    def is_ending() -> bool:
        return process.hooks.is_running() or bool(world and world.teardowns.are_ending_world())

    def in_charge() -> bool:
        job = process.job
        has_own_watch = job and job.options.on_peer_failure == "exit" and world is not None
        follows_peer = has_own_watch and world is not None and world.failure_elsewhere()
        return not (breakage.freed.is_set or follows_peer or is_ending())

    def declare() -> None:
        process.fail(error, cause.detail)

    while not breakage.freed.is_set:
        if world is not None and is_ending():
            world.usable.fail(cause)  # So that neither a hook nor the teardown waits for peers.
        seconds = (process.options or Options()).preempt_timeout
        patience = Patience(process, world, seconds, breakage.freed)
        if earliest.passed() and patience.runs_out(in_charge, before_interrupt=declare):
            declare()
            if (job := process.job) is None or job.claim_end_from_side():
                process.exit.note(ending=1)
                end_process(process, (world and world.failure_elsewhere()) or error)
        clock.after(timing.THREAD_LOOK).wait(breakage.freed)
