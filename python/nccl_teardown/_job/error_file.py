"""The file from which torchrun takes a rank's error, and by whose time it picks the root cause."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path

from .._base import timing
from .._base.stop import Cause
from .._errors import describe
from .._report import log

# What a rank reports when all that has happened is that a peer went away.
_SYMPTOM = re.compile(
    r"^it got SIG|network or device error|^Dist(Network|Backend)Error|remote process exited"
    r"|Connection (closed|reset) by|Broken pipe"
)


@dataclass(frozen=True)
class Failure:
    """A job's failure, as the rank `rank` knows it. `at` is when it learned, on the wall clock.

    `own` is this rank's traceback, and `gone` a rank whose process had ended before the failure.
    """

    rank: int | None
    cause: Cause
    at: float
    own: str = ""
    gone: int | None = None

    @property
    def is_culprit(self) -> bool:
        return self.cause.rank == self.rank and not self._is_due_to_gone_rank

    @property
    def _is_due_to_gone_rank(self) -> bool:
        return self.gone is not None and bool(_SYMPTOM.search(self.cause.detail))

    def as_error_file(self, now: float) -> dict[str, object]:
        cause = self.cause
        if self.is_culprit:
            who = "" if self.rank is None else f"rank {self.rank} failed: "
            summary, at = f"{who}{cause.detail}", self.at
            text = f"{summary}\n{self.own or cause.traceback}"
        else:
            summary, theirs = f"rank {cause.rank} failed: {cause.detail}", cause.traceback
            if self._is_due_to_gone_rank:
                summary, theirs = f"rank {self.gone} failed: its process was killed or crashed", ""
            elif cause.rank is None:
                summary = cause.detail
            at = now + timing.VICTIM_DELAY
            text = f"{summary}\n{theirs}This is rank {self.rank}, which ended because of that.\n"
            if self.own and self.own != theirs:
                text += f"Its own last words: {self.own.splitlines()[-1]}\n"
        extra = {"py_callstack": text, "timestamp": str(int(at))}
        return {"message": {"message": summary, "extraInfo": extra}}


def _path() -> Path | None:
    return Path(name) if (name := os.environ.get("TORCHELASTIC_ERROR_FILE")) else None


def write(failure: Failure, now: float) -> None:
    """In one step, since torchrun raises over half a file."""
    if (path := _path()) is None:
        return
    partial = path.with_name(f"{path.name}.{os.urandom(4).hex()}.part")
    try:
        partial.write_text(json.dumps(failure.as_error_file(now)))
        partial.replace(path)
    except OSError as problem:
        log(logging.WARNING, failure.rank, f"cannot write the error file: {describe(problem)}")


def remove() -> None:
    if (path := _path()) is not None:
        with contextlib.suppress(OSError):
            path.unlink()
