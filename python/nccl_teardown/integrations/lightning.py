"""Lightning and NeMo: a callback that ends the job when the process exits."""

from __future__ import annotations

import importlib
import importlib.util
import logging
import multiprocessing
from typing import Any, Literal

from .. import _exit, _policy
from .._calls import Call
from .._errors import describe
from .._groups import devices
from .._groups import torch_internals as internals
from .._job import attachment
from .._job.job import Job, log_traceback
from .._job.lifetime import Lifetime
from .._job.options import Options
from .._job.supervisor import supervisor
from .._patching import Function, Patches
from .._policy import Deadline, Seconds
from .._report import log

__all__ = ["TeardownCallback"]

# Each package accepts only its own Callback, and both can be installed.
_BASES = [
    importlib.import_module(module).Callback
    for module in ("lightning.pytorch", "pytorch_lightning")
    if importlib.util.find_spec(module.partition(".")[0]) is not None
]
if not _BASES:
    raise ImportError(
        "this integration needs lightning or pytorch-lightning; "
        "install nccl-teardown's `lightning` extra"
    )

# What ended the last fit, validate, test or predict in this process.
_error: BaseException | None = None
_DEVICE_PATIENCE = 5.0


class TeardownCallback(*_BASES):  # type: ignore[misc]
    """Guards the process from the first run on. The options are those of `nccl_teardown.guard`.

    The groups stay after `fit`, because `test` may follow, and go when the process exits. If the
    last run ended in an exception, that counts as the job's failure and ends the other ranks.
    """

    def __init__(
        self,
        *,
        teardown_timeout: Seconds = 30,
        peer_timeout: Seconds = 600,
        on_peer_failure: Literal["report", "exit"] = "exit",
        preempt_timeout: Seconds = 25,
        wake_proxies: bool = False,
    ) -> None:
        self._options = Options.checked(
            teardown_timeout=teardown_timeout,
            peer_timeout=peer_timeout,
            on_peer_failure=on_peer_failure,
            preempt_timeout=preempt_timeout,
            wake_proxies=wake_proxies,
        )

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        global _error
        # Until teardown() says otherwise, since not every exception reaches on_exception.
        _error = RuntimeError(f"the trainer's {getattr(stage, 'value', stage)} did not finish")
        world = internals.world()
        if world is None or world.size() == 1:
            return
        if multiprocessing.parent_process() and __name__ not in attachment.integrations:
            patches = Patches()
            patches.wrap(type(trainer), "_run_stage", _run_stage)
            attachment.integrations[__name__] = patches
        if supervisor.job is None:
            lifetime = Lifetime(Job(self._options, show=lambda rank, error: None))
            _exit.before_threads_join(lambda: _main_thread_ended(lifetime))

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        global _error
        _error = None

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        global _error
        _error = _policy.failure(exception)
        if _error is None or supervisor.job is None:
            return
        log(logging.ERROR, trainer.global_rank, describe(_error))
        # Lightning goes on to save checkpoints and to move the model to the CPU. That would block
        # behind a stuck collective, and after an abort it would save garbage.
        stuck = devices.current() is not None and not Call(devices.synchronize_all).wait(
            Deadline.after(_DEVICE_PATIENCE)
        )
        if stuck:
            # The program's own `except` may block on the device too, and never reach the exit.
            if supervisor.monitor is not None:
                supervisor.monitor.tell_peers(describe(_error))
            raise exception


def _run_stage(original: Function, trainer: Any) -> Any:
    """Sees the exception of a spawned rank, where Lightning never calls on_exception.

    It is logged here because the parent shows only the first rank to exit, which may be a peer.
    """
    global _error
    try:
        return original(trainer)
    except Exception as error:
        _error = error
        log_traceback(trainer.global_rank, error)
        raise


def _main_thread_ended(lifetime: Lifetime) -> None:
    uncaught = _exit.uncaught()
    lifetime.main_ended(uncaught or _error, fatal=uncaught is not None)
