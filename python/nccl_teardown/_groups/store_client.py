"""Private connections to the c10d store."""

from __future__ import annotations

import contextlib
import socket
import threading
import time
from collections.abc import Iterator
from datetime import timedelta

from .. import _core
from . import torch_internals as internals
from .torch_internals import Store

_ROOT = "nccl_teardown/"
_CONNECT_LIMIT = 30.0
_WAIT_LIMIT = timedelta(days=20)  # torch keeps it as 32 bits of milliseconds.


class StoreClient:
    """Any thread may call. **Every method can block for ever,** so call it inside a `Call`.

    A blocked request locks its TCP connection, so each request borrows one that nobody else has,
    least of all torch. Other stores are shared and polled: a copy of a FileStore would count as
    one more worker and delete the file early.
    """

    def __init__(self, shared: Store) -> None:
        import torch.distributed as dist

        self.shared = shared
        base = internals.base_store(shared)
        self._address = (base.host, base.port) if isinstance(base, dist.TCPStore) else None
        self._idle: list[Store] = []
        self._namespace: str | None = None
        self._closed = threading.Event()

    def is_hosted_here(self) -> bool:
        return self._address is not None and self._address[1] in _core.listening_ports()

    def open(self) -> None:
        """Undoes `close`."""
        self._closed.clear()

    def close(self) -> None:
        """Ends polled waits and drops the idle connections. Never blocks."""
        self._closed.set()
        self._idle.clear()

    def _connect(self, host: str, port: int) -> Store:
        import torch.distributed as dist

        # torch would retry a dead server for the store's whole timeout, with a trace each time.
        socket.create_connection((host, port), _CONNECT_LIMIT).close()
        if hasattr(self.shared, "clone"):
            return self.shared.clone()
        # torch 2.7 cannot clone, nor tell a store's prefix, so the ranks agree on a stand-in.
        if self._namespace is None:
            proposal = f"{_ROOT}{time.time_ns()}"
            self._namespace = self.shared.compare_set(_ROOT + "namespace", "", proposal).decode()
        limit = timedelta(seconds=_CONNECT_LIMIT)
        client = dist.TCPStore(host, port, timeout=limit, wait_for_workers=False)
        return dist.PrefixStore(self._namespace, client)

    @contextlib.contextmanager
    def _borrow(self) -> Iterator[Store]:
        if self._address is None:
            yield self.shared
            return
        try:
            store = self._idle.pop()
        except IndexError:
            store = self._connect(*self._address)
        yield store  # A connection that raised is not reused.
        if not self._closed.is_set():
            self._idle.append(store)

    @contextlib.contextmanager
    def as_given_to_init(self) -> Iterator[Store]:
        """The store without the prefix that torch added for the world group."""
        with self._borrow() as store:
            yield (store if self._namespace is None else self.shared).underlying_store

    def add(self, key: str, amount: int) -> int:
        with self._borrow() as store:
            return int(store.add(_ROOT + key, amount))

    def swap(self, key: str, expected: str | bytes, value: str | bytes) -> bytes:
        """Compare and set, where "" expects no value. Returns what the key holds afterwards."""
        with self._borrow() as store:
            return bytes(store.compare_set(_ROOT + key, expected, value))

    def put_once(self, key: str, value: str) -> bytes:
        """The first writer wins. Unlike `set`, this fails if the server is gone."""
        return self.swap(key, "", value)

    def peek(self, key: str) -> bytes | None:
        """The value, or None, without waiting for the key."""
        # Not a compare_set that cannot match: on a TCPStore that wakes whoever waits for the key.
        with self._borrow() as store:
            return bytes(store.get(_ROOT + key)) if store.check([_ROOT + key]) else None

    def wait(self, keys: list[str]) -> None:
        """Returns once all of `keys` exist. Whoever gives up on it must write them."""
        full = [_ROOT + key for key in keys]
        with self._borrow() as store:
            if self._address is not None:
                store.wait(full, _WAIT_LIMIT)
                return
            while not store.check(full):
                if self._closed.wait(0.01):
                    raise ConnectionError("the store client was closed")
