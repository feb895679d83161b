"""The requests that the package makes of a world's store."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from .._base import timing
from .._base.clock import Clock, Latch
from .._torch.registries import Store
from .._torch.stores import WorldStore

T = TypeVar("T")

_ROOT = "nccl_teardown/"
_NO_VALUE = "\x7fnone"


class StoreClient:
    """Its World owns it. Any thread may call. **Every request can block for ever,** so make it in
    a BackgroundCall.

    A blocked request locks its connection, so each request borrows one that nobody else has,
    least of all torch. A request that fails is repeated once on a new connection, unless
    repeating it could count twice.
    """

    def __init__(self, clock: Clock, store: WorldStore) -> None:
        self._clock = clock
        self._store: WorldStore | None = store
        self._idle: list[Store] = []
        self.is_launchers = store.is_launchers

    @property
    def store(self) -> WorldStore:
        if (store := self._store) is None:
            raise ConnectionError("the store client is closed")
        return store

    @property
    def is_closed(self) -> bool:
        return self._store is None

    def is_hosted_here(self) -> bool:
        return (store := self._store) is not None and store.is_hosted_here()

    def close(self) -> None:
        """Lets go of the store, and of the idle connections. Never waits for a request."""
        self._store = None
        self._idle.clear()

    def keep_ready(self, count: int) -> None:
        """Opens connections now, so that a teardown need not."""
        while self.store.has_connections and len(self._idle) < count:
            self._idle.append(self.store.connect())
        if self.is_closed:
            self._idle.clear()

    def _once(self, request: Callable[[Store], T]) -> T:
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self.store.connect()
        try:
            answer = request(connection)
        except Exception:
            self._idle.clear()  # What broke this connection has probably broken the others.
            raise
        self._idle.append(connection)
        if self.is_closed:
            self._idle.clear()
        return answer

    def _retried(self, request: Callable[[Store], T]) -> T:
        try:
            return self._once(request)
        except RuntimeError:  # torch's errors derive from this. A refused connection does not.
            return self._once(request)

    def add(self, key: str, amount: int) -> int:
        return int(self._once(lambda store: store.add(_ROOT + key, amount)))

    def append(self, key: str, text: str) -> None:
        self._once(lambda store: store.append(_ROOT + key, text))

    def put(self, key: str, value: str) -> None:
        self._retried(lambda store: store.set(_ROOT + key, value))

    def swap(self, key: str, expected: str, value: str) -> bytes:
        """Compare and set, where "" expects no value. Returns what the key holds afterwards."""
        return bytes(self._retried(lambda store: store.compare_set(_ROOT + key, expected, value)))

    def put_once(self, key: str, value: str) -> bytes:
        """The first writer wins. Unlike `set`, this fails if the server is gone."""
        return self.swap(key, "", value)

    def put_once_outside_world(self, key: str, value: str) -> bytes:
        """`put_once` on the store as it was given to init_process_group."""
        outer = self.store.as_given_to_init
        return bytes(self._retried(lambda store: outer(store).compare_set(_ROOT + key, "", value)))

    def glance(self, key: str) -> bytes | None:
        """The value or None, in one request. On a TCPStore that wakes whoever waits for the key."""
        value = self.swap(key, _NO_VALUE, _NO_VALUE)
        return None if value == _NO_VALUE.encode() else value

    def has(self, key: str) -> bool:
        return bool(self._retried(lambda store: store.check([_ROOT + key])))

    def get(self, key: str) -> bytes:
        """For a key that is known to exist. torch's own `get` takes two requests."""
        if self.store.has_connections and (value := self.glance(key)) is not None:
            return value
        return bytes(self._retried(lambda store: store.get(_ROOT + key)))

    def delete(self, key: str) -> None:
        self._retried(lambda store: store.delete_key(_ROOT + key))

    def wait(
        self,
        keys: list[str],
        *,
        poll: float = timing.LONGEST_POLL,
        unless: Latch[Any] | None = None,
    ) -> bool:
        """Returns true once all of `keys` exist. Whoever gives up on it must write them.

        Only a store without connections is polled, and only there can `unless` end the wait.
        """
        full = [_ROOT + key for key in keys]
        while self.store.has_connections:
            # A long wait can lose several connections, so each that lasted a while earns a retry.
            lasted = self._clock.after(timing.FIRST_RECONNECT)
            try:
                self._retried(lambda store: store.wait(full, timedelta(seconds=timing.STORE_WAIT)))
            except RuntimeError:
                if not lasted.passed():
                    raise
            else:
                return True

        def given_up() -> bool:
            return unless is not None and unless.is_set

        self._clock.never().poll(lambda: given_up() or self._once(lambda s: s.check(full)), poll)
        return not given_up()
