"""Result codes, exceptions, and how an exception is put into one line."""

from __future__ import annotations

import enum
import traceback

MAX_TEXT = 500
MAX_TRACEBACK = 12000  # In ASCII, so that it fits a message in the store with room to spare.
DEAD_CONTEXT = "the CUDA context is dead, so its memory stays until the process ends"


class NcclResult(enum.IntEnum):
    """An ncclResult_t. A code that is not listed here becomes `UNKNOWN_<code>`.

    Its `is_error` is false for SUCCESS and IN_PROGRESS.
    """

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

    def __init__(self, what: str, result: NcclResult, advice: str = "") -> None:
        super().__init__(what, result)
        self.result, self._advice = result, advice and f". {advice}."

    def __str__(self) -> str:
        return f"{self.args[0]}: {self.result.name} (NCCL_DEBUG=WARN shows more){self._advice}"


class TeardownError(RuntimeError):
    """A teardown was not clean, a save did not finish, or a release or a rebuild was not done."""


class ReleasedError(RuntimeError):
    """A collective was started on a group that `release` has freed, and `rebuild` has not."""


class PeerFailedError(RuntimeError):
    """Another rank failed. `rank` is that rank, and `error` is its error in one line."""

    def __init__(self, rank: int, error: str) -> None:
        super().__init__(rank, error)
        self.rank = rank
        self.error = error

    def __str__(self) -> str:
        return f"rank {self.rank} failed: {self.error}"


def one_line(text: str, limit: int = MAX_TEXT) -> str:
    """Bounds and escapes `text`, so that it cannot forge a log line or drive a terminal."""
    escaped = text[: limit + 1]
    if not escaped.isprintable():
        escaped = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in escaped)
    return escaped if len(escaped) <= limit else escaped[: limit - 3] + "..."


def describe(error: BaseException) -> str:
    try:
        text = str(error)
    except BaseException:
        text = "<unprintable>"
    name = type(error).__name__
    return one_line(f"{name}: {text}" if text else name)


def many_lines(text: str) -> str:
    """`one_line` for each line, in ASCII. If there are too many, the last ones are kept."""
    lines = map(one_line, text[-2 * MAX_TRACEBACK :].split("\n"))
    escaped = "\n".join(lines).encode("ascii", "backslashreplace").decode()
    return escaped if len(escaped) <= MAX_TRACEBACK else "..." + escaped[3 - MAX_TRACEBACK :]


def traceback_of(error: BaseException) -> str:
    return many_lines("".join(traceback.format_exception(error)))


def underlying(error: BaseException) -> BaseException:
    """`except Exception: sys.exit(1)` hides the error that people should hear of."""
    hidden = error.__context__ if isinstance(error, SystemExit) else None
    return error if hidden is None else hidden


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
