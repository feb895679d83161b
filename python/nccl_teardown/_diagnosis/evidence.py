"""What one rank says of itself, as values and as JSON. Nothing that is read is trusted."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from .._base import ranks
from .._base.interpreter import without_gc

MAX_BYTES = 32768
ALL = "all"  # In place of a list of ranks.

# Phases.
TRAINING = "training"
SAVING = "saving"  # In its hooks, or in an nt.saving() block.
FINISHED = "finished"  # Its program has come to the world's end with no error.
ENDING = "ending"  # On its way out, or tearing subgroups down.

# What its error is. A symptom only reports a peer's absence, and a timeout is one.
CAUSE, SYMPTOM, TIMEOUT, SIGNAL, LOST_WORK = "cause", "symptom", "timeout", "signal", "lost work"


class Operation(NamedTuple):
    """`number` counts the group's collectives from 1. A send or a receive has a `peer` instead."""

    number: int
    name: str
    sizes: str = ""
    peer: int = -1
    age: float = 0.0
    done: bool = False
    timed_out: bool = False
    thread: str = ""  # The one that started it, if that is not the main thread.


class GroupState(NamedTuple):
    """One backend of one group. `started` is its number of collectives, or -1 if that is unknown.

    `traffic` lists [peer, sends, receives], if every one of them is still on record.
    """

    key: str
    label: str
    members: str
    started: int = -1
    operations: tuple[Operation, ...] = ()
    traffic: tuple[tuple[int, int, int], ...] | None = None
    is_being_freed: bool = False

    @property
    def ranks(self) -> frozenset[int]:
        return ranks.unpack(self.members)


@dataclass(frozen=True)
class Evidence:
    rank: int
    size: int
    origin: str = ""  # Its host and pid.
    phase: str = TRAINING
    stack: tuple[str, ...] = ()  # The training thread's, or its error's, innermost last.
    where: str = ""  # The innermost frame of that which is the program's own.
    is_still: bool = False  # Neither its thread nor its counts of finished operations have moved.
    is_waiting: bool = False  # Whether that thread is known to wait for the device or a peer.
    waited: float = 0.0  # For how long, with none of its operations finishing.
    idle_for: float = 0.0  # Since the last of them finished.
    computes: bool = False  # Its thread moves, and is mostly waiting for its own device.
    exiting_for: float = 0.0  # Since its program ended, or last made progress after that.
    holds_gil: bool = False  # Its deputy has taken this.
    has_world: bool = True
    threads: tuple[str, ...] = ()  # Its other threads that are at work, as "NAME: PLACE".
    loader_worker: int = 0  # The process whose batch it is waiting for.
    loader_stack: tuple[str, ...] = ()
    others_work: bool = False  # Another of its threads does, and may yet start an operation.
    # The call to torch.distributed that it is in, or that raised: its name, group and peer.
    call: str = ""
    call_group: str = ""
    call_peer: int = -1
    call_members: str = ""  # Of the group that the call is making.
    error: str = ""
    error_is: str = ""
    handling: str = ""  # An exception of its own that it has yet to let out, and where that arose.
    device: str = ""  # "idle", "busy", "dead", or "" if it was not asked.
    has_graphs: bool = False
    has_recorder: bool = True
    gave_up: bool = False  # Whether its own work has outlasted a limit that the program set.
    network_error: str = ""
    lost_save: str = ""
    lost_work: str = ""  # As JSON, the diagnosis of the teardown that its error comes from.
    lost_store: bool = False
    freed: str = ""  # The keys of the last groups that it has torn down, with spaces between.
    all_groups: bool = True  # False if some were left out for their size.
    groups: tuple[GroupState, ...] = field(default=(), repr=False)

    @property
    def is_held(self) -> bool:
        """Whether its thread is in torch.distributed or behind its device, and cannot get on."""
        return self.is_still and (self.is_waiting or bool(self.call) or self.device == "busy")

    def to_dict(self) -> dict[str, Any]:
        return {
            f.name: value for f in fields(self) if (value := getattr(self, f.name)) != f.default
        }

    def encode(self) -> str:
        """One line of at most MAX_BYTES. The last groups are dropped until it fits."""
        data = self.to_dict()
        while len(text := json.dumps(data, separators=(",", ":"))) > MAX_BYTES and data["groups"]:
            data |= {"groups": data["groups"][: len(data["groups"]) * 3 // 4], "all_groups": False}
        return text

    @classmethod
    def from_dict(cls, data: object) -> Evidence:
        """Ignores fields that it does not know. Raises ValueError for damaged ones."""
        try:
            if not isinstance(data, Mapping):
                raise TypeError("not an object")
            plain = {name: data[name] for name in _TYPES if name in data}
            if any(type(value) is not _TYPES[name] for name, value in plain.items()):
                raise TypeError("a field has the wrong type")
            for name in ("stack", "threads", "loader_stack"):
                plain[name] = tuple(map(_text, data.get(name, ())))
            if plain.get("call_members", ALL) != ALL:
                ranks.unpack(plain["call_members"])
            made = cls(**plain, groups=tuple(map(_group, data.get("groups", ()))))
            if not 0 <= made.rank < made.size <= ranks.MAX_RANKS:
                raise ValueError("no such rank")
        except (TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"damaged evidence: {error}") from None
        return made


_TYPES = {
    f.name: t
    for f in fields(Evidence)
    if (t := {"int": int, "float": float, "str": str, "bool": bool}.get(str(f.type)))
}


@dataclass(frozen=True)
class Absence:
    """What is known of the ranks that gave no evidence. `were_asked` says that each would have
    answered if it could, and `first` is the rank that said first that the job had failed.
    `unended` have left no report of their end, though the others have."""

    dead: Collection[int] = ()
    stopped: Collection[int] = ()
    origins: Mapping[int, str] = field(default_factory=dict)
    were_asked: bool = False
    first: int | None = None
    unended: Collection[int] = ()
    among: Collection[int] | None = None  # The ranks whose evidence was wanted, if not all.
    unjoined: Collection[int] = ()  # They have not come to this world, or are not guarded.
    is_live: bool = False  # Whether the job is running, and nothing has failed.

    def to_dict(self) -> dict[str, Any]:
        lists = {name: list(getattr(self, name)) for name in ("dead", "stopped", "unjoined")}
        return lists | {"origins": dict(self.origins), "were_asked": self.were_asked}

    @classmethod
    def from_dict(cls, data: Any) -> Absence:
        """Raises ValueError for damaged data."""
        try:
            dead, stopped, unjoined = (
                list(map(int, data[n])) for n in ("dead", "stopped", "unjoined")
            )
            origins = {int(rank): _text(origin) for rank, origin in data["origins"].items()}
            return cls(dead, stopped, origins, data["were_asked"] is True, unjoined=unjoined)
        except (TypeError, KeyError, AttributeError) as error:
            raise ValueError(f"damaged answer: {error}") from None


def read_lines(lines: Iterable[bytes]) -> list[Evidence]:
    """A rank whose line is damaged counts as silent."""
    found = []
    with without_gc():  # It would take most of the time.
        for line in lines:
            with contextlib.suppress(ValueError, RecursionError):
                found.append(Evidence.from_dict(json.loads(line[:MAX_BYTES])))
    return found


def _text(value: object) -> str:
    if type(value) is not str:
        raise TypeError("not text")
    return sys.intern(value)  # Thousands of ranks say much the same.


def _group(row: Any) -> GroupState:
    key, label, members, started, operations, traffic, is_being_freed, *_ = row
    ranks.unpack(_text(members))
    return GroupState(
        _text(key),
        _text(label),
        _text(members),
        int(started),
        tuple(
            Operation(
                int(n),
                _text(name),
                _text(sizes),
                int(peer),
                float(age),
                bool(done),
                bool(out),
                _text(more[0]) if more else "",
            )
            for n, name, sizes, peer, age, done, out, *more in operations
        ),
        None if traffic is None else tuple((int(p), int(s), int(r)) for p, s, r in traffic),
        bool(is_being_freed),
    )
