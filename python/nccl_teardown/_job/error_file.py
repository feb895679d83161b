"""The file from which torchrun takes a rank's error, and by whose time it picks the root cause."""

from __future__ import annotations

import contextlib
import json
import logging
import os
from dataclasses import dataclass
from pathlib import Path

from .._base import timing
from .._base.ranks import named
from .._base.stop import Cause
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
