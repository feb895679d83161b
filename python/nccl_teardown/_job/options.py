"""The options that the guard, install() and the runner share."""

from __future__ import annotations

import dataclasses
import signal
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
    hang_warning: float | None = timing.HANG_WARNING
    hang_timeout: float | None = None

    @property
    def ends_hung(self) -> bool:
        """Whether a rank that others have waited for in vain is ended."""
        return self.on_peer_failure == "exit" or self.hang_timeout is not None

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"termination_log": self.termination_log and str(self.termination_log)}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Options:
        path = data["termination_log"]
        return dataclasses.replace(cls(**data), termination_log=path and Path(path))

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
        hang_warning: object = hang_warning,
        hang_timeout: object = hang_timeout,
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
            arguments.limit("hang_warning", hang_warning),
            arguments.limit("hang_timeout", hang_timeout),
        )
