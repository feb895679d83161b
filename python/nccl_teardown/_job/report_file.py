"""A rank's report file, and its place in a folder that other jobs may share.

A rank takes `rank-N.json`, unless a process that may be running has it. A file that it finds there
goes to `attempts/K` if that is an earlier run of the only job. Every other file goes to
`jobs/NAME`. A place is taken by creating a file that must not exist, so none is lost.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import logging
import os
import re
import shutil
import socket
import threading
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from .._base import identity, launchers, timing
from .._errors import describe, traceback_of, underlying
from .._report import HookResult, Report, log
from .._world.world import World

ATTEMPTS, JOBS = "attempts", "jobs"
_CUT_OFF = "it was in flight when this file was last written"
_ATTEMPT_VARIABLES = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")
_UNFINISHED = {"released": False, "clean": False, "restartable": False, "ended": False}


def _now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="milliseconds")


def _name(rank: int) -> str:
    return f"rank-{rank}.json"


def _read(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, RecursionError):
        if isinstance(data := json.loads(path.read_bytes()), dict):
            return data
    return {}


def _is_same_process(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    return bool(one) and all(one.get(key) == other.get(key) for key in ("host", "pid", "started"))


def _make_folder(folder: Path) -> None:
    """With its parent's permissions, since the jobs may be several users'."""
    if not folder.is_dir():
        _make_folder(folder.parent)
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            with contextlib.suppress(OSError):  # Not every file system has them.
                shutil.copymode(folder.parent, folder)


def _create(path: Path, content: bytes) -> bool:
    """False if it exists."""
    if os.path.lexists(path):
        return False
    _make_folder(path.parent)
    try:
        with open(path, "xb") as file:
            file.write(content)
    except FileExistsError:
        return False
    return True


class ReportFile:
    """Its Recorder owns it. Any thread may call, and each call is one write of the whole file."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._rank = folder, -1
        self._about: dict[str, Any] = {
            "job": launchers.job_label(),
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
        self._lock, self._has_warned = threading.RLock(), False

    def to_dict(self) -> dict[str, Any]:
        return {"folder": str(self._folder), "rank": self._rank, "about": self._about}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> ReportFile:
        """The same file, for a deputy."""
        file = cls(Path(data["folder"]))
        file._rank, file._about = data["rank"], data["about"]
        return file

    def mark_start(self) -> None:
        """Before there is a world, if the launcher has said which rank this is."""
        rank, self._about["world_size"] = launchers.rank_and_size()
        self._write(rank)

    def update(self, world: World | None, saving: Sequence[str] = ()) -> None:
        """For a new world or new evidence, which a rank that is killed later leaves behind. So it
        does the names of the saves that are `saving`, which the kill would cut off."""
        if self._final:
            return
        self._saving = [HookResult(name, "overran", 0.0, _CUT_OFF) for name in saving]
        if world is not None:
            self._world, self._about["world_size"] = world, world.size
        self._write(None if world is None else world.rank)

    def finish(self, report: Report, error: BaseException | None) -> None:
        shown = None if error is None else underlying(error)
        self._final = report.to_dict() | {
            "ended": True,
            "error": None if error is None else describe(error),
            "traceback": None if shown is None else traceback_of(shown),
        }
        self._write(report.rank)

    def note_exit_code(self, code: int) -> None:
        if self._final:
            self._final["exit_code"] = code if code >= 0 else 128 - code
            self._write(None)

    # Its place.

    def _homes(self, about: Mapping[str, Any], rank: int) -> Iterator[Path]:
        job = re.sub(r"[^\w-]", "_", str(about.get("job") or "unnamed")[:100], flags=re.ASCII)
        return (self._folder / JOBS / f"{job}.{n}" / _name(rank) for n in itertools.count(1))

    def _own_path(self) -> Path | None:
        if _is_same_process(_read(top := self._folder / _name(self._rank)), self._about):
            return top
        homes = itertools.takewhile(Path.exists, self._homes(self._about, self._rank))
        return next((path for path in homes if _is_same_process(_read(path), self._about)), None)

    def _is_over(self, old: Mapping[str, Any]) -> bool:
        """Whether its process has written its last. A launcher's script has RANK too."""
        about, process = self._about, str(old.get("process")).encode(errors="replace")
        is_earlier = old.get("job") == about["job"] and old.get("attempt") != about["attempt"]
        is_gone = identity.is_running(process) is False or self._is_parents_mark(old)
        return old.get("ended") is not False or is_earlier or is_gone

    def _is_parents_mark(self, old: Mapping[str, Any]) -> bool:
        is_parents = (old.get("host"), old.get("pid")) == (self._about["host"], os.getppid())
        return is_parents and old.get("ended") is False and not old.get("worlds")

    def _move_away(self, rank: int) -> None:
        """It is renamed before it is read, since another job may be doing the same."""
        top = self._folder / _name(rank)
        taken = top.rename(top.with_suffix(f".{os.urandom(8).hex()}.part"))
        try:
            self._file_away(taken, rank)
        except OSError:
            taken.rename(top)
            raise
        taken.unlink()

    def _file_away(self, taken: Path, rank: int) -> None:
        old, content = _read(taken), taken.read_bytes()
        places = self._homes(old, rank)
        is_only_job = old.get("job") in (None, self._about["job"])
        if is_only_job and self._is_over(old) and not (self._folder / JOBS).exists():
            places = (self._folder / ATTEMPTS / str(n) / _name(rank) for n in itertools.count(1))
        if content and not self._is_parents_mark(old):
            next(p for p in places if _create(p, content) or _is_same_process(_read(p), old))

    def _make_room(self, rank: int) -> None:
        """Also moves the ranks that only a larger job had."""
        size, job = self._about["world_size"], self._about["job"]
        for other in itertools.count(rank, size) if size else [rank]:
            if not (path := self._folder / _name(other)).is_file():
                return
            # An empty one is being written.
            if not (path.stat().st_size and self._is_over(old := _read(path))):
                return
            if other == rank or old.get("job") not in (None, job):
                self._move_away(other)

    def _take_place(self) -> None:
        content, top = self._content(), self._folder / _name(self._rank)
        places = itertools.chain([top], self._homes(self._about, self._rank))
        next(place for place in places if _create(place, content))

    def _write(self, rank: int | None) -> None:
        """One at a time, or an earlier state could replace the last. With no rank, only a file that
        is still this process's: by now it may be that of a rank which this one has started."""
        if not self._lock.acquire(timeout=timing.REPORT_WRITE):
            return
        try:
            path = self._own_path()
            if rank is not None and rank != self._rank:
                if path is not None:  # RANK was not this process's rank.
                    path.unlink()
                self._rank = rank
                with contextlib.suppress(OSError):  # It is another user's, or has just been moved.
                    self._make_room(rank)
                self._take_place()
            elif path is not None:
                partial = path.with_suffix(f".{os.urandom(8).hex()}.part")
                partial.write_bytes(self._content())
                partial.replace(path)
            elif rank is not None:
                self._take_place()
        except OSError as problem:
            if not self._has_warned:
                log(logging.ERROR, rank, f"cannot write the report: {problem}")
            self._has_warned = True
        finally:
            self._lock.release()

    def _content(self) -> bytes:
        data = self._final or Report(hooks=self._saving, rank=self._rank).to_dict() | _UNFINISHED
        peers, worlds = self._world and self._world.peers, self._about["worlds"]
        if peers and (epoch := peers.member.epoch) and epoch not in worlds:
            self._about["worlds"] = [*worlds[:1], epoch]
        data = (
            {"error": None, "traceback": None, "exit_code": None} | data | self._about | self.more
        )
        data |= {"rank": self._rank, "time": _now()}
        if (world := self._world) is not None:
            if (diagnosis := world.inquiries.diagnosis()) is not None:
                data |= {"diagnosis": diagnosis.to_dict(), "shared": world.inquiries.is_shared()}
                data["hosts"] = world.inquiries.hosts()
            if (evidence := world.evidence.latest) is not None:
                data["evidence"] = json.loads(evidence.encode())
        lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in data.items())
        return ("{\n" + ",\n".join(lines) + "\n}\n").encode()
