"""Decides whether a teardown ends the 500 ms poll of NCCL's proxy threads early.

`csrc/early_wake.h` does it, by redirecting that library's own import of `poll`. A thread that is
already asleep finishes one whole poll, so call `prepare` before the communicators are made. Any
thread may call anything here, and nothing blocks.

A variable that turns it off wins over every argument.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from .. import _core

# The minor versions of NCCL 2 on which `python -m scripts.wake_campaign` has passed.
PASSED = frozenset({20, 21, 22, 26, 27, 28, 29, 30, 31, 32})

_OFF = ("0", "false", "no", "off")
_SWITCHES = {"NCCL_TEARDOWN_WAKE_PROXIES": _OFF, "NCCL_TEARDOWN": (*_OFF, "observe")}


def why_off() -> str:
    """The variable that has turned it off for the whole process, or "" if none has."""
    for variable, words in _SWITCHES.items():
        value = os.environ.get(variable, "").strip().lower()
        if value in words:
            return f"{variable} is {value}"
    return ""


def _why_not_this_version(library: _core.Library) -> str:
    major, minor = divmod(library.version // 100, 100)
    if library.rccl:
        return "its campaign has not been run on RCCL"
    if (major, minor) == (2, 23):
        return "an abort in NCCL 2.23 can rely on the delay to let its kernels end"
    if major != 2 or minor not in PASSED:
        return f"its campaign has not passed on NCCL {major}.{minor}"
    return ""


def why_not(library: _core.Library) -> str:
    """Why `prepare` would have no effect, or "" if it works. Changes nothing."""
    return why_off() or _why_not_this_version(library) or library.why_no_early_wake()


def prepare(library: _core.Library) -> None:
    """Sets it up for this copy of NCCL. Where that cannot be done, a teardown is only slower."""
    if not why_off() and not _why_not_this_version(library):
        library.prepare_early_wake()


@contextlib.contextmanager
def while_freeing(library: _core.Library | None, enabled: bool) -> Iterator[None]:
    """Shortens the library's polls while it is open. Blocks may nest and overlap.

    The polls grow longer as the latest block ages, so open it just before the frees begin.
    """
    if library is None or not enabled or why_off():
        yield
        return
    prepare(library)
    wake = _core.EarlyWake(library)
    try:
        yield
    finally:
        wake.end()
