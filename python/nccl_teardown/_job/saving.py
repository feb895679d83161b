"""A save that the program makes on its own thread, which the end of the job must wait for."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from .._base import arguments
from .._base.arguments import Seconds
from .._base.clock import Latch
from .._errors import TeardownError
from .hooks import Work
from .options import Options
from .process import Process, current


class _WithoutJob:
    """Stands in for a job, so that SIGTERM can be held in a program that nothing guards."""

    options = Options()

    def __init__(self, process: Process) -> None:
        self._process = process

    def defers_exits(self) -> bool:
        return False

    def is_left_to_atexit(self) -> bool:
        return False

    def end_for_sigterm(self, code: int, *, overdue: bool) -> None:
        self._process.exit.note(program=code)
        self._process.exit.exit_now()


@contextlib.contextmanager
def _saving(limit: float) -> Iterator[None]:
    process, outcome = current(), Latch[bool]()

    def wait() -> None:
        process.clock.never().wait(outcome)
        if not outcome.value:
            raise TeardownError("it is blocked, waiting for a rank that has failed")

    stand_in, thread = _WithoutJob(process), threading.current_thread()
    work = Work("saving", wait, timeout=limit, always=True, is_save=True, thread=thread)
    with contextlib.ExitStack() as stack:
        stack.callback(process.sigterm.deliver_held)  # Last, since the handler may raise.
        if process.job is None:
            process.sigterm.add(stand_in)
            stack.callback(process.sigterm.remove, stand_in)
        stack.callback(process.sigterm.hold(process.clock.after(limit)))
        stack.callback(process.add_open_save(work, outcome))
        yield


def saving(timeout: Seconds = 600) -> contextlib.AbstractContextManager[None]:
    """Marks a block as a save. For `timeout` seconds, SIGTERM and a peer's failure wait for it.

    SIGTERM is delivered when the block ends, and `preempt_timeout` starts again then. A teardown on
    another thread waits for it as for a tracked save.
    """
    return _saving(arguments.seconds("timeout", timeout))
