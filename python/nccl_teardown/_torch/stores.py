"""torch's c10d stores: which one a world has, and how to get a connection of our own to it."""

from __future__ import annotations

import contextlib
import os
import resource
import weakref
from datetime import timedelta
from typing import Any

from .. import _core
from .._base import launchers, tcp, timing
from .._base.clock import Clock, Latch
from . import registries
from .libraries import path_of
from .registries import Group, Store
from .store_connection import Connection, Keys, Spare

_CONNECTED = "connected"
_COMMON_FILE_LIMIT = 1024  # What a server on another machine may have, whatever this rank has.
_OTHER_FILES = 200
_spares: dict[int, Spare] = {}  # By the id of a store.


def is_used_by(backend: object) -> bool:
    return str(backend) not in ("fake", "mpi")


def base_of(store: Store) -> Store:
    while isinstance(store, registries.c10d().PrefixStore):
        store = store.underlying_store
    return store


def with_prefix(prefix: str, store: Store) -> Store:
    return registries.c10d().PrefixStore(prefix, store)


def _address_of(store: Store) -> object:
    base = base_of(store)
    return getattr(base, "port", None) or getattr(base, "path", base)


def has_own_store(group: Group) -> bool:
    """Such a group can have members in another world, who take no part in this one's end."""
    known = registries.registry("pg_map")
    if group not in known or (world := registries.world()) is None:
        return True
    own, worlds = known[group][1], known.get(world, (None, None))[1]
    return own is not None and worlds is not None and _address_of(own) != _address_of(worlds)


def has_other_clients(server: Store) -> bool:
    """Whether anyone but the server's own client is connected to it."""
    return sum(one.port == server.port for one in tcp.sockets(tcp.ESTABLISHED)) > 1


def _is_launchers(base: Store) -> bool:
    is_shared = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return is_shared and str(getattr(base, "port", "")) == os.environ.get("MASTER_PORT")


def launchers_store(store: Store) -> Store | None:
    """The client under `store`, if its server is torchrun's and so outlives the ranks."""
    return base_of(store) if _is_launchers(base_of(store)) else None


def another_client(base: Store) -> Store:
    """For a TCPStore. Can block for ever."""
    limit = timedelta(seconds=timing.TEARDOWN_TIMEOUT)
    return registries.native().TCPStore(base.host, base.port, timeout=limit, wait_for_workers=False)


def _prefix_of(store: Store) -> str | None:
    """What the server sees in front of a key. None if this torch does not let us read it."""
    prefix: str | None = ""
    while prefix is not None and isinstance(store, registries.c10d().PrefixStore):
        prefix = _core.prefixed_key(path_of("libtorch_cpu.so"), store, prefix)
        store = store.underlying_store
    return None if prefix is None else f"/{prefix}"


def _file_id(path: str | None) -> int | None:
    with contextlib.suppress(OSError):
        return None if path is None else os.stat(path).st_ino
    return None


def _spare_of(base: Store) -> Spare | None:
    """It lasts as long as the program holds the store that it gave to init_process_group."""
    if not isinstance(base, registries.native().TCPStore) or _is_made_by_torch():
        return None
    if id(base) not in _spares:
        weakref.finalize(base, _spares.pop, id(base)).atexit = False
    return _spares.setdefault(id(base), Spare())


def _is_made_by_torch() -> bool:
    return registries.need(registries.c10d(), "_default_pg_init_method") is not None


class WorldStore:
    """The store of one world, or of one group that has its own. Holding this keeps its server or
    its file alive. Any thread may call.

    A TCPStore gets one connection of ours, and `can_wait` is true. Any other store is shared with
    torch, and so is a TCPStore for as long as its server has no room for us. A request to those
    can block for ever.
    """

    def __init__(self, shared: Store, ranks: int) -> None:
        import torch.distributed as dist

        self._shared, self._ranks = shared, ranks
        base = base_of(shared)
        self._address = (base.host, base.port) if isinstance(base, dist.TCPStore) else None
        self.prefix = _prefix_of(shared) if self._address else None
        self._connection = Connection(self._address or ("", 0), ranks, _spare_of(base))
        self.next_try, self._pause = Clock().after(0), timing.FIRST_RECONNECT
        self.path: str | None = base.path if isinstance(base, dist.FileStore) else None
        self._file = _file_id(self.path)
        # The same on all ranks, and known without a request.
        self.job_name = launchers.job_name(self._address or self.path or os.getpid())
        # torchrun's agent outlives its ranks, unless it has failed or been killed.
        self.is_launchers = _is_launchers(base)
        self._is_hosted_here: bool | None = None

    @classmethod
    def of(cls, world: Group) -> WorldStore | None:
        """None for the backends that meet without a store, and for a bare backend, which does not
        tell its own."""
        # shrink_group makes its new group the default before it registers it.
        own = getattr(world, "get_group_store", lambda: None)
        backend, store = registries.registry("pg_map").get(world) or ("", own())
        return cls(store, world.size()) if store is not None and is_used_by(backend) else None

    @property
    def can_wait(self) -> bool:
        """Known once `keys` has been called."""
        return self._connection.has_worked

    @property
    def is_remote(self) -> bool:
        return self._address is not None

    def is_hosted_here(self) -> bool:
        port = self._address[1] if self._address and self._connection.is_local else None
        return port is not None and port in _core.listening_ports()

    def server_started_by_torch(self) -> Store | None:
        """What to hold to keep the server alive, if init_process_group started it here."""
        return base_of(self._shared) if _is_made_by_torch() and self.is_hosted_here() else None

    def let_torch_connect_first(self, unless: Latch[None]) -> list[str]:
        """Where our connections could use up the server's descriptors, waits until every rank has
        called this, and so has torch's own. Returns the keys that it has written."""
        limit = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], _COMMON_FILE_LIMIT)
        if self.prefix is None or 2 * self._ranks + _OTHER_FILES <= limit:
            return []
        clock, key = Clock(), f"nccl_teardown/{_CONNECTED}"
        count, pause = self._shared.add(key, 1), timing.store_answer(self._ranks)
        deadline = clock.after(timing.PEER_TIMEOUT)
        while count % self._ranks and not (deadline.passed() or clock.after(pause).wait(unless)):
            count, pause = self._shared.add(key, 0), min(1.5 * pause, timing.REMINDER)
        return [_CONNECTED]

    def keys(self, prefix: str | None = None) -> Store:
        """The world's keys, or with `can_wait` those under another prefix."""
        if self.path is not None and (self._file is None or _file_id(self.path) != self._file):
            raise FileNotFoundError(f"the store's file {self.path} has been deleted")
        if self.prefix is not None and not self.can_wait and self.next_try.passed():
            try:
                self._connection.open()
            except (ConnectionResetError, BrokenPipeError):  # What a server that is full does.
                self.next_try = Clock().after(self._pause)
                self._pause = min(2 * self._pause, timing.KEEP_ALIVE)
        # A copy of a FileStore would count as one more worker, and delete the file early.
        return (
            Keys(self._connection, prefix or self.prefix or "") if self.can_wait else self._shared
        )

    def keys_as_given_to_init(self) -> Store:
        """Without the prefix that torch added for the world group."""
        given = self._shared.underlying_store
        return given if (own := self.keys(_prefix_of(given))) is self._shared else own

    def close(self) -> None:
        """Ends the waits."""
        self._connection.close()

    def to_dict(self) -> dict[str, Any] | None:
        """For a BareStore. None unless it can have a connection of ours."""
        if self.prefix is None:
            return None
        if self._is_hosted_here is None and self.can_wait:
            self._is_hosted_here = self.is_hosted_here()
        names = ("_address", "prefix", "job_name", "is_launchers", "_is_hosted_here")
        return {name: getattr(self, name) for name in names} | {"socket": self._connection.fileno()}


class BareStore(WorldStore):
    """Another process's WorldStore, for one that has no torch."""

    def __init__(self, described: dict[str, Any], ranks: int) -> None:
        self.prefix, self.job_name = described["prefix"], described["job_name"]
        self.is_launchers, self._is_hosted_here = (
            described["is_launchers"],
            described["_is_hosted_here"],
        )
        self._address = described["_address"][0], described["_address"][1]
        self._connection = Connection(self._address, ranks)

    @property
    def can_wait(self) -> bool:
        return True

    def is_hosted_here(self) -> bool:
        return self._is_hosted_here is not False

    def let_torch_connect_first(self, unless: Latch[None]) -> list[str]:
        return []

    def keys(self, prefix: str | None = None) -> Store:
        return Keys(self._connection, prefix or self.prefix or "")
