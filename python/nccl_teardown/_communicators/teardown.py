"""The teardown of several communicators under one deadline."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Iterable
from typing import Any

from .._base import arguments, timing
from .._base.arguments import Budget, Modes, Seconds
from .._base.background_call import BackgroundCall
from .._base.clock import Clock
from .._errors import DEAD_CONTEXT
from .._report import Diagnosis, DiagnosisKind, Reason, Report, Result, log, log_escalations
from . import ras
from .communicator import Communicator


class PendingTeardown:
    """A teardown in progress, from `start_teardown`. Any thread may use it."""

    def __init__(
        self,
        communicators: list[Communicator],
        modes: list[str],
        budget: Budget,
        error: BaseException | None,
        wake_proxies: bool,
    ) -> None:
        self._start = time.monotonic()
        self._deadline = Clock().after(budget.timeout)
        self._known = list(map(ras.known, communicators))
        self._closings = [
            comm._begin(mode, error, budget.grace, wake_proxies)
            for comm, mode in zip(communicators, modes, strict=True)
        ]
        self._report: Report | None = None
        self._lock = threading.Lock()
        # RAS is asked before the abort, since a communicator leaves it as it is freed.
        self._ask_at = Clock().after(max(budget.grace - timing.RAS_LIMIT, budget.grace / 2))
        is_graceful = any(arguments.cause_to_abort(mode, error) is None for mode in modes)
        self._can_ask = is_graceful and all(
            c._library.version >= ras.FIRST_VERSION for c in communicators
        )
        self._asked: BackgroundCall[list[dict[str, Any]] | None] | None = None

    def _step(self, seconds: float) -> bool:
        until = Clock().after(seconds)
        if all(closing.wait(until.remaining()) for closing in self._closings):
            return True
        if self._can_ask and self._asked is None and self._ask_at.passed():
            self._asked = BackgroundCall(Clock(), "ask-ras", lambda: ras.communicators(self._known))
        return False

    def done(self) -> bool:
        """Whether `wait` would return at once."""
        return self._step(0) or self._deadline.passed()

    def wait(self) -> Report:
        """Waits until the deadline at most. Ctrl-C interrupts the wait, not the teardown."""
        self._deadline.wait_in_slices(self._step)
        with self._lock:
            if self._report is None:
                results = [closing.result() for closing in self._closings]
                longest = max((result.seconds for result in results), default=0.0)
                self._report = Report(results, seconds=min(longest, time.monotonic() - self._start))
                self._report.diagnosis = self._diagnose(results)
                log_escalations(self._report)
                if (found := self._report.diagnosis) is not None and found.culprits:
                    log(logging.ERROR, None, f"diagnosis: {found}")
            return self._report

    def _diagnose(self, results: list[Result]) -> Diagnosis | None:
        if any(result.detail == DEAD_CONTEXT for result in results):
            return Diagnosis(DiagnosisKind.DEVICE_ERROR, [], f"on this process, {DEAD_CONTEXT}.")
        reasons = {result.reason for result in results}
        if not reasons & {Reason.GRACE_EXPIRED, Reason.DEADLINE, Reason.NCCL_ERROR}:
            return None
        if self._asked is None and Reason.NCCL_ERROR in reasons:
            first = next(result for result in results if result.reason is Reason.NCCL_ERROR)
            return Diagnosis(DiagnosisKind.NETWORK_ERROR, [], f"{first.name!r} had {first.detail}.")
        return ras.diagnose(None if self._asked is None else self._asked.value)


def start_teardown(
    communicators: Iterable[Communicator],
    *,
    timeout: Seconds = 30,
    grace: Seconds | None = None,
    mode: Modes = "auto",
    error: BaseException | None = None,
    wake_proxies: bool = True,
) -> PendingTeardown:
    """Starts `teardown` and returns at once."""
    budget = Budget.of(timeout, grace)
    if not isinstance(communicators, Iterable):
        raise TypeError(f"expected a list of communicators, not {communicators!r}")
    given = list(communicators)
    for comm in given:
        if not isinstance(comm, Communicator):
            raise TypeError(f"expected a Communicator, not {comm!r}; see Communicator.adopt")
        comm._native.wait(0)  # Raises if it was inherited across a fork.
    unique = list(dict.fromkeys(given))
    modes = arguments.modes_for(unique, mode)
    wake = arguments.flag("wake_proxies", wake_proxies)
    return PendingTeardown(unique, modes, budget, arguments.failure(error), wake)


def teardown(
    communicators: Iterable[Communicator],
    *,
    timeout: Seconds = 30,
    grace: Seconds | None = None,
    mode: Modes = "auto",
    error: BaseException | None = None,
    wake_proxies: bool = True,
) -> Report:
    """Frees all of `communicators` at once, and returns within `timeout`.

    Each gets `grace` to finish its work and is then aborted. `mode` is "auto", "destroy", "abort",
    or a mapping from communicators to these; "auto" aborts at once if `error` is given. Trouble
    goes into the report. Only wrong arguments raise, and then nothing has been touched.
    """
    return start_teardown(
        communicators,
        timeout=timeout,
        grace=grace,
        mode=mode,
        error=error,
        wake_proxies=wake_proxies,
    ).wait()
