"""Runs a function as the ranks of a job, forked from a server that has imported torch."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import tempfile
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from nccl_teardown._cli import launch
from nccl_teardown._cli.workload import Rank

SETUP_LIMIT = 300.0

context = multiprocessing.get_context("forkserver")


def _rank_main(
    main: Callable[..., None], variables: dict[str, str], folder: Path, *arguments: Any
) -> None:
    os.environ.update(variables)
    index, size = int(variables["RANK"]), int(variables["WORLD_SIZE"])
    os.dup2(os.open(folder / f"{index}.log", os.O_WRONLY | os.O_CREAT), 2)
    try:
        if launch.gpu_count() == 1:  # NCCL refuses two ranks on one GPU of one host.
            os.environ["NCCL_HOSTID"] = f"host-{index}"
        main(Rank(index, size, folder), *arguments)
    except BaseException:
        arguments[0].send(RuntimeError(traceback.format_exc()))
    os._exit(0)


@contextlib.contextmanager
def ranks(main: Callable[..., None], size: int, *arguments: Any) -> Iterator[list[Connection]]:
    """Calls `main(rank, pipe, *arguments)` in each rank, and kills them when the block ends."""
    with tempfile.TemporaryDirectory() as folder:
        pipes, processes = [], []
        try:
            for variables in launch.rank_variables(size):
                ours, theirs = context.Pipe()
                given = (main, variables, Path(folder), theirs, *arguments)
                processes.append(context.Process(target=_rank_main, args=given, daemon=True))
                processes[-1].start()
                theirs.close()
                pipes.append(ours)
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
