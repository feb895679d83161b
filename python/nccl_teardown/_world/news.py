"""A log of messages to all ranks, in keys that are numbered from 0.

A store can only wait for a key to exist. The log is what lets one blocked request hear of several
kinds of event, and it gives every rank the same first failure.
"""

from __future__ import annotations

import itertools

from .._base import timing
from .._base.clock import Clock, Deadline, Latch
from .messages import Action, Message
from .store_client import StoreClient


def is_final(news: Message) -> bool:
    """Nothing is posted after such news."""
    return news.is_failure or news.action is Action.CLOSED


class News:
    """One rank's view of one epoch's log. **Every method can block for ever.**"""

    def __init__(self, clock: Clock, client: StoreClient, epoch: str) -> None:
        self._clock, self._client, self._epoch = clock, client, epoch
        self._unread = 0
        self._renewal = clock.after(0)

    def renewal(self) -> Deadline:
        """When WAITING is worth posting again. Every monitor reads each post, so the waiting ranks
        must not all make one. Never blocks."""
        return self._renewal

    def _note(self, news: Message) -> Message:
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
        news = Message.decode(self._client.get(key))
        if not is_final(news):
            self._unread += 1
        return self._note(news)

    def post(self, news: Message) -> Message:
        """Returns `news`, or the earlier news that made it needless. Any thread may call."""
        encoded, index = news.encode(), self._unread
        while True:
            data = self._client.put_once(self._key(index), encoded)
            found, index = Message.decode(data), index + 1
            if data == encoded.encode() or is_final(found):
                return self._note(found)
            repeated = found.action is news.action is Action.WAITING
            if repeated and not self._client.has(self._key(index)):
                return self._note(found)

    def delete(self) -> None:
        for index in itertools.count():
            if not self._client.has(self._key(index)):
                return
            self._client.delete(self._key(index))
