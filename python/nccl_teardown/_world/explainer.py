"""Has one teardown's trouble looked into: before any abort, and inside its deadline."""

from __future__ import annotations

import time
from collections.abc import Sequence

from .._base import timing
from .._base.clock import Deadline
from .._base.stop import Cause
from .._report import Diagnosis, Outcome, Reason, Result
from .._torch.target import Kind, Target
from .agreement import Agreement
from .context import Context
from .decision import Decision
from .inquiries import Inquiries
from .inquiry import Inquiry
from .messages import Action
from .request import Request


def _is_asked_for(cause: Cause) -> bool:
    is_peers_wish = cause.detail.endswith(f": {Reason.REQUESTED}")
    return cause.reason is Reason.REQUESTED or (
        cause.reason is Reason.PEER_ABORTED and is_peers_wish
    )


class Explainer:
    """For the one thread that runs the teardown. No method blocks past the deadline it is given."""

    def __init__(
        self, context: Context, inquiries: Inquiries, request: Request, targets: Sequence[Target]
    ) -> None:
        self._context, self._inquiries = context, inquiries
        self._whole_world, self._has_error = request.whole_world, request.error is not None
        self._is_alone, self._targets = request.alone, list(targets)
        self._inquiry: Inquiry | None = None
        self._is_explained, self._frees_began = False, 0

    def note_out_of_time(self) -> None:
        """Call before the vote, after which a peer may ask for this rank's evidence at any time."""
        self._inquiries.witness.gave_up = True

    def before_frees(self, decision: Decision, agreement: Agreement | None, end: Deadline) -> None:
        targets, self._targets = self._targets, []
        causes = {
            t: c
            for t in targets
            if (c := decision.cause_for(t, Kind.NCCL)) and not _is_asked_for(c)
        }
        if self._whole_world and any(map(self._inquiries.about_error, causes.values())):
            self._is_explained = True
        elif causes and (self._whole_world or not self._has_error):
            self._inquiry = self._open(decision, causes, agreement)
            end.within(min(timing.EVIDENCE_LIMIT, end.remaining() / 3)).wait(self._inquiry.evidence)
            if agreement and self._inquiry.call:
                agreement.adopt([self._inquiry.call])
        self._inquiries.witness.gave_up &= self._whole_world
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
        hurry, inquiries = self._context.hurry, self._inquiries
        if self._is_explained:
            return inquiries.diagnosis()
        unasked = (Reason.GRACE_EXPIRED, Reason.DEADLINE, Reason.CALL_FAILED)
        if self._inquiry is None and any(result.reason in unasked for result in results):
            # The peers have had their verdict and left the store, so this rank is on its own.
            is_held = any(result.outcome is Outcome.ABANDONED for result in results)
            graphs = is_held and self._context.torch.has_captured_graphs(timing.BACKSTOP)
            known = {"gloo_before": self._frees_began, "gave_up": True, "has_graphs": graphs}
            self._inquiry = inquiries.on_own(whole_world=self._whole_world, **known)
            end = max(end, end.clock.after(timing.BACKSTOP / 2))
        if self._inquiry is None:
            return None
        answer = self._inquiry.wait(hurry, end.remaining())
        own = inquiries.diagnosis() if self._whole_world else None
        return own or (None if answer is None else answer.finding.diagnosis)
