"""What ranks write to the store. JSON only, and nothing that is read is trusted."""

from __future__ import annotations

import json
import math
import time
from dataclasses import dataclass, field

from .._errors import one_line
from .._policy import Cause
from .._report import Reason, TextEnum

MAX_BYTES = 8192


class Action(TextEnum):
    DESTROY = "destroy"
    MIXED = "mixed"  # Destroy the groups that nobody objected to.
    FOLLOW = "follow"  # A peer is inside torch's own destroy, and waits there for us.
    ABORT = "abort"


@dataclass(frozen=True)
class Message:
    """A verdict, an objection to one group, or a job failure. `rank` is the rank it is about."""

    action: Action
    rank: int
    reason: Reason = Reason.REQUESTED
    text: str = ""
    at: float = field(default_factory=time.time)

    @classmethod
    def abort(cls, rank: int, cause: Cause) -> Message:
        return cls(Action.ABORT, rank, cause.reason, cause.detail)

    def encode(self) -> str:
        fields = [self.action.value, self.rank, self.reason.value, one_line(self.text), self.at]
        return json.dumps(fields)

    @classmethod
    def decode(cls, data: bytes) -> Message:
        """Anything malformed reads as a vote to abort, which is always safe to follow."""
        try:
            action, rank, reason, text, at = json.loads(data[:MAX_BYTES])
            if type(rank) is int and abs(rank) < 2**31 and type(text) is str and math.isfinite(at):
                return cls(Action(action), rank, Reason(reason), one_line(text), float(at))
        except (ValueError, TypeError, RecursionError, OverflowError):
            pass
        return cls(Action.ABORT, -1, Reason.STORE_LOST, "the store holds a malformed message")

    @property
    def is_failure(self) -> bool:
        return self.action is Action.ABORT and self.reason is Reason.ERROR

    def cause_for(self, reader: int) -> Cause | None:
        """Why the rank `reader` aborts on reading this, or None if it does not."""
        if self.action is not Action.ABORT:
            return None
        shared = (Reason.PEER_MISSING, Reason.STORE_LOST)
        if self.rank == reader or self.reason in shared:
            return Cause(self.reason, self.text)
        if self.is_failure:
            return Cause(Reason.PEER_FAILED, f"rank {self.rank}: {self.text}")
        return Cause(Reason.PEER_ABORTED, f"rank {self.rank}: {self.text or self.reason}")
