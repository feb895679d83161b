"""What torch knows of each group's recent operations, and of the call that a thread is in."""

from __future__ import annotations

import contextlib
import math
import re
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from types import FrameType

from .._diagnosis.evidence import GroupState, Operation
from . import registries
from .flight_recorder import Entry, Records
from .target import Kind, Target

_PEER = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)")
_RECENT, _PENDING, _PEERS = 3, 8, 16  # How many of each are kept for a group.
_RECENT_GROUPS = 4  # Finished operations are kept only for the groups that were used last.


def _key(target: Target, kind: Kind) -> str:
    return target.key + ("" if kind.is_nccl or not target.uses_nccl else "-gloo")


def _operation(entry: Entry, target: Target, kind: Kind, number: int, now: int) -> Operation:
    name, peer = str(entry.get("profiling_name", "")).partition(":")[2], -1
    if match := _PEER.match(name):
        in_order, index = registries.ranks_of(target.group), int(match[2])
        name, number, peer = match[1], 0, in_order[index] if index < len(in_order) else -1
    done = entry["retired"] if kind is Kind.GLOO else entry["state"] == "completed"
    age = round((now - entry["time_created_ns"]) / 1e9, 2)
    timed_out = age * 1000 >= entry.get("timeout_ms", 1e18) > 0
    sizes = str(entry.get("input_sizes", ""))[1:-1][:60]
    return Operation(number, name[:40], sizes, peer, age, bool(done), timed_out)


def _state(
    target: Target, kind: Kind, started: int, entries: list[Entry], *, whole: bool, idle: bool
) -> GroupState:
    now, operations, count = time.time_ns(), [], 0
    traffic = Counter[tuple[int, str]]()
    for entry in entries:
        count += not entry["is_p2p"]
        # Before torch 2.16, Gloo numbers its collectives together with its sends and receives.
        renumber = kind is Kind.GLOO and not registries.records_gloo_sends()
        number = (count if whole else 0) if renumber else entry["collective_seq_id"]
        operation = _operation(entry, target, kind, number, now)
        if kind.is_nccl and idle:  # The record lags.
            operation = operation._replace(done=True)
        operations.append(operation)
        traffic[operation.peer, operation.name] += 1
    collectives = [op for op in operations if op.peer < 0]
    if kind is Kind.GLOO:
        started = collectives[-1].number or -1 if collectives else 0 if whole else -1
    peers = sorted({peer for peer, _ in traffic if peer >= 0})
    rows = tuple((peer, traffic[peer, "send"], traffic[peer, "recv"]) for peer in peers)
    kept = [op for op in collectives if op.done][-_RECENT:]
    kept += [op for op in operations if not op.done][:_PENDING]
    known = rows if whole and len(rows) <= _PEERS else None
    return GroupState(_key(target, kind), target.label, target.members, started, tuple(kept), known)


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
    has_work = False
    for target in (target for target in targets if target.size > 1):
        for kind, backend in (pair for pair in target.backends if pair[0] is not Kind.OTHER):
            started, entries = -1, by_group[kind.is_nccl, target.name]
            with contextlib.suppress(AttributeError, RuntimeError):
                started = int(backend._get_sequence_number_for_group())
            has_work, recorded = has_work or started > 0, recorded or bool(entries)
            whole = by_backend[kind.is_nccl][1]
            states.append(_state(target, kind, started, entries, whole=whole, idle=idle))
    states.sort(key=lambda s: min((op.age * op.done for op in s.operations), default=math.inf))
    for index, state in enumerate(states[_RECENT_GROUPS:], _RECENT_GROUPS):
        states[index] = state._replace(operations=tuple(o for o in state.operations if not o.done))
    return states, recorded or not has_work


def call_in(frames: Sequence[FrameType], targets: Sequence[Target]) -> tuple[str, str, int]:
    """The function of torch.distributed in which `frames` end, its group's key, and its peer."""
    inside = []
    for frame in reversed(frames):
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith("torch.distributed"):
            break
        inside += [frame] * registries.is_communicating(module)
    if not inside:
        return "", "", -1
    names, function = inside[-1].f_locals, inside[-1].f_code.co_name
    if "group" not in names:  # As in new_group, which may need any rank.
        return function, "", -1
    group = names["group"] if registries.is_group(names["group"]) else registries.world()
    target = next((target for target in targets if target.group is group), None)
    if target is None:
        return function, "", -1
    peer = -1
    if function.removeprefix("i").startswith(("send", "recv")):
        members = registries.ranks_of(group)
        for name in ("dst", "src"):
            if isinstance(within := names.get(f"group_{name}"), int) and 0 <= within < len(members):
                peer = members[within]
            peer = names[name] if isinstance(names.get(name), int) else peer
        if peer < 0:  # From any rank.
            return function, "", -1
    on_cpu = getattr(names.get("tensor"), "is_cpu", function == "monitored_barrier")
    return function, _key(target, Kind.GLOO if on_cpu else Kind.NCCL), peer
