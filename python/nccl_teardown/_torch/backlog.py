"""For how long the work of torch's groups has been unfinished, from its flight recorders.

A *reading* is one dump of one recorder. It takes milliseconds, and can block behind CUDA, so it
runs on a thread of its own and is shared. Just before the dump we note each group's *mark*:
counters that move whenever work is enqueued on it. A reading that found a group idle holds while
its mark stays.

The answer is None where the records cannot show that a group is idle: the recorder is off or does
not cover the group, its entry has been overwritten, or a live CUDA graph may have captured it.
"""

from __future__ import annotations

import ctypes
import json
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from .. import _core
from .._base import graphs, timing
from .._base.background_call import BackgroundCall
from .._base.clock import Clock
from . import calls, devices, flight_recorder, registries
from .captures import Captures
from .flight_recorder import Entry, Records
from .libraries import gpu_library, path_of
from .registries import Backend, Group
from .target import Kind, Target
from .watchdogs import is_reconfigurable

_JUST_BEGUN = 1e-9
_READING_LASTS = 1.0  # An abort behind our back moves no counter.
_DEFAULT_CAPACITY = 2000
_LAST_TORCH_WITH_KNOWN_COUNTERS = (2, 15)


@dataclass(frozen=True)
class Backlog:
    """`on_record` is the age of the oldest unfinished work that is known. `words` has the counters
    on which that rests, by address, and is None if there is more to it than those."""

    on_record: float = 0.0
    is_recorded: bool = True  # Whether the recorders have all that torch itself has enqueued.
    was_aborted: bool = False
    words: dict[int, int] | None = field(default_factory=dict)
    may_be_replayed: bool = False  # By a CUDA graph, which no recorder sees.

    @property
    def busy_for(self) -> float | None:
        return self.on_record or (0.0 if self.is_recorded and not self.may_be_replayed else None)

    def __or__(self, other: Backlog) -> Backlog:
        words = None if self.words is None or other.words is None else self.words | other.words
        return Backlog(
            max(self.on_record, other.on_record),
            self.is_recorded and other.is_recorded,
            self.was_aborted or other.was_aborted,
            words,
            self.may_be_replayed or other.may_be_replayed,
        )

    def while_idle(self, answer: object, seconds: float) -> Callable[[], Any] | None:
        """A function that gives `answer` until work may have been enqueued, and then None."""
        if self.words is None:
            return None
        return _core.while_unchanged(answer, seconds, self.words, registries.registry("pg_map"))


def _word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def _capacity() -> int:
    """How many entries a recorder keeps."""
    for name in ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"):
        if os.environ.get(name, "").strip().isdecimal():
            return int(os.environ[name])
    return _DEFAULT_CAPACITY if registries.records_by_default() else 0


def _backend_of(group: Group, kind: Kind) -> Backend | None:
    return next((b for b in registries.backends_of(group) if Kind.of(b) is kind), None)


def _native(backend: Backend) -> _core.TorchBackend | None:
    return _core.TorchBackend.of(gpu_library(), backend)


def note_finished_work(groups: Iterable[Group]) -> None:
    """Does now what ProcessGroupNCCL2's watchdog does once a second, so that no record lags.
    Can block for ever."""
    for group in groups:
        backend = _backend_of(group, Kind.NCCL2)
        if backend is not None and not is_reconfigurable(backend) and (native := _native(backend)):
            native.note_finished_work()


@dataclass
class _Finding:
    """What a reading says of one group. With no `mark`, it holds only for the call that made it."""

    mark: object = None
    words: dict[int, int] | None = None
    oldest: int | None = None  # When its oldest unfinished operation was enqueued, in ns.
    is_recorded: bool = True
    was_aborted: bool = False

    def as_backlog(self) -> Backlog:
        age = 0.0 if self.oldest is None else max((time.time_ns() - self.oldest) / 1e9, _JUST_BEGUN)
        return Backlog(age, self.is_recorded, self.was_aborted, self.words)


@dataclass
class _Reading:
    began: float
    ended: float
    asked: weakref.WeakSet[Group]  # The records of the others may show work that has finished.
    findings: weakref.WeakKeyDictionary[Group, _Finding]


class _Recorder:
    """The recorder of one kind of backend. Any thread may call `backlog_of`."""

    def __init__(self, kind: Kind, records: Records) -> None:
        self._kind = kind
        self._records = records
        self._latest: _Reading | None = None
        self._call: BackgroundCall[_Reading] | None = None
        self._call_began = 0.0
        self._counters = weakref.WeakKeyDictionary[Group, list[int]]()
        # By torch's number of a group: its name, and how many operations all groups had had when
        # its own were last known to be in the recorder.
        self._names: dict[str, str] = {}
        self._seen_at: dict[str, int] = {}
        self._overwritten: dict[str, object] = {}  # Those that were not, with their status then.

    def forget(self, group: Group) -> None:
        self._latest = None
        self._counters.pop(group, None)

    def backlog_of(self, groups: list[Group]) -> Backlog:
        """Takes DRAIN_LOOK at most. Raises RuntimeError after a device error."""
        asked_at = time.monotonic()
        limit = Clock().after(timing.DRAIN_LOOK)
        while not self._answers(reading := self._latest, groups, asked_at):
            if self._call is None or self._call.ended.is_set:
                self._call_began = time.monotonic()
                self._call = BackgroundCall(Clock(), "read-records", lambda: self._read(groups))
            call = self._call
            waited = time.monotonic() - self._call_began
            if not limit.within(timing.DRAIN_LOOK - waited).wait(call.ended):
                return self._without_reading(groups)
            if call.error is not None:
                raise RuntimeError(str(call.error)) from None
        assert reading is not None
        total = Backlog()
        for group in groups:
            total |= reading.findings[group].as_backlog()
        return total

    def _without_reading(self, groups: list[Group]) -> Backlog:
        """Whatever holds the reading up, we cannot say that they are idle."""
        total = Backlog(time.monotonic() - self._call_began, words=None)
        for group in groups if self._latest is not None else ():
            total |= self._latest.findings.get(group, _Finding()).as_backlog()  # type: ignore[union-attr]
        return total

    def _answers(self, reading: _Reading | None, groups: list[Group], asked_at: float) -> bool:
        if reading is None or not all(group in reading.findings for group in groups):
            return False
        others = (reading.findings[group] for group in groups if group not in reading.asked)
        if any(finding.oldest is not None for finding in others):
            return False
        if reading.began >= asked_at:
            return True
        age = asked_at - reading.ended
        return all(self._still_holds(reading, group, age) for group in groups)

    def _still_holds(self, reading: _Reading, group: Group, age: float) -> bool:
        finding = reading.findings[group]
        if finding.oldest is not None:
            # So a loop that polls leaves the recorder alone for half of the time.
            return age <= reading.ended - reading.began
        if age > _READING_LASTS or finding.mark is None:
            return False
        return finding.mark == self._mark_of(group).mark

    def _mark_of(self, group: Group) -> _Finding:
        addresses = self._counters.get(group)
        if not addresses:
            addresses = self._counters[group] = self._find_counters(group)
        if addresses:
            words = {address: _word(address) for address in addresses}
            return _Finding(mark=words, words=words)
        if self._kind is Kind.GLOO and not registries.records_gloo_sends():
            backend = _backend_of(group, self._kind)
            return _Finding(mark=backend and backend._get_sequence_number_for_group())
        return _Finding()

    def _find_counters(self, group: Group) -> list[int]:
        if (backend := _backend_of(group, self._kind)) is None:
            return []
        if self._kind is not Kind.NCCL:
            counter = _core.entry_counter(path_of("libtorch_cpu.so"), backend.name())
            return [counter] if counter else []
        version = sys.modules["torch"].torch_version.TorchVersion(sys.modules["torch"].__version__)
        is_known = version < (*_LAST_TORCH_WITH_KNOWN_COUNTERS, 99)
        return native.counters() if is_known and (native := _native(backend)) else []

    # These run on a reading's thread, and can block for ever.

    def _read(self, asked: list[Group]) -> _Reading:
        began = time.monotonic()
        listed = dict.fromkeys([*asked, *registries.groups()])
        backends = {g: b for g in listed if (b := _backend_of(g, self._kind)) is not None}
        if self._kind.is_nccl:
            devices.bind_for_reading(devices.first_in_use())
        if self._kind is Kind.NCCL2:
            note_finished_work(asked)

        findings = weakref.WeakKeyDictionary({group: self._mark_of(group) for group in listed})
        if self._kind is Kind.GLOO:
            self._read_gloo(backends, findings)
        elif backends:
            self._read_nccl(backends, findings)
        self._latest = _Reading(began, time.monotonic(), weakref.WeakSet(asked), findings)
        return self._latest

    def _note_oldest(self, entries: Iterable[Entry], finding: _Finding) -> None:
        finding.oldest = min((entry["time_created_ns"] for entry in entries), default=None)

    def _read_gloo(self, backends: dict[Group, Backend], findings: Any) -> None:
        pending = flight_recorder.active_gloo()[0]
        targets = [Target.of(group, "auto") for group in backends]
        unrecorded = flight_recorder.unrecorded_gloo_sends(targets)
        for target in targets:
            finding = findings[target.group]
            self._note_oldest((e for e in pending if e["process_group"][0] == target.name), finding)
            has_entries = target.is_registered and _capacity() and registries.records_by_default()
            finding.is_recorded = bool(has_entries) and target.key not in unrecorded

    def _dump(self, backend: Backend, *, only_active: bool) -> dict[str, Any]:
        if self._kind is Kind.NCCL:
            return dict(json.loads(flight_recorder.classic_dump(only_active)))
        text = _core.named_records(path_of("libtorch_cpu.so"), backend.name(), only_active)
        return dict(json.loads(text or "{}"))

    def _read_nccl(self, backends: dict[Group, Backend], findings: Any) -> None:
        any_backend = next(iter(backends.values()))
        dump = self._dump(any_backend, only_active=True)
        statuses = dump.get("pg_status", {})
        entries = dump.get("entries", [])
        total = self._operations(statuses, findings)
        suspects = self._perhaps_overwritten(statuses, entries, total)
        if suspects or (self._kind is Kind.NCCL and any(entry["is_p2p"] for entry in entries)):
            entries = self._dump(any_backend, only_active=False).get("entries", [])
            entries = flight_recorder.without_batches(entries)
        on_record = {str(entry["pg_id"]): entry["process_group"][0] for entry in entries}
        self._names |= on_record
        for number in suspects:
            if number in on_record:
                self._seen_at[number] = total
            else:
                self._overwritten[number] = statuses[number]
        lost = {n for n, status in self._overwritten.items() if statuses.get(n) == status}
        pending = [e for e in entries if e["state"] != "completed"]

        for group, backend in backends.items():
            finding = findings[group]
            if self._kind is Kind.NCCL:
                self._judge_classic(backend, finding, pending, statuses, lost)
            else:
                self._judge_newer(group, finding, pending, lost)
            earlier = None if self._latest is None else self._latest.findings.get(group)
            if not finding.is_recorded and lost and finding.oldest is None and earlier is not None:
                finding.oldest = earlier.oldest  # From before its entry was overwritten.

    def _operations(self, statuses: dict[str, Any], findings: Any) -> int:
        """About how many entries the recorder has had."""
        words = {a: n for finding in findings.values() for a, n in (finding.words or {}).items()}
        enqueued = (int(status["last_enqueued_collective"]) for status in statuses.values())
        return sum(words.values()) or sum(enqueued)

    def _perhaps_overwritten(
        self, statuses: dict[str, Any], active: list[Entry], total: int
    ) -> list[str]:
        """The numbers of the groups that have not finished their last operation, have no entry for
        it, and have since been passed by many others. Mostly their status only lags."""
        has_entry = {str(entry["pg_id"]) for entry in active}
        suspects = []
        for number, status in statuses.items():
            if status["last_enqueued_collective"] == status["last_completed_collective"]:
                self._seen_at[number] = total
            elif number not in has_entry and self._overwritten.get(number) != status:
                passed_by = total - self._seen_at.get(number, 0)
                if passed_by >= (_capacity() or _DEFAULT_CAPACITY) / 2:
                    suspects.append(number)
        return suspects

    def _judge_classic(
        self,
        backend: Backend,
        finding: _Finding,
        pending: list[Entry],
        statuses: dict[str, Any],
        lost: set[str],
    ) -> None:
        number = str(backend.uid)
        self._note_oldest((entry for entry in pending if str(entry["pg_id"]) == number), finding)
        finding.is_recorded = bool(_capacity() or statuses) and number not in lost
        native = _native(backend)
        finding.was_aborted = native is not None and native.was_aborted()
        # It counts an operation some time before it records it, and then the mark proves nothing.
        counts = list((finding.words or {}).values())
        enqueued = int(statuses.get(number, {}).get("last_enqueued_collective", 0))
        if any(counts) and not (enqueued and enqueued in counts):
            finding.mark = None
            finding.words = None

    def _judge_newer(
        self, group: Group, finding: _Finding, pending: list[Entry], lost: set[str]
    ) -> None:
        name = registries.name_of(group)
        own = (entry for entry in pending if entry["process_group"][0] == name)
        self._note_oldest(filter(self._records.is_current, own), finding)
        is_lost = any(self._names.get(number, name) == name for number in lost)
        finding.is_recorded = bool(_capacity()) and registries.has_recorder(group) and not is_lost


class Backlogs:
    """The seam owns it, and it keeps no group alive. Any thread may call."""

    def __init__(self, records: Records, captures: Captures) -> None:
        self._records = records
        self._captures = captures
        kinds = (Kind.NCCL, Kind.NCCL2, Kind.GLOO)
        self._recorders = {kind: _Recorder(kind, records) for kind in kinds}
        # Whether a graph may have captured the group, and the graphs for which that was found.
        self._captured = weakref.WeakKeyDictionary[Group, tuple[bool, object]]()

    def forget(self, group: Group) -> None:
        """Call before it loses a backend."""
        for recorder in self._recorders.values():
            recorder.forget(group)

    def of(self, groups: list[Group]) -> Backlog:
        """Takes DRAIN_LOOK at most for each kind of backend. Raises RuntimeError after a device
        error."""
        by_kind: dict[Kind, list[Group]] = {}
        for group in groups:
            for kind in list(map(Kind.of, registries.backends_of(group))) or [Kind.OTHER]:
                by_kind.setdefault(kind, []).append(group)
        total = self._of_calls(groups)
        for kind, members in by_kind.items():
            if kind.is_nccl:
                total |= self._of_graphs(members)
            if kind in self._recorders:
                total |= self._recorders[kind].backlog_of(members)
            elif kind is Kind.OTHER:
                total |= Backlog(is_recorded=False, words=None)
        return total

    def _of_calls(self, groups: list[Group]) -> Backlog:
        """A thread that waits inside torch, as while it connects, may have enqueued nothing yet."""
        total = Backlog()
        for call in calls.in_progress():
            if call.group in groups:
                total |= Backlog(max(call.seen_for(), _JUST_BEGUN), words=None)
        return total

    def _of_graphs(self, groups: list[Group]) -> Backlog:
        """torch records neither a graph's capture nor its replays."""
        words = {address: _word(address) for address in graphs.reference_counts()}
        live = graphs.live(timing.BACKSTOP)
        if live == []:
            return Backlog(words=words)
        if self._captures.holders(groups):
            return Backlog(words=None, may_be_replayed=True)
        if live is not None and not self._captures.any_unseen(timing.BACKSTOP):
            return Backlog(words=None)
        known = None if live is None else {id(graph) for graph in live if graphs.is_captured(graph)}
        is_captured = any(self._may_be_captured(group, known) for group in groups)
        return Backlog(words=None, may_be_replayed=is_captured)

    def _may_be_captured(self, group: Group, captured: object) -> bool:
        """A capture counts in the group's sequence number, and leaves no entry."""
        earlier = self._captured.get(group)
        if earlier is None or earlier[1] != captured:
            call = BackgroundCall(Clock(), "read-records", lambda: self._has_no_gap(group))
            if not Clock().after(timing.DRAIN_LOOK).wait(call.ended):
                return True
            earlier = self._captured[group] = (not call.value, captured)
        return earlier[0]

    def _has_no_gap(self, group: Group) -> bool:
        devices.bind_for_reading(devices.first_in_use())
        target = Target.of(group, "auto")
        started = flight_recorder.collectives_started(target)
        entries = self._records.history(nccl=True)[0]
        own = [entry for entry in entries if entry["process_group"][0] == target.name]
        return not any(entry["is_p2p"] for entry in own) and len(own) == started
