"""The steps that lead to the end of the process: from a side thread, and as the interpreter exits.
CONTRIBUTING.md gives their order."""

from __future__ import annotations

import functools
from typing import NoReturn

from .._base import timing
from .._base.background_call import BackgroundCall
from .._base.stop import Cause
from .._exit import wait_for_torchs_threads, watch_exit
from .process import Process
from .save_queue import Standing
from .signals import stop_here


def stop_process(process: Process, error: BaseException, cause: Cause | None = None) -> NoReturn:
    """For a side thread. Nothing is aborted: that would wake the training thread with garbage in
    its tensors, and the end of the process frees the communicators anyway."""
    try:
        world = process.fail(error, cause)
        for recorder in process.recorders():
            recorder.note_evidence()
        process.run_saves(Standing.FAILED)
        process.saves.join_new_threads()
        for recorder in process.recorders():
            recorder.conclude_from_side(error)
        process.exit.wait_for_saves(world, exiting=True)
        process.exit.wait_for_turn()
        process.run_saves(Standing.FAILED, in_flight_only=True)  # Any that has begun meanwhile.
    finally:
        process.exit.now()


def watch_main_thread(process: Process) -> None:
    """Call before queueing a hook or a future."""
    watch_exit(process.context)
    if process.watches_main_thread.set(None):
        process.context.system.when_main_thread_ends(functools.partial(_main_thread_ended, process))


def _main_thread_ended(process: Process, code: int | None) -> None:
    system, exit_, process.main_thread_code = process.context.system, process.exit, code
    if code:
        exit_.note(program=code)
    _fail_if_uncaught(process)
    is_child = system.is_multiprocessing_child()
    # Executors stop taking work after this, so saves cannot wait for the other threads.
    run_last_saves(process, in_flight_only=not is_child and system.other_threads_are_working())
    if is_child and not (code or process.jobs) and exit_.code_in_place_of_0():
        exit_.note(program=0)
        exit_.now()
    if process.saves.overran(in_flight_only=True) and system.other_threads_are_working():
        exit_.bound(timing.FINALIZE_LIMIT)  # Python is about to wait for that save.


def run_last_saves(process: Process, *, in_flight_only: bool = False) -> None:
    if not process.saves.is_empty():
        code = process.main_thread_code
        standing = {None: Standing.HIDDEN, 0: Standing.SUCCEEDED}.get(code, Standing.FAILED)
        process.run_saves(standing, in_flight_only=in_flight_only or bool(process.jobs))


def _fail_if_uncaught(process: Process) -> bool:
    """With install() alone, nothing else sees the exception that ends the program."""
    is_unseen = process.options is not None and not process.jobs
    if (error := process.context.system.uncaught() if is_unseen else None) is not None:
        process.fail(error)
    return error is not None


class ExitSteps:
    """Takes the place of the core's own last steps."""

    def __init__(self, process: Process) -> None:
        self._process = process

    def during_atexit(self) -> None:
        run_last_saves(self._process)

    def after_atexit(self) -> None:
        _after_atexit(self._process)


def _after_atexit(process: Process) -> None:
    """The timer starts only now, so that a slow upload in an atexit handler is not cut off."""
    context, clock, exit_ = process.context, process.clock, process.exit
    if process.job_end is not None:
        process.job_end()
    failed = _fail_if_uncaught(process)
    run_last_saves(process)
    process.saves.join_new_threads()
    world = process.latest_world
    if failed:
        exit_.wait_for_saves(world, exiting=True)
    if process.record_end is not None:
        process.record_end()
    if world is not None:
        world.teardowns.unregister_freed_groups()
        world.leave_to_torch(destroying=False)
        world.close()
    process.is_finalizing = True
    context.system.withdraw_brief()
    process.torch.stop_reading_counts()
    process.close_status_socket()
    _leave_groups_to_torch(process)
    # torch's thread runs Python to save its records, and would crash the finalization.
    clock.never().poll(lambda: not process.watchdog.is_dumping(peers_too=True))
    exit_.enforce()
    wait_for_torchs_threads(context)
    leave(process)
    is_stuck = context.leaks.any_stuck() or context.system.has_stuck_communicators()
    if is_stuck or process.saves.overran() or (world is not None and world.teardowns.running):
        exit_.bound(timing.FINALIZE_LIMIT)
    limit = process.last_options and process.last_options.hang_timeout
    if limit and process.place and process.observed is None:
        exit_.bound(max(limit, timing.FINALIZE_LIMIT))  # No Python runs beside the destructors.


def leave(process: Process) -> None:
    """The last step of an exit that the main thread makes. After it, no thread of ours can run."""
    process.exit.wait_for_turn()
    process.signals.follow(set(), timing.PREEMPT_TIMEOUT)
    process.exit.keep_code_low()
    if process.exit.has_begun.is_set:
        stop_here(process.clock)


def _leave_groups_to_torch(process: Process) -> None:
    """Their destructors wait for their work, and a quiet watchdog would let them for ever."""
    if (left := process.watchdog.release_all()) is None:
        return
    is_broken, limit = left
    if is_broken:
        process.exit.note(ending=1)
        process.exit.bound(timing.FINALIZE_LIMIT)
        return
    idle = BackgroundCall(process.clock, "drain", process.torch.synchronize)
    if not process.clock.after(timing.DRAIN_LOOK).wait(idle.ended):
        process.exit.bound(limit + timing.FINALIZE_LIMIT)
