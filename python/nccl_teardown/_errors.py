"""Result codes, exceptions, and how an exception is put into one line."""

from __future__ import annotations

import enum

MAX_TEXT = 500


class NcclResult(enum.IntEnum):
    """An ncclResult_t. A code that is not listed here becomes `UNKNOWN_<code>`."""

    SUCCESS = 0
    UNHANDLED_CUDA_ERROR = 1
    SYSTEM_ERROR = 2
    INTERNAL_ERROR = 3
    INVALID_ARGUMENT = 4
    INVALID_USAGE = 5
    REMOTE_ERROR = 6
    IN_PROGRESS = 7
    TIMEOUT = 8

    @classmethod
    def _missing_(cls, value: object) -> NcclResult | None:
        if not isinstance(value, int):
            return None
        member = int.__new__(cls, value)
        member._name_, member._value_ = f"UNKNOWN_{value}", value
        return member

    @property
    def is_error(self) -> bool:
        return self not in (NcclResult.SUCCESS, NcclResult.IN_PROGRESS)


class NcclError(RuntimeError):
    """NCCL failed to set something up. Teardown never raises this."""

    def __init__(self, what: str, result: NcclResult) -> None:
        super().__init__(what, result)
        self.result = result

    def __str__(self) -> str:
        return f"{self.args[0]}: {self.result.name} (NCCL_DEBUG=WARN shows more)"


class TeardownError(RuntimeError):
    """A teardown was not clean, or a save did not finish."""


class PeerFailedError(RuntimeError):
    """Another rank failed. `rank` is that rank, and `error` is its error in one line."""

    def __init__(self, rank: int, error: str) -> None:
        super().__init__(rank, error)
        self.rank = rank
        self.error = error

    def __str__(self) -> str:
        return f"rank {self.rank} failed: {self.error}"


def one_line(text: str) -> str:
    """Bounds and escapes `text`, so that it cannot forge a log line or drive a terminal."""
    escaped = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[: MAX_TEXT + 1])
    return escaped if len(escaped) <= MAX_TEXT else escaped[: MAX_TEXT - 3] + "..."


def describe(error: BaseException) -> str:
    try:
        text = str(error)
    except BaseException:
        text = "<unprintable>"
    name = type(error).__name__
    return one_line(f"{name}: {text}" if text else name)


def exit_code(error: BaseException | None) -> int:
    """The status of a process that `error` ends."""
    if error is None:
        return 0
    if isinstance(error, SystemExit):
        if isinstance(error.code, int):
            # Python passes on a C long, or -1 if it does not fit. The system keeps one byte.
            return error.code & 0xFF if -(2**63) <= error.code < 2**63 else 0xFF
        return 0 if error.code is None else 1
    return 130 if isinstance(error, KeyboardInterrupt) else 1
