"""What a teardown did, as values, as text and as JSON."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import logging
import os
import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, get_args

from . import _core
from ._errors import NcclResult, TeardownError, describe, one_line

SCHEMA_VERSION = 1
_DOOM = "torch's own watchdog will end this process"
_LONGEST_SUMMARY = 4000

HookStatus = Literal["finished", "failed", "overran", "skipped"]

logger = logging.getLogger("nccl_teardown")


def _rank_of_process() -> int | None:
    dist = sys.modules.get("torch.distributed")
    with contextlib.suppress(Exception):  # There is no world, or another thread is ending it.
        return int(dist.get_rank())  # type: ignore[union-attr]
    return int(text) if (text := os.environ.get("RANK", "")[:9]).isdecimal() else None


def log(level: int, rank: int | None, text: str) -> None:
    rank = _rank_of_process() if rank is None else rank
    # The text names its source, because logging's default handler prints nothing else.
    logger.log(level, "nccl-teardown%s: %s", "" if rank is None else f" [rank {rank}]", text)


class TextEnum(str, enum.Enum):
    """enum.StrEnum, which Python 3.10 lacks."""

    def __str__(self) -> str:
        return str(self.value)


class Outcome(TextEnum):
    """What became of a communicator or a group. docs/teardown.md explains each."""

    DESTROYED = "destroyed"
    ABORTED = "aborted"
    ABANDONED = "abandoned"
    FAILED = "failed"


class Reason(TextEnum):
    """Why the outcome came about. docs/troubleshooting.md explains each."""

    REQUESTED = "requested"
    ERROR = "error"
    NCCL_ERROR = "nccl_error"
    GRACE_EXPIRED = "grace_expired"
    PEER_FAILED = "peer_failed"
    PEER_ABORTED = "peer_aborted"
    PEER_MISSING = "peer_missing"
    STORE_LOST = "store_lost"
    INTERRUPTED = "interrupted"
    DEADLINE = "deadline"
    CALL_FAILED = "call_failed"
    PROCESS_EXIT = "process_exit"


class DiagnosisKind(TextEnum):
    """The kind of cause. docs/diagnosis.md explains each."""

    EXCEPTION = "exception"
    KILLED = "killed"
    FROZEN = "frozen"
    HUNG = "hung"
    SKIPPED = "skipped_collective"
    MISMATCHED = "mismatched_collective"
    UNEVEN = "uneven_batches"
    CYCLE = "cycle"
    CUDA_GRAPH = "cuda_graph"
    KERNEL = "kernel"
    DEVICE_ERROR = "device_error"
    NETWORK_ERROR = "network_error"
    STORE_LOST = "store_lost"
    SAVE = "save"
    SIGNAL = "signal"
    LATE = "late"
    HEALTHY = "healthy"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Diagnosis:
    """Why an ending was stuck or failed. `culprits` are sorted ranks, and empty without proof."""

    Kind: ClassVar[type[DiagnosisKind]] = DiagnosisKind

    kind: DiagnosisKind
    culprits: list[int]
    summary: str

    def __str__(self) -> str:
        return self.summary

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values."""
        return {"kind": self.kind.value, "culprits": list(self.culprits), "summary": self.summary}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Diagnosis:
        """A kind from a later version reads as "unknown". Raises ValueError for damaged data."""
        try:
            kinds = {kind.value: kind for kind in DiagnosisKind}
            kind = kinds.get(_typed(data["kind"], str), DiagnosisKind.UNKNOWN)
            culprits = sorted(_typed(rank, int) for rank in _typed(data["culprits"], list))
            return cls(kind, culprits, one_line(_typed(data["summary"], str), _LONGEST_SUMMARY))
        except (KeyError, TypeError) as error:
            raise ValueError(f"not a diagnosis: {describe(error)}") from error


class Aliases:
    """The objects that stand for one result in `report[target]`. It keeps none of them alive, and
    a copy or a pickle of it is empty."""

    def __init__(self) -> None:
        self._references: list[weakref.ref[Any]] = []
        self._ids: list[int] = []  # Of those that allow no weak reference, as CuPy's do not.

    def add(self, target: object) -> None:
        try:
            self._references.append(weakref.ref(target))
        except TypeError:
            self._ids.append(id(target))

    def __contains__(self, target: object) -> bool:
        return target is not None and self.has_id(id(target))

    def has_id(self, identity: int) -> bool:
        return identity in self._ids or any(id(ref()) == identity for ref in self._references)

    def update(self, other: Aliases) -> None:
        self._references += other._references

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


@dataclass(frozen=True)
class Result:
    """What happened to one communicator or process group.

    `phases` has the seconds in each call that was made: NCCL's "finalize", "destroy" and "abort",
    or torch's "shutdown" and "abort".
    """

    name: str
    requested: str
    outcome: Outcome
    reason: Reason
    seconds: float
    detail: str = ""
    nccl_error: NcclResult | None = None
    # For a process group: its description or mesh dimension, and its ranks, as in "0-24/8, 30".
    description: str = ""
    members: str = ""
    phases: dict[str, float] = field(default_factory=dict, compare=False)
    _aliases: Aliases = field(default_factory=Aliases, compare=False, repr=False)

    @property
    def released(self) -> bool:
        """Whether it was freed."""
        return self.outcome in (Outcome.DESTROYED, Outcome.ABORTED)

    @property
    def clean(self) -> bool:
        """Whether it was freed in the way that the caller asked for."""
        return self.released and self.reason is Reason.REQUESTED

    def __str__(self) -> str:
        return f"{self.name}{_about(self)}: {self.outcome} in {self.seconds:.2f} s{_why(self)}"


@dataclass(frozen=True)
class HookResult:
    """What happened to one `before_teardown` hook or tracked future.

    `status` is "finished", "failed", "overran" or "skipped".
    """

    name: str
    status: HookStatus
    seconds: float
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.name}: {self.status}" + (f" ({self.detail})" if self.detail else "")


@dataclass
class Report:
    """What one teardown call did. `phases` splits `seconds` for process groups.

    `report[target]` is the Result of a target or of a name, and for a mesh its worst group's.
    """

    results: list[Result] = field(default_factory=list)
    hooks: list[HookResult] = field(default_factory=list)
    seconds: float = 0.0
    phases: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    rank: int | None = None
    simulated: bool = field(default_factory=_core.simulated)
    # Backends that an earlier teardown in this process has still not freed.
    earlier_leaks: int = 0
    # Whether torch's own watchdog has seen an error, over which it will still end this process.
    doomed: bool = False
    diagnosis: Diagnosis | None = None
    # After `release`: by how much the device's free memory grew, if the driver said.
    freed_bytes: int | None = None
    # For `report[target]`, of the groups that were named and that an earlier call had freed.
    _earlier: list[Result] = field(default_factory=list, repr=False, compare=False)
    # Whether the program has been told through an exception. Until then a lost save fails the exit.
    _raised: bool = field(default=False, init=False, repr=False, compare=False)

    @property
    def released(self) -> bool:
        """Whether nothing leaked."""
        return all(result.released for result in self.results)

    @property
    def clean(self) -> bool:
        """Released, with no abort that the caller did not ask for, and every hook finished."""
        finished = all(hook.status == "finished" for hook in self.hooks)
        return finished and all(result.clean for result in self.results)

    @property
    def restartable(self) -> bool:
        """Whether this process may initialize again: nothing leaked, no hook is still going, and
        torch's watchdog is not about to end it."""
        hooks_ended = all(hook.status != "overran" for hook in self.hooks)
        return self.released and not self.earlier_leaks and hooks_ended and not self.doomed

    def __getitem__(self, target: object) -> Result:
        if not (found := self._results_of(target)):
            raise KeyError(f"this report has no result for {one_line(repr(target))}")
        return worst_of(found)

    def __contains__(self, target: object) -> bool:
        return bool(self._results_of(target))

    def _results_of(self, target: object) -> list[Result]:
        results = self.results + self._earlier
        if target is None:  # What dist.group.WORLD is, once the world has gone.
            return [result for result in results if result.description == "world"]
        if isinstance(target, str):
            by_name = [result for result in results if result.name == target]
            return by_name or [result for result in results if result.description == target]
        # A mesh knows the names of its groups, also if it has only now been sliced from another.
        names = getattr(target, "_dim_group_names", None)
        if names is None:  # torch 2.7
            names = [name for *_, name in getattr(target, "_dim_group_infos", ())]
        return [result for result in results if target in result._aliases or result.name in names]

    __iter__ = None  # Or Python would iterate by asking for report[0].

    def raise_for_status(self) -> None:
        """Raises TeardownError unless the report is clean."""
        if not self.clean:
            self._raised = True
            raise TeardownError(str(self))

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values, with a `schema_version`."""
        return {
            "schema_version": SCHEMA_VERSION,
            "rank": self.rank,
            "simulated": self.simulated,
            "released": self.released,
            "clean": self.clean,
            "restartable": self.restartable,
            "earlier_leaks": self.earlier_leaks,
            "seconds": self.seconds,
            "phases": dict(self.phases),
            "notes": list(self.notes),
            "results": [_result_to_dict(result) for result in self.results],
            "hooks": [dataclasses.asdict(hook) for hook in self.hooks],
            **({"doomed": True} if self.doomed else {}),
            **({"diagnosis": self.diagnosis.to_dict()} if self.diagnosis else {}),
            **({} if self.freed_bytes is None else {"freed_bytes": self.freed_bytes}),
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Report:
        """Reads what `to_dict` wrote. Raises ValueError for anything else."""
        try:
            if _typed(data["schema_version"], int) != SCHEMA_VERSION:
                raise ValueError(f"unknown schema_version {data['schema_version']!r}")
            return cls(
                results=[_result_from_dict(result) for result in _typed(data["results"], list)],
                hooks=[_hook_from_dict(hook) for hook in _typed(data["hooks"], list)],
                seconds=_typed(data["seconds"], int, float),
                phases=_phases_from(data["phases"]),
                notes=[_typed(note, str) for note in _typed(data["notes"], list)],
                rank=_typed(data["rank"], int, type(None)),
                simulated=_typed(data["simulated"], bool),
                earlier_leaks=_typed(data["earlier_leaks"], int),
                doomed=_typed(data.get("doomed", False), bool),
                diagnosis=Diagnosis.from_dict(data["diagnosis"]) if data.get("diagnosis") else None,
                freed_bytes=_typed(data.get("freed_bytes"), int, type(None)),
            )
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"not a teardown report: {describe(error)}") from error

    def __str__(self) -> str:
        counts = Counter(result.outcome for result in self.results)
        summary = ", ".join(f"{n} {outcome}" for outcome, n in counts.items()) or "nothing to do"
        summary += f", {self.freed_bytes / 2**20:.0f} MiB back," if self.freed_bytes else ""
        label = " (simulated)" if self.simulated else ""
        hooks = [str(hook) for hook in self.hooks if hook.status != "finished"]
        lines = [*(text for _, text in _troubles(self)), *hooks, *self.notes]
        lines += [_DOOM] if self.doomed else []
        lines += [f"diagnosis: {self.diagnosis}"] if self.diagnosis else []
        return "\n  ".join([f"teardown{label}: {summary} in {self.seconds:.2f} s", *lines])


class AbortedError(TeardownError):
    """The targets of an `abort_after` block were aborted. `report` says what became of each."""

    def __init__(self, why: str, report: Report) -> None:
        super().__init__(why, report)
        self.report = report

    def __str__(self) -> str:
        names = ", ".join(f"{result.name!r}{_about(result)}" for result in self.report.results[:6])
        leaks = [text for outcome, text in _troubles(self.report) if outcome is not Outcome.ABORTED]
        doom = [_DOOM] * self.report.doomed
        found = [str(d) for d in [self.report.diagnosis] if d is not None and d.culprits]
        return "; ".join(
            [
                f"aborted {names or 'the targets'}: {self.args[0]}",
                *found,
                *leaks,
                *self.report.notes,
                *doom,
            ]
        )


def worst_of(results: Iterable[Result]) -> Result:
    worst_first = [Outcome.ABANDONED, Outcome.FAILED, Outcome.ABORTED, Outcome.DESTROYED]
    return min(results, key=lambda result: (worst_first.index(result.outcome), result.clean))


def lost_saves(hooks: list[HookResult]) -> list[HookResult]:
    return [hook for hook in hooks if hook.status in ("failed", "overran")]


def log_escalations(report: Report) -> None:
    for outcome, text in _troubles(report):
        log(logging.WARNING if outcome is Outcome.ABORTED else logging.ERROR, report.rank, text)
    for note in report.notes:
        log(logging.WARNING, report.rank, note)


def _about(result: Result) -> str:
    members = result.members if len(result.members) <= 40 else f"{result.members[:37]}..."
    parts = [one_line(result.description[:80]), members and f"ranks {one_line(members)}"]
    return f" [{': '.join(filter(None, parts))}]" if any(parts) else ""


def _why(result: Result) -> str:
    if result.clean and not result.detail:
        return ""
    return f" ({result.reason}: {result.detail})" if result.detail else f" ({result.reason})"


def _troubles(report: Report) -> list[tuple[Outcome, str]]:
    """One line for all the results that share a cause."""
    alike: dict[tuple[Outcome, str], list[str]] = defaultdict(list)
    for result in report.results:
        if not result.clean:
            alike[result.outcome, _why(result)].append(f"{result.name!r}{_about(result)}")
    lines = []
    for (outcome, why), names in alike.items():
        more = f" and {len(names) - 6} more" if len(names) > 6 else ""
        lines.append((outcome, f"{outcome} {', '.join(names[:6])}{more}{why}"))
    return lines


def _result_to_dict(result: Result) -> dict[str, Any]:
    code = None if result.nccl_error is None else int(result.nccl_error)
    plain = {"outcome": result.outcome.value, "reason": result.reason.value, "nccl_error": code}
    fields = vars(result) | plain | {"phases": dict(result.phases)}
    del fields["_aliases"]
    optional = ("description", "members", "phases")
    return {name: value for name, value in fields.items() if value or name not in optional}


def _typed(value: Any, *types: type) -> Any:
    if not isinstance(value, types) or (isinstance(value, bool) and bool not in types):
        raise TypeError(f"expected {types[0].__name__}, not {value!r}")
    return value


def _phases_from(data: object) -> dict[str, float]:
    phases = _typed(data, dict)
    return {_typed(name, str): _typed(seconds, int, float) for name, seconds in phases.items()}


def _result_from_dict(data: dict[str, Any]) -> Result:
    code = _typed(data["nccl_error"], int, type(None))
    return Result(
        _typed(data["name"], str),
        _typed(data["requested"], str),
        Outcome(data["outcome"]),
        Reason(data["reason"]),
        _typed(data["seconds"], int, float),
        _typed(data["detail"], str),
        None if code is None else NcclResult(code),
        _typed(data.get("description", ""), str),
        _typed(data.get("members", ""), str),
        _phases_from(data.get("phases", {})),
    )


def _hook_from_dict(data: dict[str, Any]) -> HookResult:
    if data["status"] not in get_args(HookStatus):
        raise ValueError(f"unknown hook status {data['status']!r}")
    name, detail = _typed(data["name"], str), _typed(data["detail"], str)
    return HookResult(name, data["status"], _typed(data["seconds"], int, float), detail)
