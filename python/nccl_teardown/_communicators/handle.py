"""One ncclComm_t that we own, whichever object the program knows it by.

The native worker does all that can block. This is its Python side: the name, the library that had
the handle before, the reason for an abort, and the `Result`.
"""

from __future__ import annotations

import logging
import sys
import threading
import warnings
import weakref
from typing import Any

from .. import _core
from .._base import early_wake
from .._base import library as libraries
from .._base.background_call import BackgroundCall
from .._base.clock import Latch
from .._base.stop import Cause
from .._context import Context
from .._errors import DEAD_CONTEXT, NcclResult, describe
from .._exit import watch_exit
from .._report import Aliases, Outcome, Reason, Result, log
from . import owners
from . import status as statuses
from .status import Phase, Status

_PHASES = list(Phase)
# By id, for the owners that can hold no attribute. Once nothing holds an open handle, its owner is
# on its own again. One whose teardown has begun is kept, with its owner, for its status.
_adopted_by_id: weakref.WeakValueDictionary[int, RawHandle] = weakref.WeakValueDictionary()
_kept_for_status: set[RawHandle] = set()
_KEPT_SOCKETS = "it had not connected, and NCCL leaks a few sockets with such an init"
_ONLY_OUR_REFERENCES = 2  # The Owner's, and the argument of sys.getrefcount.


def unpack(packed: int) -> tuple[Phase, NcclResult]:
    code, phase = divmod(packed, len(_PHASES))
    return _PHASES[phase], NcclResult(code)


# By their packed values. Making none keeps a poll near the cost of NCCL's own call.
_USUAL = {
    code * len(_PHASES) + _PHASES.index(phase): Status(phase, code)
    for phase in (Phase.INITIALIZING, Phase.READY)
    for code in (NcclResult.SUCCESS, NcclResult.IN_PROGRESS)
}
ALL_IS_WELL = _USUAL[_PHASES.index(Phase.READY)]


def prepare_wake(context: Context, library: _core.Library) -> bool:
    """False, and nothing is changed, if the job in charge or a variable has turned it off."""
    if not context.wake_proxies or early_wake.why_off():
        return False
    early_wake.prepare(library)
    return True


class RawHandle:
    """A Communicator or an adopted owner holds it. Any thread may call, and nothing here waits.

    Collecting an open one warns, and leaves the handle allocated.
    """

    def __init__(
        self,
        context: Context,
        native: _core.Communicator,
        library: _core.Library,
        name: str,
        *,
        owner: owners.Owner | None = None,
        unique_id: bytes | None = None,
    ) -> None:
        self._context = context
        self.native = native
        self.library = library
        self.name = name
        self.owner = owner
        self.unique_id = unique_id  # Known if we made it.
        self.aliases = Aliases()  # The objects that the program knows it by.
        self.is_claimed = False  # Whether a Communicator has been made for it.
        self.watched_streams: set[int] = set()
        self.was_joining = False  # Whether its teardown began before its peers had come.
        self._has_begun: Latch[None] = Latch()
        self._cause: Latch[Cause] = Latch()  # The first reason for an abort.
        if owner is not None:
            self.aliases.add(owner.source)
        context.communicators.add(self)

    @classmethod
    def adopt(
        cls,
        context: Context,
        pointer: int,
        owner: owners.Owner | None,
        name: str | None = None,
        device: int | None = None,
        library: libraries.Path | None = None,
        *,
        wakes: bool = True,
    ) -> RawHandle:
        """The caller must then call `remember_owner`, or disown it."""
        if library is None and owner is not None:
            library = owner.library()
        bound = libraries.loaded(library)
        for other in context.communicators.all():
            other.notice_owners_free()  # This handle may have the address of that one.
        if wakes:
            prepare_wake(context, bound)
        native = _core.Communicator.adopt(bound, pointer, device)
        return cls(context, native, bound, f"{pointer:#x}" if name is None else name, owner=owner)

    @staticmethod
    def of(owner: owners.Owner) -> RawHandle | None:
        """None unless it has been adopted."""
        if owner.can_hold_attributes:
            found: RawHandle | None = vars(owner.source).get(owners.ADOPTED)
            return found
        return _adopted_by_id.get(id(owner.source))

    def remember_owner(self) -> None:
        assert self.owner is not None
        if self.owner.can_hold_attributes:
            setattr(self.owner.source, owners.ADOPTED, self)
        else:
            _adopted_by_id[id(self.owner.source)] = self

    def _keep_for_status(self) -> None:
        for other in _kept_for_status.copy():
            assert other.owner is not None
            if sys.getrefcount(other.owner.source) <= _ONLY_OUR_REFERENCES:
                _kept_for_status.discard(other)
        _kept_for_status.add(self)

    def with_children(self) -> list[RawHandle]:
        """Itself, and the communicators that its owner has made and would free with it."""
        family = [self]
        for source in [] if self.owner is None else self.owner.children():
            if (owner := owners.owner_of(source)) is None:
                continue
            child = RawHandle.of(owner)
            if child is None and owner.handle():
                name = f"{self.name}/{len(family)}"
                child = RawHandle.adopt(
                    self._context, owner.handle(), owner, name, self.device, wakes=False
                )
                child.remember_owner()
            if child is not None:
                family.append(child)
        return family

    def notice_owners_free(self) -> None:
        """Call before touching the handle. A call that we could not take over may have freed it."""
        owner = self.owner
        # In this order, since our own teardown also takes the owner's handle away.
        if owner is not None and not owner.handle() and not self._has_begun.is_set:
            self.native.freed_elsewhere(owner.own_free() is Outcome.ABORTED)
            self._has_begun.set(None)

    # Its state.

    @property
    def device(self) -> int:
        return self.native.device

    def pointer(self) -> int:
        """0 unless it is ready. One that is still joining has no work, and may be impossible to
        abort."""
        self.notice_owners_free()
        try:
            return self.native.handle()
        except RuntimeError:
            return 0

    def status(self, stream: Any = None) -> Status:
        if self.owner is not None:
            self.notice_owners_free()
        if stream is None:
            packed = self.native.status()
            return _USUAL.get(packed) or self._status(packed, None)
        address = self.watch(stream)
        return self._status(self.native.status(), address)

    def watch(self, stream: Any) -> int:
        """Checks the argument, and returns the stream's address."""
        address = statuses.stream_address(stream, self.device)
        self.watched_streams.add(address)
        return address

    def _status(self, packed: int, stream: int | None) -> Status:
        phase, error = unpack(packed)
        if phase is Phase.CLOSED:
            message = statuses.nccls_words(self.library, error)
            return statuses.closed(Outcome(self.native.result()[0]), error, message)
        age = self.native.in_progress_for()
        status = statuses.of_open_handle(self.library, phase, error, self.device, stream, age)
        if self.native.is_aborted():  # Asked last, since the abort may be what ended the work.
            return Status(Phase.CLOSING, status.error, message=status.message)
        return status

    def may_be_other_end_of(self, other: RawHandle) -> bool:
        """Whether they may be two ranks of one communicator. NCCL does not tell."""
        if self.unique_id and other.unique_id:
            return self.unique_id == other.unique_id
        own, theirs = self.native.membership(), other.native.membership()
        if own is None or theirs is None:
            return self.device != other.device
        return own[1] == theirs[1] and own[0] != theirs[0] and self.device != other.device

    # Its teardown.

    def begin_teardown(self, mode: str, cause: Cause | None, grace: float, wake: bool) -> Closing:
        """With a `cause` it aborts, and otherwise it destroys. Harmless if repeated, and an abort
        escalates a destroy. The calling thread must make no more calls on the handle."""
        self.notice_owners_free()
        if cause is not None:
            self._cause.set(cause)
        cause = self._cause.value
        watch_exit(self._context)
        self._context.communicators.discard(self)
        if self.unique_id is not None and self.status().phase is Phase.INITIALIZING:
            self.was_joining = True
        if self._has_begun.set(None) and self.owner is not None and self.owner.handle():
            self._clean_up(self.owner.disarm(is_graceful=cause is None))
            if not self.owner.can_hold_attributes:
                self._keep_for_status()
        wake = wake and prepare_wake(self._context, self.library)
        if cause is None:
            self.native.request_destroy(grace, wake)
        else:
            self.native.request_abort(wake)
        return Closing(self, mode, cause)

    def abort_for(self, cause: Cause) -> Closing:
        return self.begin_teardown("abort", cause, 0, wake=True)

    def _clean_up(self, function: owners.Close | None) -> None:
        """Runs the owner's clean-up as a user of the handle, so that the free waits for it."""
        native, user = self.native, id(self)
        if function is None or not native.begin_use(user):
            return

        def run() -> None:
            try:
                native.bind_thread()
                function()
            except Exception as error:
                log(
                    logging.WARNING,
                    None,
                    f"could not close what it had registered: {describe(error)}",
                )
            finally:
                native.end_use(user)

        if BackgroundCall(self._context.clock, "clean-up", run).error:
            native.end_use(user)

    def begin_use(self) -> bool:
        """For the calling thread, which may then make calls until its `native.end_use`."""
        self.notice_owners_free()
        return self.native.begin_use(threading.get_ident())

    def __del__(self, warn: Any = warnings.warn) -> None:
        if self.owner is not None and not self.owner.handle():
            self.notice_owners_free()
        elif self.native.disown() and (self.owner is None or self.owner.can_hold_attributes):
            text = f"<Communicator {self.name!r}> was never destroyed or aborted"
            warn(text, ResourceWarning, source=self)


class Closing:
    """One call's view of a handle's teardown, which goes on if this is dropped.

    `cause` is why the handle had been told to abort, by this call or by an earlier one.
    """

    def __init__(self, handle: RawHandle, mode: str, cause: Cause | None) -> None:
        self.handle = handle
        self.wait = handle.native.wait
        self.cause = cause
        self._mode = mode

    def result(self) -> Result:
        outcome_text, reason_text, code, call, seconds, phases = self.handle.native.result()
        outcome = Outcome(outcome_text)
        reason = Reason(reason_text)
        error = NcclResult(code)
        detail = error.name if error.is_error else ""
        if outcome is Outcome.ABANDONED:
            detail = f"still in {call}"
        elif call == "its owner":
            detail = "its owner had freed it"
        elif outcome is Outcome.FAILED and call == "the CUDA context":
            detail = DEAD_CONTEXT
        elif outcome is Outcome.FAILED:
            detail = f"{call} returned {error.name}"
        elif outcome is Outcome.ABORTED and reason is Reason.REQUESTED:
            # Without a cause of its own, this destroy was escalated by another call.
            cause = self.cause or Cause(Reason.INTERRUPTED, "another call asked for an abort")
            reason = cause.reason
            detail = cause.detail or detail
        if outcome is Outcome.ABORTED and self.handle.was_joining:
            detail = "; ".join(filter(None, [detail, _KEPT_SOCKETS]))
        return Result(
            self.handle.name,
            self._mode,
            outcome,
            reason,
            seconds,
            detail,
            error if error.is_error else None,
            phases=phases,
            _aliases=self.handle.aliases,
        )
