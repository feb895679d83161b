"""One rank of a large job: the real guard and store client, with no device and no process of its
own."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from .._base.system import System
from .._context import Context
from .._job.attachment import open_job
from .._job.current import assemble
from .._job.job import Job
from .._job.options import Options
from .._torch.seam import Torch
from .._torch.stores import WorldStore
from .._torch.target import Kind, Target


def _nothing(*_: object, **__: object) -> None:
    return None


class Counted:
    """A store that lists the requests made through it and through its clones. While `gate` has a
    function, a request calls that first."""

    def __init__(self, store: Any, calls: list[str], gate: list[Callable[[], object]]) -> None:
        self._store, self._calls, self._gate = store, calls, gate

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._store, name)
        if name == "underlying_store":
            return Counted(found, self._calls, self._gate)

        def call(*arguments: Any) -> Any:
            for wait in self._gate[:]:
                wait()
            self._calls.append(name)
            value = found(*arguments)
            return Counted(value, self._calls, self._gate) if name == "clone" else value

        return call


class _Store(WorldStore):
    """As torchrun's."""

    def __init__(self, shared: Any, calls: list[str], gate: list[Callable[[], object]]) -> None:
        super().__init__(shared)
        self._shared, self.is_launchers = Counted(shared, calls, gate), True

    def is_hosted_here(self) -> bool:
        return False

    def server_started_by_torch(self) -> None:
        return None


class _Group:
    abort = shutdown = _nothing

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size


def _torch(group: _Group, store: WorldStore) -> Torch:
    torch, live, size = Torch(), [group], group.size()
    idle = (
        "check_support leak try_to_bind current_device finalize_torchcomms release_extras "
        "close_gloo watch_groups watch_new_groups watch_async_saves watch_captures watch_init "
        "stock_peer_waits clear_mesh_caches collectives_started bind_for_reading "
        "synchronize device_is_dead is_unique"
    )
    vars(torch).update(
        dict.fromkeys(idle.split(), _nothing),
        world=lambda: live[0] if live else None,
        groups=lambda: list(live),
        calls_in_progress=list,
        pending_work=dict,
        store_of=lambda _: store,
        target_of=lambda _, mode: Target(
            group, "0", "0", size, mode, [(Kind.OTHER, group)], range(size)
        ),
        forget=lambda *_, **__: [live.pop()],
        group_states=lambda *_, **__: ([], True),
        call_in=lambda *_: ("", "", -1),
    )
    vars(torch.watchdogs).update(is_lethal=_nothing)
    return torch


def _system(rank: int) -> System:
    system = System()
    idle = "at_exit can_handle_signals show_mark hide_mark handled_by is_frozen is_running"
    vars(system).update(
        dict.fromkeys(idle.split(), _nothing),
        this_process=lambda: f"{rank} ",
        marks_shown=lambda _: [],
    )
    return system


class StandIn:
    """`calls` has the name of each of its requests."""

    def __init__(
        self,
        store: Any,
        rank: int,
        size: int,
        gate: list[Callable[[], object]],
        *,
        exits: bool,
    ) -> None:
        self.rank, self.calls = rank, list[str]()
        torch = _torch(_Group(rank, size), _Store(store, self.calls, gate))
        self.process = assemble(Context(torch=torch, system=_system(rank)))
        self._exits = exits
        self.job = Job(self.process, Options(), show=_nothing)
        world = self.process.world()
        assert world is not None and world.peers is not None
        open_job(self.process, self.job, _nothing)
        self.world, self.peers = world, world.peers
        self.told = _Times()
        self.world.stop.failure._alarms[self.told] = None  # type: ignore[index]
        self.peers.member._verdict._alarms[self.told] = None  # type: ignore[index]

    def is_ready(self) -> bool:
        return self.peers.monitor.can_hear_verdict and self.calls[-1] == "wait"

    def finish(self) -> None:
        """As at the end of a guard, or of the runner."""
        self.job.owns_process = self._exits
        self.job.finish(None)


class _Times:
    """Notes when a rank first learns of a verdict or a failure."""

    at: float | None = None

    def ring(self) -> None:
        self.at = self.at or time.monotonic()
