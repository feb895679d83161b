"""A job that lasts until the process exits."""

from __future__ import annotations

import atexit
import logging
import multiprocessing

from .. import _core, _exit, _policy
from .._errors import PeerFailedError, exit_code
from .._report import log, lost_saves
from .job import Job, log_traceback

EXIT_TIMEOUT = 30.0


class Lifetime:
    """Ends `job` on the way out, where the only way left to report a failure is the exit code.

    After a success the groups stay until the program's other threads and the atexit handlers that
    were registered after this have ended, because those may still use them.
    """

    def __init__(
        self, job: Job, *, exit_timeout: float = EXIT_TIMEOUT, stuck_code: int = 0
    ) -> None:
        self._job, self._exit_timeout, self._stuck_code = job, exit_timeout, stuck_code
        # Non-zero if the end failed although the program had not.
        self.failure_code = 0
        atexit.register(self._finish, None)

    def main_ended(self, error: BaseException | None, *, fatal: bool = True) -> None:
        """Call when the program's main function has ended, with the error that it met.

        If that may have been caught, it is not `fatal`, and the exit is not put under the timer.
        """
        job = self._job
        if not job.is_open:
            return
        error = _policy.failure(error)
        if error is None:
            try:
                job.run_hooks(success=True)
            except BaseException as interruption:  # From a signal handler.
                error, job.show = interruption, log_traceback  # Nobody else will see it.
                self._fail(exit_code(error) or 1)
        # A child of multiprocessing may leave without running atexit.
        if error or lost_saves(job.report.hooks) or multiprocessing.parent_process():
            self._finish(error, fatal)
        else:
            job.leave_open()

    def _finish(self, error: BaseException | None, fatal: bool = True) -> None:
        job = self._job
        if not job.is_open:
            return
        code = exit_code(error) if fatal else 0
        try:
            job.finish(error)
        except BaseException as late:
            if not isinstance(late, PeerFailedError | SystemExit):  # Those have been named.
                log(logging.ERROR, job.report.rank, str(late) or type(late).__name__)
            code = code or exit_code(late)
            self._fail(code)
        if code:
            _exit.arm(self._exit_timeout, code)
        elif not job.report.released and self._stuck_code:
            self._fail(self._stuck_code)

    def _fail(self, code: int) -> None:
        self.failure_code = code
        _core.fail_exit(code)
