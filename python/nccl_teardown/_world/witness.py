"""Takes this rank's evidence."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import traceback
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

from .._base import timing
from .._base.background_call import BackgroundCall
from .._base.clock import Deadline
from .._base.stop import Cause
from .._diagnosis import errors
from .._diagnosis.evidence import CAUSE, ENDING, SIGNAL, TRAINING, Evidence
from .._errors import describe
from .._report import Reason
from .._torch.target import Target
from .context import Context


@dataclass(frozen=True)
class View:
    """What a witness asks of its world. None of it blocks."""

    thread: Callable[[], threading.Thread]
    device: Callable[[], int | None]
    targets: Callable[[], Sequence[Target]]
    phase: Callable[[], str]
    being_freed: Callable[[], Collection[str]]  # The keys of those groups.
    facts: Callable[[], dict[str, Any]]  # Fields of Evidence that the job layer knows.


class Witness:
    """Its World owns it. Any thread may call, and only `take` waits, until its deadline at most."""

    def __init__(self, context: Context, view: View, rank: int, size: int) -> None:
        self._context, self._clock, self._view = context, context.clock, view
        self._rank, self._size = rank, size
        self._error: dict[str, Any] = {}
        self.evidence: Evidence | None = None  # The latest that was taken over real trouble.
        self.gave_up = False  # A teardown sets it while it knows that its work ran out of time.

    def note_error(self, error: BaseException, signal: str = "") -> None:
        """Keeps what the first error says, and not the error, which holds the program's tensors."""
        if not self._error:
            with contextlib.suppress(Exception):  # The failure goes on without a diagnosis.
                self._error = self._of_error(error, signal)

    def cause(self, text: str, traceback: str) -> Cause:
        """This rank's failure, with its origin if the error that was noted is no symptom."""
        cause = Cause(Reason.ERROR, text, self._rank, traceback=traceback)
        if self._error.get("error_is") != CAUSE:
            return cause
        origin = self._context.system.origin()
        return dataclasses.replace(cause, operation=self._error["error"], origin=origin)

    def _of_error(self, error: BaseException, signal: str = "") -> dict[str, Any]:
        kind, link = (SIGNAL, error) if signal else errors.classify(error)
        text = signal or (errors.with_place(link) if kind == CAUSE else describe(link)[:300])
        earlier = (e for e in errors.chain(link) if e is not link and errors.is_own_failure(e))
        handled = None if kind == CAUSE else next(earlier, None)
        found = {"error": text, "error_is": kind, "is_still": True}
        found["handling"] = errors.with_place(handled) if handled else ""
        frames = errors.frames_of(link)
        return found | (self._of_frames(frames) if frames else {})

    def _of_frames(self, frames: Sequence[tuple[FrameType, int]]) -> dict[str, Any]:
        stack, where = errors.describe_stack(frames)
        inner = [frame for frame, _ in frames]
        while inner and inner[-1].f_code.co_name == "_handle":  # Our signal handler raised there.
            inner.pop()
        call, group, peer = self._context.torch.call_in(inner, self._view.targets())
        return {
            "stack": stack,
            "where": where,
            "call": call,
            "call_group": group,
            "call_peer": peer,
        }

    def _of_thread(self) -> dict[str, Any]:
        system, thread = self._context.system, self._view.thread()
        handled, frame = system.handled_by(thread), system.place_of(thread).frame
        frames = list(traceback.walk_stack(frame))[::-1] if frame else []
        found = self._of_frames(frames)
        if handled is not None and errors.is_own_failure(handled):
            found["handling"] = errors.with_place(handled)
        elif handled is not None and errors.classify(handled)[0] != CAUSE:
            return self._of_error(handled)
        packages = (errors.package_of(frame) for frame, _ in reversed(frames))
        if next((p for p in packages if p in ("nccl_teardown", "__main__")), "") == "nccl_teardown":
            found["phase"] = ENDING
        return found

    def _is_still(self, deadline: Deadline) -> bool:
        """A thread that moves may be about to block, or to let an error out."""
        place_of, thread = self._context.system.place_of, self._view.thread()
        for _ in range(2):
            place, limit = place_of(thread), deadline.within(timing.STILL_THREAD)
            limit.poll(lambda: bool(self._error), timing.THREAD_LOOK)
            if self._error or place_of(thread) == place:
                return True
        return False

    def take(
        self, deadline: Deadline, *, brief: bool = False, keep: bool = True, **known: Any
    ) -> Evidence:
        """`brief` asks neither torch nor the device. `known` has fields of Evidence, and with
        "gloo_before" the time at which a teardown began to use Gloo itself."""
        found: dict[str, Any] = {"origin": self._context.system.origin()}
        gloo_before = known.pop("gloo_before", None)
        if not (brief or self._error) and self._view.phase() == TRAINING:
            found["is_still"] = self._is_still(deadline)
        of_thread, phase = self._of_thread(), self._view.phase()
        found |= of_thread | self._view.facts()
        if phase != TRAINING:
            found["phase"] = phase
        if self._error:
            found |= {"phase": TRAINING} | self._error
        found["gave_up"] = self.gave_up or found.get("gave_up", False)
        evidence = Evidence(self._rank, self._size, **(found | known))
        if not brief:
            evidence = self._with_groups(evidence, deadline, gloo_before)
        if keep:
            self.evidence = evidence
        return evidence

    def _with_groups(self, one: Evidence, deadline: Deadline, gloo_before: int | None) -> Evidence:
        torch, targets, device = self._context.torch, self._view.targets(), self._view.device()
        state = one.device
        if (
            not state
            and one.is_still | (one.phase != TRAINING)
            and any(t.uses_nccl for t in targets)
        ):
            idle = BackgroundCall(self._clock, "drain", torch.synchronize)
            ended = deadline.within(timing.DRAIN_LOOK).wait(idle.ended)
            state = "busy" if not ended else "" if idle.error else "idle"

        def read() -> Evidence:
            torch.try_to_bind(device)
            if torch.device_is_dead(device):
                return dataclasses.replace(one, device="dead")
            groups, recorded = torch.group_states(targets, state == "idle", gloo_before)
            doomed = self._view.being_freed()
            groups = [
                g._replace(is_being_freed=g.key.removesuffix("-gloo") in doomed) for g in groups
            ]
            is_unexplained = state == "busy" and all(op.done for g in groups for op in g.operations)
            graphs = one.has_graphs or (
                is_unexplained and torch.has_captured_graphs(timing.DRAIN_LOOK)
            )
            found = {"groups": tuple(groups), "has_recorder": recorded, "has_graphs": graphs}
            return dataclasses.replace(one, device=state, **found)  # type: ignore[arg-type]

        call = BackgroundCall(self._clock, "read-records", read)
        deadline.wait(call.ended)
        return call.value or dataclasses.replace(one, all_groups=False, phase=ENDING)
