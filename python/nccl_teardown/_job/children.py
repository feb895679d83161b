"""Keeps a rank's checkpoint writers and data-loader workers alive through the signal that a
launcher sends to its whole process group, and ends them with their rank."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing.process
import os
import signal
import sys
import time
import traceback
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from .. import _core
from .._base import local_sockets, timing
from .._base.background_call import BackgroundCall
from .._base.clock import Clock
from .._base.patching import Function, Patches
from .._base.stop import PREEMPTING
from .._world.evidence import WORKER, stack_of_main_thread

# A process that code in one of these starts is a writer, or a queue that writers need.
_STARTERS = (
    "torch.distributed.checkpoint._async_process_executor",
    "megatron.core.dist_checkpointing.",
    "nvidia_resiliency_ext.checkpointing.",
)


_LOADER = "torch.utils.data._utils.worker"


class Sheltered:
    """Takes the place of a child's target, and is pickled with it."""

    def __init__(
        self, target: Callable[..., object], signals: set[signal.Signals], method: str
    ) -> None:
        self._target, self.signals, self._rank = target, signals, os.getpid()
        self._is_ranks_child = method != "forkserver"

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        is_loader = getattr(self._target, "__module__", "") == _LOADER
        self._shelter_loader() if is_loader else self._shelter_writer()
        victim = os.getpid() if is_loader else 0
        BackgroundCall(Clock(), "follow-parent", functools.partial(self._die_with_rank, victim))
        self._target(*args, **kwargs)

    def _shelter_writer(self) -> None:
        # Leaving the group holds even if the writer sets a handler of its own. Ignoring the signals
        # holds where each process gets them, as under Slurm, and drops any that are pending.
        os.setpgid(0, 0)
        for number in self.signals:
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, self.signals)

    def _shelter_loader(self) -> None:
        """The loader ends a worker with SIGTERM, and a program that the worker starts must not
        inherit an ignored signal. So this one gets a handler, after torch has set its own."""

        def set_handlers(original: Function) -> None:
            original()
            for number in self.signals:
                _core.obey_only(self._rank, number)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, self.signals)

        handling = sys.modules["torch.utils.data._utils.signal_handling"]
        Patches().wrap(handling, "_set_worker_signal_handlers", set_handlers)

    def _rank_lives(self) -> bool:
        if self._is_ranks_child:
            return os.getppid() == self._rank
        return (parent := multiprocessing.parent_process()) is not None and parent.is_alive()

    def _die_with_rank(self, victim: int) -> None:
        # The kernel's own signal for this comes when the starting thread ends, and DCP's soon does.
        listener = local_sockets.listen(f"{WORKER}{victim}") if victim else None
        while self._rank_lives():
            time.sleep(timing.LOOK)
            for caller in local_sockets.callers(listener) if listener else ():
                with caller, contextlib.suppress(OSError):  # Its rank asks where it is.
                    local_sockets.send(caller, stack_of_main_thread(), Clock().after(timing.LOOK))
        os.kill(victim, signal.SIGKILL)


def _is_starting_a_writer() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(str(frame.f_globals.get("__name__")).startswith(_STARTERS) for frame, _ in frames)


def _shelter_fork_server() -> None:
    """It has no effect on a server that is running already."""
    from multiprocessing import forkserver

    server: Any = vars(forkserver)["_forkserver"]
    if (ours := f"{__package__}.fork_server") not in server._preload_modules:
        forkserver.set_forkserver_preload([*server._preload_modules, ours])


class Children:
    """The Exit owns it. Any thread may call, and only `start` blocks, as multiprocessing's does."""

    def __init__(self) -> None:
        self._writers, self._loaders = weakref.WeakSet[Any](), weakref.WeakSet[Any]()

    def start(self, original: Function, child: Any, preempting: Iterable[signal.Signals]) -> None:
        """Stands in for BaseProcess.start."""
        method = child._start_method or multiprocessing.get_start_method(allow_none=True)
        method = method or multiprocessing.get_all_start_methods()[0]
        is_loader = getattr(child._target, "__module__", "") == _LOADER
        is_sheltered = is_loader or (child._target is not None and _is_starting_a_writer())
        signals = set(preempting) if is_loader else {*PREEMPTING, *preempting}
        if method == "forkserver":
            _shelter_fork_server()
        if not (is_sheltered and signals):
            original(child)
            return
        if method == "spawn" and not is_loader:  # A loader's queues have started it if need be.
            from multiprocessing import resource_tracker  # Importing it registers with atexit.

            resource_tracker.ensure_running()  # Starting it would undo the mask.
        child._target = Sheltered(child._target, signals, method)
        # The child inherits the mask, which covers the seconds that it spends on its imports. A
        # fork server would pass it on to all its children, so it sets one itself.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, () if method == "forkserver" else signals)
        try:
            original(child)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if not is_loader:
            # Python terminates and joins daemons at exit.
            child._popen.terminate = child._popen.kill
        (self._loaders if is_loader else self._writers).add(child)

    def kill_writers(self) -> None:
        """For a rank that is about to exit. Its peers' writers may be waiting for its own."""
        for child in (child for child in list(self._writers) if not child._closed):
            child.kill()

    def end(self) -> None:
        for child in (child for child in list(self._loaders) if not child._closed):
            child.terminate()
