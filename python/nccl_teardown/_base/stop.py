"""The one answer to "should I stop waiting?"."""

from __future__ import annotations

import signal
from dataclasses import dataclass
from typing import Any

from .._report import Reason
from .clock import Deadline, Latch


@dataclass(frozen=True)
class Cause:
    """Why something stops or is aborted. `rank` is where it arose; None means this rank."""

    reason: Reason
    detail: str = ""
    rank: int | None = None
    group: str | None = None
    operation: str | None = None
    traceback: str = ""
    # The host and pid, if an error there is the cause, and no symptom. `operation` then has its
    # place.
    origin: str = ""
    is_provisional: bool = False  # An exception that is being handled, and may yet be caught.
    timed_out: bool = False  # Whether a group's timeout has run out.


# The signals that ask a job to end, unless `preempt_signals` names others. Wherever the code speaks
# of SIGTERM, they are all treated alike.
PREEMPTING = (signal.SIGTERM, signal.SIGHUP)


def interruption(number: signal.Signals) -> Cause:
    return Cause(Reason.INTERRUPTED, number.name)


@dataclass(frozen=True)
class Notice:
    """What SIGTERM leaves: our waits for peers end at `cutoff`, before the launcher kills.

    `is_fatal` says that the program has no handler, so the process is to be gone at `end`.
    """

    cutoff: Deadline
    end: Deadline
    number: signal.Signals = signal.SIGTERM
    is_fatal: bool = False


class Hurry:
    """Whether the process has had SIGTERM. That is no failure: work goes on while time allows.

    All stop signals share it. Any thread or signal handler may call.
    """

    def __init__(self) -> None:
        self.notice = Latch[Notice]()
        # Set when the program's handler has asked for an exit. No peer is worth waiting for then.
        self.exiting = Latch[Cause]()

    def lapse(self) -> None:
        """Forgets the signal, because the program has chosen to go on."""
        if self.notice.is_set:
            self.notice, self.exiting = Latch(), Latch()

    @property
    def fatal_notice(self) -> Notice | None:
        notice = self.notice.value
        return notice if notice is not None and notice.is_fatal else None

    def is_out_of_time(self) -> bool:
        notice = self.notice.value
        return notice is not None and notice.cutoff.passed()

    def wait(self, deadline: Deadline, *latches: Latch[Any]) -> bool:
        """`deadline.wait(*latches)`, which also ends at the cutoff."""
        while True:
            notice = self.notice
            if notice.value is None:
                deadline.wait(notice, *latches)
            else:
                min(deadline, notice.value.cutoff).wait(*latches)
            over = deadline.passed() or self.is_out_of_time()
            if any(latch.is_set for latch in latches):
                return True
            if over:
                return False


class StopSignal:
    """Carries the first failure of a world, and the process's hurry, to every wait.

    A child stops with its parent, and can also be stopped alone. Any thread or signal handler may
    call. Only `wait` blocks.
    """

    def __init__(self, hurry: Hurry, parent: StopSignal | None = None) -> None:
        self.hurry = hurry
        self.failure = Latch[Cause]()
        self.failures: list[Latch[Cause]] = [*(parent.failures if parent else ()), self.failure]

    def child(self) -> StopSignal:
        return StopSignal(self.hurry, self)

    def fail(self, cause: Cause) -> None:
        """Has no effect if another cause came first."""
        self.failure.set(cause)

    @property
    def has_failed(self) -> bool:
        return any(latch.is_set for latch in self.failures)

    @property
    def proven_failure(self) -> Cause | None:
        causes = (latch.value for latch in self.failures)
        return next((cause for cause in causes if cause and not cause.is_provisional), None)

    @property
    def cause(self) -> Cause | None:
        """Why to stop now, or None. The world's failure says most, so it comes first."""
        for latch in (*self.failures, self.hurry.exiting):
            if latch.is_set:
                return latch.value
        notice = self.hurry.notice.value
        return interruption(notice.number) if notice and notice.cutoff.passed() else None

    def wait(self, deadline: Deadline, *latches: Latch[Any]) -> bool:
        """`deadline.wait(*latches)`, which also ends as soon as there is a cause to stop."""
        self.hurry.wait(deadline, *latches, *self.failures, self.hurry.exiting)
        return any(latch.is_set for latch in latches)
