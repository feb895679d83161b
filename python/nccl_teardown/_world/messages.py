"""What ranks write to the store. JSON only, and nothing that is read is trusted."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from dataclasses import dataclass

from .._base.stop import Cause
from .._errors import many_lines, one_line
from .._report import Reason, TextEnum

# Adding a field keeps the version, since readers ignore fields that they do not know.
VERSION = 1
MAX_BYTES = 65536


class Action(TextEnum):
    # Verdicts. ABORT is also an objection to one group, and the news that the job has failed. As
    # news, DESTROY and FOLLOW are the world's verdict.
    DESTROY = "destroy"
    MIXED = "mixed"  # Destroy the groups that nobody objected to.
    FOLLOW = "follow"  # A peer is inside torch's own destroy, and waits there for us.
    ABORT = "abort"
    # Other news.
    ABORTED = "aborted"  # A rank has aborted the world over an exception, which it may survive.
    WAITING = "waiting"  # A rank is waiting for its peers, so they should give signs of life.
    GONE = "gone"  # A rank's process has ended or been replaced. That need not be a failure.
    SILENT = "silent"  # A rank has given no sign of life for a while.
    LEFT = "left"  # The world's verdict is to abort, with no failure.
    EXPLAIN = "explain"  # A rank asks for everyone's evidence. The text names the inquiry.
    RECHECK = "recheck"  # Wakes the monitors, to see whether to stop or to change their epoch.
    CLOSED = "closed"  # No more news will come.


@dataclass(frozen=True)
class Message:
    """`rank` is the rank that it is about, and `at` is its writer's wall clock."""

    action: Action
    rank: int
    reason: Reason = Reason.REQUESTED
    text: str = ""
    at: float = 0.0
    group: str | None = None
    operation: str | None = None
    traceback: str = ""
    origin: str = ""

    def encode(self) -> str:
        fields = {k: one_line(v) if type(v) is str else v for k, v in vars(self).items()}
        return json.dumps({"version": VERSION, **fields, "traceback": many_lines(self.traceback)})

    @classmethod
    def decode(cls, data: bytes) -> Message:
        """Anything unreadable reads as a vote to abort, which is always safe to follow."""
        problem = "the store holds a malformed message"
        try:
            fields = json.loads(data[:MAX_BYTES])
            if fields["version"] != VERSION:
                problem = "a peer runs a version of nccl-teardown that writes other messages"
            elif type(rank := fields["rank"]) is int and abs(rank) < 2**31:
                group, operation = fields.get("group"), fields.get("operation")
                if math.isfinite(at := fields["at"]):
                    return cls(
                        Action(fields["action"]),
                        rank,
                        Reason(fields["reason"]),
                        _text(fields["text"]),
                        float(at),
                        None if group is None else _text(group),
                        None if operation is None else _text(operation),
                        _text(fields.get("traceback", ""), many_lines),
                        _text(fields.get("origin", "")),
                    )
        except (ValueError, TypeError, KeyError, RecursionError, OverflowError):
            pass
        return cls(Action.ABORT, -1, Reason.STORE_LOST, problem)

    @property
    def is_failure(self) -> bool:
        return self.action is Action.ABORT and self.reason is Reason.ERROR

    @property
    def everyone_voted(self) -> bool:
        return self.action in (Action.DESTROY, Action.MIXED)

    @property
    def cause(self) -> Cause:
        return Cause(
            self.reason,
            self.text,
            self.rank,
            self.group,
            self.operation,
            self.traceback,
            self.origin,
        )


def _text(value: object, tame: Callable[[str], str] = one_line) -> str:
    if type(value) is not str:
        raise TypeError(value)
    return tame(value)
