"""What becomes of each group, and the diagnosis if that is an abort that nobody asked for."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .._base import timing
from .._base.clock import Deadline
from .._base.stop import Cause
from .._context import Context
from .._report import Diagnosis, Outcome, Reason, Result
from .._store.agreement import Agreement
from .._store.messages import Action, Message
from .._torch.target import Kind, Target
from .._world.world import World
from .request import Request

if TYPE_CHECKING:
    from .._world.inquiries import Inquiries
    from .._world.inquiry import Inquiry

_UNCHECKED = Cause(Reason.PEER_MISSING, "a peer used torch's own destroy_process_group")


def as_seen_by(reader: int, cause: Cause) -> Cause:
    """`cause` as the rank `reader` reports it: another rank's error is a peer's failure."""
    if cause.rank in (None, reader) or cause.reason in (Reason.PEER_MISSING, Reason.STORE_LOST):
        return cause
    reason = Reason.PEER_FAILED if cause.reason is Reason.ERROR else Reason.PEER_ABORTED
    detail = f"rank {cause.rank}: {cause.detail or cause.reason}"
    return dataclasses.replace(cause, reason=reason, detail=detail)


@dataclass(frozen=True)
class Decision:
    """All mappings are by group key. `verdicts` is empty if this rank decided alone."""

    rank: int
    objections: Mapping[str, Cause]
    undrained: Mapping[str, Cause] = field(default_factory=dict)
    verdicts: Mapping[str, Message] = field(default_factory=dict)

    def cause_for(self, target: Target, kind: Kind) -> Cause | None:
        """Why this backend of `target` is aborted, or None if it is destroyed."""
        if target.key in self.objections:
            return self.objections[target.key]
        own, verdict = self.undrained.get(target.key), self.verdicts.get(target.key)
        if verdict is None:
            return own
        shared = as_seen_by(self.rank, verdict.cause) if verdict.action is Action.ABORT else None
        if own is not None:
            # If something cut the drain short, that is the reason, and not the unfinished work.
            ran_out = verdict.reason in (Reason.GRACE_EXPIRED, Reason.PEER_MISSING)
            cut_short = own.reason is Reason.GRACE_EXPIRED and not ran_out
            return shared if shared and cut_short else own
        if verdict.action is Action.FOLLOW and kind is Kind.GLOO:
            return _UNCHECKED  # That peer will not join the barrier that drains Gloo.
        return shared

    def is_asked_for(self, target: Target) -> bool:
        """Whether some member's program asked for its abort."""
        key = target.key
        known = (self.objections.get(key), self.undrained.get(key), self.verdicts.get(key))
        return next((one.reason for one in known if one), None) is Reason.REQUESTED

    def peer_failure(self) -> Cause | None:
        """The exception over which another rank forced a verdict, if one did."""
        failures = (v for v in self.verdicts.values() if v.is_failure and v.rank != self.rank)
        return next((verdict.cause for verdict in failures), None)


class Explainer:
    """Collects evidence for a diagnosis before a teardown aborts. For the one thread that runs the
    teardown. No method blocks past the deadline that it is given."""

    def __init__(
        self, context: Context, world: World, request: Request, targets: Sequence[Target]
    ) -> None:
        self._context, self._world = context, world
        self._whole_world, self._has_error = request.whole_world, request.error is not None
        self._is_alone, self._targets = request.alone, list(targets)
        self._inquiry: Inquiry | None = None
        self._of_error: Diagnosis | None = None
        self._frees_began = 0

    @property
    def _inquiries(self) -> Inquiries:
        """Its first use loads the diagnosis, so a healthy teardown must make none."""
        return self._world.inquiries

    def note_out_of_time(self, *, is_busy: bool) -> None:
        """Call before the vote, after which a peer may ask for this rank's evidence at any time."""
        self._inquiries.evidence.gave_up, self._inquiries.evidence.is_busy = True, is_busy

    def before_frees(self, decision: Decision, agreement: Agreement | None, end: Deadline) -> None:
        targets, self._targets = self._targets, []
        causes = {
            t: c
            for t in targets
            if (c := decision.cause_for(t, Kind.NCCL)) and not decision.is_asked_for(t)
        }
        if self._whole_world and causes:
            self._of_error = next(
                filter(None, map(self._inquiries.about_error, causes.values())), None
            )
        if causes and not self._of_error and (self._whole_world or not self._has_error):
            self._inquiry = self._open(decision, causes, agreement)
            end.within(min(timing.EVIDENCE_LIMIT, end.remaining() / 3)).wait(self._inquiry.evidence)
            if agreement and self._inquiry.call:
                agreement.adopt([self._inquiry.call])
        if self._world.has_diagnosis_loaded:
            self._inquiries.evidence.gave_up &= self._whole_world
            self._inquiries.evidence.is_busy = False
        self._frees_began = time.time_ns()

    def _open(
        self, decision: Decision, causes: dict[Target, Cause], agreement: Agreement | None
    ) -> Inquiry:
        lost = any(cause.reason is Reason.STORE_LOST for cause in causes.values())
        known = {"alone": lost or agreement is None, "lost_store": lost}
        members = {rank for target in causes for rank in target.ranks}
        if not self._whole_world:
            name = agreement.name_of(next(iter(causes)).key) if agreement else str(id(self))
            return self._inquiries.about_subgroups(name, members, **known)
        # After a vote by all, the members of the other groups have nothing to add, and leave.
        all_voted = any(v.action is Action.MIXED for v in decision.verdicts.values())
        return self._inquiries.about_end(members if all_voted else None, **known)

    def after_frees(self, results: Sequence[Result], end: Deadline) -> Diagnosis | None:
        if self._of_error:
            return self._of_error
        unasked = (Reason.GRACE_EXPIRED, Reason.DEADLINE, Reason.CALL_FAILED)
        if self._inquiry is None and any(result.reason in unasked for result in results):
            # The peers have had their verdict and left the store, so this rank is on its own.
            is_held = any(result.outcome is Outcome.ABANDONED for result in results)
            graphs = is_held and self._context.torch.has_captured_graphs(timing.BACKSTOP)
            known = {"gloo_before": self._frees_began, "gave_up": True, "has_graphs": graphs}
            self._inquiry = self._inquiries.on_own(whole_world=self._whole_world, **known)
            end = max(end, end.clock.after(timing.BACKSTOP / 2))
        if self._inquiry is None:
            return None
        answer = self._inquiry.wait(self._context.hurry, end.remaining())
        if answer is not None and answer.finding.diagnosis.culprits and not self._whole_world:
            self._inquiries.evidence.note_teardown(answer.finding.diagnosis)
        own = self._inquiries.diagnosis() if self._whole_world else None
        return own or (None if answer is None else answer.finding.diagnosis)
