"""torch's c10d stores: which one a world has, and how to get a connection of our own to it."""

from __future__ import annotations

import hashlib
import os
import socket
import time
from datetime import timedelta

from .. import _core
from .._base import tcp, timing
from .._base.background_call import BackgroundCall
from .._base.clock import Clock
from . import registries
from .registries import Group, Store

_STAND_IN_PREFIX = "nccl_teardown/namespace"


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


def launchers_store(store: Store) -> Store | None:
    """The client under `store`, if its server is torchrun's and so outlives the ranks."""
    return base_of(store) if WorldStore(store).is_launchers else None


def another_client(base: Store) -> Store:
    """For a TCPStore. Can block for ever."""
    limit = timedelta(seconds=timing.CONNECT_LIMIT)
    return registries.native().TCPStore(base.host, base.port, timeout=limit, wait_for_workers=False)


def is_local(own: str, peer: str) -> bool:
    """Whether the two ends of a connection, by their addresses, are on one machine."""
    return own == peer or peer.removeprefix("::ffff:").startswith("127.")


class WorldStore:
    """The store of one world, or of one group that has its own. Holding this keeps its server or
    its file alive.

    Any thread may call. Only `connect` can block, and it can block for ever.
    """

    def __init__(self, shared: Store) -> None:
        import torch.distributed as dist

        self._shared = shared
        base = base_of(shared)
        self._address = (base.host, base.port) if isinstance(base, dist.TCPStore) else None
        self._stand_in: str | None = None
        self._is_on_this_machine = True  # Until a connection shows otherwise.
        self.has_connections = self._address is not None
        self.path: str | None = base.path if isinstance(base, dist.FileStore) else None
        # The same on all ranks, and known without a request.
        place = self._address or self.path or os.getpid()
        self.job_name = hashlib.blake2b(repr(place).encode(), digest_size=8).hexdigest()
        # torchrun's agent outlives its ranks, unless it has failed or been killed.
        self.is_launchers = (
            os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
            and self._address is not None
            and str(self._address[1]) == os.environ.get("MASTER_PORT")
        )

    @classmethod
    def of(cls, world: Group) -> WorldStore | None:
        """None for the backends that meet without a store, and for a bare backend, which does not
        tell its own."""
        # shrink_group makes its new group the default before it registers it.
        own = getattr(world, "get_group_store", lambda: None)
        backend, store = registries.registry("pg_map").get(world) or ("", own())
        return cls(store) if store is not None and is_used_by(backend) else None

    def is_hosted_here(self) -> bool:
        port = self._address[1] if self._address and self._is_on_this_machine else None
        return port is not None and port in _core.listening_ports()

    def server_started_by_torch(self) -> Store | None:
        """What to hold to keep the server alive, if init_process_group started it here."""
        made_by_torch = registries.need(registries.c10d(), "_default_pg_init_method") is not None
        return base_of(self._shared) if made_by_torch and self.is_hosted_here() else None

    def connect(self) -> Store:
        """A connection that nobody else has. A store without connections is shared, because a
        copy of a FileStore would count as one more worker and delete the file early."""
        if self._address is None:
            return self._shared
        # torch would retry a dead server for the store's whole timeout, with a trace each time. So
        # a plain socket asks first, and asks again in case the server dies just after that.
        clock, pause = Clock(), timing.CONNECT_LOOK
        with socket.create_connection(self._address, timing.CONNECT_LIMIT) as probe:
            self._is_on_this_machine = is_local(probe.getsockname()[0], probe.getpeername()[0])
        call = BackgroundCall(clock, "connect", self._new_client)
        while not clock.after(pause).wait(call.ended):
            socket.create_connection(self._address, timing.CONNECT_LIMIT).close()
            pause = min(2 * pause, timing.CONNECT_LIMIT)
        if call.error is not None:
            raise call.error
        return call.value

    def _new_client(self) -> Store:
        if hasattr(self._shared, "clone"):
            return self._shared.clone()
        # torch 2.7 cannot clone, nor tell a store's prefix, so the ranks agree on a stand-in.
        if self._stand_in is None:
            proposal = f"nccl_teardown/{time.time_ns()}"
            self._stand_in = self._shared.compare_set(_STAND_IN_PREFIX, "", proposal).decode()
        return with_prefix(self._stand_in, another_client(base_of(self._shared)))

    def as_given_to_init(self, connection: Store) -> Store:
        """The store without the prefix that torch added for the world group."""
        return (connection if self._stand_in is None else self._shared).underlying_store
