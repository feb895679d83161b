"""The one way into a teardown of process groups. Its callers differ only in their request."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Iterable
from typing import Any

from .._base import interpreter, timing
from .._base.arguments import Modes, Seconds
from .._base.stop import Cause
from .._diagnosis.errors import is_own_loss
from .._errors import describe
from .._report import (
    Diagnosis,
    DiagnosisKind,
    HookResult,
    Reason,
    Report,
    log,
    log_escalations,
    lost_saves,
)
from .._world.apart import ApartTeardown, joined
from .._world.request import Hooks, Request
from .._world.teardowns import Ending
from .process import Process, current
from .sweep import Sweep


def _sweep_for(process: Process, request: Request, ending_job: object) -> Sweep | None:
    is_due = request.whole_world and request.users is None and process.options is not None
    if not (is_due and (usable := process.communicators.usable())):
        return None
    own = [comm for comm in process.communicators.made_during(ending_job) if comm in usable]
    error = None if request.error is None else Cause(Reason.ERROR, describe(request.error))
    return Sweep(process.context, usable, own, error, process.hooks.still_running)


def _swept(process: Process, request: Request, sweep: Sweep) -> Ending:
    if not sweep.has_begun:  # There is no world, or another call is tearing it down.
        end = process.clock.after(request.budget.timeout)
        if request.error is None and request.mode != "abort":
            sweep.clear_the_way(end.within(request.budget.grace), process.stop_signal())
        sweep.start_frees(end)
    # The exit frees them anyway.
    report = sweep.report(timing.ABORT_RESERVE if request.at_exit else timing.FOREVER)
    log_escalations(report)
    return Ending(report, discarded=sweep.discarded)


def end(process: Process, request: Request, ending_job: object = None) -> Ending:
    """Runs the hooks if the request is for the world, and then tears its groups down."""
    began = process.clock.now()
    process.watch_exit()
    hooks: list[HookResult] = []
    if request.whole_world and request.hooks is Hooks.RUN:
        bare = process.job is None and process.torch.world() is None
        hooks = process.run_hooks(success=request.error is None, bare=bare)
    if notice := process.sigterm.notice():
        left = timing.TEARDOWN_SHARE * notice.end.remaining()
        request = dataclasses.replace(request, budget=request.budget.within(left))

    world = process.world()  # Only now, since a hook may have ended it.
    leaks = process.context.leaks
    ending = Ending(Report(earlier_leaks=leaks.count(), doomed=leaks.doomed))
    sweep = _sweep_for(process, request, ending_job)
    named = [*(request.groups or ()), *request.apart]
    if request.whole_world or any(map(process.torch.is_of_mesh, named)):
        process.torch.clear_mesh_caches()
    device = process.device() if request.apart else None
    apart = [
        ApartTeardown(process.context, process.handover, request, group, device)
        for group in request.apart
    ]
    del named
    if world is not None and (request.groups is None or request.groups or not apart):
        request = dataclasses.replace(request, companions=sweep)
        guarded = request.whole_world and process.options is not None
        if guarded and request.error is not None:
            own = Cause(Reason.ERROR, describe(request.error), world.rank)
            process.aftermath.suspect(world, own)
        elif guarded and request.mode != "abort" and (trouble := process.watchdog.trouble()):
            world.discarded = trouble.detail  # Even if that work has finished since.
        ending = world.tear_down(request, process.hooks.still_running)
        if guarded and world.peers and (first := world.peers.aborted_over()):
            process.aftermath.suspect(world, first)
    others = [teardown.wait() for teardown in apart]
    raw = [] if sweep is None else [_swept(process, request, sweep)]
    ending = joined(ending, others + raw)
    ending.report.rank = None if world is None else world.rank
    for job in process.jobs:
        job.note_results([result for part in raw for result in part.report.results])
    if world is not None:
        world.discarded = world.discarded or ending.discarded
    if world is not None and request.whole_world:
        if request.hooks is Hooks.PUT_OFF:
            well = request.error is None and not world.usable.has_failed
            process.hooks.put_off(success=well and ending.report.clean)
        if process.job is None:
            process.let_go_of_past_world(wait=False)
        elif not (world.is_needed_after_teardown() or world.teardowns.are_running()):
            world.close(wait=False)

    report = dataclasses.replace(ending.report, hooks=hooks, seconds=process.clock.now() - began)
    lost = [hook for hook in lost_saves(hooks) if is_own_loss(hook)]
    if lost and report.diagnosis is None and report.rank is not None:
        who = f"rank {report.rank} ({process.context.system.origin()})"
        report.diagnosis = Diagnosis(
            DiagnosisKind.SAVE, [report.rank], f"{who} lost a save: {lost[0]}."
        )
    process.exit.note_report(report)
    return dataclasses.replace(ending, report=report)


def end_for_caller(process: Process, request: Request) -> Ending:
    """`end`, for a call that the program makes itself, perhaps while it handles an exception."""
    # Only the world takes that exception for its cause. Code often tears a subgroup down inside an
    # `except`, and carries on.
    if request.whole_world and request.error is None:
        request = dataclasses.replace(request, error=interpreter.handled_failure())
    ending = end(process, request)
    if skipped := [hook.name for hook in ending.report.hooks if hook.status == "skipped"]:
        # The exception may yet be caught, and then nothing else would tell of this until the exit.
        log(logging.WARNING, None, f"skipped because of an error: {', '.join(skipped)}")
    return ending


def destroy_process_group(
    group: Any = None,
    *,
    timeout: Seconds = 30,
    grace: Seconds | None = None,
    mode: Modes = "auto",
    error: BaseException | None = None,
    peer_timeout: Seconds | None = None,
    graphs: Iterable[Any] = (),
    wake_proxies: bool = False,
) -> Report:
    """Tears down one torch process group, a sequence of them, or the world, under a deadline.

    A group need not be in torch's registry. A bare backend or a DeviceMesh can stand for groups.

    A group is destroyed if all its members arrive within `grace` with their work done and ask for
    that; otherwise all of them abort it. `mode` is "auto", "destroy", "abort", or a mapping from
    groups to these. "auto" aborts at once after an error: `error`, a peer's, or for the world the
    exception being handled. `graphs` are CUDA graphs to reset first.

    Two waits come before `timeout` starts: the world's hooks, and `peer_timeout` for late peers.
    Trouble goes into the report. Only wrong arguments raise, and then nothing has been touched.
    """
    process = current()
    request = Request.checked(
        process.torch,
        group,
        timeout=timeout,
        grace=grace,
        mode=mode,
        error=error,
        peer_timeout=peer_timeout,
        graphs=graphs,
        wake_proxies=wake_proxies,
    )
    if process.world_is_inherited():
        raise RuntimeError(
            "these process groups were inherited across a fork; "
            "only the process that made them may tear them down"
        )
    return end_for_caller(process, request).report
