"""What the explicit calls need at the interpreter's exit.

Teardowns that go on in the background are waited for. After every atexit handler has run, the
world lets go of its store. If a free is still stuck then, a native timer bounds the rest of the
exit, since CUDA's and torch's destructors would wait for it.

The job layer has more to do. It puts its own steps into `Context.exit_steps`, and calls these.
"""

from __future__ import annotations

import functools

from . import _core
from ._base import timing
from ._context import Context, Pending


def watch_exit(context: Context) -> None:
    """Call before starting anything that might still be stuck at exit. Harmless if repeated."""
    if context.watches_exit.set(None):
        during = functools.partial(_during_atexit, context)
        context.at_exit(during, functools.partial(_after_atexit, context))


def finish_before_exit(context: Context, teardown: Pending) -> None:
    watch_exit(context)
    context.pending_teardowns -= {
        other for other in context.pending_teardowns.copy() if other.done()
    }
    context.pending_teardowns.add(teardown)


def _during_atexit(context: Context) -> None:
    for teardown in context.pending_teardowns.copy():
        teardown.wait()  # Each keeps its own deadline.
    if context.exit_steps is not None:
        context.exit_steps.during_atexit()


def _after_atexit(context: Context) -> None:
    if context.exit_steps is not None:
        context.exit_steps.after_atexit()
        return
    if context.close_world is not None:
        context.close_world()
    _core.stop_reading_counts()  # That thread would outlive torch's recorders.
    wait_for_torchs_threads(context)
    is_stuck = context.leaks.any_stuck() or context.claims.any_is_taken()
    if is_stuck or _core.Communicator.unfinished():
        # Once the program's own code is known, the timer exits with that.
        context.system.arm_exit_timer(timing.FINALIZE_LIMIT, 1)
        context.system.prepare_for_exit_timer(timing.FINALIZE_LIMIT)


def wait_for_torchs_threads(context: Context) -> None:
    """The classic backend's watchdog runs Python to log an error, and crashes the process if the
    interpreter ends under it."""
    deadline = context.clock.after(timing.DESTRUCTOR_LIMIT)
    context.leaks.wait_for_destructors(deadline)
    if context.leaks.has_failed_watchdog:
        deadline.within(timing.DRAIN_LOOK).wait()  # It may still be waiting for the GIL.
        # It imports much of torch, which takes long on a busy machine or from a network disk.
        logged = context.clock.after(timing.EXIT_TIMEOUT)
        logged.poll(lambda: not context.system.native_threads_run_python())
