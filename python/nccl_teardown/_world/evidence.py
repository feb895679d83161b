"""Takes this rank's evidence."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import math
import os
import threading
import traceback
from types import FrameType
from typing import Any

from .._base import local_sockets, threads, timing
from .._base.background_call import BackgroundCall
from .._base.clock import Deadline
from .._base.stop import Cause, StopSignal
from .._context import Context
from .._diagnosis import errors
from .._diagnosis.evidence import (
    CAUSE,
    ENDING,
    FINISHED,
    LOST_WORK,
    SAVING,
    SIGNAL,
    TIMEOUT,
    TRAINING,
    Evidence,
)
from .._errors import describe, traceback_of
from .._report import Diagnosis, Reason
from .._torch.calls import Activity
from .progress import Progress, ProgressMeter
from .rank import LocalRank

WORKER = "worker/"  # Then its pid.
_MOST_THREADS, _SAMPLES = 4, 7
_NO_CALL = {"call": "", "call_group": "", "call_peer": -1, "call_members": "", "loader_worker": 0}


def cause_of(context: Context, rank: int, error: BaseException, text: str = "") -> Cause:
    """`error` as this rank's failure. It has an origin if it is no symptom."""
    cause = Cause(Reason.ERROR, text or describe(error), rank, traceback=traceback_of(error))
    with contextlib.suppress(Exception):  # The failure goes on without a diagnosis.
        if (kind := errors.classify(error)[0]) == CAUSE:
            place = errors.with_place(error)
            return dataclasses.replace(cause, operation=place, origin=context.system.origin())
        return dataclasses.replace(cause, timed_out=kind == TIMEOUT)
    return cause


def _phase_of(local: LocalRank) -> str:
    if running := local.teardowns.running:
        return FINISHED if any(t.whole_world and not t.has_error for t in running) else ENDING
    if local.teardowns.have_ended_world:
        return FINISHED
    return SAVING if local.is_saving else TRAINING


def _before_signal(frames: list[tuple[FrameType, int]]) -> list[tuple[FrameType, int]]:
    """Without our signal handler, if the thread has stopped in it."""
    ours = list(
        itertools.takewhile(lambda f: errors.package_of(f[0]) == "nccl_teardown", frames[::-1])
    )
    names = [frame.f_code.co_name for frame, _ in ours]
    return frames[: -1 - names.index("_handle_signal")] if "_handle_signal" in names else frames


def _frames_to(frame: FrameType | None) -> list[tuple[FrameType, int]]:
    return _before_signal(list(traceback.walk_stack(frame))[::-1] if frame else [])


def stack_of_main_thread() -> bytes:
    """What a DataLoader's worker answers on the socket WORKER, down to the program's own code."""
    frames = _frames_to(threads.place_of(threading.main_thread()).frame)
    starts = [n for n, (frame, _) in enumerate(frames) if frame.f_code.co_name == "_worker_loop"]
    stack, where = errors.describe_stack(frames[starts[-1] if starts else 0 :])
    own = where.partition(", under ")[0]
    return "\n".join(stack[: stack.index(own) + 1] if own in stack else stack).encode(
        errors="replace"
    )


class EvidenceTaker:
    """Its World owns it. Any thread may call, and only `take` and `current` wait, each for a
    limited time."""

    def __init__(self, context: Context, local: LocalRank, stop: StopSignal) -> None:
        self._context, self._clock, self._local, self._stop = context, context.clock, local, stop
        self.local, self._error = local, dict[str, Any]()
        self._current: tuple[BackgroundCall[Evidence], Deadline] | None = None
        self._lost_work: tuple[Diagnosis, Deadline] | None = None
        self.latest: Evidence | None = None  # Of those that were taken over real trouble.
        self.gave_up = False  # A teardown sets it while it knows that its work ran out of time.
        self.is_busy = False  # And this, while it knows that the device is.

    def note_error(self, error: BaseException, signal: str = "") -> None:
        """Keeps what the first error says, and not the error, which holds the program's tensors."""
        if not self._error:
            with contextlib.suppress(Exception):  # The failure goes on without a diagnosis.
                where = {} if error.__traceback__ else self._of_thread(is_stall=True)
                self._error = self._of_error(error, signal) | where

    def note_teardown(self, diagnosis: Diagnosis) -> None:
        """For a subgroup's, over which the program may be about to fail."""
        self._lost_work = diagnosis, self._clock.after(timing.TEARDOWN_TIMEOUT)

    def current(self) -> Evidence | None:
        """For a question to a running job. However often that comes, it costs little."""
        latest = self._current
        if latest is None or (latest[1].passed() and latest[0].ended.is_set):
            deadline = self._clock.after(timing.EVIDENCE_LIMIT - timing.STORE_PATIENCE)
            call = BackgroundCall(self._clock, "status", lambda: self.take(deadline, is_stall=True))
            self._current = latest = call, self._clock.after(timing.STATUS_REUSE)
        self._clock.after(timing.EVIDENCE_LIMIT).wait(latest[0].ended)
        return latest[0].value

    def call(self) -> dict[str, Any]:
        """The fields of Evidence that say where the training thread is."""
        frame = self._context.system.place_of(self._local.training_thread()).frame
        return self._of_frames(_frames_to(frame))

    def _of_error(self, error: BaseException, signal: str = "") -> dict[str, Any]:
        kind, link = (SIGNAL, error) if signal else errors.classify(error)
        text = signal or (errors.with_place(link) if kind == CAUSE else describe(link)[:300])
        earlier = (e for e in errors.chain(link) if e is not link and errors.is_own_failure(e))
        handled = None if kind == CAUSE else next(earlier, None)
        found = {"error": text, "error_is": kind, "is_still": True}
        found["handling"] = errors.with_place(handled) if handled else ""
        is_raised = kind == LOST_WORK and link.__traceback__ is not None  # A timeout's is not.
        if is_raised and (lost := self._lost_work) and not lost[1].passed():
            found["lost_work"] = json.dumps(lost[0].to_dict())
        frames = errors.frames_of(link)
        return found | (self._of_frames(frames) if frames else {})

    def _of_frames(self, frames: list[tuple[FrameType, int]]) -> dict[str, Any]:
        stack, where = errors.describe_stack(frames)
        inner = [frame for frame, _ in _before_signal(frames)]
        call = self._context.torch.call_in(inner, self._local.targets())
        return {"stack": stack, "where": where, **_NO_CALL, **call}

    def _of_others(self, worker: int) -> dict[str, Any]:
        """The program's other threads that are at work, and a DataLoader's worker."""
        trainer, places = self._local.training_thread(), []
        for thread in (thread for thread in threads.of_program() if thread is not trainer):
            if threads.is_working(thread) or threads.runs_programs_code(thread):
                stack, where = errors.describe_stack(_frames_to(threads.place_of(thread).frame))
                places += [f"{thread.name[:60]}: {where or place}" for place in stack[-1:]]
        found: dict[str, Any] = {"threads": tuple(places[:_MOST_THREADS])}
        deadline = self._clock.after(2 * timing.LOOK)
        with contextlib.suppress(OSError):
            if worker:
                with local_sockets.connect(f"{WORKER}{worker}", os.geteuid(), deadline) as link:
                    text = local_sockets.receive(link, deadline, 4096).decode(errors="replace")
                found["loader_stack"] = tuple(text.splitlines())
        return found

    def _of_thread(self, *, is_stall: bool) -> dict[str, Any]:
        system, thread = self._context.system, self._local.training_thread()
        handled, frame = system.handled_by(thread), system.place_of(thread).frame
        found = self._of_frames(frames := _frames_to(frame))
        found |= self._of_others(found["loader_worker"])
        if handled is not None and errors.is_own_failure(handled):
            found["handling"] = errors.with_place(handled)
        elif handled is not None and not is_stall and errors.classify(handled)[0] != CAUSE:
            return self._of_error(handled)
        is_in_ours = bool(frames) and errors.package_of(frames[-1][0]) == "nccl_teardown"
        return found | ({"phase": ENDING} if is_in_ours else {})

    def _progress(self, deadline: Deadline) -> Progress:
        """A thread that moves may be about to block, or to let an error out."""
        local, meter = self._local, ProgressMeter(self._context)
        thread, limit = local.training_thread(), deadline.shifted(-2 * timing.DRAIN_LOOK)
        is_in_ours = self._context.system.place_of(thread).module.startswith("nccl_teardown")
        if any(t.whole_world or is_in_ours for t in local.teardowns.draining()):
            return Progress(Activity.DEVICE, math.inf)  # It will start no more operations.
        if local.teardowns.running and is_in_ours:
            return Progress()
        while not (progress := meter.look(thread)).still_for > timing.LOOK:
            if limit.within(timing.LOOK / 2).poll(lambda: self._error) or limit.passed():
                break
        return progress

    def _computes(self) -> bool:
        """Short kernels, each of which is awaited, are never seen in one long wait."""
        thread, waits = self._local.training_thread(), 0
        for _ in range(_SAMPLES):
            waits += self._context.torch.activity_of(thread) is Activity.DEVICE
            self._clock.after(timing.FIRST_POLL).wait()
        return 2 * waits > _SAMPLES

    def take(
        self, deadline: Deadline, *, brief: bool = False, is_stall: bool = False, **known: Any
    ) -> Evidence:
        """`brief` asks neither torch nor the device. `known` has fields of Evidence, and with
        "gloo_before" the time at which a teardown began to use Gloo itself."""
        local, gloo_before = self._local, known.pop("gloo_before", None)
        found: dict[str, Any] = {"origin": self._context.system.origin()}
        found["has_world"] = local.has_world or local.teardowns.have_ended_world
        activity = Activity.WORKING
        if not (brief or self._error) and (is_stall or _phase_of(local) == TRAINING):
            progress = self._progress(deadline)
            is_still, activity = progress.still_for > timing.LOOK, progress.activity
            found |= {"is_still": is_still, "is_waiting": progress.is_waiting}
            found["device"] = "busy" if is_still and progress.activity is Activity.DEVICE else ""
            if is_stall and not is_still and local.stall.idle_for() >= timing.STANDSTILL:
                found["computes"] = self._computes()
        times = local.stall.waited(activity), local.stall.idle_for(), local.stall.exiting_for()
        for name, seconds in zip(("waited", "idle_for", "exiting_for"), times, strict=True):
            found[name] = round(float(seconds), 1)
        if is_stall:
            found["others_work"] = self._context.torch.others_work(
                local.training_thread(), daemons=True
            )
        found |= self._of_thread(is_stall=is_stall) | local.facts
        if (phase := _phase_of(local)) != TRAINING:
            found["phase"] = phase
        if self._error:
            found |= {"phase": TRAINING} | self._error
        found["freed"] = " ".join(local.teardowns.freed)
        found["gave_up"] = self.gave_up or found.get("gave_up", False)
        evidence = Evidence(local.rank, local.size, **(found | known))
        if local.has_world and not brief:
            # Only a rank that has failed, or is freeing its groups, can have no capture to spoil.
            has_failed = self._stop.has_failed and not self._context.only_observes
            may_ask = not is_stall and (has_failed or bool(local.teardowns.running))
            evidence = self._with_groups(evidence, deadline, gloo_before, may_ask_device=may_ask)
        if not is_stall:
            self.latest = evidence
        return evidence

    def _with_groups(
        self, one: Evidence, deadline: Deadline, gloo_before: int | None, *, may_ask_device: bool
    ) -> Evidence:
        torch, local, state = (
            self._context.torch,
            self._local,
            "busy" if self.is_busy else one.device,
        )
        targets = local.targets()
        device = local.device() if local.device_at_end is None else local.device_at_end
        is_at_rest = one.is_still or one.phase != TRAINING
        if may_ask_device and is_at_rest and not state and any(t.uses_nccl for t in targets):
            idle = BackgroundCall(self._clock, "drain", torch.synchronize)
            ended = deadline.within(timing.DRAIN_LOOK).wait(idle.ended)
            state = "busy" if not ended else "" if idle.error else "idle"

        def read() -> Evidence:
            torch.bind_for_reading(device)
            if may_ask_device and torch.device_is_dead(device):
                return dataclasses.replace(one, device="dead")
            groups, recorded = torch.group_states(targets, state == "idle", gloo_before)
            doomed = {key for teardown in local.teardowns.running for key in teardown.keys}
            groups = [
                g._replace(is_being_freed=g.key.removesuffix("-gloo") in doomed) for g in groups
            ]
            is_unexplained = state == "busy" and all(op.done for g in groups for op in g.operations)
            graphs = one.has_graphs or (
                is_unexplained and may_ask_device and torch.has_captured_graphs(timing.DRAIN_LOOK)
            )
            found = {"groups": tuple(groups), "has_recorder": recorded, "has_graphs": graphs}
            return dataclasses.replace(one, device=state, **found)  # type: ignore[arg-type]

        call = BackgroundCall(self._clock, "read-records", read)
        deadline.wait(call.ended)
        return call.value or dataclasses.replace(one, all_groups=False, phase=ENDING)
