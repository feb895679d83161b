"""What ranks write to the store, and the log that carries it to all of them.

Messages are JSON, and nothing that is read is trusted.
"""

from __future__ import annotations

import dataclasses
import itertools
import json
import math
from collections.abc import Callable
from dataclasses import dataclass

from .._base import timing
from .._base.clock import Clock, Deadline, Latch
from .._base.stop import Cause
from .._errors import many_lines, one_line
from .._report import Reason, TextEnum
from .client import StoreClient

# Adding a field keeps the version, since readers ignore fields that they do not know.
VERSION = 1
MAX_BYTES = 65536
_KEPT = 64


class Action(TextEnum):
    # Verdicts. ABORT is also an objection to one group, and the news that the job has failed. As
    # news, DESTROY, MIXED and FOLLOW are the world's verdict.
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
    is_provisional: bool = False
    timed_out: bool = False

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
                        fields.get("is_provisional") is True,
                        fields.get("timed_out") is True,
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
            self.is_provisional,
            self.timed_out,
        )


def _text(value: object, tame: Callable[[str], str] = one_line) -> str:
    if type(value) is not str:
        raise TypeError(value)
    return tame(value)


def is_final(news: Message) -> bool:
    """Nothing is posted after such news."""
    return news.is_failure or news.action in (Action.CLOSED, Action.DESTROY)


class News:
    """One rank's view of one epoch's log. **Every method can block for ever.**

    A store can only wait for a key to exist. A log, in keys that are numbered from 0, lets one
    blocked request hear of several kinds of event, and gives every rank the same first failure.
    Only the last _KEPT are kept, and one more key holds the number of the first of those.
    """

    def __init__(self, clock: Clock, client: StoreClient, epoch: str, unread: int = 0) -> None:
        self._clock, self._client, self._epoch = clock, client, epoch
        self._unread = unread
        self._renewal = clock.after(0)
        self._final = Latch[tuple[int, Message]]()  # With its index.
        self._posting: Latch[None] | None = None
        self.has_told_verdict = False
        self.verdict_is_mixed = Latch[None]()  # Its details are in the ballot.
        # Called with the world's verdict, if that comes as news. It must not block.
        self.on_verdict: Callable[[Message], None] = lambda verdict: None

    @property
    def is_over(self) -> bool:
        return self._final.is_set

    @property
    def unread(self) -> int:
        return self._unread

    def renewal(self) -> Deadline:
        """When WAITING is worth posting again. Every monitor reads each post, so the waiting ranks
        must not all make one. Never blocks."""
        return self._renewal

    def _note(self, news: Message, index: int) -> Message:
        if is_final(news):
            self._final.set((index, news))
        if news.action in (Action.DESTROY, Action.FOLLOW, Action.LEFT):
            self.has_told_verdict = True
            is_abort = news.action is Action.LEFT
            self.on_verdict(dataclasses.replace(news, action=Action.ABORT) if is_abort else news)
        if news.action is Action.MIXED:
            self.verdict_is_mixed.set(None)
        if news.action is Action.WAITING:
            self._renewal = self._clock.after(timing.WATCH_RENEWAL)
        return news

    def _key(self, index: int) -> str:
        return f"{self._epoch}/news/{index}"

    def _first(self) -> int:
        first = self._client.glance(f"{self._epoch}/news/first") or b""
        return int(first) if first[:18].isdigit() and len(first) <= 18 else 0

    def next(self, unless: Latch[None]) -> Message | None:
        """Blocks until there is news. For one thread at a time."""
        while not unless.is_set:
            self._unread = index = max(self._unread, self._first())
            # Even a server that has no room for our connection must not be polled in training.
            poll = timing.KEEP_ALIVE if self._client.store.is_remote else timing.NEWS_POLL
            if not self._client.wait_for(self._key(index), timing.KEEP_ALIVE, poll, unless):
                continue
            if (posting := self._posting) is not None:  # It may be this rank's own.
                self._clock.after(timing.STORE_PATIENCE).wait(posting)
            if (final := self._final.value) and final[0] == index:
                return self._note(final[1], index)
            if (data := self._client.glance(self._key(index))) is not None:
                news = Message.decode(data)
                self._unread += not is_final(news)
                return self._note(news, index)
        return None

    def post(self, news: Message) -> Message:
        """Returns `news`, or the earlier news that made it needless. Any thread may call."""
        self._posting = posting = Latch[None]()
        try:
            return self._post(news)
        finally:
            posting.set(None)

    def _post(self, news: Message) -> Message:
        encoded, index = news.encode(), self._unread
        while True:
            data = self._client.put_once(self._key(index), encoded)
            found, index = Message.decode(data), index + 1
            if data == encoded.encode() and (first := self._first()) >= index:
                self._client.delete(self._key(index - 1))  # No reader would look there any more.
                index = first
                continue
            if data == encoded.encode() and index > _KEPT:
                self._client.put(f"{self._epoch}/news/first", str(index - _KEPT))
                self._client.delete(self._key(index - _KEPT - 1))
            if data == encoded.encode() or is_final(found):
                return self._note(found, index - 1)
            repeated = found.action is news.action is Action.WAITING
            if repeated and not self._client.has(self._key(index)):
                return self._note(found, index - 1)

    def delete(self) -> None:
        final, first = self._final.value, self._first()
        if first:
            self._client.delete(f"{self._epoch}/news/first")
        for index in itertools.count(first):
            if index > final[0] if final else not self._client.has(self._key(index)):
                return
            self._client.delete(self._key(index))
