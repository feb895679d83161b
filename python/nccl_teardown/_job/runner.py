"""Guards a whole process, and the ranks that it starts through multiprocessing."""

from __future__ import annotations

import logging
import multiprocessing.process
import multiprocessing.spawn
import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any

from .._base import arguments, interpreter
from .._base.patching import Function, Patches
from .._errors import PeerFailedError, exit_code
from .._report import log
from .attachment import torch_patches
from .current import current
from .job import DiscardedWorkError, Job
from .observer import is_switched_off
from .options import Mode, Options, mode
from .reports import file_for
from .shutdown import leave
from .supervisor import log_traceback


def run(main: Callable[[], object], options: Options) -> None:
    """Runs `main` as the process's whole program. Raises what it raised, already printed."""
    process, job, lifetime = current(), None, None
    if mode() is not Mode.OFF:
        _prepare(options)
    if not is_switched_off(process, options):
        process.exit.is_launched = True
        job = Job(process, options, owns_process=True, show=_show, file=file_for(process, options))
        job.open()
        lifetime = Lifetime(job)
    try:
        main()
    except BaseException as raised:
        error = raised
    else:
        if lifetime is not None:
            lifetime.main_ended(None, 0)
        return
    # Outside the `except`, as in the interpreter, where an excepthook sees no exception in hand.
    if (job is None or job.is_open) and not isinstance(error, SystemExit):
        if (chosen := _show(None, error)) is not None:
            chosen.__context__, error = error, chosen
        sys.excepthook = lambda *_: None
        if job is not None:
            job.show = lambda rank, error: None
    if lifetime is not None:
        lifetime.main_ended(error, exit_code(error))
    raise error


def _show(rank: int | None, error: BaseException) -> SystemExit | None:
    """Prints what the interpreter would, without the runner's own frames. Returns the exit that
    the program's excepthook asked for, if it did."""
    traceback = _without_our_frames(error)
    try:
        sys.excepthook(type(error), error, traceback)
    except SystemExit as chosen:
        return chosen
    except BaseException as broken:
        print("Error in sys.excepthook:", file=sys.stderr)
        sys.__excepthook__(type(broken), broken, _without_our_frames(broken))
        print("\nOriginal exception was:", file=sys.stderr)
        sys.__excepthook__(type(error), error, traceback)
    return None


def _without_our_frames(error: BaseException) -> TracebackType | None:
    traceback = error.__traceback__
    while traceback is not None and _is_ours(traceback.tb_frame.f_globals):
        traceback = traceback.tb_next
    BaseException.with_traceback(error, traceback)
    return traceback


def _is_ours(names: dict[str, Any]) -> bool:
    return str(names.get("__name__")).startswith("nccl_teardown.")


class _PrepareChild:
    """Travels first to a spawned child, so torch is patched before the script is imported there."""

    def __init__(self, options: Options) -> None:
        self._options = options

    def __reduce__(self) -> tuple[Any, ...]:
        return _prepare, (self._options,)


def _prepare(options: Options) -> None:
    """Harmless in the child of a fork server, which has inherited all this."""

    def preparation(original: Function, name: str) -> dict[str, Any]:
        return {**original(name), "nccl_teardown": _PrepareChild(options)}

    def bootstrap(original: Function, child: Any, *args: Any, **kwargs: Any) -> Any:
        if child.daemon:  # Data loaders, pools and checkpoint writers are no ranks.
            return original(child, *args, **kwargs)
        return _run_child(lambda: original(child, *args, **kwargs), child, options)

    def patch_multiprocessing(patches: Patches) -> None:
        patches.wrap(multiprocessing.spawn, "get_preparation_data", preparation)
        if mode().acts:
            patches.wrap(multiprocessing.process.BaseProcess, "_bootstrap", bootstrap)

    process = current()
    with process.lock:
        process.patches.apply({"multiprocessing": patch_multiprocessing})
        if not mode().acts:  # A child is then observed from its init on, with these flags.
            process.choices = options
            return
        process.patches.apply({"torch": torch_patches(process)})
    process.handover.enable(across_restarts=True)


def _run_child(bootstrap: Callable[[], int], child: Any, options: Options) -> int:
    """Returns the exit code. multiprocessing prints the traceback, and SIGTERM is left alone until
    there is a world."""
    process, main, had_own = current(), child.run, "run" in vars(child)
    job = Job(
        process, options, owns_process=True, show=lambda *_: None, file=file_for(process, options)
    )
    lifetimes = []

    def run() -> None:
        # The object is as it was while the child works, since that may pickle it.
        setattr(child, "run", main) if had_own else delattr(child, "run")
        job.open()
        lifetimes.append(Lifetime(job))
        try:
            main()
        except BaseException as error:
            lifetimes[0].main_ended(error, exit_code(error))
            raise
        lifetimes[0].main_ended(None, 0)

    child.run = run
    code = bootstrap()  # It returns once the child's threads have ended.
    if not (lifetimes and process.is_forked and process.is_current):
        return code  # A spawned child goes on to atexit.
    lifetimes[0].finish()
    leave(process)
    return code or process.exit.code_in_place_of_0()


class Lifetime:
    """Ends `job` on the way out, where the only way left to report a failure is the exit code.

    After a success the groups stay until the program's other threads and the atexit handlers that
    were registered after this have ended, because those may still use them. For the main thread.
    """

    def __init__(self, job: Job, *, is_last: bool = False) -> None:
        """With `is_last`, it also comes after the atexit handlers that there are already."""
        self._job, self._exit_timeout = job, job.options.exit_timeout
        self._stuck_code = job.options.stuck_exit_code
        self._process, self._exit = job.process, job.process.exit
        self._code: int | None = None
        if is_last:
            self._process.job_end = self._at_exit
        else:
            self._process.context.system.at_exit(self._at_exit, lambda: None)

    def main_ended(self, error: BaseException | None, code: int | None) -> None:
        """Call when the program's main function has ended, with the error that it met.

        `code` is the exit code that the program has chosen, or None if that is not known.
        """
        job, error, self._code = self._job, arguments.failure(error), code
        if not job.is_open:
            return
        if code:
            self._exit.note(program=code)
        can_wait = False
        if error is None:
            try:
                can_wait = job.run_hooks_before_exit()
            except BaseException as interruption:  # From a signal handler. Nobody else will see it.
                error = interruption
                job.show = log_traceback
                self._exit.note(ending=exit_code(error))
        if not can_wait:
            self.finish(error)

    def _at_exit(self) -> None:
        if self._job.is_open:
            self.finish()
            return
        process = self._process
        if self._code and self._job.owns_process and process.context.hurry.notice.is_set:
            # A thread has had the time of our teardown to begin a write. The exit timer is armed.
            process.clock.never().poll(lambda: not process.context.system.has_forgotten_thread())
        self._job.finalize_program()  # The groups have been aborted, but are still registered.

    def finish(self, error: BaseException | None = None) -> None:
        """A forked child of multiprocessing must call this, since it skips atexit."""
        job = self._job
        if not job.is_open:
            return
        try:
            job.finish(error)
        except BaseException as late:
            if not isinstance(late, PeerFailedError | SystemExit):  # Those have been named.
                log(logging.ERROR, job.report.rank, str(late) or type(late).__name__)
            stuck = isinstance(late, DiscardedWorkError) and not job.report.released
            self._exit.note(ending=(self._stuck_code if stuck else 0) or exit_code(late))
        if not self._process.signals.chained:
            self._exit.keep_code_low()
        self._exit.note(program=self._code, leaked=0 if job.report.released else self._stuck_code)
        job.note_exit_code(self._exit.code(program=self._code or 0))
        is_rank = job.report.rank is not None or not interpreter.is_multiprocessing_child()
        if is_rank and self._exit.code(program=self._code or 0, unsaved=False, leaked=0):
            self._exit.bound(self._exit_timeout)
