"""The public handle on one NCCL communicator, and how its `with` block ends."""

from __future__ import annotations

import ctypes
import functools
import logging
import numbers
import os
import threading
import weakref
from types import TracebackType
from typing import TYPE_CHECKING, Any

from .. import _core
from .._base import arguments, interpreter, timing
from .._base import graphs as cuda_graphs
from .._base import library as libraries
from .._base.arguments import Budget, Seconds
from .._context import Context, current_context
from .._errors import NcclError, NcclResult, TeardownError
from .._report import Report, Result, log, log_escalations, worst_of
from . import inputs, owners
from .handle import ALL_IS_WELL, RawHandle, prepare_wake, unpack
from .status import Phase, Status, stream_busy_for
from .teardown import RawTeardown

if TYPE_CHECKING:
    from collections.abc import Iterable

_PEER_TIMEOUT_VARIABLE = "NCCL_TEARDOWN_PEER_TIMEOUT"
_ADOPTABLE = "an int, a c_void_p, or a communicator of nccl4py, CuPy, vLLM or SGLang"


class Communicator:
    """Owns one ncclComm_t. Make it with `adopt` or `create`.

    Any thread may call any method, and none blocks past its `timeout`. Finish enqueueing work on
    the handle before its teardown begins. Collecting an open communicator warns and leaks it. One
    that is made under a guard or the runner is aborted at the end of that job, if it is still open.

    A `with` block aborts it on an exception. Otherwise the block's end destroys it, and gives slow
    work and late ranks `peer_timeout`: 10 minutes, or NCCL_TEARDOWN_PEER_TIMEOUT. If that destroy
    is not clean, it raises TeardownError. Call `destroy` inside the block to wait less.
    """

    _raw: RawHandle
    _native: _core.Communicator
    _library: _core.Library

    def __init__(self, *_: object, **__: object) -> None:
        raise TypeError("use Communicator.adopt() or Communicator.create()")

    @classmethod
    def _wrap(cls, raw: RawHandle) -> Communicator:
        self = object.__new__(cls)
        self._raw = raw
        self._native = raw.native
        self._library = raw.library
        raw.aliases.add(self)
        raw.is_claimed = True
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

        Such an owner's collectives work until the teardown begins, and then raise. Its own destroy
        and abort become ours. Never adopt a handle that torch owns. `device` is needed only if NCCL
        no longer tells it, and `library` only if several copies are loaded.
        """
        context = current_context()
        label = inputs.name(name)
        index = inputs.device(device)
        if isinstance(handle, numbers.Integral | ctypes.c_void_p):
            pointer = owners.address(handle)
            return cls._wrap(RawHandle.adopt(context, pointer, None, label, index, library))
        if (owner := owners.owner_of(handle)) is None:
            raise TypeError(_why_not_adoptable(handle))
        raw = RawHandle.of(owner)
        if raw is None:
            raw = adopt_owner(context, owner, label, index, library)
        elif raw.is_claimed:
            raise ValueError(f"this handle is already adopted, as {raw.name!r}")
        elif label is not None:  # A block of abort_after has adopted it, for its owner.
            raw.name = label
        return cls._wrap(raw)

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

        `unique_id` may also be nccl4py's. `device` is an index or a torch.device, and by default
        the calling thread's current one. While it waits for its peers, only a non-blocking
        communicator can be aborted.
        """
        size = arguments.integer("size", size, 1, inputs.INT_MAX)
        rank = arguments.integer("rank", rank, 0, size - 1)
        identity = inputs.identity(unique_id)
        index = inputs.device(device)
        blocking = arguments.flag("blocking", blocking)
        label = inputs.name(name)
        if label is None:
            label = f"rank {rank} of {size}"
        context = current_context()
        bound = libraries.load(library)
        prepare_wake(context, bound)
        native = _core.Communicator.create(bound, identity, rank, size, index, blocking)
        return cls._wrap(RawHandle(context, native, bound, label, unique_id=identity))

    def wait_ready(self, timeout: Seconds = 60) -> None:
        """Waits until the peers have joined and no call is in progress.

        Raises TimeoutError or NcclError. The communicator still needs its teardown after either.
        """
        limit = arguments.seconds("timeout", timeout)
        status = self._raw.status()
        if status is ALL_IS_WELL:
            return
        phase, error = status
        deadline = current_context().clock.after(limit)
        while _is_busy(phase, error) and not deadline.passed():
            self._raw.notice_owners_free()
            # In slices, so that signals are handled.
            seconds = min(deadline.remaining(), timing.SIGNAL_SLICE)
            phase, error = unpack(self._native.wait_ready(seconds))
        self._raise_unless_ready(phase, error, limit)

    def _raise_unless_ready(self, phase: Phase, error: NcclResult, limit: float) -> None:
        if phase in (Phase.CLOSING, Phase.CLOSED):
            raise RuntimeError(f"{self.name} will not be ready: its teardown has begun")
        is_joining = phase is Phase.INITIALIZING
        if error.is_error and is_joining and self._raw.unique_id is not None:
            what = f"{self.name} could not connect on device {self.device}"
            raise NcclError(what, error, inputs.advice(error))
        if error.is_error:
            raise NcclError(f"{self.name} is not usable", error, "Abort it")
        if is_joining:
            advice = f"has every rank joined? {inputs.SAME_JOB}"
            raise TimeoutError(f"{self.name} is not ready after {limit:g} s: {advice}")
        if error is NcclResult.IN_PROGRESS:
            raise TimeoutError(
                f"a call on {self.name} is still in progress after {limit:g} s: a peer may be "
                "late or gone, or may not have made the same call"
            )

    @property
    def name(self) -> str:
        """What reports and messages call it."""
        return self._raw.name

    @name.setter
    def name(self, name: str) -> None:
        self._raw.name = name

    @property
    def handle(self) -> int:
        """The ncclComm_t, for your own collectives. Raises RuntimeError unless it is ready."""
        self._raw.notice_owners_free()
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

    def status(self, stream: Any = None) -> Status:
        """The same as `nccl_teardown.status(self, stream)`."""
        return self._raw.status(stream)

    def busy_for(self, stream: Any) -> float:
        """The `busy_for` of its status, for a caller that wants trouble to raise.

        It raises RuntimeError if the device has an error, and after an abort, which also leaves the
        stream idle.
        """
        address = self._raw.watch(stream)
        self._native.wait(0)  # Raises if it was inherited across a fork.
        seconds = stream_busy_for(self._library, self.device, address)
        self._raw.notice_owners_free()
        if self._native.is_aborted():  # Asked last, since the abort may be what ended the work.
            raise RuntimeError(f"{self.name} was aborted, so its output must not be used")
        return seconds

    def destroy(
        self,
        timeout: Seconds = 30,
        *,
        grace: Seconds | None = None,
        peer_timeout: Seconds | None = None,
        graphs: Iterable[Any] = (),
    ) -> Result:
        """Lets its work finish and frees it, or aborts it when `grace` runs out. The arguments are
        those of `nccl_teardown.teardown`."""
        teardown = RawTeardown(
            current_context(),
            {self._raw: "destroy"},
            Budget.of(timeout, grace),
            peer_timeout=arguments.optional_seconds("peer_timeout", peer_timeout),
            graphs=cuda_graphs.checked(graphs),
        )
        return _result_of(teardown, self._raw)

    def abort(self, timeout: Seconds = 30, *, graphs: Iterable[Any] = ()) -> Result:
        """Discards its work and frees it. Escalates a destroy that is still waiting."""
        doomed = cuda_graphs.checked(graphs)
        modes = {self._raw: "abort"}
        teardown = RawTeardown(current_context(), modes, Budget.of(timeout), graphs=doomed)
        return _result_of(teardown, self._raw)

    def __enter__(self) -> Communicator:
        _WithBlock.open.append(_WithBlock(self._raw))
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        entered = [block for block in _WithBlock.open if block.raw is self._raw]
        block = entered[-1] if entered else _WithBlock(self._raw)
        block.end(interpreter.as_failure(error))

    def __repr__(self) -> str:
        return f"<Communicator {self.name!r}>"

    def __reduce__(self) -> str:
        raise TypeError("a Communicator owns its handle, so it cannot be copied or pickled")


def _is_busy(phase: Phase, error: NcclResult) -> bool:
    if error.is_error or phase in (Phase.CLOSING, Phase.CLOSED):
        return False
    return phase is Phase.INITIALIZING or error is NcclResult.IN_PROGRESS


def _why_not_adoptable(value: object) -> str:
    if any(kind.__name__.startswith("ProcessGroup") for kind in type(value).__mro__):
        return (
            "torch frees its own communicators, so a group needs no adoption; "
            "pass it as it is to status, teardown or destroy_process_group"
        )
    return f"adopt takes {_ADOPTABLE}, not {type(value).__name__}"


def _result_of(teardown: RawTeardown, raw: RawHandle) -> Result:
    """Runs it. If the owner had further communicators, the worst result stands for them all."""
    is_repeated = raw.native.wait(0)
    teardown.begin()
    teardown.wait_until_over()
    report = teardown.report(logs=False)
    if not is_repeated:
        log_escalations(report)
    return worst_of(report.results)


def adopt_owner(
    context: Context,
    owner: owners.Owner,
    name: str | None = None,
    device: int | None = None,
    library: libraries.Path | None = None,
    *,
    wakes: bool = True,
) -> RawHandle:
    """The owner then holds the handle, and its own destroy and abort come to us."""
    if not owner.handle():
        raise ValueError(f"this {type(owner.source).__name__} holds no handle")
    raw = RawHandle.adopt(context, owner.handle(), owner, name, device, library, wakes=wakes)

    def destroy() -> None:
        if raw.native.wait(0):
            return
        begun = context.communicators.begun_ends
        begun.append(_like_nccls_destroy(context, [raw], None))
        # As in NCCL, of several ranks in one process only the last one's destroy waits.
        if not any(map(raw.may_be_other_end_of, context.communicators.usable())):
            while begun:
                _raise_unless_clean(begun.pop().wait())

    def abort() -> None:
        _result_of(RawTeardown(context, {raw: "abort"}, Budget.of(timing.TEARDOWN_TIMEOUT)), raw)

    try:
        owner.take_over(raw.native, destroy, abort)
        raw.remember_owner()
    except BaseException:
        raw.native.disown()
        raise
    return raw


# The `with` block.


@functools.cache
def _typed_peer_timeout(text: str) -> float:
    """Whoever set the variable may not own the job, so a mistake costs only one warning."""
    try:
        return arguments.typed_seconds(_PEER_TIMEOUT_VARIABLE, text)
    except ValueError as error:
        log(logging.WARNING, None, f"ignoring what is wrong: {error}")
        return timing.PEER_TIMEOUT


def _peer_timeout(context: Context) -> float:
    if context.peer_timeout is not None:
        return context.peer_timeout
    text = os.environ.get(_PEER_TIMEOUT_VARIABLE)
    return _typed_peer_timeout(text) if text else timing.PEER_TIMEOUT


def _like_nccls_destroy(
    context: Context, handles: list[RawHandle], error: BaseException | None
) -> RawTeardown:
    """Begins the teardown of a caller that has named no deadline, and so must lose no healthy
    work."""
    teardown = RawTeardown(
        context,
        dict.fromkeys(handles, "auto"),
        Budget.of(timing.TEARDOWN_TIMEOUT, grace=timing.STANDSTILL),
        error=error,
        peer_timeout=_peer_timeout(context),
    )
    teardown.begin()
    return teardown


def _raise_unless_clean(report: Report) -> None:
    if not report.clean:
        raise TeardownError(f"{worst_of(report.results)}; its output must not be used")


class _WithBlock:
    """One open `with` block, for the thread that ends it.

    An inner block cannot always wait for its own free. NCCL's destroy waits for the communicator's
    other ranks, and an outer block may hold one of those. Any free waits for the whole device, and
    an outer block's communicator may be stuck on it. In both cases the outer block takes over.
    """

    open: list[_WithBlock] = []  # noqa: RUF012  Of all threads, outermost first.

    def __init__(self, raw: RawHandle) -> None:
        self._raw = weakref.ref(raw)  # A block that is never ended must not keep it.
        self._thread = threading.get_ident()
        self._other_ends: list[RawHandle] = []  # Of inner blocks, to be torn down with its own.
        self._inner_aborts: list[RawTeardown] = []  # Begun by inner blocks. Its end waits for them.

    @property
    def raw(self) -> RawHandle | None:
        return self._raw()

    def end(self, error: BaseException | None) -> None:
        if self in self.open:
            self.open.remove(self)
        handles = [raw for raw in (self.raw, *self._other_ends) if raw and _is_open(raw)]
        around = [block for block in self.open if block._thread == self._thread]
        around = [block for block in around if block.raw and block.raw.pointer()]
        if error is None and (partner := _holder_of_other_end(around, handles)):
            partner._other_ends += handles
            partner._inner_aborts += self._inner_aborts
            return

        teardown = _like_nccls_destroy(current_context(), handles, error)
        if around and not teardown.wait_unless_aborted():
            around[-1]._inner_aborts += [*self._inner_aborts, teardown]
            if error is None:
                name = handles[0].name
                raise TeardownError(f"{name} is being aborted; its output must not be used")
            return

        for abort in self._inner_aborts:
            abort.wait()
        report = teardown.wait()
        if error is None:
            _raise_unless_clean(report)


def _is_open(raw: RawHandle) -> bool:
    return raw.status().phase in (Phase.INITIALIZING, Phase.READY)


def _holder_of_other_end(blocks: list[_WithBlock], handles: list[RawHandle]) -> _WithBlock | None:
    for block in reversed(blocks):
        if (theirs := block.raw) and any(raw.may_be_other_end_of(theirs) for raw in handles):
            return block
    return None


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
