"""Reads values as people type them on a command line, in a variable or in a configuration file.

Letter case and the space around a value never matter. Errors name the option.
"""

from __future__ import annotations

import re
import signal
from collections.abc import Iterable

from .._errors import one_line

_UNITS = {
    **dict.fromkeys(("ms", "msec", "millisecond", "milliseconds"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86400.0),
}
_TERM = r"(\d+(?:\.\d*)?|\.\d+)\s*([a-z]+)\s*"
_CLOCK = r"(?:(\d+):(?=\d\d:))?(\d+):([0-5]\d)"
_LONGEST = 100
_SWITCHES = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)
# The others cannot be caught, report a fault, or do not end a process.
SIGNALS = ("TERM", "HUP", "INT", "QUIT", "USR1", "USR2", "ALRM", "XCPU")


def plain(text: str) -> str:
    return text.strip().lower()


def quoted(value: object) -> str:
    return one_line(repr(value), _LONGEST)


def duration(text: str) -> float | None:
    """The seconds in `30s`, `1h 30m` or Slurm's `1:30:00`. None for anything else, and so for a
    number with no unit."""
    if len(text := plain(text)) > _LONGEST:
        return None
    if clock := re.fullmatch(_CLOCK, text):
        return 3600.0 * int(clock[1] or 0) + 60 * int(clock[2]) + int(clock[3])
    terms = re.findall(_TERM, text) if re.fullmatch(f"(?:{_TERM})+", text) else []
    if terms and all(unit in _UNITS for _, unit in terms):
        return sum(float(number) * _UNITS[unit] for number, unit in terms)
    return None


def switch(name: str, text: str) -> bool:
    if plain(text) not in _SWITCHES:
        raise ValueError(f"{name} must be one of {', '.join(_SWITCHES)}, not {quoted(text)}")
    return _SWITCHES[plain(text)]


def signals(name: str, value: object) -> tuple[signal.Signals, ...]:
    """From names or numbers, in a collection or in one text such as "SIGTERM, usr1" or "none"."""
    if isinstance(value, str):
        words = re.findall(r"[^,\s]+", value) or [value]
        value = () if plain(value) == "none" else words
    elif isinstance(value, int):
        value = [value]
    if isinstance(value, bytes) or not isinstance(value, Iterable):
        raise TypeError(f"{name} must be signals, or their names or numbers, not {quoted(value)}")
    return tuple(dict.fromkeys(_signal(name, item) for item in value))


def _signal(name: str, item: object) -> signal.Signals:
    if isinstance(item, bool) or not isinstance(item, int | str):
        raise TypeError(f"{name} must be signals, or their names or numbers, not {quoted(item)}")
    text = item.strip().upper().removeprefix("SIG") if isinstance(item, str) else str(int(item))
    for short in SIGNALS:
        if text in (short, str(int(known := signal.Signals[f"SIG{short}"]))):
            return known
    raise ValueError(f"{name} can have {', '.join(SIGNALS)}, but not {quoted(item)}")
