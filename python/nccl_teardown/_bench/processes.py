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


def slowest(crew: Crew, pipes: dict[int, Connection], limit: float) -> dict[str, Any]:
    """The answer with the most `seconds`, of all the crew's ranks. Raises as `receive` does, in
    every process of the crew."""

    def worst(answers: list[dict[str, Any]]) -> dict[str, Any]:
        return max(answers, key=lambda a: ("error" in a, "silence" in a, a.get("seconds", -1)))

    answers: list[dict[str, Any]] = [{}]
    waiting, deadline = list(pipes.values()), Clock().after(limit)
    try:
        while waiting:  # In any order, since one rank's error can leave another stuck.
            pipe = [*wait(waiting, deadline.remaining()), *waiting][0]
            assert isinstance(pipe, Connection)
            waiting.remove(pipe)
            answers.append(receive(pipe, 0))
    except TimeoutError:
        answers.append({"silence": f"no answer in {limit:g} s"})
    except RuntimeError as error:
        answers.append({"error": str(error)[-4000:]})
    found: dict[str, Any] = crew.combine(worst(answers), worst)
    if "error" in found:
        raise RuntimeError(found["error"])
    if "silence" in found:
        raise TimeoutError(found["silence"])
    return found
