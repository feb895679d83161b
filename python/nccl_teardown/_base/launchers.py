"""Which launcher started this process, and how that one decides what a job's result is."""

from __future__ import annotations

import contextlib
import enum
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

from . import tcp


class Launcher(enum.Enum):
    """Each value is a variable that it sets. They nest in this order, innermost first."""

    TORCHRUN = "TORCHELASTIC_RUN_ID"
    DEEPSPEED = "CROSS_RANK"
    MPIRUN = "OMPI_COMM_WORLD_RANK"
    SRUN = "SLURM_STEP_NUM_TASKS"  # A batch script's own shell does not have it.

    @property
    def reads_error_files(self) -> bool:
        return self is Launcher.TORCHRUN

    @property
    def keeps_first_code(self) -> bool:
        """Whether it reports the first failed exit that it sees, and signals the other ranks."""
        return self in (Launcher.DEEPSPEED, Launcher.MPIRUN)

    @property
    def keeps_highest_code(self) -> bool:
        return self is Launcher.SRUN


_PLACES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def around(variables: Mapping[str, str]) -> list[Launcher]:
    return [launcher for launcher in Launcher if launcher.value in variables]


def innermost() -> Launcher | None:
    return next(iter(around(os.environ)), None)


def number(name: str) -> int | None:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() and len(text) < 10 else None


def rank_and_size() -> tuple[int | None, int | None]:
    """As the launcher gives them, before there is a world."""
    for rank, size in _PLACES:
        if number(rank) is not None and (rank == "RANK" or size in os.environ):
            return number(rank), number(size)
    return None, None


def job_name(place: object = None) -> str:
    """The same on all ranks whose store is at `place`, or where the launcher has said."""
    address, port = os.environ.get("MASTER_ADDR"), number("MASTER_PORT")
    place = place or ((address, port) if address and port else os.getppid())
    return hashlib.blake2b(repr(place).encode(), digest_size=8).hexdigest()


def job_label() -> str | None:
    """For people: the scheduler's or torchrun's name for the job, or else its store's address."""
    for name in ("SLURM_JOB_ID", "TORCHELASTIC_RUN_ID"):
        if (label := os.environ.get(name) or "none") != "none":
            return label[:200]
    address, port = os.environ.get("MASTER_ADDR", "")[:200], number("MASTER_PORT")
    is_local = address in ("localhost", "::1") or address.startswith("127.")
    return f"{os.uname().nodename if is_local else address}:{port}" if address and port else None


def agent_hosts_rendezvous() -> bool:
    """For a rank of torchrun's. The c10d rendezvous has a store of its own, beside the ranks', on
    whichever node is its endpoint. No variable says which, but that agent listens on its port."""
    sockets: set[str] = set()
    with contextlib.suppress(OSError):
        for descriptor in Path(f"/proc/{os.getppid()}/fd").iterdir():
            with contextlib.suppress(OSError):
                sockets.add(os.readlink(descriptor))
    ports = {str(s.port) for s in tcp.sockets(tcp.LISTENING) if f"socket:[{s.inode}]" in sockets}
    return bool(ports - {os.environ.get("MASTER_PORT")})
