"""The options that the guard, install() and the runner share."""

from __future__ import annotations

import signal
from dataclasses import dataclass
from pathlib import Path

from .._base import arguments, spelling, timing
from .._base.stop import PREEMPTING
from .failure_files import checked_path


@dataclass(frozen=True)
class Options:
    teardown_timeout: float = timing.TEARDOWN_TIMEOUT
    peer_timeout: float = timing.PEER_TIMEOUT
    on_peer_failure: str = "report"
    preempt_timeout: float = timing.PREEMPT_TIMEOUT
    wake_proxies: bool = False
    keep_watchdog: bool = False
    preempt_signals: tuple[signal.Signals, ...] = PREEMPTING
    termination_log: Path | None = None

    @classmethod
    def checked(
        cls,
        *,
        teardown_timeout: object,
        peer_timeout: object,
        wake_proxies: object,
        keep_watchdog: object,
        on_peer_failure: object = on_peer_failure,
        preempt_timeout: object = preempt_timeout,
        preempt_signals: object = preempt_signals,
        termination_log: object = termination_log,
    ) -> Options:
        if isinstance(on_peer_failure, str):
            on_peer_failure = spelling.plain(on_peer_failure)
        return cls(
            arguments.seconds("teardown_timeout", teardown_timeout),
            arguments.seconds("peer_timeout", peer_timeout),
            arguments.choice("on_peer_failure", on_peer_failure, ("report", "exit")),
            arguments.seconds("preempt_timeout", preempt_timeout),
            arguments.flag("wake_proxies", wake_proxies),
            arguments.flag("keep_watchdog", keep_watchdog),
            spelling.signals("preempt_signals", preempt_signals),
            checked_path("termination_log", termination_log),
        )
