"""Combines this rank's own objections with the verdicts. Nothing here waits or acts."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field

from .._base.stop import Cause
from .._report import Reason
from .._torch.target import Kind, Target
from .messages import Action, Message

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

    def peer_failure(self) -> Cause | None:
        """The exception over which another rank forced a verdict, if one did."""
        failures = (v for v in self.verdicts.values() if v.is_failure and v.rank != self.rank)
        return next((verdict.cause for verdict in failures), None)
