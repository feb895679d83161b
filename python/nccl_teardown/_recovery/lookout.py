"""Finds out whom a block is waiting for, shortly before its abort takes the evidence away."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._base import timing
from .._base.background_call import BackgroundCall
from .._communicators import ras
from .._context import Context
from .._report import Diagnosis, DiagnosisKind
from .targets import Targets

if TYPE_CHECKING:
    from .._world.inquiry import Inquiry

_MOST_MEMBERS = 64  # Each member asks RAS, and RAS asks every member.


class Lookout:
    """Its block owns it. Any thread may call, and nothing waits: no abort is held up for this."""

    def __init__(self, context: Context, targets: Targets) -> None:
        self._context = context
        self._inquiry = self._ask_ranks(targets) if targets.probes else None
        self._ras = BackgroundCall(context.clock, "ask-ras", lambda: self._ask_ras(targets))

    def _ask_ranks(self, targets: Targets) -> Inquiry | None:
        """Only guarded ranks answer, and only for the world's groups."""
        from .._teardown.worlds import current_worlds

        world = current_worlds().latest
        is_in_world = all(self._context.torch.is_registered(p.group) for p in targets.probes)
        if world is None or not is_in_world or not world.inquiries.can_survey():
            return None
        return world.inquiries.about_stall(self._context.clock.now() - timing.LOOK, gave_up=True)

    def _ask_ras(self, targets: Targets) -> Diagnosis | None:
        known = [ras.Known(handle.name, handle.pointer()) for handle in targets.raw]
        for probe in targets.probes:
            torch = self._context.torch
            if len(ranks := torch.ranks_of(probe.group)) <= _MOST_MEMBERS and probe.uses_device:
                torch.bind_for_reading(torch.current_device())
                known += [ras.Known(probe.name, h, ranks) for h in torch.handles_of(probe.backends)]
        listed = ras.communicators(known) if known else None
        return ras.diagnose([comm for comm in listed if "name" in comm]) if listed else None

    def diagnosis(self) -> Diagnosis:
        answer = None if self._inquiry is None else self._inquiry.answer.value
        found = [answer.finding.diagnosis] if answer and answer.finding.awaited else []
        found += filter(None, [self._ras.value])
        text = "no member is known to be missing. The work may only have been slow."
        unknown = Diagnosis(DiagnosisKind.UNKNOWN, [], text)
        return next((one for one in found if one.culprits), unknown)
