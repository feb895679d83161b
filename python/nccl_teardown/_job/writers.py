"""Keeps checkpoint writers alive through the signal that a launcher sends to a rank's whole
process group, and ends them with their rank."""

from __future__ import annotations

import multiprocessing.process
import os
import signal
import sys
import traceback
import weakref
from collections.abc import Callable
from typing import Any

from .._base import timing
from .._base.background_call import BackgroundCall
from .._base.clock import Clock
from .._base.patching import Function
from .._base.stop import PREEMPTING

# A process that code in one of these starts is a writer, or a queue that writers need.
_STARTERS = (
    "torch.distributed.checkpoint._async_process_executor",
    "megatron.core.dist_checkpointing.",
    "nvidia_resiliency_ext.checkpointing.",
)


class _Sheltered:
    """Takes the place of a writer's target, and is pickled with it."""

    def __init__(self, target: Callable[..., object], signals: set[signal.Signals]) -> None:
        self._target, self._signals, self._parent = target, signals, os.getpid()

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        # Leaving the group holds even if the writer sets a handler of its own. Ignoring the signals
        # holds where each process gets them, as under Slurm, and drops any that are pending.
        os.setpgid(0, 0)
        for number in self._signals:
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, self._signals)
        BackgroundCall(Clock(), "follow-parent", self._die_with_parent)
        self._target(*args, **kwargs)

    def _die_with_parent(self) -> None:
        # The kernel's own signal for this comes when the starting thread ends, and DCP's soon does.
        while os.getppid() == self._parent:
            Clock().after(timing.PARENT_LOOK).wait()
        os.killpg(0, signal.SIGKILL)


def _is_starting_a_writer() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(str(frame.f_globals.get("__name__")).startswith(_STARTERS) for frame, _ in frames)


class Writers:
    """The Process owns it. Any thread may call, and only `start` blocks, as multiprocessing's
    does."""

    def __init__(self) -> None:
        self._started = weakref.WeakSet[multiprocessing.process.BaseProcess]()

    def start(self, original: Function, child: Any, preempting: set[signal.Signals]) -> None:
        """Stands in for BaseProcess.start."""
        method = child._start_method or multiprocessing.get_start_method(allow_none=True)
        if child._target is None or method == "forkserver" or not _is_starting_a_writer():
            original(child)
            return
        if method != "fork":
            from multiprocessing import resource_tracker  # Importing it registers with atexit.

            resource_tracker.ensure_running()  # Starting it would undo the mask.
        signals = {*PREEMPTING, *preempting}
        child._target = _Sheltered(child._target, signals)
        # The child inherits the mask, which covers the seconds that it spends on its imports.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        try:
            original(child)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        child._popen.terminate = child._popen.kill  # Python terminates and joins daemons at exit.
        self._started.add(child)

    def kill(self) -> None:
        """For a rank that is about to exit. Its peers' writers may be waiting for its own."""
        for child in list(self._started):
            if not child._closed:  # type: ignore[attr-defined]
                child.kill()
