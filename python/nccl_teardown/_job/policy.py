"""One pure function from what is known of this rank to its next step.

Only proof, or the user's deadline, ends work. A suspicion leads to a line in the log, a question to
the peers, or the end of our own waiting.
"""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass, field

from .._base import timing
from .._world.progress import Progress
from .options import Options


class State(enum.Enum):
    """RUNNING <-> DRAINING <-> ENDING, and from any of them to STOPPING."""

    RUNNING = enum.auto()  # The program has its thread.
    DRAINING = enum.auto()  # A teardown is waiting for this rank's work.
    ENDING = enum.auto()  # Hooks, or the other steps of the world's end, with their own deadlines.
    STOPPING = enum.auto()  # A side thread is ending the process.


class Step(enum.Enum):
    GO_ON = enum.auto()
    SHOW_EXCEPTION = enum.auto()
    LOOK_FOR_HANG = enum.auto()  # Asks whom this rank waits for, and may log the answer.
    ASK_PEERS = enum.auto()  # For their evidence, in which a cycle can be proven.
    LET_PEERS_GO = enum.auto()  # Those that have finished stop waiting for this rank.
    ABORT_WORK = enum.auto()  # The teardown stops waiting for it.
    EXIT_BY_SIGNAL = enum.auto()
    EXIT_AFTER_PEER = enum.auto()
    EXIT_AFTER_ERROR = enum.auto()
    EXIT_WITHOUT_PEER = enum.auto()
    EXIT_IN_CYCLE = enum.auto()
    EXIT_AFTER_HANG = enum.auto()


@dataclass(frozen=True)
class Situation:
    state: State = State.RUNNING
    progress: Progress = field(default_factory=Progress)
    options: Options = field(default_factory=Options)
    has_job: bool = True  # False with install() alone, or after a guard's end.

    # Deadlines.
    has_fatal_signal: bool = False  # One that the program does not handle, and no save holds.
    # Whether peers waited for this rank past a group's timeout, and whether the launcher would
    # have killed it by now, had they not kept it waiting.
    is_overdue: bool = False
    launcher_is_due: bool = False
    peer_timed_out: bool = False  # Whether a peer's failure is a deadline that has run out.
    awaited_for: float = (
        0.0  # For so long, this rank has waited for one that is known to be absent.
    )
    exiting_for: float = 0.0  # Since its program ended, or last made progress after that.
    group_timeout: float = math.inf  # Of the NCCL call that it is in, where torch applies none.

    # Proof. The times are seconds since it came.
    peer_failed_for: float | None = None
    broken_for: float | None = None  # One of this rank's groups has an error, or has timed out.
    timed_out: bool = False
    needs_departed_peer: bool = False
    is_stuck: bool = False  # The ranks' evidence shows that this one's wait can never end.

    # Suspicions.
    stalled_for: float = 0.0  # It waits, and none of its operations has finished.
    next_question: float = math.inf  # So far into that stall, the peers are asked about it.
    has_handled_signal: bool = False
    handles_exception: bool = False
    exception_is_shown: bool = False
    has_waiting_peer: bool = False
    nobody_works: bool = False
    others_work: bool = False  # A thread that Python would wait for, beside the one that trains.
    may_only_compute: bool = False  # It waits for a device on which no NCCL work is known.
    in_abort_after: bool = False  # That block has a deadline of its own, and expects trouble.


def decide(now: Situation) -> Step:
    if now.state is State.STOPPING:
        return Step.GO_ON
    if now.has_fatal_signal:
        return Step.EXIT_BY_SIGNAL
    if now.state is State.ENDING:
        return Step.GO_ON
    if now.state is State.DRAINING and now.is_stuck:
        return Step.ABORT_WORK
    if now.state is State.RUNNING and (step := _after_failure(now)) is not None:
        return step
    if (step := _in_hang(now)) is not None:
        return step
    if now.progress.stands_still and not now.in_abort_after:
        return _while_waiting(now)
    # That exception is probably on its way out, and its traceback waits for the answer.
    is_urgent = now.state is State.DRAINING and now.handles_exception
    return Step.ASK_PEERS if is_urgent and now.progress.still_for > 0 else Step.GO_ON


def _follows_peers(now: Situation) -> bool:
    is_hang = now.peer_timed_out and now.options.hang_timeout is not None
    return now.has_job and (now.options.on_peer_failure == "exit" or is_hang)


def _in_hang(now: Situation) -> Step | None:
    """A stall alone is no hang, since a busy device looks the same."""
    hang_timeout, has_failed = now.options.hang_timeout or math.inf, now.peer_failed_for is not None
    if max(now.exiting_for, now.stalled_for * has_failed) >= hang_timeout:
        return Step.EXIT_AFTER_HANG
    if now.awaited_for >= min(hang_timeout, now.group_timeout):
        return Step.EXIT_AFTER_HANG
    is_due = max(now.stalled_for, now.exiting_for) >= now.next_question
    return Step.LOOK_FOR_HANG if is_due and not has_failed else None


def _after_failure(now: Situation) -> Step | None:
    """A rank that is still working gets what plain torch would give it."""
    options, blocked = now.options, now.progress.is_blocked and not now.others_work
    if now.peer_failed_for is not None and _follows_peers(now):
        blocked &= not now.may_only_compute or now.progress.still_for >= options.preempt_timeout
        limit = min(options.peer_timeout, options.preempt_timeout if now.is_overdue else math.inf)
        is_due = blocked or now.launcher_is_due or now.peer_failed_for >= limit
        return Step.EXIT_AFTER_PEER if is_due else Step.GO_ON
    if now.broken_for is not None:
        # With no job, another thread of the program's may be about to free the group and go on.
        limit = options.preempt_timeout if now.timed_out else options.peer_timeout
        has_had_time = now.has_job or now.broken_for >= timing.RECOVERY
        is_due = has_had_time and (blocked or now.broken_for >= limit)
        return Step.EXIT_AFTER_ERROR if is_due else Step.GO_ON
    return None


def _while_waiting(now: Situation) -> Step:
    if now.state is State.RUNNING and not now.others_work:
        if now.is_stuck and now.has_job and (now.handles_exception or now.has_handled_signal):
            return Step.EXIT_IN_CYCLE
        if now.needs_departed_peer and now.progress.is_blocked and _follows_peers(now):
            return Step.EXIT_WITHOUT_PEER
        if now.has_waiting_peer and now.nobody_works:
            return Step.LET_PEERS_GO
    is_buried = now.handles_exception and now.progress.still_for >= timing.BURIED_ERROR
    if is_buried and not now.exception_is_shown:
        return Step.SHOW_EXCEPTION
    reasons = (now.handles_exception, now.has_handled_signal, now.has_waiting_peer)
    return Step.ASK_PEERS if now.state is State.DRAINING or any(reasons) else Step.GO_ON
