"""The context manager and decorator that ends a job well."""

from __future__ import annotations

import contextlib
from types import TracebackType
from typing import Literal

from .._policy import Seconds
from .._report import Report
from .job import Job
from .options import Options
from .supervisor import supervisor


class Guard(contextlib.ContextDecorator):
    """See `guard`. `report` is None until the block has ended, and for a guard inside another."""

    def __init__(self, options: Options) -> None:
        self.report: Report | None = None
        self._options = options
        self._jobs: list[Job | None] = []

    def __enter__(self) -> Guard:
        self.report = None
        self._jobs.append(Job(self._options) if supervisor.job is None else None)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        job = self._jobs.pop()
        if job is not None:
            self.report = job.report
            job.finish(error)


def guard(
    *,
    teardown_timeout: Seconds = 30,
    peer_timeout: Seconds = 600,
    on_peer_failure: Literal["report", "exit"] = "report",
    preempt_timeout: Seconds = 25,
    wake_proxies: bool = False,
) -> Guard:
    """Tears down the world however the block ends. A context manager, and a decorator.

    On success it runs the hooks, waits up to `peer_timeout` for late ranks, and destroys. On an
    exception it logs the traceback, tells the peers, lets local saves finish, and aborts; the
    exception goes on unchanged. If a peer fails, "report" raises PeerFailedError when the block
    ends, and "exit" ends the process at once. After SIGTERM all this fits in `preempt_timeout`.

    Inside the block, torch's own destroy is guarded as by `install`. Of nested guards, the
    outermost acts.
    """
    return Guard(
        Options.checked(
            teardown_timeout=teardown_timeout,
            peer_timeout=peer_timeout,
            on_peer_failure=on_peer_failure,
            preempt_timeout=preempt_timeout,
            wake_proxies=wake_proxies,
        )
    )
