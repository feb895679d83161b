"""The teardown of one communicator, from the request to its Result."""

from __future__ import annotations

from .. import _core
from .._base.stop import Cause
from .._context import current_context
from .._errors import DEAD_CONTEXT, NcclResult
from .._report import Outcome, Reason, Result


class Closing:
    """Asks the native worker to start. Never blocks; the worker goes on if this is dropped.

    `cause` is why the communicator has been told to abort, by this call or by an earlier one.
    """

    def __init__(
        self,
        native: _core.Communicator,
        name: str,
        mode: str,
        cause: Cause | None,
        grace: float,
        wake: bool,
    ) -> None:
        self._name, self._mode, self._cause = name, mode, cause
        self._native = native
        self.wait = native.wait
        current_context().watch_exit()
        if cause is None:
            native.request_destroy(grace, wake)
        else:
            native.request_abort(wake)

    def result(self) -> Result:
        outcome_text, reason_text, code, call, seconds = self._native.result()
        outcome, reason, error = Outcome(outcome_text), Reason(reason_text), NcclResult(code)
        detail = error.name if error.is_error else ""
        if outcome is Outcome.ABANDONED:
            detail = f"still in {call}"
        elif outcome is Outcome.FAILED and call == "the CUDA context":
            detail = DEAD_CONTEXT
        elif outcome is Outcome.FAILED:
            detail = f"{call} returned {error.name}"
        elif outcome is Outcome.ABORTED and reason is Reason.REQUESTED:
            # Without a cause of its own, this destroy was escalated by another call.
            cause = self._cause or Cause(Reason.INTERRUPTED, "another call asked for an abort")
            reason, detail = cause.reason, cause.detail or detail
        return Result(
            self._name,
            self._mode,
            outcome,
            reason,
            seconds,
            detail,
            error if error.is_error else None,
        )
