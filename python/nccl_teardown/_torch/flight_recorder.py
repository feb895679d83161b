"""What torch has recorded about the work of its groups."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import re
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .. import _core
from .._base import threads, timing
from . import registries
from .libraries import gpu_library, path_of
from .registries import native
from .target import Kind, Target

Entry = dict[str, Any]
PEER = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)")  # In the name of an operation.
_GROUPS_TOLD = 64


def classic_dump(only_active: bool, entries: bool = True) -> bytes | str:
    """torch's own binding would hold the GIL while it queries CUDA events."""
    dump = _core.flight_records(gpu_library(), entries, only_active)
    return native()._dump_nccl_trace_json(entries, only_active) if dump is None else dump


def _dump(backend: str, only_active: bool, entries: bool = True) -> bytes:
    return bytes(native()._dump_fr_trace_json(entries, only_active, backend=backend))


def _entries(dump: Callable[[bool], bytes | str], *, only_active: bool) -> list[Entry]:
    try:
        return list(json.loads(dump(only_active)).get("entries", []))
    except (AttributeError, TypeError, RuntimeError):  # Not in this version.
        return []


def _gloo_dump(only_active: bool, entries: bool = True) -> bytes:
    return bytes(native()._dump_fr_trace_json(entries, only_active))


def _dumps(nccl: bool) -> list[Callable[..., bytes | str]]:
    newer = (functools.partial(_dump, name) for name in ("nccl2", "nccl"))
    return [classic_dump, *newer] if nccl else [_gloo_dump]


def finished_counts(*, nccl: bool) -> tuple[str, ...]:
    """The last operation that torch has seen finish on each group. It is empty if nothing is being
    recorded. With no entries in it, a dump makes no CUDA call."""
    counts: list[str] = []
    for dump in _dumps(nccl):
        with contextlib.suppress(AttributeError, TypeError, RuntimeError):  # Not in this version.
            groups = json.loads(dump(True, False)).get("pg_status", {})
            counts += (status["last_completed_collective"] for status in groups.values())
    return tuple(counts)


def stillness() -> tuple[float, float, float]:
    """The seconds since an NCCL operation and a Gloo one last finished, and those for which NCCL
    has had unfinished work meanwhile. Call only with a world, since a recorder reads its variables
    when it is first used."""
    gpu = gpu_library() if sys.modules["torch"].cuda.is_initialized() else ""
    return _core.stillness(path_of("libtorch_cpu.so"), gpu)


def without_batches(entries: list[Entry]) -> list[Entry]:
    """On the classic backend the sends and receives of a batch never complete. One more entry, with
    the last one's op_id, stands for them all. This gives them its state, and leaves it out."""
    kept: list[Entry] = []
    members: dict[tuple[int, int], list[Entry]] = {}
    for entry in entries:
        batch = members.setdefault((entry["pg_id"], entry["p2p_seq_id"]), [])
        if entry["is_p2p"]:
            batch.append(entry)
        elif (
            batch
            and batch[-1]["op_id"] == entry["op_id"]
            and "coalesced" in entry["profiling_name"]
        ):
            for member in batch:
                member["state"] = entry["state"]
            continue
        kept.append(entry)
    return kept


def _unfinished_classic() -> list[Entry]:
    active = _entries(classic_dump, only_active=True)
    if any(entry["is_p2p"] for entry in active):
        return without_batches(_entries(classic_dump, only_active=False))
    return active


class Records:
    """The seam owns it. Any thread may call.

    torch keeps the entries of a group that is gone, and a later group can have its name.
    """

    def __init__(self, world_ended: int = 0, group_ended: dict[str, int] | None = None) -> None:
        self._world_ended, self._group_ended = world_ended, group_ended or {}

    def to_dict(self) -> dict[str, Any]:
        """The arguments that make a copy, which knows only the latest groups that have ended."""
        latest = itertools.islice(reversed(self._group_ended.copy().items()), _GROUPS_TOLD)
        return {"world_ended": self._world_ended, "group_ended": dict(latest)}

    def has_ended(self, name: str) -> bool:
        return name in self._group_ended

    def forget(self, names: Iterable[str]) -> None:
        self._group_ended.update(dict.fromkeys(names, time.time_ns()))

    def forget_world(self) -> None:
        self._world_ended, self._group_ended = time.time_ns(), {}

    def is_current(self, entry: Entry) -> bool:
        ended = self._group_ended.get(entry["process_group"][0], self._world_ended)
        return bool(entry["time_created_ns"] > ended)

    def history(self, *, nccl: bool) -> tuple[list[Entry], bool]:
        """The entries of the groups that exist, and whether none has been overwritten. Can block
        for ever."""
        return self.current([_entries(dump, only_active=False) for dump in _dumps(nccl)])

    def current(self, dumped: list[list[Entry]]) -> tuple[list[Entry], bool]:
        """The same, from the entries of each recorder."""
        lists = list(filter(None, dumped))
        whole = bool(lists) and not any(e[0]["record_id"] and self.is_current(e[0]) for e in lists)
        entries = [entry for found in lists for entry in without_batches(found)]
        return list(filter(self.is_current, entries)), whole

    def pending_work(self) -> dict[str, str]:
        """The first unfinished operation of each group that has one, by the group's name. Can
        block for ever."""
        entries = _unfinished_classic()
        for backend in ("nccl2", "nccl"):
            entries += _entries(functools.partial(_dump, backend), only_active=True)
        pending: dict[str, str] = {}
        for entry in entries:
            if self.is_current(entry) and entry["state"] != "completed":
                pending.setdefault(entry["process_group"][0], entry.get("profiling_name", ""))
        return pending


def partners_of(name: str) -> set[int]:
    """The ranks in a group that are on record as this one's peers in a send or a receive. Can block
    for ever."""
    own = (entry for entry in Records().history(nccl=True)[0] if entry["process_group"][0] == name)
    found = (PEER.search(str(entry.get("profiling_name", ""))) for entry in own)
    return {int(match[2]) for match in found if match}


def _gloo_workers_are_idle() -> bool:
    """Whether each is seen to be waiting for a collective to run."""

    def is_idle(thread: int) -> bool:
        own = (symbol for library, symbol in _core.native_stack(thread) if "torch" in library)
        return "runLoop" in next(own, "")

    workers = threads.named("pt_gloo_runloop")
    return bool(workers) and all(map(is_idle, workers))


def active_gloo() -> tuple[list[Entry], bool]:
    """The pending entries, and whether anything is being recorded."""
    try:
        dump = json.loads(_gloo_dump(True))
    except (AttributeError, TypeError, RuntimeError):  # Not in this version.
        dump = {}
    pending = [entry for entry in dump.get("entries", []) if not entry["retired"]]
    # torch 2.16 never retires a collective that has failed.
    before = time.time_ns() - timing.STANDSTILL * 1e9
    newer = [e for e in pending if e["is_p2p"] or e["time_created_ns"] > before]
    are_over = len(newer) < len(pending) and _gloo_workers_are_idle()
    return newer if are_over else pending, bool(dump.get("pg_status"))


def pending_gloo_collectives() -> set[str]:
    """The names of the groups that have one."""
    return {entry["process_group"][0] for entry in active_gloo()[0] if not entry["is_p2p"]}


def unrecorded_gloo_sends(targets: Sequence[Target]) -> set[str]:
    """The keys of those that may have a send or a receive pending that is not on record. Before
    torch 2.16 only a group's sequence number counts them, and nothing says when they end."""
    if registries.records_gloo_sends():
        return set()
    entries = _entries(_gloo_dump, only_active=False)
    collectives = {entry["process_group"][0]: entry["collective_seq_id"] for entry in entries}
    return {
        target.key
        for target in targets
        for kind, backend in target.backends
        if kind is Kind.GLOO
        and backend._get_sequence_number_for_group() != collectives.get(target.name, 0)
    }


def idle_gloo_groups(targets: Sequence[Target]) -> set[str]:
    """The keys of those that have no Gloo work on record that is pending.

    A send or a receive counts until it has been waited for. Not every version records them.
    """
    pending, recording = active_gloo()
    busy = {entry["process_group"][0] for entry in pending}
    return {
        target.key
        for target in targets
        for kind, backend in target.backends
        if kind is Kind.GLOO
        and (
            target.name not in busy
            if recording and target.is_registered
            else not backend._get_sequence_number_for_group()
        )
    }


def collectives_started(target: Target) -> int | None:
    """On its NCCL backend, which does not count sends and receives. It needs no recorder."""
    for kind, backend in target.backends:
        if kind.is_nccl:
            with contextlib.suppress(AttributeError, RuntimeError):
                return int(backend._get_sequence_number_for_group())
    return None


def recorded_error(target: Target) -> str | None:
    """The name of the error that torch's watchdog last saw on the group, if it saw one."""
    return _error_among(target.backends)


def recorded_error_of(group: registries.Group) -> str | None:
    return _error_among([(Kind.of(backend), backend) for backend in registries.backends_of(group)])


def _error_among(backends: list[tuple[Kind, registries.Backend]]) -> str | None:
    for kind, backend in backends:
        if kind.is_nccl and hasattr(backend, "get_error"):
            name = str(backend.get_error().name)
            if name != "SUCCESS":
                return name
    return None


def has_sleeping_watchdog(target: Target) -> bool:
    """Whether its classic backend has seen an error."""
    classic = (backend for kind, backend in target.backends if kind is Kind.NCCL)
    return any(hasattr(backend, "get_error") and int(backend.get_error()) for backend in classic)


def was_aborted(target: Target) -> bool:
    """Whether its classic backend was aborted before, which records no error. Can block for
    ever."""
    for _, backend in target.backends:
        if registries.is_instance(backend, "ProcessGroupNCCL"):
            known = _core.TorchBackend.of(gpu_library(), backend)
            return known is not None and known.was_aborted()
    return False
