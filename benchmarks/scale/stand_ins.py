"""One rank of a large job: the real guard and store client, with no device and no process of its
own."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from nccl_teardown._base.system import System
from nccl_teardown._context import Context
from nccl_teardown._diagnosis.evidence import GroupState, Operation
from nccl_teardown._job.attachment import open_job
from nccl_teardown._job.current import assemble
from nccl_teardown._job.job import Job
from nccl_teardown._job.options import Options
from nccl_teardown._torch import store_protocol as protocol
from nccl_teardown._torch.seam import Torch
from nccl_teardown._torch.store_connection import Connection
from nccl_teardown._torch.store_protocol import Request
from nccl_teardown._torch.stores import WorldStore
from nccl_teardown._torch.target import Kind, Target


class Step(NamedTuple):
    """What a rank sends, and what it then reads."""

    data: bytes
    answers: list[Callable[[protocol.Read], Any]]


WAKE = Step(b"", [lambda read: read(1)])

# As much evidence as a rank with Megatron's groups gives.
_RECENT = tuple(Operation(n, "all_reduce", "[1048576]", done=True) for n in (1, 2, 3))
_STATES = [GroupState(f"{n:020}", "data_parallel", "0-1", 3, _RECENT * (n < 4)) for n in range(24)]


def _nothing(*_: object, **__: object) -> None:
    return None


class Recorded(Connection):
    """Lists its requests in `calls`, and what it sent and read in `steps`. While `gate` has a
    function, a request calls that first."""

    def __init__(
        self, address: tuple[str, int], ranks: int, gate: list[Callable[[], object]]
    ) -> None:
        super().__init__(address, ranks)
        self.calls, self.steps, self._gate = list[str](), list[Step](), gate

    def request(self, request: Request) -> Any:
        for wait in self._gate[:]:
            wait()
        self.calls.append("append" if request.data[0] == protocol.APPEND else "request")
        return super().request(request)

    def wait(self, key: str, seconds: float) -> bool:
        self.calls.append("wait")
        return super().wait(key, seconds)

    def _connect(self) -> None:
        self.calls.append("connect")
        super()._connect()

    def _send(self, requests: list[Request], after: bytes, limit: float) -> list[Any]:
        data = b"".join(request.data for request in requests) + after
        self.steps.append(Step(data, [request.parse for request in requests]))
        return super()._send(requests, after, limit)

    def _take_wake(self) -> None:
        self.steps.append(WAKE)
        super()._take_wake()


class _Store(WorldStore):
    """As torchrun's."""

    def __init__(self, shared: Any, ranks: int, gate: list[Callable[[], object]]) -> None:
        super().__init__(shared, ranks)
        assert self._address is not None
        self._connection = self.recorded = Recorded(self._address, ranks, gate)
        self.is_launchers = True

    def let_torch_connect_first(self, unless: object) -> list[str]:
        return []

    def is_hosted_here(self) -> bool:
        return False

    def server_started_by_torch(self) -> None:
        return None


class _Group:
    abort = shutdown = _nothing
    _device_types = ()  # So torch finds no backend in it.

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
        "watch_frees watch_pools "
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
        others_work=lambda *_, **__: False,
        finished_counts=lambda **_: (),
        store_of=lambda _: store,
        target_of=lambda _, mode: Target(
            group, "0", "0", size, mode, [(Kind.OTHER, group)], range(size)
        ),
        forget=lambda *_, **__: [live.pop()],
        group_states=lambda *_, **__: (_STATES, True),
        call_in=lambda *_: {},
        stillness=lambda: (0.0, 0.0, 0.0),
    )
    vars(torch.watchdogs).update(is_lethal=_nothing)
    return torch


def _system(rank: int) -> System:
    system = System()
    idle = "at_exit can_handle_signals show_mark hide_mark handled_by is_frozen "
    idle += "listen brief_deputy when_main_thread_ends"
    vars(system).update(
        dict.fromkeys(idle.split(), _nothing),
        this_process=lambda: f"{rank} ",
        marks_shown=lambda _: [],
        # Eight ranks share a machine.
        is_running=lambda seat: int(seat.split()[0]) // 8 == rank // 8 or None,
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
        own = _Store(store, size, gate)
        self.rank, self.calls, self.steps = rank, own.recorded.calls, own.recorded.steps
        torch = _torch(_Group(rank, size), own)
        self.process = assemble(Context(torch=torch, system=_system(rank)))
        self._exits = exits
        self.job = Job(self.process, Options(), show=_nothing)
        world = self.process.world()
        assert world is not None and world.peers is not None
        open_job(self.process, self.job, _nothing)
        self.world, self.peers = world, world.peers
        self.told = _Times(self.steps)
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

    def __init__(self, taken: list[Step]) -> None:
        self._taken, self.steps = taken, 0  # How many it had taken by then.
        self.at: float | None = None

    def ring(self) -> None:
        if self.at is None:
            self.steps, self.at = len(self._taken), time.monotonic()
