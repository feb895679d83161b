"""The one way into a teardown of process groups. Its callers differ only in their request."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Iterable
from typing import Any

from .._base import interpreter, timing
from .._base.arguments import Modes, Seconds
from .._base.stop import Cause
from .._diagnosis import errors
from .._errors import describe
from .._report import Diagnosis, DiagnosisKind, HookResult, Reason, Report, log
from .._teardown.claiming import Ending, tear_down
from .._teardown.request import Request
from .._teardown.sweep import Sweep
from .._world.world import World
from .current import current
from .process import Process
from .save_queue import Standing
from .supervisor import supervise


def standing_of(request: Request) -> Standing:
    if request.error is None:
        return Standing.WELL
    return Standing.IN_DOUBT if request.is_provisional else Standing.FAILED


def end(
    process: Process, request: Request, ending_job: object = None, *, runs_saves: bool = True
) -> Ending:
    """Runs the hooks if the request is for the world, and then tears its groups down."""
    context, began, hooks = process.context, process.clock.now(), list[HookResult]()
    context.watch_exit()
    if request.whole_world and runs_saves:
        if request.error is None and process.saves.may_need_peers() and (world := process.world()):
            world.listen_for_failures()
            supervise(process)
        bare = process.job is None and process.torch.world() is None
        hooks = process.run_saves(standing_of(request), bare=bare)
    request = dataclasses.replace(request, overran=process.saves.overran())
    if notice := context.hurry.notice.value:  # The launcher is about to kill.
        left = max(notice.cutoff.remaining(), timing.ABORT_RESERVE)
        request = dataclasses.replace(request, budget=request.budget.within(left))

    world, sweep = process.world(), None  # Only now, since a hook may have ended it.
    is_guarded_end = request.whole_world and process.options is not None
    if is_guarded_end and request.users is None and context.communicators.usable():
        sweep = Sweep(context, request, context.communicators.kept_by(ending_job))
    if world is not None:
        _before_teardown(process, world, request)
    ending, raw_results = tear_down(context, process.handover, world, request, sweep)
    for recorder in process.recorders():
        recorder.note_results(raw_results)
    if world is not None:
        _after_teardown(process, world, request, ending)

    report = dataclasses.replace(ending.report, hooks=hooks, seconds=process.clock.now() - began)
    lost = process.saves.own_losses(hooks)
    if lost and report.diagnosis is None and report.rank is not None:
        who = f"rank {report.rank} ({context.system.origin()})"
        report.diagnosis = Diagnosis(
            DiagnosisKind.SAVE, [report.rank], f"{who} lost a save: {lost[0]}."
        )
    process.saves.note_report(report)
    return dataclasses.replace(ending, report=report)


def _before_teardown(process: Process, world: World, request: Request) -> None:
    process.share_facts(world)
    error = request.error if request.whole_world else None
    # An exception that may yet be caught must not hide a later one.
    if error is not None and not (request.is_provisional and errors.is_own_failure(error)):
        world.evidence.note_error(process.cause_in(error))
    if not request.whole_world or process.options is None:
        return
    if error is not None:
        process.exit.suspect(world, Cause(Reason.ERROR, describe(error), world.rank))
    elif request.mode != "abort" and (trouble := process.watchdog.trouble()):
        world.discarded = trouble.detail  # Even if that work has finished since.


def _after_teardown(process: Process, world: World, request: Request, ending: Ending) -> None:
    if not request.is_provisional:
        world.discarded = world.discarded or ending.discarded
    if not request.whole_world:
        return
    if process.options is not None and world.peers and (first := world.peers.aborted_over()):
        process.exit.suspect(world, first)
    is_needed = world.failure_may_follow() and (
        process.jobs or (world.is_monitored and process.options)
    )
    if process.job is None and not is_needed:
        process.let_go_of_past_world(wait=False)
    elif not (is_needed or world.teardowns.running):
        world.close(wait=False)


def with_exception_in_hand(process: Process, request: Request) -> Request:
    """For a call that the program makes itself. Only the world takes that exception for its cause:
    code often tears a subgroup down inside an `except`, and carries on."""
    handled = interpreter.handled_failure()
    if request.error is not None or not request.whole_world or handled is None:
        return request
    is_proof = handled is process.context.system.uncaught() or errors.proves_failure(handled)
    return dataclasses.replace(request, error=handled, is_provisional=not is_proof)


def end_for_caller(process: Process, request: Request, *, runs_saves: bool = True) -> Ending:
    request = with_exception_in_hand(process, request)
    ending = end(process, request, runs_saves=runs_saves)
    if skipped := [hook.name for hook in ending.report.hooks if hook.status == "skipped"]:
        # The exception may yet be caught, and then nothing else would tell of this until the exit.
        what = (
            "put off because of an exception"
            if request.is_provisional
            else "skipped because of an error"
        )
        log(logging.WARNING, None, f"{what}: {', '.join(skipped)}")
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
    wake_proxies: bool = True,
) -> Report:
    """Tears down one torch process group, a sequence of them, or the world, under a deadline.

    A group need not be in torch's registry. A bare backend or a DeviceMesh can stand for groups.

    A group is destroyed if all its members arrive within `grace` with their work done and ask for
    that; otherwise all of them abort it. `mode` is "auto", "destroy", "abort", or a mapping from
    groups to these. "auto" aborts at once after `error` or a peer's. With an exception in hand it
    aborts the world once this rank's own work is done. `graphs` are CUDA graphs to reset first.

    Two waits come before `timeout` starts: the world's hooks, and `peer_timeout` for late peers.
    Work that is only slow gets `peer_timeout` too, unless you give `grace`.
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
