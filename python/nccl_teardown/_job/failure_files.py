"""The files from which a launcher learns the cause: torchrun's error file, by whose time it
picks the root cause, and the termination log that Kubernetes shows."""

from __future__ import annotations

import contextlib
import fcntl
import json
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from .._base import spelling, timing
from .._base.ranks import named
from .._base.stop import Cause
from .._context import Context
from .._errors import describe
from .._report import Diagnosis, log

DIAGNOSIS = "Diagnosis: "


@dataclass(frozen=True)
class Failure:
    """A job's failure, as the rank `rank` knows it. `at` is when it learned, on the wall clock.

    `own` is this rank's traceback.
    """

    rank: int | None
    cause: Cause
    at: float
    own: str = ""
    diagnosis: Diagnosis | None = None

    @property
    def is_culprit(self) -> bool:
        """Without a diagnosis, or one that blames nobody, that is the first rank to fail."""
        blamed = self.diagnosis.culprits if self.diagnosis else ()
        return self.rank in blamed if blamed else self.cause.rank == self.rank

    @property
    def arose_here(self) -> bool:
        """False for a culprit that is hung, since a peer's timeout is what fails the job."""
        return self.cause.rank == self.rank

    def account(self) -> tuple[str, str, str]:
        """The cause in one line, that line with the diagnosis, and the culprit's traceback."""
        cause, found = self.cause, self.diagnosis
        summary, shown = cause.detail, cause.traceback
        if found and found.culprits and found.culprits != [cause.rank]:
            summary, shown = f"{named(found.culprits)} failed", ""
        elif cause.rank is not None:
            summary = f"rank {cause.rank} failed: {summary}"
        return summary, f"{summary}\n" + (f"{DIAGNOSIS}{found.summary}\n" if found else ""), shown

    def as_error_file(self, now: float) -> dict[str, object]:
        summary, text, shown = self.account()
        if self.is_culprit:
            at, text = self.at, text + (self.own or shown)
        else:
            at = now + timing.VICTIM_DELAY
            text += f"{shown}This is rank {self.rank}, which ended because of that.\n"
            if self.own and self.own != shown:
                text += f"Its own last words: {self.own.splitlines()[-1]}\n"
        extra = {"py_callstack": text, "timestamp": str(int(at))}
        return {"message": {"message": summary, "extraInfo": extra}}


def _path() -> Path | None:
    return Path(name) if (name := os.environ.get("TORCHELASTIC_ERROR_FILE")) else None


def write_error_file(failure: Failure, now: float) -> None:
    """In one step, since torchrun raises over half a file."""
    if (path := _path()) is None:
        return
    partial = path.with_name(f"{path.name}.{os.urandom(4).hex()}.part")
    try:
        partial.write_text(json.dumps(failure.as_error_file(now)))
        partial.replace(path)
    except OSError as problem:
        log(logging.WARNING, failure.rank, f"cannot write the error file: {describe(problem)}")


def remove_error_file() -> None:
    if (path := _path()) is not None:
        with contextlib.suppress(OSError):
            path.unlink()


LIMIT = 4096  # Kubernetes keeps no more bytes than this.


def checked_path(name: str, value: object) -> Path | None:
    """Says now, and not when the job has failed, that the file cannot be written."""
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a path or None, not {spelling.quoted(value)}")
    path = Path(os.path.abspath(os.path.expanduser(value)))  # The program may change its directory.
    if os.path.exists(path):
        problem = "" if path.is_file() else "it is no regular file"
    else:
        problem = "" if os.path.isdir(path.parent) else "its folder does not exist"
    if not (problem or os.access(path if os.path.exists(path) else path.parent, os.W_OK)):
        problem = "permission is denied"
    if problem:
        raise ValueError(f"{name}: cannot write {spelling.quoted(str(path))}, because {problem}")
    return path


def text_of(failure: Failure) -> bytes:
    """The cause and the diagnosis, and as much of the traceback's end as fits after them."""
    _, head, shown = failure.account()
    start = head.encode(errors="backslashreplace")[:LIMIT].decode(errors="ignore").encode()
    end = ((failure.is_culprit and failure.own) or shown).encode(errors="backslashreplace")
    if (excess := len(start) + len(end) - LIMIT) > 0:
        end = end[excess:].partition(b"\n")[2]
    return start + end


class TerminationLog:
    """The Exit owns it. Any thread may call, and waits `timing.FILE_LOCK` at most.

    All ranks of a container share the file. The first to fail writes it, and a later one replaces
    that only to add the diagnosis. It is written in place, since the file itself is a mount.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self.path: Path | None = None  # It outlasts the job, as the exit's last write does.
        self._written = b""

    def new_attempt(self) -> None:
        """Takes back a failure that this process has survived, or that an earlier one left."""
        self._change(lambda others: others, create=False)
        self._written = b""

    def write(self, failure: Failure) -> None:
        def choose(others: bytes) -> bytes:
            adds = failure.diagnosis is not None and f"\n{DIAGNOSIS}".encode() not in others
            if others and not adds:
                return others
            self._written = text_of(failure)
            return self._written

        self._change(choose, create=True)

    def _change(self, choose: Callable[[bytes], bytes], *, create: bool) -> None:
        """`choose` gets what the other ranks of this attempt have written, and gives the text."""
        path = self.path
        if path is None or not (create or os.path.exists(path)):
            return
        try:
            with open(path, "a+b", buffering=0) as file:
                self._context.clock.after(timing.FILE_LOCK).poll(lambda: _try_to_lock(file))
                file.seek(0)
                old = file.read(LIMIT)
                is_stale = os.fstat(file.fileno()).st_mtime < self._context.system.started_at()
                if (new := choose(b"" if is_stale or old == self._written else old)) != old:
                    file.truncate(0)
                    file.write(new)
        except OSError as problem:
            log(logging.WARNING, None, f"cannot write the termination log: {describe(problem)}")


def _try_to_lock(file: BinaryIO) -> bool:
    with contextlib.suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False
