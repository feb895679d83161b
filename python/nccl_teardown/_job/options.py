"""The options that the guard, install() and the runner share."""

from __future__ import annotations

from dataclasses import dataclass

from .. import _policy


@dataclass(frozen=True)
class Options:
    teardown_timeout: float = 30.0
    peer_timeout: float = 600.0
    on_peer_failure: str = "report"
    preempt_timeout: float = 25.0
    wake_proxies: bool = False

    @classmethod
    def checked(
        cls,
        *,
        teardown_timeout: object,
        peer_timeout: object,
        wake_proxies: object,
        on_peer_failure: object = on_peer_failure,
        preempt_timeout: object = preempt_timeout,
    ) -> Options:
        return cls(
            _policy.seconds("teardown_timeout", teardown_timeout),
            _policy.seconds("peer_timeout", peer_timeout),
            _policy.choice("on_peer_failure", on_peer_failure, ("report", "exit")),
            _policy.seconds("preempt_timeout", preempt_timeout),
            _policy.flag("wake_proxies", wake_proxies),
        )
