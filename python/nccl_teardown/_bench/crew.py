"""The processes that run the benchmark: one on this machine, or one for each rank of a job.

They never use a GPU themselves. Each trial gets fresh workers from them, which they can kill.
"""

from __future__ import annotations

import itertools
import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from .._cli import launch

MEETING_LIMIT = timedelta(seconds=900)  # Longer than a trial, so only a lost process exceeds it.
_FIRST_HOST = re.compile(r"(?:[^,\[]|\[[^\]]*\])+")
_SLURM_PORTS = range(20000, 30000)


@dataclass(frozen=True)
class Place:
    """Where a launcher has put this process."""

    rank: int
    size: int
    local_rank: int
    host: str
    port: int
    has_server: bool = False  # Whether the launcher runs the store.


def first_host(nodes: str) -> str:
    """Of a Slurm list such as "gpu[007-009,012],other"."""
    if (first := _FIRST_HOST.match(nodes)) is None:
        raise ValueError(f"cannot find a host in {nodes!r}; set MASTER_ADDR")
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", first[0])


def place_from(variables: Mapping[str, str]) -> Place | None:
    """None outside torchrun and srun. Raises ValueError, naming the variable."""

    def number(*names: str, default: int | None = None) -> int:
        name = next((name for name in names if variables.get(name)), names[0])
        text = variables.get(name, "").strip()
        if not text.isdecimal() and (text or default is None):
            raise ValueError(f"{name} must be a whole number, not {text!r}")
        return int(text or default or 0)

    if variables.get("RANK") and variables.get("WORLD_SIZE"):
        rank, size, port = number("RANK"), number("WORLD_SIZE"), number("MASTER_PORT")
        if not (host := variables.get("MASTER_ADDR")):
            raise ValueError("MASTER_ADDR is not set")
    elif variables.get("SLURM_STEP_NUM_TASKS"):  # A batch script's own shell does not have it.
        rank, size = number("SLURM_PROCID"), number("SLURM_STEP_NUM_TASKS")
        host = variables.get("MASTER_ADDR") or first_host(variables.get("SLURM_STEP_NODELIST", ""))
        step = 100 * number("SLURM_JOB_ID") + number("SLURM_STEP_ID", default=0)
        port = number("MASTER_PORT", default=_SLURM_PORTS[step % len(_SLURM_PORTS)])
    else:
        return None
    local = number("LOCAL_RANK", "SLURM_LOCALID", default=rank)
    return Place(
        rank, size, local, host, port, variables.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    )


class Crew:
    """On one machine, where this process starts every rank. For one thread."""

    is_job = False
    leads = True

    def __init__(self, size: int = 2) -> None:
        self.size = size

    def variables(self, size: int) -> list[dict[str, str]]:
        """For each worker of the next trial that this process starts."""
        return launch.rank_variables(size)

    def combine(self, value: Any, how: Any) -> Any:
        """`how(values)`, of every process's JSON value. All of them get it."""
        return how([value])

    def collect(self, values: list[Any]) -> list[Any]:
        """Every process's JSON values, in the leader. The others keep only their own, since a large
        job's samples are too many to send to all."""
        return values

    def from_leader(self, choose: Callable[[], Any]) -> Any:
        """What the leader has chosen, in every process."""
        return self.combine(None, lambda _: choose())

    def free_port(self) -> str:
        """On rank 0's machine."""
        return str(self.from_leader(launch.free_port))

    def leave(self) -> None:
        pass


class JobCrew(Crew):
    """Under a launcher, where each process starts one rank. Every method waits for the others."""

    is_job = True

    def __init__(self, place: Place) -> None:
        import torch.distributed as dist

        self.size, self.leads, self._place = place.size, place.rank == 0, place
        hosts = self.leads and not place.has_server
        store = dist.TCPStore(
            place.host, place.port, is_master=hosts, timeout=MEETING_LIMIT, wait_for_workers=False
        )
        self._root = f"nccl_teardown/bench/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
        self._store, self._meetings = dist.PrefixStore(self._root, store), 0

    def combine(self, value: Any, how: Any) -> Any:
        self._meetings += 1
        store, meeting = self._store, self._meetings
        store.set(f"{meeting}/{self._place.rank}", json.dumps(value))
        if self.leads:
            keys = [f"{meeting}/{rank}" for rank in range(self.size)]
            store.set(str(meeting), json.dumps(how(list(map(json.loads, store.multi_get(keys))))))
            for key in keys:
                store.delete_key(key)
        return json.loads(store.get(str(meeting)))

    def collect(self, values: list[Any]) -> list[Any]:
        everyones: list[Any] = []

        def keep(lists: list[list[Any]]) -> None:
            everyones.extend(itertools.chain(*lists))

        self.combine(values, keep)
        return everyones if self.leads else values

    def variables(self, size: int) -> list[dict[str, str]]:
        place = self._place
        port = self.free_port()
        if place.rank >= size:  # A case with fewer ranks takes the job's first.
            return []
        own = {
            "RANK": place.rank,
            "LOCAL_RANK": place.local_rank,
            "WORLD_SIZE": size,
            "MASTER_ADDR": place.host,
            "MASTER_PORT": port,
            "BENCH_MEETINGS": f"{place.port} {self._root}/workers-{self._meetings}",
            "TORCHELASTIC_USE_AGENT_STORE": "False",
        }
        return [{name: str(value) for name, value in own.items()}]

    def leave(self) -> None:
        """The store may end with rank 0."""
        self._store.set(f"left/{self._place.rank}", "")
        if self.leads:
            self._store.wait([f"left/{rank}" for rank in range(self.size)])
