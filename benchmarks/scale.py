"""The product's agreement against a real TCPStore, with each rank played by threads."""

from __future__ import annotations

import resource
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

from nccl_teardown._base.stop import StopSignal
from nccl_teardown._torch.stores import WorldStore
from nccl_teardown._world.agreement import Agreement
from nccl_teardown._world.context import Context
from nccl_teardown._world.handover import Handover
from nccl_teardown._world.messages import Action
from nccl_teardown._world.peers import Peers

from . import processes

GROUPS = 24
ESTIMATED_RANKS = 16_384


class _Counted:
    """A store that counts the requests made through it and through its clones."""

    def __init__(self, store: Any, calls: list[str]) -> None:
        self._store, self._calls = store, calls

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._store, name)
        if name == "underlying_store":
            return _Counted(found, self._calls)

        def call(*arguments: Any) -> Any:
            self._calls.append(name)
            value = found(*arguments)
            return _Counted(value, self._calls) if name == "clone" else value

        return call


class _CountedStore(WorldStore):
    def __init__(self, shared: Any) -> None:
        super().__init__(shared)
        self.calls: list[str] = []
        self._shared = _Counted(shared, self.calls)

    def is_hosted_here(self) -> bool:
        return False

    def server_started_by_torch(self) -> None:
        return None


def _allow_many_files() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _serve(pipe: Connection) -> None:
    import torch.distributed as dist

    _allow_many_files()
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    pipe.send(store.port)
    before = time.process_time()
    processes.receive(pipe, 2 * processes.SETUP_LIMIT)
    pipe.send(time.process_time() - before)


def _agree(port: int, size: int) -> tuple[float, list[Counter[str]]]:
    import torch.distributed as dist

    shared = dist.PrefixStore("0/", dist.TCPStore("127.0.0.1", port))
    stores, context = [_CountedStore(shared) for _ in range(size)], Context()
    handover, stop = Handover(context), StopSignal(context.hurry)
    ranks = [Peers(context, handover, stores[rank], stop, stop, rank, size) for rank in range(size)]
    groups = {str(number): size for number in range(GROUPS)}
    deadline = context.clock.after(processes.SETUP_LIMIT)

    def arrive(rank: Peers) -> Agreement:
        agreement = rank.agree(groups, stop, whole_world=True)
        deadline.wait(agreement._arrival.ended)  # The pool bounds how many connect at once.
        return agreement

    def vote(agreement: Agreement) -> Agreement:
        agreement.wait_for_late_ranks(deadline, None)
        agreement.cast({}, deadline)
        return agreement

    began = time.perf_counter()
    with ThreadPoolExecutor(16) as pool:
        voters = list(pool.map(vote, list(pool.map(arrive, ranks))))
    for agreement in voters:
        agreement.stop.wait(deadline, agreement.verdicts)
        if (verdicts := agreement.verdicts.value) is None:
            raise RuntimeError(f"{size} ranks did not agree: {agreement.stop.cause}")
        if {verdict.action for verdict in verdicts.values()} != {Action.DESTROY}:
            raise RuntimeError(f"{size} healthy ranks agreed on {verdicts}")
    seconds = time.perf_counter() - began
    for rank, agreement in zip(ranks, voters, strict=True):
        deadline.wait(rank.leave_world(agreement, deadline))
        deadline.wait(rank.close())
    handover.disable()
    return seconds, [Counter(store.calls) for store in stores]


def measure(size: int) -> dict[str, Any]:
    _allow_many_files()
    ours, theirs = processes.context.Pipe()
    server = processes.context.Process(target=_serve, args=(theirs,), daemon=True)
    server.start()
    try:
        seconds, calls = _agree(processes.receive(ours), size)
        ours.send("stop")
        server_seconds = processes.receive(ours)
    finally:
        server.kill()
        server.join(60)
    requests = [count.total() - count["clone"] for count in calls]
    return {
        "ranks": size,
        "requests_mean": sum(requests) / size,
        "requests_max": max(requests),
        "connections_max": max(count["clone"] for count in calls),
        "seconds": seconds,
        "server_cpu_seconds": server_seconds,
    }


def estimate(rows: list[dict[str, Any]]) -> dict[str, float]:
    """The largest measured world's server time, scaled in proportion."""
    largest = max(rows, key=lambda row: row["ranks"])
    per_rank = largest["server_cpu_seconds"] / largest["ranks"]
    return {"ranks": ESTIMATED_RANKS, "server_cpu_seconds": per_rank * ESTIMATED_RANKS}
