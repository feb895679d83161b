"""The options that the ways in share, and where their values come from.

A value that the program sets beats the runner's flag, which beats the environment, which beats a
default. The exception is NCCL_TEARDOWN_WAKE_PROXIES=0, which `_base.early_wake` obeys in any case.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import logging
import os
import re
import signal
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from .._base import arguments, spelling, timing
from .._base.stop import PREEMPTING
from .._errors import one_line
from .._report import log
from .failure_files import checked_path

SWITCH = "NCCL_TEARDOWN"
PREFIX = f"{SWITCH}_"
# Kubernetes sets these in every pod once a Service is called nccl-teardown, or begins so.
_OF_A_SERVICE = re.compile(r"_(SERVICE_(HOST|PORT)|PORT)(_|$)")


class Mode(enum.Enum):
    UNSET, ON, OBSERVE, OFF = "", "on", "observe", "off"

    @property
    def acts(self) -> bool:
        return self in (Mode.UNSET, Mode.ON)


@dataclass(frozen=True)
class Options:
    """`given` names those that the program or a flag has set."""

    teardown_timeout: float = timing.TEARDOWN_TIMEOUT
    peer_timeout: float = timing.PEER_TIMEOUT
    on_peer_failure: str = "report"
    preempt_timeout: float = timing.PREEMPT_TIMEOUT
    wake_proxies: bool = True
    keep_watchdog: bool = False
    preempt_signals: tuple[signal.Signals, ...] = PREEMPTING
    termination_log: Path | None = None
    hang_warning: float | None = timing.HANG_WARNING
    hang_timeout: float | None = None
    exit_timeout: float = timing.EXIT_TIMEOUT
    stuck_exit_code: int = 0
    report_dir: Path | None = None
    given: frozenset[str] = field(default=frozenset(), compare=False)

    @property
    def ends_hung(self) -> bool:
        """Whether a rank that others have waited for in vain is ended."""
        return self.on_peer_failure == "exit" or self.hang_timeout is not None

    def with_given(self, layers: Iterable[Options]) -> Options:
        """Of the values that they were given, a later layer's wins."""
        values = {name: getattr(layer, name) for layer in layers for name in layer.given}
        return dataclasses.replace(self, **values, given=frozenset(values)) if values else self

    def to_dict(self) -> dict[str, Any]:
        """What a deputy needs."""
        path = self.termination_log and str(self.termination_log)
        return vars(self) | {"termination_log": path, "report_dir": None, "given": None}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Options:
        path = data["termination_log"]
        own: dict[str, Any] = {"termination_log": path and Path(path), "given": frozenset()}
        return cls(**data | own)

    @classmethod
    def checked(cls, **keywords: object) -> Options:
        """From a public function's arguments, over the environment."""
        given = {
            name: KINDS[name].check(name, value)
            for name, value in keywords.items()
            if not isinstance(value, Default)
        }
        own = keywords.get("on_peer_failure")
        defaults = {"on_peer_failure": own.value} if isinstance(own, Default) else {}
        return cls(**defaults | from_environment() | given, given=frozenset(given))


class Default:
    """A parameter's default, which shows as its value, and is told from the same value if given."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        return repr(self.value)


DEFAULT: Any = SimpleNamespace(
    teardown_timeout=Default(int(Options.teardown_timeout)),
    peer_timeout=Default(int(Options.peer_timeout)),
    preempt_timeout=Default(int(Options.preempt_timeout)),
    preempt_signals=Default(tuple(number.name for number in PREEMPTING)),
    hang_warning=Default(int(timing.HANG_WARNING)),
    report=Default("report"),
    exit=Default("exit"),
    on=Default(True),
    off=Default(False),
    none=Default(None),
)


def _code(name: str, text: str) -> int:
    text = text.strip()
    if not (text.isascii() and text.isdigit() and len(text) < 4):
        raise ValueError(f"{name} must be from 0 to 255, not {spelling.quoted(text)}")
    return arguments.integer(name, int(text), 0, 255)


def _action(name: str, value: object) -> str:
    plain = spelling.plain(value) if isinstance(value, str) else value
    return arguments.choice(name, plain, ("report", "exit"))


def _folder(name: str, text: str) -> Path:
    """Makes it. The path is absolute, since the script may change its directory."""
    try:
        (path := Path(os.path.abspath(os.path.expanduser(text)))).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(f"cannot make the folder for {name}: {error}") from None
    if not os.access(path, os.W_OK | os.X_OK):
        raise ValueError(f"cannot write to {spelling.quoted(str(path))}, the folder for {name}")
    return path


class OptionKind(NamedTuple):
    """How a value is read from text, and how one from Python is checked."""

    read: Callable[[str, str], Any]
    check: Callable[[str, Any], Any]


_TIME = OptionKind(arguments.typed_seconds, arguments.seconds)
_LIMIT = OptionKind(arguments.typed_limit, arguments.limit)
FLAG = OptionKind(spelling.switch, arguments.flag)
KINDS = {
    "teardown_timeout": _TIME,
    "peer_timeout": _TIME,
    "on_peer_failure": OptionKind(_action, _action),
    "preempt_timeout": _TIME,
    "hang_warning": _LIMIT,
    "hang_timeout": _LIMIT,
    "exit_timeout": _TIME,
    "stuck_exit_code": OptionKind(_code, _code),
    "report_dir": OptionKind(_folder, _folder),
    "wake_proxies": FLAG,
    "keep_watchdog": FLAG,
    "preempt_signals": OptionKind(spelling.signals, spelling.signals),
    "termination_log": OptionKind(checked_path, checked_path),
}
VARIABLES = {PREFIX + name.upper(): name for name in KINDS}


def _mode_in(environment: Mapping[str, str]) -> Mode:
    text = environment.get(SWITCH, "")
    if (word := spelling.plain(text)) in ("", "observe"):
        return Mode(word)
    try:
        return Mode.ON if spelling.switch(SWITCH, text) else Mode.OFF
    except ValueError:
        shown = spelling.quoted(text)
        raise ValueError(f"{SWITCH} must be on, observe or off, not {shown}") from None


def mode() -> Mode:
    """A value that is none of them counts as unset. `from_environment` warns of it."""
    try:
        return _mode_in(os.environ)
    except ValueError:
        return Mode.UNSET


def read_variables(environment: Mapping[str, str]) -> tuple[dict[str, Any], list[str], list[str]]:
    """The values, what is wrong with the others, and what is wrong with the rest of ours."""
    values, errors, remarks = {}, [], []
    for variable, text in environment.items():
        try:
            if variable in VARIABLES and text:
                values[VARIABLES[variable]] = KINDS[VARIABLES[variable]].read(variable, text)
        except (OSError, ValueError) as error:
            errors.append(str(error))
        is_unknown = variable.startswith(PREFIX) and variable not in VARIABLES
        if is_unknown and not _OF_A_SERVICE.search(variable):
            remarks.append(f"{one_line(variable[:100])} is not an option")
    try:
        _mode_in(environment)
    except ValueError as error:
        remarks.append(str(error))
    return values, errors, remarks


@functools.cache
def warn_once(*problems: str) -> None:
    if problems:
        log(logging.WARNING, None, f"ignoring what is wrong: {one_line('; '.join(problems), 2000)}")


def from_environment() -> dict[str, Any]:
    """Whoever set these may not own the job, so a mistake in one costs only a warning."""
    if mode() is Mode.OFF:
        return {}
    values, errors, remarks = read_variables(os.environ)
    warn_once(*errors, *remarks)
    return values
