"""Finds out why a teardown of raw communicators is slow or has gone wrong.

It has three sources: NCCL's RAS, which knows what each member has started; torch's record of its
groups' work; and the live CUDA graphs. Each is asked on a thread of its own, shortly before the
answer is needed, so none holds up a deadline. RAS is asked before the abort, since a communicator
leaves it as it is freed.
"""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from .._base import graphs, timing
from .._base.arguments import Budget
from .._base.background_call import BackgroundCall
from .._base.clock import Deadline
from .._base.ranks import named
from .._base.stop import Cause
from .._context import Context
from .._errors import DEAD_CONTEXT
from .._forks import default_group
from .._report import Diagnosis, DiagnosisKind, Outcome, Reason, Result, log
from . import ras
from . import status as statuses
from .handle import RawHandle

_RAS_TIME_FOR_A_RANK = 0.1  # Each question goes to every rank, so large jobs must ask seldom.
_MOST_NAMES = 6


@dataclass(frozen=True)
class Holders:
    """What may keep a free from ending. A free waits for all the work on its device, and for every
    graph that has captured the communicator."""

    graphs: int = 0
    busy: Sequence[str] = ()  # Communicators and groups that are known to have unfinished work.
    open: Sequence[str] = ()  # Communicators of which that is not known.

    def __str__(self) -> str:
        parts = []
        if self.busy:
            parts.append(
                f"it waits for the unfinished work of {_listed(self.busy)} on the same device, "
                "so tear them down together"
            )
        if self.graphs:
            parts.append(
                f"{self.graphs} live CUDA graph(s) may hold it, so reset them or pass graphs="
            )
        if self.open and not self.busy:
            parts.append(
                f"it may be waiting for work of {_listed(self.open)} on the same device, "
                "so tear them down together"
            )
        return "; ".join(parts)


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def _has_busy_stream(handle: RawHandle) -> bool:
    """Only the streams that the program is polling are known."""
    marks = (statuses.mark_on(handle.device, stream) for stream in handle.watched_streams.copy())
    return any(mark is not None and not mark.is_done() for mark in marks)


def find_holders(context: Context, devices: Collection[int | None], *, asks_ras: bool) -> Holders:
    """Among those whose own teardown has not begun. Can block for ever."""
    others = [other for other in context.communicators.usable() if other.device in devices]
    busy = [other for other in others if _has_busy_stream(other)]
    if asks_ras and len(busy) < len(others):
        known = [ras.Known(other.name, other.pointer()) for other in others]
        ahead = ras.names_with_unmatched_work(ras.communicators(known) or [])
        busy = [other for other in others if other in busy or other.name in ahead]
    names = [repr(other.name) for other in busy]
    if default_group() is not None:
        torch = context.torch
        torch.bind_for_reading(next(iter(devices)))
        pending = torch.pending_work()
        groups = [group for group in torch.groups() if not context.claims.owner_of(group)]
        names += [f"group {name!r}" for name in map(torch.name_of, groups) if name in pending]
    return Holders(0, names, [repr(other.name) for other in others if other not in busy])


class Investigation:
    """One RawTeardown owns it, and calls under its lock. No call waits for more than DRAIN_LOOK.

    `pointers` has the address that each handle had when the teardown `began`.
    """

    def __init__(
        self,
        context: Context,
        pointers: Mapping[RawHandle, int],
        began: Deadline,
        budget: Budget,
        peer_timeout: float,
    ) -> None:
        self._context = context
        self._clock = context.clock
        self._known = [ras.Known(handle.name, pointer) for handle, pointer in pointers.items()]
        self._devices = {handle.device for handle in pointers}
        self._has_ras = all(handle.library.version >= ras.FIRST_VERSION for handle in pointers)
        self._began = began
        self._peer_timeout = peer_timeout
        self._grace = peer_timeout + budget.grace
        self._timeout = budget.timeout
        self._question: BackgroundCall[ras.Listing | None] | None = None  # The one under way.
        self._answer: ras.Listing | None = None  # The latest.
        self._has_asked_before_abort = False
        self._holders: BackgroundCall[Holders] | None = None
        sizes = [(handle.native.membership() or (0, 1))[1] for handle in pointers]
        self._pause = max(timing.STANDSTILL, max(sizes) * _RAS_TIME_FOR_A_RANK)
        self._next_question = began.shifted(self._pause)
        self._next_reminder = began.shifted(timing.FIRST_REMINDER)
        self._suspicion: Cause | None = None

    def _ask(self) -> None:
        if self._has_ras and self._question is None:
            known = self._known
            self._question = BackgroundCall(
                self._clock, "ask-ras", lambda: ras.communicators(known)
            )

    def _take_answer(self) -> ras.Listing | None:
        """The answer to the latest question, once."""
        question = self._question
        if question is None or not question.ended.is_set:
            return None
        self._question = None
        self._answer = question.value or self._answer
        return question.value

    def look_before_abort(self) -> None:
        due = self._began.shifted(max(self._grace - timing.RAS_LIMIT, self._grace / 2))
        if due.passed() and not self._has_asked_before_abort:
            self._has_asked_before_abort = True
            self._take_answer()
            self._ask()

    def look_before_deadline(self, time_left: float) -> None:
        if self._holders is None and time_left < min(timing.RAS_LIMIT, self._timeout / 2):
            self._holders = BackgroundCall(self._clock, "find-holders", self._find_holders)

    def _find_holders(self) -> Holders:
        found = find_holders(self._context, self._devices, asks_ras=self._has_ras)
        return dataclasses.replace(found, graphs=len(graphs.captured(timing.BACKSTOP)))

    def follow_wait(self, waiting: list[RawHandle]) -> Cause | None:
        """For a wait under `peer_timeout`. Says now and then what it is for, and returns proof that
        it can never end. The ranks do not answer RAS all at one moment, so it takes two answers."""
        if self._next_reminder.passed():
            self._next_reminder = self._clock.after(timing.REMINDER)
            self._remind(waiting)
        if (answer := self._take_answer()) is not None:
            earlier = self._suspicion
            self._suspicion = ras.endless_wait(answer, {handle.name for handle in waiting})
            if self._suspicion is not None and self._suspicion == earlier:
                return self._suspicion
            if self._suspicion is not None:
                self._next_question = self._clock.after(timing.STANDSTILL)
        if self._next_question.passed():
            self._next_question = self._clock.after(self._pause)
            self._pause = max(self._pause, min(1.5 * self._pause, timing.REMINDER))
            self._ask()
        return None

    def _remind(self, waiting: list[RawHandle]) -> None:
        names = _listed([repr(handle.name) for handle in waiting])
        late = ras.late_ranks(self._answer or [], waiting[0].name)
        what = f"{named(late)} to come" if late else "its work, its other ranks or a CUDA graph"
        waited = self._clock.now() - self._began.at
        text = f"the teardown of {names} has been waiting {waited:.0f} s for {what}"
        log(logging.WARNING, None, f"{text}; peer_timeout is {self._peer_timeout:g} s")

    def _found_holders(self) -> Holders:
        """The search has normally ended long before."""
        self.look_before_deadline(0)
        if self._holders is not None:
            self._clock.after(timing.LONGEST_POLL).wait(self._holders.ended)
        return (self._holders and self._holders.value) or Holders()

    def with_holders(self, result: Result) -> Result:
        if result.outcome is not Outcome.ABANDONED or not result.phases:
            return result
        holders = self._found_holders()
        if "destroy" in result.phases:  # Its Finalize has ended, so no graph holds it.
            holders = dataclasses.replace(holders, graphs=0)
        detail = "; ".join(filter(None, [result.detail, str(holders)]))
        return dataclasses.replace(result, detail=detail)

    def diagnosis(self, results: list[Result]) -> Diagnosis | None:
        if any(result.detail == DEAD_CONTEXT for result in results):
            return Diagnosis(DiagnosisKind.DEVICE_ERROR, [], f"on this process, {DEAD_CONTEXT}.")
        reasons = {result.reason for result in results}
        unasked = {Reason.GRACE_EXPIRED, Reason.DEADLINE, Reason.NCCL_ERROR, Reason.PEER_MISSING}
        if not reasons & unasked:
            return None
        self._take_answer()
        if self._answer is None and Reason.NCCL_ERROR in reasons:
            first = next(result for result in results if result.reason is Reason.NCCL_ERROR)
            return Diagnosis(DiagnosisKind.NETWORK_ERROR, [], f"{first.name!r} had {first.detail}.")
        found = ras.diagnose(self._answer)
        held = [r for r in results if r.outcome is Outcome.ABANDONED and "destroy" not in r.phases]
        if found.kind is DiagnosisKind.UNKNOWN and held and self._found_holders().graphs:
            text = f"a live CUDA graph may have captured {held[0].name!r}, and would hold its free."
            return Diagnosis(DiagnosisKind.CUDA_GRAPH, [], text)
        return found
