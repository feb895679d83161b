"""One rank's place in the store, for the life of one world."""

from __future__ import annotations

import os
import threading
import uuid
from collections import Counter

from .._calls import poll
from .._policy import LONGEST, Deadline
from . import identity, reinit
from . import torch_internals as internals
from .messages import Message
from .store_client import StoreClient
from .torch_internals import Group

WORLD = "world"
# Keys of the world's ballot that others read.
WORLD_ARRIVALS, WORLD_VERDICT = f"{WORLD}/arrived", f"{WORLD}/verdict"


class Session:
    """Any thread may call. **Every method can block for ever,** so call it inside a `Call`.

    Keys carry a generation, because torchrun restarts its workers on the same store. A generation
    is over, and the next one begins, when a rank finds that another process has claimed its place
    in it, or that it was aborted before this process started.
    """

    def __init__(self, client: StoreClient, rank: int, size: int) -> None:
        self.client, self.rank, self.size = client, rank, size
        # Whether ranks were expected to join at init, so that one that has not is unguarded.
        self.enrols = False
        # The job failure, and the world's verdict, once this rank has read them.
        self.failure: Message | None = None
        self.verdict: Message | None = None
        # How many teardowns are waiting for late peers.
        self.waiting = 0
        # Subgroups that this rank did not destroy together with its peers.
        self.aborted: set[str] = set()
        self.ballots: Counter[str] = Counter()
        self._claim = f"{identity.this_process()} {uuid.uuid4().hex}"
        self._generation: int | None = None
        self._joining = threading.Lock()

    def key(self, name: str) -> str:
        return f"{self.join() if self._generation is None else self._generation}/{name}"

    def join(self) -> int:
        """Claims this rank's place. Call it again to follow the peers to a newer generation."""
        if not self._joining.acquire(timeout=LONGEST):
            raise TimeoutError("the store does not answer")
        try:
            generation = int(self.client.put_once("generation", "0"))
            if generation != self._generation:
                while not self._enter(generation):
                    moved = self.client.swap("generation", str(generation), str(generation + 1))
                    generation = int(moved)
                self.client.add(f"{generation}/joined", 1)
                self._generation = generation
            return generation
        finally:
            self._joining.release()

    def _enter(self, generation: int) -> bool:
        verdict = self.client.peek(f"{generation}/{WORLD_VERDICT}")
        if verdict is not None and Message.decode(verdict).at < identity.started_at():
            return False
        holder = self.client.put_once(f"{generation}/rank/{self.rank}", self._claim)
        return holder == self._claim.encode()

    def mark_used(self) -> None:
        generation = self.join()
        with self.client.as_given_to_init() as store:
            reinit.mark_used(store, generation)

    def count(self, name: str, add: int = 0) -> int:
        return self.client.add(self.key(name), add)

    def read(self, name: str) -> Message | None:
        data = self.client.peek(self.key(name))
        return None if data is None else Message.decode(data)

    def write_once(self, name: str, message: Message) -> Message:
        """Returns the message that came first."""
        return Message.decode(self.client.put_once(self.key(name), message.encode()))

    def sign_off(self, topic: str, readers: str, linger: Deadline) -> None:
        """Says that this rank has read `topic`. The store's host then waits for the others.

        `readers` names the counter of the ranks that will want to read it.
        """
        self.count(f"{topic}/read", 1)
        if self.client.is_hosted_here():
            poll(lambda: self.count(f"{topic}/read") >= self.count(readers), linger)


_current: tuple[Group, Session | None] | None = None
_inherited: Group | None = None
_lock = threading.RLock()  # A signal handler may call in.


def current() -> Session | None:
    """The session of the world that exists now. None if it has no peers or no store."""
    global _current
    world = internals.world()
    with _lock:
        if world is None:
            _current = None
            return None
        if _current is None or _current[0] is not world:
            store, size = internals.store_of(world), world.size()
            alone = store is None or size == 1
            _current = (world, None if alone else Session(StoreClient(store), world.rank(), size))
        return _current[1]


def world_is_inherited() -> bool:
    return _inherited is not None and internals.world() is _inherited


def _after_fork() -> None:
    global _inherited, _lock
    _inherited, _lock = internals.world(), threading.RLock()


# At import, because a fork can come before the first call. It does nothing in this process.
os.register_at_fork(after_in_child=_after_fork)
