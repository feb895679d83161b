"""Combines this rank's own objections with the verdicts. Nothing here waits or acts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from .._policy import Cause
from .._report import Reason
from .messages import Action, Message
from .target import Kind, Target

_UNCHECKED = Cause(Reason.PEER_MISSING, "a peer used torch's own destroy_process_group")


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
        shared = verdict.cause_for(self.rank)
        if own is not None:
            # A drain that was cut short is not the reason; what cut it short is.
            ran_out = verdict.reason in (Reason.GRACE_EXPIRED, Reason.PEER_MISSING)
            cut_short = own.reason is Reason.GRACE_EXPIRED and not ran_out
            return shared if shared and cut_short else own
        if verdict.action is Action.FOLLOW and kind is Kind.GLOO:
            return _UNCHECKED  # That peer will not join the barrier that drains Gloo.
        return shared

    def peer_failure(self) -> Message | None:
        """A verdict that another rank forced because of an exception."""
        return next(
            (v for v in self.verdicts.values() if v.is_failure and v.rank != self.rank), None
        )
