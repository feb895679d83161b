"""Runs a function as the ranks of a job, forked from a server that has imported torch."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import platform
import tempfile
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from .._base import library as libraries
from .._base.clock import Clock
from .._cli.workload import Rank
from .crew import MEETING_LIMIT, Crew

SETUP_LIMIT = 300.0

context = multiprocessing.get_context("forkserver")


def preload() -> None:
    context.set_forkserver_preload(["torch", f"{__package__}.command"])


def end_with_parent() -> None:
    """A launcher or a user may kill the process that would have killed this one."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def wait_and_end() -> None:
        parent.join()
        os._exit(1)

    Clock().start_thread("orphan", wait_and_end)


class _JobRank(Rank):
    """Its peers can be on other machines, so it meets them in the crew's store."""

    def __init__(self, rank: int, size: int, folder: Path, device: int) -> None:
        import torch.distributed as dist

        super().__init__(rank, size, folder, device)
        port, prefix = os.environ["BENCH_MEETINGS"].split()
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(port), timeout=MEETING_LIMIT)
        self._store = dist.PrefixStore(prefix, store)

    def shares_gpu(self) -> bool:
        """With a rank that asked earlier. A launcher may show each rank only its own GPU."""
        import torch

        gpu = torch.cuda.get_device_properties(self.device).uuid
        return bool(self._store.add(f"gpu/{platform.node()}/{gpu}", 1) > 1)

    def meet(self, data: bytes = b"") -> bytes:
        self._meetings += 1
        store, name = self._store, self._meetings
        if self.rank == 0:
            store.set(f"{name}/data", data)
        if store.add(f"{name}/count", 1) == self.size:
            store.set(f"{name}/all", store.get(f"{name}/data"))
        return bytes(store.get(f"{name}/all"))


def _rank_main(
    main: Callable[..., None], variables: dict[str, str], folder: Path, *arguments: Any
) -> None:
    end_with_parent()
    os.environ.update(variables)
    index, size = int(variables["RANK"]), int(variables["WORLD_SIZE"])
    os.dup2(os.open(folder / f"{index}.log", os.O_WRONLY | os.O_CREAT), 2)
    os.environ["TORCH_FR_DUMP_TEMP_FILE"] = str(folder / "trace_")
    try:
        local, devices = int(variables["LOCAL_RANK"]), libraries.load().device_count()
        kind = _JobRank if "BENCH_MEETINGS" in variables else Rank
        rank = kind(index, size, folder, local % devices)
        # NCCL refuses two ranks on one GPU of one host.
        if rank.shares_gpu() if isinstance(rank, _JobRank) else local >= devices:
            os.environ["NCCL_HOSTID"] = f"host-{index}"
        main(rank, *arguments)
    except BaseException:
        arguments[0].send(RuntimeError(traceback.format_exc()))
    os._exit(0)


@contextlib.contextmanager
def ranks(
    crew: Crew, main: Callable[..., None], size: int, *arguments: Any
) -> Iterator[dict[int, Connection]]:
    """Calls `main(rank, pipe, *arguments)` in each rank, and kills them when the block ends. Gives
    the pipes of this process's ranks."""
    with tempfile.TemporaryDirectory() as folder:
        pipes, processes = {}, []
        try:
            for variables in crew.variables(size):
                ours, theirs = context.Pipe()
                given = (main, variables, Path(folder), theirs, *arguments)
                process = context.Process(target=_rank_main, args=given, daemon=True)
                process.start()
                processes.append(process)
                theirs.close()
                pipes[int(variables["RANK"])] = ours
            yield pipes
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.join(60)


def receive(pipe: Connection, limit: float = SETUP_LIMIT) -> Any:
    """Raises TimeoutError for a rank that is silent, and RuntimeError for one that failed."""
    if not pipe.poll(limit):
        raise TimeoutError(f"no answer in {limit:g} s")
    try:
        message = pipe.recv()
    except (EOFError, ConnectionError):
        raise RuntimeError("the rank crashed") from None
    if isinstance(message, RuntimeError):
        raise message
    return message


def tell(pipes: dict[int, Connection], message: object) -> None:
    for pipe in pipes.values():
        with contextlib.suppress(ConnectionError):  # The next answer shows that it has crashed.
            pipe.send(message)


def _worst(troubles: list[dict[str, str]]) -> dict[str, str]:
    """An error comes first, since it can leave other ranks silent."""
    return max(troubles, key=lambda trouble: ("error" in trouble, "silence" in trouble))


def answers(crew: Crew, pipes: dict[int, Connection], limit: float) -> list[dict[str, Any]]:
    """The next answer of each of this process's ranks, in their order, with its "rank" added.

    If any rank of the crew has failed or is silent, every process raises as `receive` does.
    """
    found = []
    trouble = {}
    waiting = {pipe: rank for rank, pipe in pipes.items()}
    deadline = Clock().after(limit)
    try:
        while waiting:  # In any order, since one rank's error can leave another stuck.
            ready = wait(list(waiting), deadline.remaining())
            if not ready:
                trouble = {"silence": f"no answer in {limit:g} s"}
                break
            pipe = ready[0]
            assert isinstance(pipe, Connection)
            found.append({"rank": waiting.pop(pipe), **receive(pipe, 0)})
    except RuntimeError as error:
        trouble = {"error": str(error)[-4000:]}
    trouble = crew.combine(trouble, _worst)
    if "error" in trouble:
        raise RuntimeError(trouble["error"])
    if "silence" in trouble:
        raise TimeoutError(trouble["silence"])
    return sorted(found, key=lambda answer: answer["rank"])


def slowest_of(crew: Crew, own: list[dict[str, Any]]) -> dict[str, Any]:
    """The answer with the most "seconds" in the whole crew, given this process's own."""

    def longest(found: list[dict[str, Any]]) -> dict[str, Any]:
        return max(found, key=lambda answer: answer.get("seconds", -1), default={})

    return dict(crew.combine(longest(own), longest))


def slowest(crew: Crew, pipes: dict[int, Connection], limit: float) -> dict[str, Any]:
    """The slowest of the ranks' next answers. Raises as `answers` does."""
    return slowest_of(crew, answers(crew, pipes, limit))
