"""A job that lasts until the process exits."""

from __future__ import annotations

import logging

from .._base import arguments, interpreter, timing
from .._errors import PeerFailedError, exit_code
from .._report import log
from .job import DiscardedWorkError, Job, log_traceback


class Lifetime:
    """Ends `job` on the way out, where the only way left to report a failure is the exit code.

    After a success the groups stay until the program's other threads and the atexit handlers that
    were registered after this have ended, because those may still use them. For the main thread.
    """

    def __init__(
        self, job: Job, *, exit_timeout: float = timing.EXIT_TIMEOUT, stuck_code: int = 0
    ) -> None:
        self._job, self._exit_timeout, self._stuck_code = job, exit_timeout, stuck_code
        self._process, self._exit = job.process, job.process.exit
        self._code: int | None = None
        self._process.context.system.at_exit(self.finish, lambda: None)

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
                job.show_with(log_traceback)
                self._exit.note(ending=exit_code(error))
        if not can_wait:
            self.finish(error)

    def finish(self, error: BaseException | None = None) -> None:
        """atexit calls this. So must a forked child of multiprocessing, which skips atexit."""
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
        self._process.aftermath.exit_has_begun()
        self._exit.note(program=self._code, leaked=0 if job.report.released else self._stuck_code)
        job.on_exit_code(self._exit.code(program=self._code or 0))
        is_rank = job.report.rank is not None or not interpreter.is_multiprocessing_child()
        if is_rank and self._exit.code(program=self._code or 0, unsaved=False, leaked=0):
            self._exit.bound(self._exit_timeout)
