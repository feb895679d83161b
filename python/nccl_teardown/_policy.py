"""Argument checks, time budgets, and the choice between destroy and abort. Nothing here acts."""

from __future__ import annotations

import math
import numbers
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

from ._errors import describe, exit_code
from ._report import Reason

Seconds = float | timedelta
Mode = Literal["auto", "destroy", "abort"]
Modes = Mode | Mapping[Any, Mode]

MODES = ("auto", "destroy", "abort")
ABORT_RESERVE = 5.0
# Longer than any job, and short enough for every clock that a wait is handed to.
LONGEST = 1e8


def seconds(name: str, value: object) -> float:
    """Checks the duration that was given as the argument `name`."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds or a timedelta, not {value!r}")
    number: Any = value
    if not 0 <= number < math.inf:
        raise ValueError(f"{name} must be finite and not negative, not {value!r}")
    return float(min(number, LONGEST))


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def integer(name: str, value: object, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not low <= int(value) <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {value!r}")
    return int(value)


def choice(name: str, value: object, allowed: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        kind = ValueError if isinstance(value, str) else TypeError
        raise kind(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")
    return value


@dataclass(frozen=True, order=True)
class Deadline:
    """A moment on the monotonic clock."""

    at: float

    @classmethod
    def after(cls, duration: float) -> Deadline:
        return cls(time.monotonic() + duration)

    def remaining(self) -> float:
        return max(0.0, self.at - time.monotonic())

    def passed(self) -> bool:
        return time.monotonic() >= self.at

    def within(self, duration: float) -> Deadline:
        """This deadline, or `duration` from now if that is sooner."""
        return min(self, Deadline.after(duration))


@dataclass(frozen=True)
class Budget:
    """`timeout` bounds a whole call, and `grace` is the part of it for the graceful path."""

    timeout: float
    grace: float

    @classmethod
    def of(cls, timeout: object, grace: object = None) -> Budget:
        total = seconds("timeout", timeout)
        if grace is None:
            return cls(total, total - min(total / 2, ABORT_RESERVE))
        graceful = seconds("grace", grace)
        if graceful > total:
            raise ValueError(f"grace ({graceful:g} s) must not exceed timeout ({total:g} s)")
        return cls(total, graceful)


@dataclass(frozen=True)
class Cause:
    """Why something is aborted."""

    reason: Reason
    detail: str = ""


def modes_for(targets: Sequence[object], mode: object) -> list[str]:
    """The mode of each of `targets`."""
    if not isinstance(mode, Mapping):
        return [choice("mode", mode, MODES)] * len(targets)
    for key, value in mode.items():
        choice("mode", value, MODES)
        if not any(key is target for target in targets):
            raise ValueError(f"mode names {key!r}, which is not being torn down")
    return [mode.get(target, "auto") for target in targets]


def failure(error: object) -> BaseException | None:
    """Checks an `error` argument. A SystemExit with code 0 or None is no failure."""
    if error is not None and not isinstance(error, BaseException):
        raise TypeError(f"error must be an exception or None, not {error!r}")
    return error if exit_code(error) != 0 else None


def cause_to_abort(mode: str, error: BaseException | None) -> Cause | None:
    """Why to abort at once, or None to try the graceful path."""
    if mode == "abort":
        return Cause(Reason.REQUESTED)
    if mode == "auto" and error is not None:
        return Cause(Reason.ERROR, describe(error))
    return None
