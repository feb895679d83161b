"""A log of messages to all ranks, in keys that are numbered from 0.

A store can only wait for a key to exist. The log is what lets one blocked request hear of several
kinds of event, and it gives every rank the same first failure.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable

from .._base import timing
from .._base.clock import Clock, Deadline, Latch
from .messages import Action, Message
from .store_client import StoreClient


def is_final(news: Message) -> bool:
    """Nothing is posted after such news."""
    return news.is_failure or news.action in (Action.CLOSED, Action.DESTROY)


class News:
    """One rank's view of one epoch's log. **Every method can block for ever.**"""

    def __init__(self, clock: Clock, client: StoreClient, epoch: str) -> None:
        self._clock, self._client, self._epoch = clock, client, epoch
        self._unread = 0
        self._renewal = clock.after(0)
        self._final = Latch[tuple[int, Message]]()  # With its index.
        self._posting: Latch[None] | None = None
        self.has_told_verdict = False
        # Called with the world's verdict, if that comes as news. It must not block.
        self.on_verdict: Callable[[Message], None] = lambda verdict: None

    @property
    def is_over(self) -> bool:
        return self._final.is_set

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
        if news.action is Action.WAITING:
            self._renewal = self._clock.after(timing.WATCH_RENEWAL)
        return news

    def _key(self, index: int) -> str:
        return f"{self._epoch}/news/{index}"

    def next(self, unless: Latch[None]) -> Message | None:
        """Blocks until there is news. For one thread at a time."""
        key = self._key(self._unread)
        if not self._client.wait([key], poll=timing.NEWS_POLL, unless=unless):
            return None
        if (posting := self._posting) is not None:  # It may be this rank's own.
            self._clock.after(timing.STORE_PATIENCE).wait(posting)
        index, final = self._unread, self._final.value
        news = final[1] if final and final[0] == index else Message.decode(self._client.get(key))
        if not is_final(news):
            self._unread += 1
        return self._note(news, index)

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
            if data == encoded.encode() or is_final(found):
                return self._note(found, index - 1)
            repeated = found.action is news.action is Action.WAITING
            if repeated and not self._client.has(self._key(index)):
                return self._note(found, index - 1)

    def delete(self) -> None:
        final = self._final.value
        for index in itertools.count():
            if index > final[0] if final else not self._client.has(self._key(index)):
                return
            self._client.delete(self._key(index))
