"""The public handle on one NCCL communicator."""

from __future__ import annotations

import ctypes
import threading
import warnings
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import _core
from .._base import arguments, early_wake
from .._base import library as libraries
from .._base.arguments import Budget, Seconds
from .._base.clock import Clock
from .._base.stop import Cause
from .._context import current_context
from .._errors import NcclError, NcclResult, TeardownError
from .._report import Report, Result, TextEnum, log_escalations
from . import inputs, owners
from .closing import Closing

if TYPE_CHECKING:
    from .teardown import PendingTeardown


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


def _prepare_wake(library: _core.Library) -> bool:
    """False, and nothing is changed, if the job in charge or a variable has turned it off."""
    if not current_context().wake_proxies or early_wake.why_off():
        return False
    early_wake.prepare(library)
    return True


class Communicator:
    """Owns one ncclComm_t. Make it with `adopt` or `create`.

    Any thread may call any method, and none blocks past its `timeout`. Finish enqueueing work on
    the handle before its teardown begins. Collecting an open communicator warns and leaks it. One
    that is made under a guard or the runner is aborted at the end of that job, if it is still open.

    A `with` block destroys it, or aborts it on an exception. If that destroy is not clean, it
    raises TeardownError. Call `destroy` or `abort` inside the block to choose another deadline.
    """

    _native: _core.Communicator
    _library: _core.Library
    _marks: dict[int, _core.StreamMark | None]
    _cause: Cause | None = None
    _entered_by: int | None = None  # The thread that has it in a `with` block.
    _inner_aborts: tuple[PendingTeardown, ...] = ()  # Which that block's end waits for.
    name: str

    def __init__(self, *_: object, **__: object) -> None:
        raise TypeError("use Communicator.adopt() or Communicator.create()")

    @classmethod
    def _wrap(cls, native: _core.Communicator, library: _core.Library, name: str) -> Communicator:
        self = object.__new__(cls)
        self._native, self._library, self.name = native, library, name
        self._marks = {}
        current_context().communicators.add(self)
        return self

    @classmethod
    def adopt(
        cls,
        handle: Any,
        *,
        name: str | None = None,
        device: Any = None,
        library: libraries.Path | None = None,
    ) -> Communicator:
        """Takes over an int, a c_void_p, or a communicator of nccl4py, CuPy, vLLM or SGLang.

        The previous owner is disarmed. Never adopt a handle that torch owns. `device` is needed
        only if NCCL no longer tells it, and `library` only if several copies are loaded.
        """
        owner = owners.owner_of(handle)
        label, index = inputs.name(name, f"{owner.handle:#x}"), inputs.device(device)
        bound = libraries.loaded(owner.library if library is None else library)
        native = _core.Communicator.adopt(bound, owner.handle, index)
        try:
            owner.disarm()
        except BaseException:
            native.disown()
            raise
        _prepare_wake(bound)
        return cls._wrap(native, bound, label)

    @classmethod
    def create(
        cls,
        unique_id: bytes,
        rank: int,
        size: int,
        *,
        device: Any = None,
        blocking: bool = False,
        name: str | None = None,
        library: libraries.Path | None = None,
    ) -> Communicator:
        """Starts to join a communicator, and returns before the peers do: see `wait_ready`.

        `device` is an index or a torch.device, and by default the calling thread's current one.
        While it waits for its peers, only a non-blocking communicator can be aborted.
        """
        size = arguments.integer("size", size, 1, inputs.INT_MAX)
        rank = arguments.integer("rank", rank, 0, size - 1)
        identity, index = inputs.identity(unique_id), inputs.device(device)
        blocking = arguments.flag("blocking", blocking)
        label = inputs.name(name, f"rank {rank} of {size}")
        bound = libraries.load(library)
        _prepare_wake(bound)
        native = _core.Communicator.create(bound, identity, rank, size, index, blocking)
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
            if error.is_error and phase is Phase.INITIALIZING:
                what = f"{self.name} could not connect on device {self.device}"
                raise NcclError(what, error, inputs.advice(error))
            if error.is_error:
                raise NcclError(f"{self.name} is not usable", error, "Abort it")
            return phase is Phase.READY and error is NcclResult.SUCCESS

        if not Clock().after(limit).poll(settled):
            raise TimeoutError(
                f"{self.name} is not ready after {limit:g} s: has every rank joined? "
                f"{inputs.SAME_JOB}"
            )

    @property
    def handle(self) -> int:
        """The ncclComm_t, for your own collectives. Raises RuntimeError unless it is ready."""
        try:
            return self._native.handle()
        except RuntimeError as error:
            raise RuntimeError(f"{self.name} has no usable handle: {error}") from None

    @property
    def rank(self) -> int:
        """This process's place in it. For an adopted handle, see `size`."""
        return self._membership()[0]

    @property
    def size(self) -> int:
        """The number of its ranks. Raises RuntimeError for an adopted handle that has been busy or
        in error ever since, as NCCL then does not tell."""
        return self._membership()[1]

    @property
    def device(self) -> int:
        """The index of its GPU."""
        return self._native.device

    def _membership(self) -> tuple[int, int]:
        if self._native.membership() is None:
            self.status()
        if (known := self._native.membership()) is None:
            raise RuntimeError(
                f"NCCL does not tell the rank or size of {self.name}, which is busy, in error or "
                "closed; call wait_ready() first"
            )
        return known

    def status(self) -> Status:
        """The phase and NCCL's asynchronous error. Any thread may ask, and it never waits.

        On a non-blocking communicator it counts as an NCCL call: do not overlap it with your own
        calls on the handle from another thread.
        """
        return _statuses[self._native.status()]

    def busy_for(self, stream: Any) -> float:
        """For how many seconds its work on `stream` has been unfinished, or 0.0 if that is idle.

        `stream` is the one that you give to NCCL: torch's, CuPy's, cuda.core's, or an address. It
        waits for no work. The time counts from the first call that saw that work, and starts again
        once that has finished. It raises RuntimeError if the device has an error, and after an
        abort, which also leaves the stream idle.
        """
        address = inputs.stream(stream, self.device)
        self._native.wait(0)  # Raises if it was inherited across a fork.
        mark = self._marks.get(address)
        if mark is None or mark.is_done():
            mark = _core.StreamMark.record(self._library, self.device, address)
        self._marks[address] = mark
        if self._native.is_aborted():  # Asked last, since the abort may be what ended the work.
            raise RuntimeError(f"{self.name} was aborted, so its output must not be used")
        return 0.0 if mark is None else mark.seconds()

    def destroy(self, timeout: Seconds = 30, *, grace: Seconds | None = None) -> Result:
        """Lets its work finish and frees it, or aborts it when `grace` runs out."""
        return self._close("destroy", Budget.of(timeout, grace))

    def abort(self, timeout: Seconds = 30) -> Result:
        """Discards its work and frees it. Escalates a destroy that is still waiting."""
        return self._close("abort", Budget.of(timeout))

    def __enter__(self) -> Communicator:
        self._entered_by = threading.get_ident()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        from .teardown import start_teardown  # It imports this module.

        thread, self._entered_by = self._entered_by, None
        error = None if isinstance(error, GeneratorExit) else arguments.failure(error)
        waits, self._inner_aborts, own = self._inner_aborts, (), None
        if self.status().phase in (Phase.INITIALIZING, Phase.READY):
            own = start_teardown([self], error=error)
            waits += (own,)
        # A free waits for the whole device, and so for a stuck one whose block has yet to end.
        others = current_context().communicators.usable()
        outer = next((comm for comm in others if comm._entered_by == thread), None)
        if outer and error is not None:
            outer._inner_aborts += waits
            return
        if outer and own:
            Clock().never().poll(lambda: own.done() or self._native.is_aborted())  # It has a limit.
            if not own.done():
                outer._inner_aborts += waits
                raise TeardownError(f"{self.name} is being aborted; its output must not be used")
        for pending in waits:
            pending.wait()
        if own is not None and error is None and not (report := own.wait()).clean:
            raise TeardownError(f"{report.results[0]}; its output must not be used")

    def _begin(
        self, mode: str, error: BaseException | None, grace: float, wake: bool = True
    ) -> Closing:
        self._cause = self._cause or arguments.cause_to_abort(mode, error)
        current_context().communicators.discard(self)
        wake = wake and _prepare_wake(self._library)
        return Closing(self._native, self.name, mode, self._cause, grace, wake)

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
        is_repeated = self._native.wait(0)
        closing = self._begin(mode, None, budget.grace)
        deadline.wait_in_slices(closing.wait)
        result = closing.result()
        if not (result.clean or is_repeated):
            log_escalations(Report([result]))
        return result

    def __repr__(self) -> str:
        return f"<Communicator {self.name!r}>"

    def __reduce__(self) -> str:
        raise TypeError("a Communicator owns its handle, so it cannot be copied or pickled")

    def __del__(self, warn: Any = warnings.warn) -> None:
        if hasattr(self, "_native") and self._native.disown():
            warn(f"{self!r} was never destroyed or aborted", ResourceWarning, source=self)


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
