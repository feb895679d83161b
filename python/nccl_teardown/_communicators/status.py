"""What `status` says of any target, and how it tells a busy stream from an idle one.

NCCL does not say whose work is on a GPU, so we watch the stream that the program gives it. A mark
is put behind the stream's unfinished work, and the age of that mark is the answer. When the mark
has passed and the stream is still busy, a new one starts the time again.
"""

from __future__ import annotations

import ctypes
import sys
import time
import weakref
from typing import Any, NamedTuple, NoReturn

from .. import _core
from .._base import arguments, graphs
from .._base import library as libraries
from .._errors import NcclResult, describe, one_line
from .._report import Outcome, TextEnum
from .owners import Owner

JUST_BEGUN = 1e-9  # The age of work that has only now been seen. It must not be 0.0.
_PER_THREAD_STREAM = 2
_FIRST_ADDRESS = 65536  # Linux's mmap_min_addr.
_FIELDS_OF_STREAM = ("stream_id", "device_index", "device_type")  # Of torch's generic one.

_marks: dict[tuple[int, int], _core.StreamMark] = {}  # By device and stream, while that is busy.
# By the owner, for one that is not adopted: when its unfinished call was first seen.
_in_progress_since: weakref.WeakKeyDictionary[Any, float] = weakref.WeakKeyDictionary()


class Phase(TextEnum):
    """Where a target is in its life."""

    INITIALIZING = "initializing"
    READY = "ready"
    CLOSING = "closing"
    CLOSED = "closed"


class _Pair(NamedTuple):
    phase: Phase
    error: NcclResult


class Status(_Pair):
    """The state of a target at one moment. It unpacks and compares as `(phase, error)`.

    `error` is what NCCL or torch last reported: SUCCESS only means that no error is on record.
    `message` has their own words for it, or is empty. `outcome` is None until it is closed.

    `busy_for` is the seconds for which its oldest work has been unfinished, and 0.0 if it is idle.
    It is None if that cannot be told, and after an abort, whose work never finishes.
    """

    busy_for: float | None = None
    outcome: Outcome | None = None
    message: str = ""

    def __new__(
        cls,
        phase: Phase,
        error: NcclResult,
        busy_for: float | None = None,
        outcome: Outcome | None = None,
        message: str = "",
    ) -> Status:
        self = super().__new__(cls, phase, error)
        vars(self).update(busy_for=busy_for, outcome=outcome, message=message)
        return self

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"cannot set {name!r}: a Status does not change")

    def __repr__(self) -> str:
        outcome = "" if self.outcome is None else f", outcome={self.outcome}"
        message = f", message={self.message!r}" if self.message else ""
        busy_for = self.busy_for and max(round(self.busy_for, 3), 0.001)
        state = f"phase={self.phase}, error={self.error.name}, busy_for={busy_for}"
        return f"Status({state}{outcome}{message})"


def closed(outcome: Outcome, error: NcclResult = NcclResult.SUCCESS, message: str = "") -> Status:
    busy_for = 0.0 if outcome is Outcome.DESTROYED else None
    return Status(Phase.CLOSED, error, busy_for, outcome, message)


def after_device_error(phase: Phase, error: BaseException) -> Status:
    return Status(phase, NcclResult.UNHANDLED_CUDA_ERROR, message=describe(error))


def nccls_hint(library: _core.Library | None) -> str:
    """NCCL keeps one last warning for the whole process, which may be about something else."""
    warning = "" if library is None else library.last_error().decode(errors="replace").strip()
    return f" (hint, from NCCL's last warning: {one_line(warning)})" if warning else ""


def nccls_words(library: _core.Library, error: NcclResult) -> str:
    if not error.is_error:
        return ""
    words = library.error_string(error).decode(errors="replace") or error.name
    return one_line(words) + nccls_hint(library)


def stream_address(value: Any, device: int) -> int:
    """Checks the argument `stream`. 0 is the default stream."""
    if (other := getattr(value, "device_index", device)) != device:
        raise ValueError(f"stream is on device {other}, and the communicator on device {device}")
    if isinstance(value, ctypes.c_void_p):
        address = value.value or 0
    elif (type(value).__module__, type(value).__name__) == ("torch", "Stream"):
        fields = {name: getattr(value, name) for name in _FIELDS_OF_STREAM}
        address = sys.modules["torch"].cuda.Stream(**fields).cuda_stream
    elif hasattr(value, "__cuda_stream__"):
        address = int(value.__cuda_stream__()[1])
    else:
        address = getattr(value, "cuda_stream", getattr(value, "ptr", value))
    if isinstance(address, bool) or not isinstance(address, int):
        raise TypeError(
            "stream must be a stream of torch, CuPy or cuda.core, or the address of one, "
            f"not {type(value).__name__}"
        )
    if address == _PER_THREAD_STREAM:
        raise ValueError(
            "the per-thread stream cannot be watched, since it is another stream on each thread; "
            "give NCCL a stream of its own"
        )
    if _PER_THREAD_STREAM < address < _FIRST_ADDRESS:
        raise ValueError(f"stream must be a stream or the address of one, not {address}")
    return arguments.integer("stream", address, 0, 2**64 - 1)


def mark_on(device: int, stream: int) -> _core.StreamMark | None:
    """None unless the stream was busy when it was last asked about."""
    return _marks.get((device, stream))


def stream_busy_for(library: _core.Library, device: int, stream: int) -> float:
    """Any thread may call, and it waits for no work. Raises RuntimeError after a device error."""
    key = (device, stream)
    # A capture that is about to begin would be spoiled by the question.
    state = None if graphs.one_is_beginning() else _core.state_of_stream(library, device, stream)
    if state == "idle":
        _marks.pop(key, None)
        return 0.0
    mark = _marks.get(key)
    if mark is not None and not mark.is_done():
        return mark.seconds()
    if state == "capturing":
        return 0.0
    if state == "busy":
        _marks[key] = _core.StreamMark(library, device, stream)
    return JUST_BEGUN


def of_open_handle(
    library: _core.Library,
    phase: Phase,
    error: NcclResult,
    device: int,
    stream: int | None,
    in_progress_for: float,
) -> Status:
    """Call after the poll that gave `error`: a non-blocking call has put its work on the stream
    only once that says so. `in_progress_for` is the age of such a call."""
    message = nccls_words(library, error)
    if stream is None:
        return Status(phase, error, message=message)
    try:
        busy_for = stream_busy_for(library, device, stream)
    except RuntimeError as device_error:
        return after_device_error(phase, device_error)
    if error is NcclResult.IN_PROGRESS:
        busy_for = max(busy_for, in_progress_for, JUST_BEGUN)
    return Status(phase, error, busy_for, message=message)


def of_owner(owner: Owner, stream: Any) -> Status:
    """For another library's communicator that we have not adopted."""
    if owner.is_freeing():
        return Status(Phase.CLOSING, NcclResult.SUCCESS)
    if not (handle := owner.handle()):
        return closed(owner.own_free(), message="its owner holds no communicator")
    library = libraries.last_loaded(owner.library())
    error = NcclResult(library.async_error(handle))
    now = time.monotonic()
    since = now
    if error is NcclResult.IN_PROGRESS and owner.can_hold_attributes:
        since = _in_progress_since.setdefault(owner.source, now)
    elif owner.source in _in_progress_since:
        _in_progress_since.pop(owner.source, None)
    if stream is None:
        return of_open_handle(library, Phase.READY, error, 0, None, now - since)
    # NCCL does not tell the device of one that is busy or in error.
    device = library.device_of(handle)
    if error is not NcclResult.SUCCESS:
        device = getattr(stream, "device_index", getattr(stream, "device_id", device))
    address = stream_address(stream, device)
    return of_open_handle(library, Phase.READY, error, device, address, now - since)
