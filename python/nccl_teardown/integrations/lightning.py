"""Lightning and NeMo: a callback that ends the job when the process exits."""

from __future__ import annotations

import importlib
import importlib.util
import logging
import os
from typing import Any, Literal

from .._base import arguments, interpreter
from .._base.arguments import Seconds, Signals
from .._base.patching import Function
from .._errors import describe
from .._job.attachment import add_choices, add_integration, take_over_watchdog
from .._job.current import current
from .._job.job import Job
from .._job.observer import is_switched_off
from .._job.options import DEFAULT, Options, mode
from .._job.process import Process
from .._job.reports import file_for
from .._job.runner import Lifetime
from .._job.supervisor import log_traceback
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


class TeardownCallback(*_BASES):  # type: ignore[misc]
    """Guards the process from the first run on. The options are those of `nccl_teardown.guard`.

    The groups stay after `fit`, because `test` may follow, and go when the process exits. An
    exception that the program does not catch is the job's failure, and ends the other ranks.
    """

    def __init__(
        self,
        *,
        teardown_timeout: Seconds = DEFAULT.teardown_timeout,
        peer_timeout: Seconds = DEFAULT.peer_timeout,
        on_peer_failure: Literal["report", "exit"] = DEFAULT.exit,
        preempt_timeout: Seconds = DEFAULT.preempt_timeout,
        wake_proxies: bool = DEFAULT.on,
        keep_watchdog: bool = DEFAULT.off,
        preempt_signals: Signals = DEFAULT.preempt_signals,
        termination_log: str | os.PathLike[str] | None = DEFAULT.none,
        hang_warning: Seconds | None = DEFAULT.hang_warning,
        hang_timeout: Seconds | None = DEFAULT.none,
    ) -> None:
        self._options = Options.checked(
            teardown_timeout=teardown_timeout,
            peer_timeout=peer_timeout,
            on_peer_failure=on_peer_failure,
            preempt_timeout=preempt_timeout,
            wake_proxies=wake_proxies,
            keep_watchdog=keep_watchdog,
            preempt_signals=preempt_signals,
            termination_log=termination_log,
            hang_warning=hang_warning,
            hang_timeout=hang_timeout,
        )
        self._take_over_watchdog()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A spawned rank gets a copy of the callback."""
        for name, value in state.items():
            setattr(self, name, value)
        self._take_over_watchdog()

    def _take_over_watchdog(self) -> None:
        """Lightning makes the world before it calls any callback."""
        process, options = current(), self._options
        if is_switched_off(process, options):
            return
        add_choices(process, options)
        add_integration(
            process, f"{__name__} watchdog", lambda p: take_over_watchdog(process, p, options)
        )

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        process = current()
        world = process.world()
        if world is not None and world.size > 1 and mode().acts:
            if interpreter.is_multiprocessing_child():
                add_integration(
                    process,
                    __name__,
                    lambda patches: patches.wrap(type(trainer), "_run_stage", _run_stage),
                )
            if process.job is None:
                _TrainerJob(process, self._options).open_until_exit()
        # Until teardown() says otherwise, since not every exception reaches on_exception.
        _note_run(RuntimeError(f"the trainer's {getattr(stage, 'value', stage)} did not finish"))

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        _note_run(None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        process, error = current(), arguments.failure(exception)
        _note_run(error)
        if error is not None and process.job is not None:
            log(logging.WARNING, trainer.global_rank, describe(error))


class _TrainerJob(Job):
    """Lasts until the exit. If Python hides the exit code, as after sys.exit, the exception of the
    last run leaves the outcome in doubt."""

    def __init__(self, process: Process, options: Options) -> None:
        file = file_for(process, options)
        super().__init__(process, options, until_exit=True, show=lambda *_: None, file=file)
        self._last_error: BaseException | None = None

    def note_run(self, error: BaseException | None) -> None:
        self._last_error = error

    def open_until_exit(self) -> None:
        self.open()
        lifetime = Lifetime(self)

        def main_thread_ended(code: int | None) -> None:
            uncaught = interpreter.uncaught()
            self.in_doubt = self._last_error if code is None and uncaught is None else None
            lifetime.main_ended(uncaught or (self._last_error if code else None), code)
            if interpreter.is_multiprocessing_child():
                lifetime.finish()

        self.process.context.system.when_main_thread_ends(main_thread_ended)


def _note_run(error: BaseException | None) -> None:
    if isinstance(job := current().job, _TrainerJob):
        job.note_run(error)


def _run_stage(original: Function, trainer: Any) -> Any:
    """Sees the exception of a spawned rank, where Lightning never calls on_exception.

    It is logged here because the parent shows only the first rank to exit, which may be a peer.
    """
    try:
        return original(trainer)
    except Exception as error:
        _note_run(error)
        log_traceback(trainer.global_rank, error)
        raise
