"""Finds out that no rank is working: each one has either finished, or is blocked on its peers."""

from __future__ import annotations

from collections.abc import Callable

from .._base import timing
from .._base.interpreter import Place
from .._torch.seam import Torch
from .device_probe import DeviceProbe
from .finished import ROSTER_COUNT
from .membership import WORLD, Membership

_BLOCKED = f"{WORLD}/blocked"


class Standstill:
    """The Monitor owns it, for its watching thread. **Every method can block for ever.**

    A receive or a `new_group` has no count that a finished rank could publish, so nothing proves
    that it waits for that rank. This is only a suspicion, and all that it does is let the finished
    ranks go, as under plain torch they would have gone already.

    `training_place` gives None while this rank is tearing groups down.
    """

    def __init__(
        self,
        member: Membership,
        torch: Torch,
        training_place: Callable[[], Place | None],
        device: Callable[[], int | None],
    ) -> None:
        self._member, self._clock, self._torch = member, member.clock, torch
        self._training_place, self._device = training_place, device
        self._probe = DeviceProbe(member.clock, torch)
        self._last: object = None
        self._next_look = self._clock.never()
        self._counted = self._has_key = False

    def has_come(self) -> bool:
        """Call once for each heartbeat."""
        place, member = self._training_place(), self._member
        # Not the frame itself, which would keep the program's tensors alive.
        now = place and (id(place.frame), place.instruction)
        if place is None or now != self._last:
            self.withdraw()
            self._last, self._next_look = now, self._clock.after(timing.STANDSTILL)
            return False
        if not self._next_look.passed():
            return False
        self._next_look = self._clock.after(timing.STANDSTILL)
        if not member.client.has(member.key(ROSTER_COUNT)):  # Nobody has finished.
            return False
        if not (self._torch.is_communicating(place.module) or self._device_is_stuck()):
            self.withdraw()
            return False
        change, self._counted, self._has_key = int(not self._counted), True, True
        return member.count(_BLOCKED, change) + member.count(ROSTER_COUNT) >= member.size

    def _device_is_stuck(self) -> bool:
        self._torch.try_to_bind(self._device())
        if not self._torch.pending_work():
            return False
        # The classic backend's records of batched sends never complete, so the device decides.
        return not self._clock.after(timing.STUCK_DEVICE).wait(self._probe.idle())

    def withdraw(self) -> None:
        if self._counted:
            self._counted = False
            self._member.count(_BLOCKED, -1)

    def delete_keys(self) -> None:
        if self._has_key:
            self._member.client.delete(self._member.key(_BLOCKED))
