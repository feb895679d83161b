"""Starts the ranks of a small job on this machine, for the demo and the benchmarks."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .. import _core
from .._base import library as libraries
from . import simulate


def free_port() -> int:
    """It is left in TIME_WAIT, so a server can bind it but the kernel gives it to nobody else."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(10)
        with socket.create_connection(server.getsockname(), 10):
            server.accept()[0].close()
        return int(server.getsockname()[1])


def rank_variables(size: int) -> list[dict[str, str]]:
    """What torchrun would set for each rank, on loopback."""
    shared = {
        "WORLD_SIZE": str(size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "NCCL_SOCKET_IFNAME": "lo",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    return [{**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size)]


def gpu_count() -> int:
    library = libraries.load()
    return 0 if _core.simulated() or library.rccl else library.device_count()


def environment(*, simulated: bool) -> dict[str, str]:
    return simulate.environment() if simulated else dict(os.environ)


@contextlib.contextmanager
def ranks(
    command: Sequence[str], size: int, variables: Mapping[str, str], **options: Any
) -> Iterator[list[subprocess.Popen[bytes]]]:
    """Kills the ranks that are still running when the block ends."""
    processes = []
    try:
        for own in rank_variables(size):
            processes.append(subprocess.Popen(command, env={**variables, **own}, **options))
        yield processes
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.wait(30)
