"""Finds the threads that a free has left inside torch."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from .._base import timing
from .._base.background_call import BackgroundCall
from .._base.clock import Deadline
from .._report import Outcome, Reason, Result
from .._torch.target import Target
from .context import Context


def account_for(
    context: Context, targets: Sequence[Target], results: list[Result], deadline: Deadline
) -> list[Result]:
    """`results`, where a group that a thread is still using counts as abandoned.

    A thread that is making a communicator, as in its first recv, holds one that no abort reaches.
    """
    by_group = {
        id(t.group): i for i, t in enumerate(targets) if t.uses_nccl and results[i].released
    }
    calls = [call for call in context.torch.calls_in_progress() if id(call.group) in by_group]
    deadline.within(timing.WAKING_THREAD).poll(lambda: all(call.has_moved() for call in calls))
    results, never = list(results), context.clock.never()
    for call in (call for call in calls if not call.has_moved()):
        index = by_group[id(call.group)]
        results[index] = dataclasses.replace(
            results[index], outcome=Outcome.ABANDONED, reason=Reason.DEADLINE, detail=str(call)
        )
        comes_out = functools.partial(never.poll, call.has_moved, timing.HEARTBEAT)
        context.leaks.add(BackgroundCall(context.clock, "await-thread", comes_out))
    return results
