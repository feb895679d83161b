"""What torch knows of each group's recent operations, and of the call that a thread is in."""

from __future__ import annotations

import contextlib
import json
import math
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from types import FrameType
from typing import Any

from .._base import threads
from .._base.ranks import pack
from .._diagnosis.evidence import ALL, GroupState, Operation
from . import registries
from .flight_recorder import PEER, Entry, Records
from .target import Kind, Target, key_of

_RECENT, _PENDING, _PEERS = 3, 8, 16  # How many of each are kept for a group.
_MAKE_GROUPS = ("init_process_group", "new_group")
_DDP_SETUP, _LOADER = "torch.distributed.utils", "torch.utils.data.dataloader"
_UNRECORDED = (Kind.RELEASED, Kind.OTHER)
_RECENT_GROUPS = 4  # Finished operations are kept only for the groups that were used last.


def _key(target: Target, kind: Kind) -> str:
    is_half = not kind.is_nccl and (target.uses_nccl or target.is_released)
    return target.key + "-gloo" * is_half


def _side_thread(entry: Entry) -> str:
    """The name of the thread that started it, if that is one of the program's but the main one."""
    others = (t for t in threads.of_program() if t is not threading.main_thread())
    return next((t.name[:60] for t in others if str(t.ident) == entry.get("thread_id")), "")


def _operation(
    entry: Entry, in_order: Sequence[int], kind: Kind, number: int, now: int
) -> Operation:
    name, peer = str(entry.get("profiling_name", "")).partition(":")[2], -1
    if match := PEER.match(name):
        index = int(match[2])
        name, number, peer = match[1], 0, in_order[index] if index < len(in_order) else -1
    done = entry["retired"] if kind is Kind.GLOO else entry["state"] == "completed"
    age = round((now - entry["time_created_ns"]) / 1e9, 6)  # It also orders a rank's operations.
    timed_out = age * 1000 >= entry.get("timeout_ms", 1e18) > 0
    sizes = str(entry.get("input_sizes", ""))[1:-1][:60]
    thread = "" if done else _side_thread(entry)
    return Operation(number, name[:40], sizes, peer, age, bool(done), timed_out, thread)


def _state(
    group: GroupState,
    in_order: Sequence[int],
    kind: Kind,
    entries: list[Entry],
    now: int,
    *,
    whole: bool,
    idle: bool = False,
    renumber: bool = False,
) -> GroupState:
    """Fills `group` in. If that has no count of its collectives, the entries give one."""
    started = group.started
    operations, count = [], 0
    traffic = Counter[tuple[int, str]]()
    for entry in entries:
        count += not entry["is_p2p"]
        number = (count if whole else 0) if renumber else entry["collective_seq_id"]
        operation = _operation(entry, in_order, kind, number, now)
        if kind.is_nccl and idle:  # The record lags.
            operation = operation._replace(done=True)
        operations.append(operation)
        traffic[operation.peer, operation.name] += 1
    collectives = [op for op in operations if op.peer < 0]
    if kind is Kind.GLOO or started < 0:
        started = collectives[-1].number or -1 if collectives else 0 if whole or not started else -1
    peers = sorted({peer for peer, _ in traffic if peer >= 0})
    rows = tuple((peer, traffic[peer, "send"], traffic[peer, "recv"]) for peer in peers)
    kept = [op for op in collectives if op.done][-_RECENT:]
    kept += [op for op in operations if not op.done][:_PENDING]
    known = rows if whole and len(rows) <= _PEERS else None
    return group._replace(started=started, operations=tuple(kept), traffic=known)


def group_states(
    records: Records, targets: Sequence[Target], *, idle: bool, gloo_before: int | None = None
) -> tuple[list[GroupState], bool]:
    """The busiest first, and whether the recorder is on. Can block for ever.

    `idle` says that the device is. `gloo_before` leaves out Gloo's entries from that time on.
    """
    states, recorded = [], False
    by_backend = {is_nccl: records.history(nccl=is_nccl) for is_nccl in (True, False)}
    by_group: dict[tuple[bool, str], list[Entry]] = defaultdict(list)
    for is_nccl, (entries, _) in by_backend.items():
        for entry in entries:
            if is_nccl or gloo_before is None or entry["time_created_ns"] < gloo_before:
                by_group[is_nccl, entry["process_group"][0]].append(entry)
    has_work, now = False, time.time_ns()
    for target in (target for target in targets if target.size > 1):
        for kind, backend in (pair for pair in target.backends if pair[0] not in _UNRECORDED):
            started, entries = -1, by_group[kind.is_nccl, target.name]
            with contextlib.suppress(AttributeError, RuntimeError):
                started = int(backend._get_sequence_number_for_group())
            has_work, recorded = has_work or started > 0, recorded or bool(entries)
            whole = by_backend[kind.is_nccl][1]
            group = GroupState(_key(target, kind), target.label, target.members, started)
            in_order = registries.ranks_of(target.group) if entries else ()
            # Before torch 2.16, Gloo numbers its collectives together with its sends and receives.
            renumber = kind is Kind.GLOO and not registries.records_gloo_sends()
            states.append(
                _state(
                    group, in_order, kind, entries, now, whole=whole, idle=idle, renumber=renumber
                )
            )
    return _busiest_first(states), recorded or not has_work


def states_on_record(
    records: Records, nccl: list[dict[str, Any]], gloo: dict[str, Any], rank: int
) -> tuple[list[GroupState], bool]:
    """The same from the recorders' dumps alone, for a process that has no torch."""
    states, on_nccl = [], {name for dump in nccl for name in dump.get("pg_config", {})}
    now = time.time_ns()
    for kind, dumps in ((Kind.NCCL, nccl), (Kind.GLOO, [gloo])):
        entries, whole = records.current([dump.get("entries", []) for dump in dumps])
        configs = {n: c for dump in dumps for n, c in dump.get("pg_config", {}).items()}
        for name, config in configs.items():
            in_order = json.loads(config["ranks"])
            own = [entry for entry in entries if entry["process_group"][0] == name]
            if len(in_order) > 1 and rank in in_order and (own or not records.has_ended(name)):
                ranks, label = sorted(in_order), registries.described_as(config["desc"]) or name
                key = key_of(name, ranks) + "-gloo" * (kind is Kind.GLOO and name in on_nccl)
                group = GroupState(key, label, pack(ranks))
                states.append(_state(group, in_order, kind, own, now, whole=whole))
    return _busiest_first(states), bool(states)


def _busiest_first(states: list[GroupState]) -> list[GroupState]:
    states.sort(key=lambda s: min((op.age * op.done for op in s.operations), default=math.inf))
    for index, state in enumerate(states[_RECENT_GROUPS:], _RECENT_GROUPS):
        states[index] = state._replace(operations=tuple(o for o in state.operations if not o.done))
    return states


def call_in(frames: Sequence[FrameType], targets: Sequence[Target]) -> dict[str, Any]:
    """The fields of Evidence that say in which call to torch `frames` end."""
    inside: list[FrameType] = []
    for frame in reversed(frames):
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith("torch.distributed") and not (
            inside and module.startswith("nccl_teardown.")
        ):
            break
        is_ddps = module == _DDP_SETUP and "process_group" in frame.f_code.co_varnames
        inside += [frame] * (registries.is_communicating(module) or is_ddps)
    if not inside:
        return {"call": "", "loader_worker": _awaited_worker(frames)}
    names, function = inside[-1].f_locals, inside[-1].f_code.co_name
    found: dict[str, Any] = {"call": function}
    if function in _MAKE_GROUPS:
        with contextlib.suppress(TypeError, ValueError):
            listed = names.get("ranks")
            found["call_members"] = ALL if listed is None else pack(sorted(map(int, listed)))
    if "group" not in names and "process_group" not in names:
        return found
    group = names.get("group", names.get("process_group"))
    group = group if registries.is_group(group) else registries.world()
    if (target := next((target for target in targets if target.group is group), None)) is None:
        return found
    peer = -1
    if function.removeprefix("i").startswith(("send", "recv")):
        members = registries.ranks_of(group)
        for name in ("dst", "src"):
            if isinstance(within := names.get(f"group_{name}"), int) and 0 <= within < len(members):
                peer = members[within]
            peer = names[name] if isinstance(names.get(name), int) else peer
        if peer < 0:  # From any rank.
            return found
    on_cpu = getattr(names.get("tensor"), "is_cpu", function == "monitored_barrier")
    key = _key(target, Kind.GLOO if on_cpu else Kind.NCCL)
    return found | {"call_group": key, "call_peer": peer}


def _awaited_worker(frames: Sequence[FrameType]) -> int:
    """The process whose batch a DataLoader is waiting for, or 0."""
    for frame in frames:
        if frame.f_globals.get("__name__") == _LOADER and frame.f_code.co_name == "_get_data":
            with contextlib.suppress(AttributeError, LookupError, TypeError):
                loader = frame.f_locals["self"]
                return int(loader._workers[loader._task_info[loader._rcvd_idx][0]].pid)
    return 0
