"""Finds out whom a block is waiting for, shortly before its abort takes the evidence away."""

from __future__ import annotations

from .._base import timing
from .._base.background_call import BackgroundCall
from .._communicators import ras
from .._job.process import Process
from .._report import Diagnosis, DiagnosisKind
from .targets import Targets

_MOST_MEMBERS = 64  # Each member asks RAS, and RAS asks every member.


class Lookout:
    """Its block owns it. Any thread may call, and nothing waits: no abort is held up for this."""

    def __init__(self, process: Process, targets: Targets) -> None:
        self._process, world = process, process.latest_world
        groups = [probe.group for probe in targets.probes]
        is_in_world = bool(groups) and all(map(process.torch.is_registered, groups))
        self._inquiry = None
        if world is not None and is_in_world and world.inquiries.can_survey():
            since = process.clock.now() - timing.LOOK
            self._inquiry = world.inquiries.about_stall(since, gave_up=True)
        self._ras = BackgroundCall(process.clock, "ask-ras", lambda: self._ask_ras(targets))

    def _ask_ras(self, targets: Targets) -> Diagnosis | None:
        torch, known = self._process.torch, [ras.known(comm) for comm in targets.raw]
        for probe in targets.probes:
            if len(ranks := torch.ranks_of(probe.group)) <= _MOST_MEMBERS and probe.uses_device:
                torch.bind_for_reading(self._process.torch.current_device())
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
