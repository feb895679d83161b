"""The requests that the package makes of a world's store."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from .._base import timing
from .._base.clock import Clock, Latch
from .._torch.registries import Store
from .._torch.stores import WorldStore

T = TypeVar("T")

_ROOT = "nccl_teardown/"
_NO_VALUE = "\x7fnone"
_MOST_REMEMBERED = 256  # Of the keys that this rank has written. A world has a few dozen.


class StoreClient:
    """Its World owns it. Any thread may call. **Every request can block for ever,** so make it in
    a BackgroundCall.

    A request that fails or is not answered is repeated once on a new connection, unless repeating
    it could count twice.
    """

    def __init__(self, clock: Clock, store: WorldStore) -> None:
        self._clock = clock
        self._store: WorldStore | None = store
        self.is_launchers, self.prefix = store.is_launchers, store.prefix
        self.written: set[str] = set()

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
        """Lets go of the store, and ends the waits. It waits for no other request."""
        store, self._store = self._store, None
        if store is not None:
            store.close()

    def _retried(self, request: Callable[[Store], T], prefix: str | None = None) -> T:
        try:
            return request(self.store.keys(prefix))
        except RuntimeError:  # A lost connection raises this. One that cannot be made does not.
            return request(self.store.keys(prefix))

    def _to_write(self, key: str) -> str:
        if len(self.written) < _MOST_REMEMBERED:
            self.written.add(key)
        return _ROOT + key

    def add(self, key: str, amount: int) -> int:
        full = self._to_write(key)
        if not amount:
            return int(self._retried(lambda store: store.add(full, 0)))
        return int(self.store.keys().add(full, amount))

    def append(self, key: str, text: str) -> None:
        self.store.keys().append(self._to_write(key), text)

    def put(self, key: str, value: str) -> None:
        self._retried(lambda store: store.set(self._to_write(key), value))

    def swap(self, key: str, expected: str, value: str) -> bytes:
        """Compare and set, where "" expects no value. Returns what the key holds afterwards."""
        full = self._to_write(key)
        return bytes(self._retried(lambda store: store.compare_set(full, expected, value)))

    def put_once(self, key: str, value: str) -> bytes:
        """The first writer wins. Unlike `set`, this fails if the server is gone."""
        return self.swap(key, "", value)

    def put_once_outside_world(self, key: str, value: str) -> bytes:
        """`put_once` on the store as it was given to init_process_group."""
        outer = self.store.keys_as_given_to_init
        return bytes(self._retried(lambda _: outer().compare_set(_ROOT + key, "", value)))

    def glance(self, key: str, prefix: str | None = None) -> bytes | None:
        """The value or None, in one request. On a TCPStore that wakes whoever waits for the key.
        `prefix` is that of an earlier world."""
        full = _ROOT + key
        value = self._retried(lambda store: store.compare_set(full, _NO_VALUE, _NO_VALUE), prefix)
        return None if value == _NO_VALUE.encode() else bytes(value)

    def has(self, *keys: str) -> bool:
        return bool(self._retried(lambda store: store.check([_ROOT + key for key in keys])))

    def get(self, key: str) -> bytes:
        """For a key that is known to exist."""
        if not self.store.is_remote:  # Not every such store can compare and set.
            return bytes(self.store.keys().get(_ROOT + key))
        if (value := self.glance(key)) is None:
            raise RuntimeError(f"the store has lost the key {key}")
        return value

    def delete(self, key: str, prefix: str | None = None) -> None:
        self._retried(lambda store: store.delete_key(_ROOT + key), prefix)
        if prefix is None:
            self.written.discard(key)

    def wait_for(
        self,
        key: str,
        seconds: float,
        poll: float = timing.LONGEST_POLL,
        unless: Latch[Any] | None = None,
    ) -> bool:
        """Whether `key` came to exist in time. Only a store that cannot wait is polled, and only
        there can `unless` end the wait."""
        deadline, stop = self._clock.after(seconds), unless or Latch()
        self.store.keys()  # It connects.
        if self.store.can_wait:
            # Each wait that lasted a while earns a retry, since a long one can lose several.
            lasted = self._clock.after(timing.FIRST_RECONNECT)
            try:
                return bool(self._retried(lambda s: s.wait_for(_ROOT + key, deadline.remaining())))
            except RuntimeError:
                if not lasted.passed():
                    raise
                return False
        if poll >= seconds:
            if not (exists := self.has(key)):
                (deadline if self.prefix is None else min(deadline, self.store.next_try)).wait(stop)
            return exists
        return deadline.poll(lambda: stop.is_set or self.has(key), poll) and not stop.is_set

    def wait(self, keys: list[str]) -> None:
        """Returns once all of `keys` exist. They are mostly written in their order. Whoever
        gives up on it must write them, or close the client."""
        for key in reversed(keys):
            while not self.wait_for(key, timing.KEEP_ALIVE):
                pass
            if len(keys) > 1 and key is keys[-1] and self.has(*keys):
                return
