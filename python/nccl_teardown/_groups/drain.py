"""Finds out which NCCL groups have finished their work."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from .._calls import Call
from .._errors import describe
from .._policy import Cause, Deadline
from .._report import Reason
from . import devices, graphs
from . import torch_internals as internals
from .target import Target

_UNFINISHED = Cause(Reason.GRACE_EXPIRED, "its work did not finish")
_LOOK_EVERY = 0.25
_LOOK_LIMIT = 0.25


class Drain:
    """For the one thread that runs the teardown. No method blocks much past its deadline.

    An idle device proves that every group is drained, graph replays included. While it is busy,
    torch's flight recorder says which groups are to blame. If it cannot, all of them are.
    """

    def __init__(self, targets: Sequence[Target], device: int | None) -> None:
        self._device = device
        self._targets = [target for target in targets if target.uses_nccl]
        self._idle = Call(devices.synchronize_all) if self._targets else None
        self._has_graphs: bool | None = None

    def work_in_flight(self) -> bool:
        if self._idle is None or self._idle.wait(Deadline.after(0.02)):
            return False
        # On a busy host an idle device can be slow to say so.
        pending = Call(self._pending)
        return not self._idle.wait(Deadline.after(0.1), lambda: pending.value)

    def _pending(self) -> set[str]:
        devices.try_to_bind(self._device)  # The flight recorder queries CUDA events.
        return internals.groups_with_pending_work()

    def _errors(self) -> dict[str, Cause]:
        return {
            target.key: Cause(Reason.NCCL_ERROR, f"torch recorded {error.name}")
            for target in self._targets
            for kind, backend in target.backends
            if kind.is_nccl
            and hasattr(backend, "get_error")
            and (error := backend.get_error()).name != "SUCCESS"
        }

    def _busy(self) -> set[str]:
        names = self._pending()
        if names and self._has_graphs is None:
            self._has_graphs = bool(graphs.live())
        return {
            target.key
            for target in self._targets
            if target.name in names or not names or self._has_graphs
        }

    def wait(
        self, wanted: set[str], deadline: Deadline, unless: Callable[[], bool]
    ) -> dict[str, Cause]:
        """Waits for the groups with keys in `wanted`. Returns why some cannot be destroyed."""
        busy = wanted & {target.key for target in self._targets}
        errors: dict[str, Cause] = {}
        while self._idle is not None and busy:
            idle = self._idle.wait(deadline.within(_LOOK_EVERY), unless)
            if idle and self._idle.error is not None:
                return dict.fromkeys(busy, Cause(Reason.NCCL_ERROR, describe(self._idle.error)))
            look = Call(lambda idle=idle: (self._errors(), set() if idle else self._busy()))  # type: ignore[misc]
            if look.wait(max(deadline, Deadline.after(_LOOK_LIMIT)), unless) and look.value:
                errors |= {key: cause for key, cause in look.value[0].items() if key in wanted}
                busy = (wanted & look.value[1]) - errors.keys()
            if deadline.passed() or unless():
                break
        return dict.fromkeys(busy, _UNFINISHED) | errors
