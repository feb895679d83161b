"""The public handle on one NCCL communicator."""

from __future__ import annotations

import ctypes
import warnings
from typing import Any, NamedTuple

from .. import _core
from .._base import arguments
from .._base import library as libraries
from .._base.arguments import Budget, Seconds
from .._base.clock import Clock
from .._base.stop import Cause
from .._context import current_context
from .._errors import NcclError, NcclResult
from .._report import Report, Result, TextEnum, log_escalations
from . import owners
from .closing import Closing

UNIQUE_ID_BYTES = 128
_INT_MAX = 2**31 - 1


class Phase(TextEnum):
    """Where a raw communicator is in its life."""

    INITIALIZING = "initializing"
    READY = "ready"
    CLOSING = "closing"
    CLOSED = "closed"


class Status(NamedTuple):
    """`error` is what NCCL last reported: SUCCESS only means that it has recorded no error."""

    phase: Phase
    error: NcclResult


class _Statuses(dict[int, Status]):
    """Decodes each native status once, which keeps status() near the cost of the bare call."""

    def __missing__(self, packed: int) -> Status:
        code, phase = divmod(packed, len(Phase))
        return self.setdefault(packed, Status(list(Phase)[phase], NcclResult(code)))


_statuses = _Statuses()


class Communicator:
    """Owns one ncclComm_t. Make it with `adopt` or `create`.

    Any thread may call any method, and none blocks past its `timeout`. Finish enqueueing work on
    the handle before its teardown begins. Collecting an open communicator warns and leaks it. One
    that is made under a guard or the runner is aborted at the end of that job, if it is still open.
    """

    _native: _core.Communicator
    _library: _core.Library
    _cause: Cause | None = None
    name: str

    def __init__(self) -> None:
        raise TypeError("use Communicator.adopt() or Communicator.create()")

    @classmethod
    def _wrap(cls, native: _core.Communicator, library: _core.Library, name: str) -> Communicator:
        self = object.__new__(cls)
        self._native, self._library, self.name = native, library, name
        current_context().communicators.add(self)
        return self

    @classmethod
    def adopt(
        cls,
        handle: Any,
        *,
        name: str | None = None,
        device: int | None = None,
        library: libraries.Path | None = None,
    ) -> Communicator:
        """Takes over an int, a c_void_p, or a communicator of nccl4py, CuPy, vLLM or SGLang.

        The previous owner is disarmed. Never adopt a handle that torch owns. `device` is needed
        only if NCCL no longer tells it, and `library` only if several copies are loaded.
        """
        owner = owners.owner_of(handle)
        label = _name(name, f"{owner.handle:#x}")
        if device is not None:
            device = arguments.integer("device", device, 0, _INT_MAX)
        bound = libraries.loaded(owner.library if library is None else library)
        native = _core.Communicator.adopt(bound, owner.handle, device)
        try:
            owner.disarm()
        except BaseException:
            native.disown()
            raise
        return cls._wrap(native, bound, label)

    @classmethod
    def create(
        cls,
        unique_id: bytes,
        rank: int,
        size: int,
        *,
        device: int = 0,
        blocking: bool = False,
        name: str | None = None,
        library: libraries.Path | None = None,
    ) -> Communicator:
        """Starts to join a communicator, and returns before the peers do: see `wait_ready`.

        While it waits for its peers, only a non-blocking communicator can be aborted.
        """
        if not isinstance(unique_id, bytes | bytearray | memoryview):
            raise TypeError(f"unique_id must be bytes, not {type(unique_id).__name__}")
        identity = bytes(unique_id)
        if len(identity) != UNIQUE_ID_BYTES:
            raise ValueError(f"unique_id must have {UNIQUE_ID_BYTES} bytes, not {len(identity)}")
        size = arguments.integer("size", size, 1, _INT_MAX)
        rank = arguments.integer("rank", rank, 0, size - 1)
        device = arguments.integer("device", device, 0, _INT_MAX)
        blocking = arguments.flag("blocking", blocking)
        label = _name(name, f"rank {rank} of {size}")
        bound = libraries.load(library)
        native = _core.Communicator.create(bound, identity, rank, size, device, blocking)
        return cls._wrap(native, bound, label)

    def wait_ready(self, timeout: Seconds = 60) -> None:
        """Waits until the peers have joined and no call is in progress.

        Raises TimeoutError or NcclError. The communicator still needs its teardown after either.
        """
        limit = arguments.seconds("timeout", timeout)

        def settled() -> bool:
            phase, error = self.status()
            if phase in (Phase.CLOSING, Phase.CLOSED):
                raise RuntimeError(f"{self.name} will not be ready: its teardown has begun")
            if error.is_error:
                raise NcclError(f"{self.name} is not usable", error)
            return phase is Phase.READY and error is NcclResult.SUCCESS

        if not Clock().after(limit).poll(settled):
            raise TimeoutError(
                f"{self.name} is not ready after {limit:g} s: has every rank joined?"
            )

    @property
    def handle(self) -> int:
        """The ncclComm_t, for your own collectives. Raises RuntimeError unless it is ready."""
        try:
            return self._native.handle()
        except RuntimeError as error:
            raise RuntimeError(f"{self.name} has no usable handle: {error}") from None

    def status(self) -> Status:
        """The phase and NCCL's asynchronous error. Any thread may ask, and it never waits.

        On a non-blocking communicator it counts as an NCCL call: do not overlap it with your own
        calls on the handle from another thread.
        """
        return _statuses[self._native.status()]

    def destroy(self, timeout: Seconds = 30, *, grace: Seconds | None = None) -> Result:
        """Lets its work finish and frees it, or aborts it when `grace` runs out."""
        return self._close("destroy", Budget.of(timeout, grace))

    def abort(self, timeout: Seconds = 30) -> Result:
        """Discards its work and frees it. Escalates a destroy that is still waiting."""
        return self._close("abort", Budget.of(timeout))

    def _begin(self, mode: str, error: BaseException | None, grace: float) -> Closing:
        self._cause = self._cause or arguments.cause_to_abort(mode, error)
        current_context().communicators.discard(self)
        return Closing(self._native, self.name, mode, self._cause, grace)

    def _abort_for(self, cause: Cause) -> Closing:
        self._cause = self._cause or cause
        return self._begin("abort", None, 0)

    def _is_usable(self) -> bool:
        """One that is still joining has no work, and may be impossible to abort."""
        try:
            return bool(self._native.handle())
        except RuntimeError:
            return False

    def _synchronize(self) -> bool:
        return self._native.synchronize()

    def _close(self, mode: str, budget: Budget) -> Result:
        deadline = Clock().after(budget.timeout)
        closing = self._begin(mode, None, budget.grace)
        deadline.wait_in_slices(closing.wait)
        result = closing.result()
        if not result.clean:
            log_escalations(Report([result]))
        return result

    def __repr__(self) -> str:
        return f"<Communicator {self.name!r}>"

    def __reduce__(self) -> str:
        raise TypeError("a Communicator owns its handle, so it cannot be copied or pickled")

    def __del__(self, warn: Any = warnings.warn) -> None:
        if hasattr(self, "_native") and self._native.disown():
            warn(f"{self!r} was never destroyed or aborted", ResourceWarning, source=self)


def _name(name: object, default: str) -> str:
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r}")
    return default if name is None else name


def unique_id(*, library: libraries.Path | None = None) -> bytes:
    """A new ncclUniqueId. One rank makes it, and sends it to the others by any means."""
    code, identity = libraries.load(library).unique_id()
    if code != NcclResult.SUCCESS:
        raise NcclError("ncclGetUniqueId failed", NcclResult(code))
    return identity


def async_error(
    handle: int | ctypes.c_void_p, *, library: libraries.Path | None = None
) -> NcclResult:
    """ncclCommGetAsyncError, for a live handle that stays yours.

    NCCL allows one thread at a time in this call. Never pass a handle that torch owns: its watchdog
    polls and frees it.
    """
    pointer = owners.address(handle)
    return NcclResult(libraries.last_loaded(library).async_error(pointer))
