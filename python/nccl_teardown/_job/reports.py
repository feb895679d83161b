"""A job's report, from its hooks and its worlds, and the file in which the runner keeps it."""

from __future__ import annotations

import contextlib
import itertools
import json
import logging
import os
import socket
import threading
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from .._base import identity, launchers, timing
from .._errors import describe, traceback_of, underlying
from .._report import DiagnosisKind, HookResult, Outcome, Reason, Report, Result, log
from .._world.world import World
from .process import Process


class JobReport:
    """Its Job owns it. Any thread may call. Only `complete` waits, for the diagnosis.

    The report has every hook, the groups of the job's last world, and whatever its earlier worlds
    leaked. It does not matter who tore a group down, the job or the program.
    """

    def __init__(self, process: Process) -> None:
        self.report = Report()
        self._process = process
        if not process.jobs:
            process.saves.results = {}
        self._earlier_hooks = process.saves.results.copy()
        self.world: World | None = None
        self._past_leaks: list[Result] = []
        self._past_notes: list[str] = []
        self._communicators: list[Result] = []
        self._leaks_before = process.context.leaks.count()
        world = process.world()
        self._before = Report() if world is None else world.teardowns.report()

    def note_world(self, world: World) -> bool:
        """Returns whether it is a new one."""
        if world is self.world:
            return False
        past = self._of_world()
        self._past_leaks += [result for result in past.results if not result.released]
        self._past_notes = list(dict.fromkeys(self._past_notes + past.notes))
        self._leaks_before = self._process.context.leaks.count()
        self.world, self.report.rank = world, world.rank
        return True

    def note_communicators(self, results: list[Result]) -> None:
        self._communicators += results

    def hooks(self) -> list[HookResult]:
        """A hook that was skipped, and has since run or been removed, is not listed as skipped."""
        saves = self._process.saves
        waiting = set(map(id, saves.not_run()))
        return [
            hook
            for key, hook in saves.results.copy().items()
            if (key in waiting if hook.status == "skipped" else key not in self._earlier_hooks)
        ]

    def _of_world(self) -> Report:
        """Without the subgroups that were torn down before the job began."""
        report = Report() if self.world is None else self.world.teardowns.report()
        old = set(map(id, self._before.results))
        results = [result for result in report.results if id(result) not in old]
        return Report(results, [], report.seconds, report.phases, report.notes)

    def complete(self, *, process_exits: bool = False) -> None:
        process, report, last = self._process, self.report, self._of_world()
        results = last.results
        if process_exits:
            targets = [] if self.world is None else self.world.local.targets()
            freed = {result.name for result in results if result.released}
            live = {
                t.name: (None, t.description, t.members) for t in targets if t.name not in freed
            }
            state = (Outcome.ABANDONED, Reason.PROCESS_EXIT, 0.0, "freed by the end of the process")
            results = [result for result in results if result.name not in live]
            results += [Result(name, "auto", *state, *live[name]) for name in sorted(live)]
        report.results = self._past_leaks + results + self._communicators
        report.hooks = self.hooks()
        report.notes = list(dict.fromkeys(self._past_notes + last.notes))
        report.seconds, report.phases = last.seconds, last.phases
        report.earlier_leaks = min(self._leaks_before, process.context.leaks.count())
        if self.world is not None:
            # An exception that the program went on to catch has explained nothing.
            was_caught = not (self.world.stop.has_failed or self.world.usable.proven_failure)
            found = None if report.clean else self.world.teardowns.report().diagnosis
            found = (
                None if found and found.kind is DiagnosisKind.EXCEPTION and was_caught else found
            )
            report.diagnosis = self.world.inquiries.diagnosis(timing.FOREVER) or found
        report.doomed = process.context.leaks.doomed
        process.saves.note_report(report)


ATTEMPTS = "attempts"
_CUT_OFF = "it was in flight when this file was last written"
_JOB_VARIABLES = ("SLURM_JOB_ID", "TORCHELASTIC_RUN_ID")
_ATTEMPT_VARIABLES = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")
_UNFINISHED = {"released": False, "clean": False, "restartable": False, "ended": False}


def _now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="milliseconds")


class ReportFile:
    """The runner owns it. Any thread may call, and each call is one write of the whole file."""

    def __init__(self, folder: Path | None) -> None:
        self._folder, self._rank = folder, -1
        job = next((v for n in _JOB_VARIABLES if (v := os.environ.get(n, "none")) != "none"), None)
        self._about: dict[str, Any] = {
            "job": job and job[:200],
            "attempt": sum(launchers.number(name) or 0 for name in _ATTEMPT_VARIABLES),
            "started": _now(),
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "process": identity.this_process(),
            "world_size": None,
            "worlds": [],  # The random names of its first and its last, which tell runs apart.
        }
        self.more: dict[str, Any] = {}  # Further keys for each write.
        self._world: World | None = None
        self._final: dict[str, Any] = {}
        self._saving: list[HookResult] = []
        self._lock = threading.RLock()

    def to_dict(self) -> dict[str, Any]:
        return {
            "folder": self._folder and str(self._folder),
            "rank": self._rank,
            "about": self._about,
        }

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> ReportFile:
        """The same file, for a deputy."""
        file = cls(data["folder"] and Path(data["folder"]))
        file._rank, file._about = data["rank"], data["about"]
        return file

    def mark_start(self) -> None:
        """Before the script is imported, if the launcher has said which rank this is."""
        rank, size = launchers.rank_and_size()
        if rank is not None:
            self._about["world_size"] = size
            self._claim(rank)
            self._write(rank)

    def update(self, world: World | None, saving: Sequence[str] = ()) -> None:
        """For a new world or new evidence, which a rank that is killed later leaves behind. So it
        does the names of the saves that are `saving`, which the kill would cut off."""
        if self._final:
            return
        self._saving = [HookResult(name, "overran", 0.0, _CUT_OFF) for name in saving]
        if world is not None:
            self._world, self._about["world_size"] = world, world.size
            self._claim(world.rank)
        if world is not None or self._is_ours(self._rank):
            self._write(self._rank)

    def finish(self, report: Report, error: BaseException | None) -> None:
        shown = None if error is None else underlying(error)
        self._final = report.to_dict() | {
            "ended": True,
            "error": None if error is None else describe(error),
            "traceback": None if shown is None else traceback_of(shown),
        }
        if report.rank is not None:
            self._claim(report.rank)
        # With no world, the file may by now be that of a rank which this process has started.
        if report.rank is not None or self._is_ours(self._rank):
            self._write(self._rank)

    def note_exit_code(self, code: int) -> None:
        if self._final and self._is_ours(self._rank):
            self._final["exit_code"] = code if code >= 0 else 128 - code
            self._write(self._rank)

    def _path(self, rank: int) -> Path:
        return (self._folder or Path()) / f"rank-{rank}.json"

    def _read(self, rank: int) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError, RecursionError):
            if self._folder and isinstance(old := json.loads(self._path(rank).read_bytes()), dict):
                return old
        return {}

    def _is_ours(self, rank: int) -> bool:
        old = self._read(rank)
        return all(old.get(key) == self._about[key] for key in ("host", "pid", "started"))

    def _claim(self, rank: int) -> None:
        """Moves an earlier run's report out of the way."""
        previous, self._rank = self._rank, rank
        if self._folder is None or rank == previous:
            return
        with contextlib.suppress(OSError):  # The write that follows says what is wrong.
            if self._is_ours(previous):  # RANK was not this process's rank.
                self._path(previous).unlink()
            old = self._read(rank)
            is_parents = (old.get("host"), old.get("pid")) == (self._about["host"], os.getppid())
            if self._path(rank).exists() and not is_parents:
                folders = (self._folder / ATTEMPTS / str(number) for number in itertools.count(1))
                place = next(f for f in folders if not (f / self._path(rank).name).exists())
                place.mkdir(parents=True, exist_ok=True)
                self._path(rank).rename(place / self._path(rank).name)

    def _write(self, rank: int) -> None:
        """One at a time, or an earlier state could replace the last."""
        if self._folder is not None and self._lock.acquire(timeout=timing.REPORT_WRITE):
            try:
                self._write_now(rank)
            finally:
                self._lock.release()

    def _write_now(self, rank: int) -> None:
        data = self._final or Report(hooks=self._saving, rank=rank).to_dict() | _UNFINISHED
        peers, worlds = self._world and self._world.peers, self._about["worlds"]
        if peers and (epoch := peers.member.epoch) and epoch not in worlds:
            self._about["worlds"] = [*worlds[:1], epoch]
        data = (
            {"error": None, "traceback": None, "exit_code": None} | data | self._about | self.more
        )
        data |= {"rank": rank, "time": _now()}
        if (world := self._world) is not None:
            if (diagnosis := world.inquiries.diagnosis()) is not None:
                data |= {"diagnosis": diagnosis.to_dict(), "shared": world.inquiries.is_shared()}
                data["hosts"] = world.inquiries.hosts()
            if (evidence := world.evidence.latest) is not None:
                data["evidence"] = json.loads(evidence.encode())
        partial = self._path(rank).with_suffix(f".{os.getpid()}.part")
        try:
            lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in data.items())
            partial.write_text("{\n" + ",\n".join(lines) + "\n}\n")
            partial.replace(self._path(rank))
        except OSError as problem:
            log(logging.ERROR, rank, f"cannot write the report: {problem}")
