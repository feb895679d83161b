"""One rank's seat in the store, and the epoch that tells its world from earlier ones."""

from __future__ import annotations

import contextlib
import threading
import uuid
from collections.abc import Iterator

from .._base.clock import Clock, Latch
from .._base.stop import Cause
from .._base.system import System
from .._report import Reason
from .client import StoreClient
from .messages import Action, Message, News

# The names of keys that more than one module uses. docs/contributors/store.md lists all keys.
WORLD = "world"
WORLD_VERDICT = f"{WORLD}/verdict"
EXPECTED = "expected"

_EPOCH_LENGTH = 16
_CALLS_KEPT = 8


def _new_epoch() -> str:
    return uuid.uuid4().hex[:_EPOCH_LENGTH]


class Membership:
    """Its World owns it. Any thread may call. **Every method that uses the store can block for
    ever,** so call it in a BackgroundCall.

    A store can outlive its worlds, as torchrun's does, so all keys are under an epoch: a random
    name, which one key points to. A rank joins by taking its seat in that epoch. If the epoch
    belongs to an earlier world, the rank points the key at a new one, and its peers follow.
    """

    def __init__(
        self, clock: Clock, system: System, client: StoreClient, rank: int, size: int
    ) -> None:
        self.clock, self.system, self.client = clock, system, client
        self.rank, self.size = rank, size
        self.label: bytes | None = None  # What Handover has put on the store.
        self._verdict = Latch[Message]()
        # By size, since a world that has shrunk shares its store with the ranks that it left out.
        self._pointer = f"epoch-of-{size}"
        self._token = uuid.uuid4().hex
        self._epoch: str | None = None
        self._attends = True
        self._counted = False  # Whether the store's count of expected ranks includes this one.
        self._has_left = self._is_deputy = False
        self._news: News | None = None
        self._stale: list[list[str]] = []
        self._last_turn: Latch[None] | None = None
        self._turn_lock = threading.Lock()

    # The epoch.

    @property
    def epoch(self) -> str | None:
        """None until this rank has joined."""
        return self._epoch

    def key(self, name: str) -> str:
        return f"{self._epoch or self.join()}/{name}"

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """A lock that may be held across a request, since it waits on the clock."""
        mine = Latch[None]()
        with self._turn_lock:
            previous, self._last_turn = self._last_turn, mine
        try:
            if previous is not None:
                self.clock.never().wait(previous)
            yield
        finally:
            mine.set(None)

    def join(self) -> str:
        """Takes this rank's seat. Call it again to follow the peers to a newer epoch, and to bring
        the store into line with `attend`."""
        with self._turn():
            if self._is_deputy:  # The seat is for its rank to take.
                self._epoch = self._epoch or self._pointed_at()
                self._news = self._news or News(self.clock, self.client, self._epoch)
                return self._epoch
            epoch = self._pointed_at()
            while epoch != self._epoch:
                if self._take_seat(epoch):
                    self._counted = self._has_left = False
                    self._news, self._epoch = News(self.clock, self.client, epoch), epoch
                elif self._epoch is None:
                    self._supersede(epoch)
                    epoch = self._pointed_at()
                else:  # This rank has been replaced, and must not unseat its successor.
                    epoch = self._epoch
            self._update_count()
            return epoch

    def resume(self, epoch: str | None, unread: int) -> None:
        """For a deputy, whose rank may have joined, and has read so much of the news."""
        self._is_deputy, self.label, self._epoch = True, b"", epoch
        self._news = News(self.clock, self.client, epoch, unread) if epoch else None

    def _pointed_at(self) -> str:
        epoch = self.client.put_once(self._pointer, _new_epoch())
        if not (epoch.isalnum() and len(epoch) <= _EPOCH_LENGTH):
            raise ValueError("the store holds a malformed epoch")
        return epoch.decode()

    def _take_seat(self, epoch: str) -> bool:
        """False if the epoch is an earlier world's."""
        if self.client.has(key := f"{epoch}/{WORLD_VERDICT}"):
            verdict = Message.decode(self.client.glance(key) or b"")
            # A world that a peer has aborted before this rank joined is still this rank's own.
            readable = verdict.rank >= 0
            if verdict.everyone_voted or (readable and verdict.at < self.system.started_at()):
                return False
        claim = f"{self.system.this_process()} {self._token}|{self.system.origin()}"
        return self.client.put_once(f"{epoch}/seat/{self.rank}", claim) == claim.encode()

    def _supersede(self, epoch: str) -> None:
        successor = _new_epoch()
        if self.client.swap(self._pointer, epoch, successor) == successor.encode():
            # A peer may have found a free seat in the old epoch, and be listening there.
            News(self.clock, self.client, epoch).post(self.message(Action.RECHECK))

    def retire_epoch(self) -> None:
        """Call before deleting the epoch's keys, so that no later world joins it."""
        self.client.swap(self._pointer, self._epoch or "", _new_epoch())

    # Who is expected at the world's end.

    def attend(self, attends: bool) -> None:
        """Says whether this rank means to vote. It never blocks, so the store hears of it later."""
        self._attends = attends

    def tell_attendance(self) -> None:
        """Brings the store into line with `attend`, without following the peers anywhere."""
        with self._turn():
            if self._epoch is not None:
                self._update_count()

    def _update_count(self) -> None:
        attends, left = self._attends, self.key(f"left/{self.rank}")
        if attends == self._has_left:
            self.client.delete(left) if attends else self.client.put_once(left, "1")
            self._has_left = not attends
        if attends != self._counted:
            # Noted first, because a request that fails may have counted, and must not be repeated.
            self._counted = attends
            if self.count(EXPECTED, 1 if attends else -1) <= 0:
                self.post(Action.RECHECK)  # Every monitor has been told to stop.

    def give_up_seat(self) -> None:
        """Only for an epoch whose verdict shows that it is over."""
        self.client.delete(self.key(f"seat/{self.rank}"))

    # Messages and counters.

    def message(self, action: Action, cause: Cause | None = None) -> Message:
        cause = cause or Cause(Reason.REQUESTED)
        rank = self.rank if cause.rank is None else cause.rank
        now = self.clock.wall()
        about = (cause.group, cause.operation, cause.traceback, cause.origin)
        return Message(
            action,
            rank,
            cause.reason,
            cause.detail,
            now,
            *about,
            cause.is_provisional,
            cause.timed_out,
        )

    def count(self, name: str, add: int = 0) -> int:
        return self.client.add(self.key(name), add)

    def read(self, name: str) -> Message | None:
        return self.get(name) if self.client.has(self.key(name)) else None

    def get(self, name: str) -> Message:
        """For a key that is known to exist."""
        return Message.decode(self.client.get(self.key(name)))

    def write_once(self, name: str, message: Message) -> Message:
        """Returns the message that came first."""
        return Message.decode(self.client.put_once(self.key(name), message.encode()))

    def delete_later(self, names: list[str]) -> None:
        """For keys that peers read only now. They go a few calls later."""
        self._stale.append(names)
        for name in self._stale.pop(0) if len(self._stale) > _CALLS_KEPT else ():
            self.client.delete(self.key(name))

    @property
    def news(self) -> News:
        if self._news is None:
            self.join()
        assert self._news is not None
        return self._news

    def post(self, action: Action, cause: Cause | None = None) -> Message:
        return self.news.post(self.message(action, cause))

    def ask_for_life(self) -> None:
        """Has the monitors tell dead ranks from late ones, unless they are doing so already."""
        if self.news.renewal().passed():
            self.post(Action.WAITING)

    @property
    def verdict(self) -> Message | None:
        """The verdict on the world, once this rank's teardown has read it."""
        return self._verdict.value

    def note_verdict(self, verdict: Message) -> None:
        self._verdict.set(verdict)


class GroupMembership(Membership):
    """For one teardown of a group that has a store of its own. Nobody monitors that store, and it
    lasts no longer than the group, so there is no seat to take and no news to post."""

    def join(self) -> str:
        self._epoch = "group"
        self._news = self._news or News(self.clock, self.client, self._epoch)
        return self._epoch

    def tell_attendance(self) -> None:
        pass

    def post(self, action: Action, cause: Cause | None = None) -> Message:
        return self.message(action, cause)
