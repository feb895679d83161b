"""What work one teardown's aborts discard, and whether that fails the job."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from .._base.clock import Deadline
from .._base.stop import Cause, StopSignal
from .._report import Outcome, Reason, Result
from .._torch.target import Kind, Target
from .decision import Decision
from .drain import Drain
from .request import Request


class Losses:
    """For the one thread that runs the teardown. `running_hooks` names the hooks that were given up
    and are still going, and `notes` are the report's."""

    def __init__(
        self,
        request: Request,
        rank: int,
        stop: StopSignal,
        running_hooks: Callable[[], list[str]],
        notes: list[str],
    ) -> None:
        self._rank, self._stop, self._running_hooks, self._notes = rank, stop, running_hooks, notes
        self._whole_world = request.whole_world
        is_patched_call = request.keep_gloo_open and request.peer_timeout is not None
        self._can_fail_job = request.error is None and (request.whole_world or is_patched_call)
        self._in_flight: dict[str, str] | None = None
        # The failure of a peer over which work in flight was aborted.
        self.aborted_for_peer: Cause | None = None
        # What was lost to an abort that the program did not ask for, and is not told of.
        self.discarded = ""

    def weigh(
        self, targets: Sequence[Target], decision: Decision, drain: Drain, end: Deadline
    ) -> str:
        """Call before the frees. Returns the reason to leave NCCL's backends alone, if any."""
        aborted = [t for t in targets if t.uses_nccl and decision.cause_for(t, Kind.NCCL)]
        if all(target.mode == "abort" for target in aborted):  # The program knows what it discards.
            return ""
        hooks = self._running_hooks()
        in_flight = drain.work_in_flight(end, ask_device=bool(hooks))
        if in_flight is None:
            return ""
        if hooks:
            return f"not aborted, because {hooks[0]} is still running and would go on with garbage"
        self._in_flight = in_flight
        self._notes.append("work was in flight, so its output must not be used")
        failure = self._stop.cause
        by_peer = failure and failure.reason is Reason.ERROR and failure.rank != self._rank
        self.aborted_for_peer = decision.peer_failure() or (failure if by_peer else None)
        return ""

    def count(self, targets: Sequence[Target], results: list[Result], *, dead: bool) -> None:
        """An error at hand asks for an abort. So does the explicit call for a subgroup, after which
        the program reads the report and goes on."""
        in_flight = self._in_flight
        if not self._can_fail_job:
            return
        for target, result in zip(targets, results, strict=True):
            if target.mode == "abort" or result.clean or not target.uses_nccl:
                continue
            was_aborted = result.outcome is Outcome.ABORTED
            if dead:
                self.discarded = "the device has an error"
            elif in_flight and target.name in in_flight and was_aborted:
                operation = in_flight[target.name].rpartition(":")[2]
                self.discarded = f"{operation} on group {target.label!r} never finished"
            elif in_flight is not None and (self._whole_world or (was_aborted and not in_flight)):
                self.discarded = self.discarded or "work on the device never finished"
