"""Tears down a group that stands apart from the world: its members agree on its own store."""

from __future__ import annotations

import dataclasses

from .._base import timing
from .._base.background_call import BackgroundCall
from .._base.stop import StopSignal
from .._errors import describe
from .._report import Outcome, Reason, Report, Result, log_escalations
from .._torch.registries import Group
from .._torch.target import Target
from .context import Context
from .handover import Handover
from .membership import GroupMembership
from .peers import Peers
from .request import Request
from .teardowns import Ending, Teardowns


class ApartTeardown:
    """Starts at once, beside any other teardown. For the calling thread, and only `wait` blocks."""

    def __init__(
        self,
        context: Context,
        handover: Handover,
        request: Request,
        group: Group,
        device: int | None,
    ) -> None:
        self._context, self._clock, self._torch = context, context.clock, context.torch
        self._handover, self._device = handover, device
        self._name, self._mode = self._torch.name_of(group), request.mode_of(group)
        self._began = self._clock.now()
        self._limit = self._clock.after(
            timing.worst_destroy(request.budget.timeout, request.lead_time) + timing.BACKSTOP
        )
        own = dataclasses.replace(
            request, groups=[group], apart=[], companions=None, stay_registered=False
        )
        self._call = BackgroundCall(self._clock, "teardown", lambda: self._run(own, group))

    def _run(self, request: Request, group: Group) -> Ending:
        context, torch, claims = self._context, self._torch, self._context.claims
        if claims.owner_of(group) is None:
            parts = torch.backends_of(group)
            if claims.is_done(group) or (parts and all(map(claims.is_done, parts))):
                leak = next(filter(None, map(claims.leak_of, (group, *parts))), None)
                return Ending(Report([leak] if leak else []))
            torch.try_to_bind(self._device)
            if (
                not torch.is_registered(group)
                and torch.is_gone(group)
                and not claims.owner_of(group)
            ):
                return Ending()
        rank, size, stop, peers = group.rank(), group.size(), StopSignal(context.hurry), None
        if size > 1 and (store := torch.store_of(group)) is not None:
            peers = Peers(
                context, self._handover, store, stop, stop, rank, size, membership=GroupMembership
            )

        def target_of(group: Group, mode: str) -> Target:
            target = torch.target_of(group, mode)
            # Its name and its ranks' numbers can differ between its members.
            key = f"of-{target.size}"
            unclaimed = [
                (kind, backend)
                for kind, backend in target.backends
                if not (claims.is_done(backend) or claims.owner_of(backend))
            ]
            return dataclasses.replace(
                target, key=key, has_own_store=False, backends=unclaimed or target.backends
            )

        try:
            return Teardowns(context, rank, peers, stop, None, lambda: [group], target_of).run(
                request, self._device, list
            )
        finally:
            if peers is not None:
                peers.close()

    def wait(self) -> Ending:
        self._limit.wait(self._call.ended)
        if self._call.value is not None:
            return self._call.value
        state = (Outcome.ABANDONED, Reason.DEADLINE, "a call into torch is stuck")
        if (error := self._call.error) is not None:
            detail = f"its teardown could not begin, so it is as it was: {describe(error)}"
            state = (Outcome.FAILED, Reason.CALL_FAILED, detail)
        seconds = self._clock.now() - self._began
        report = Report([Result(self._name, self._mode, *state[:2], seconds, state[2])])
        log_escalations(report)
        return Ending(report)


def joined(first: Ending, others: list[Ending]) -> Ending:
    parts = [first, *others]
    report = dataclasses.replace(
        first.report,
        results=[result for part in parts for result in part.report.results],
        notes=list(dict.fromkeys(note for part in parts for note in part.report.notes)),
        phases=next((part.report.phases for part in parts if part.report.phases), {}),
        doomed=any(part.report.doomed for part in parts),
    )
    return Ending(
        report,
        next((part.aborted_for_peer for part in parts if part.aborted_for_peer), None),
        next((part.discarded for part in parts if part.discarded), ""),
    )
