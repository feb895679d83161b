"""What happens as the interpreter exits. CONTRIBUTING.md gives the order of these steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from .._base import timing
from .._base.background_call import BackgroundCall
from .._world.world import World

if TYPE_CHECKING:
    from .process import Process


class ExitSteps:
    """The Process owns it. For the main thread, which it holds for hooks, saves and peers."""

    def __init__(self, process: Process, last_world: Callable[[], World | None]) -> None:
        self._process, self._last_world = process, last_world
        self._context, self._clock = process.context, process.clock
        self._exit, self._hooks = process.exit, process.hooks
        self._main_thread_code: int | None = None

    def main_thread_ended(self, code: int | None) -> None:
        system, self._main_thread_code = self._context.system, code
        if code:
            self._exit.note(program=code)
        self._fail_if_uncaught()
        is_child = system.is_multiprocessing_child()
        # Executors stop taking work after this, so saves cannot wait for the other threads.
        self.run_last_hooks(saves_only=not is_child and system.other_threads_are_working())
        if is_child and not (code or self._process.jobs) and self._exit.code_in_place_of_0():
            self._exit.note(program=0)
            self._exit.exit_now()
        if self._hooks.still_running(saves_only=True) and system.other_threads_are_working():
            self._exit.bound(timing.FINALIZE_LIMIT)  # Python is about to wait for that save.

    def run_last_hooks(self, *, saves_only: bool = False) -> None:
        if self._hooks.not_run():
            code, saves_only = self._main_thread_code, saves_only or bool(self._process.jobs)
            self._process.run_hooks(success=not code, saves_only=saves_only, unsure=code is None)

    def _fail_if_uncaught(self) -> bool:
        """With install() alone, nothing else sees the exception that ends the program."""
        error = (
            self._context.system.uncaught()
            if self._process.options and not self._process.jobs
            else None
        )
        if error is not None:
            self._process.fail(error)
        return error is not None

    def after_atexit(self) -> None:
        """The timer starts only now, so that a slow upload in an atexit handler is not cut off."""
        failed = self._fail_if_uncaught()
        self.run_last_hooks()
        world = self._last_world()
        if self._exit.skips_finalization:
            self._process.aftermath.before_exit()
            self._exit.exit_now()
        if failed:
            self._process.aftermath.wait_for_saves(world, exiting=True)
        if world is not None:
            world.teardowns.unregister_freed_groups()
            world.leave_to_torch(destroying=False)
            world.close()
        self._leave_groups_to_torch()
        # torch's thread runs Python to save its records, and would crash the finalization.
        self._clock.never().poll(lambda: not self._process.watchdog.is_dumping(peers_too=True))
        self._exit.enforce()
        self._wait_for_torchs_threads()
        self._process.aftermath.before_exit()
        if (
            self._context.leaks.any_stuck()
            or self._hooks.still_running()
            or self._context.system.has_stuck_communicators()
            or (world is not None and world.teardowns.are_running())
        ):
            self._exit.bound(timing.FINALIZE_LIMIT)

    def _wait_for_torchs_threads(self) -> None:
        """The classic backend's watchdog runs Python to log an error, and crashes the process if
        the interpreter ends under it."""
        leaks, deadline = self._context.leaks, self._clock.after(timing.DESTRUCTOR_LIMIT)
        leaks.wait_for_destructors(deadline)
        if leaks.has_failed_watchdog:
            deadline.within(timing.DRAIN_LOOK).wait()  # It may still be waiting for the GIL.
            deadline.poll(lambda: not self._context.system.native_threads_run_python())

    def _leave_groups_to_torch(self) -> None:
        """Their destructors wait for their work, and a quiet watchdog would let them for ever."""
        if (left := self._process.watchdog.release_all()) is None:
            return
        is_broken, limit = left
        if is_broken:
            self._exit.note(ending=1)
            self._exit.bound(timing.FINALIZE_LIMIT)
            return
        idle = BackgroundCall(self._clock, "drain", self._process.torch.synchronize)
        if not self._clock.after(timing.DRAIN_LOOK).wait(idle.ended):
            self._exit.bound(limit + timing.FINALIZE_LIMIT)
