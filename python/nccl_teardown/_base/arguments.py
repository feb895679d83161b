"""Argument checks, time budgets, and the choice between destroy and abort. Nothing here acts."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

from .._errors import describe, exit_code
from .._report import Reason
from . import spelling, timing
from .stop import Cause

Seconds = float | timedelta | str
Signals = str | int | Iterable[str | int]
Mode = Literal["auto", "destroy", "abort"]
Modes = Mode | Mapping[Any, str]

MODES = ("auto", "destroy", "abort")


def seconds(name: str, value: object) -> float:
    """Checks the duration that was given as the argument `name`."""
    if type(value) in (int, float) and 0 <= value <= timing.FOREVER:  # type: ignore[operator]
        return float(value)  # type: ignore[arg-type]
    if isinstance(value, timedelta):
        value = value.total_seconds()
    elif isinstance(value, str) and (spelled := spelling.duration(value)) is not None:
        value = spelled
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(
            f"{name} must be a number of seconds, a timedelta, or text with a unit such as '30s', "
            f"not {spelling.quoted(value)}"
        )
    number: Any = value
    if not 0 <= number < math.inf:
        raise ValueError(f"{name} must be finite and not negative, not {value!r}")
    return float(min(number, timing.FOREVER))


def optional_seconds(name: str, value: object) -> float | None:
    return None if value is None else seconds(name, value)


def limit(name: str, value: object) -> float | None:
    """A duration that None or 0 switches off."""
    return None if value is None else seconds(name, value) or None


def typed_limit(name: str, text: str) -> float | None:
    is_off = spelling.plain(text) in ("off", "none", "never", "no", "false")
    return None if is_off else typed_seconds(name, text) or None


def typed_seconds(name: str, text: str) -> float:
    """The same for a command line or a variable, where a bare number is text too."""
    try:
        number = float(text) if (spelled := spelling.duration(text)) is None else spelled
    except ValueError:
        raise ValueError(
            f"{name} must be a number of seconds, or a time such as 30s, 10m or 1h30m, "
            f"not {spelling.quoted(text)}"
        ) from None
    return seconds(name, number)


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
        kind, shown = ValueError if isinstance(value, str) else TypeError, spelling.quoted(value)
        raise kind(f"{name} must be one of {', '.join(map(repr, allowed))}, not {shown}")
    return value


@dataclass(frozen=True)
class Budget:
    """`timeout` bounds the teardown itself, after any hooks and the wait for late ranks. `grace` is
    the part of it for the graceful path."""

    timeout: float
    grace: float

    @classmethod
    def of(cls, timeout: object, grace: object = None) -> Budget:
        total = seconds("timeout", timeout)
        if grace is None:
            return cls(total, total - min(total / 2, timing.ABORT_RESERVE))
        graceful = seconds("grace", grace)
        if graceful > total:
            raise ValueError(f"grace ({graceful:g} s) must not exceed timeout ({total:g} s)")
        return cls(total, graceful)

    def within(self, limit: float) -> Budget:
        """This budget, cut down to `limit` seconds if it is longer."""
        if limit >= self.timeout:
            return self
        return Budget(limit, min(Budget.of(limit).grace, self.grace))


def modes_for(targets: Sequence[object], mode: object) -> list[str]:
    """The mode of each of `targets`."""
    if not isinstance(mode, Mapping):
        return [choice("mode", mode, MODES)] * len(targets)
    for key, value in mode.items():
        choice("mode", value, MODES)
        if not any(key is target for target in targets):
            hint = "; its keys are the objects, and not their names" * isinstance(key, str)
            raise ValueError(f"mode names {key!r}, which is not being torn down{hint}")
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
