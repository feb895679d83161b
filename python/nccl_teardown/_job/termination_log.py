"""The file whose text Kubernetes shows as the reason why a container ended."""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from .._base import spelling, timing
from .._errors import describe
from .._report import log
from .._world.context import Context
from .error_file import DIAGNOSIS, Failure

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
    """The Aftermath owns it. Any thread may call, and waits `timing.FILE_LOCK` at most.

    All ranks of a container share the file. The first to fail writes it, and a later one replaces
    that only to add the diagnosis. It is written in place, since the file itself is a mount.
    """

    def __init__(self, context: Context, path: Callable[[], Path | None]) -> None:
        self._context, self._current_path = context, path
        self._path: Path | None = None  # It outlasts the job, as the exit's last write does.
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
        self._path = path = self._current_path() or self._path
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
