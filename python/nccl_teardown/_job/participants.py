"""The job layer's part in every teardown of groups, whichever call began it.

These two are on the core's list of steps. `Saves` runs the hooks and waits for the saves before the
world goes. `Guards` does what a guard, the runner or install() adds, and nothing without one.
"""

from __future__ import annotations

import dataclasses

from .._base import timing
from .._base.stop import Cause
from .._errors import describe
from .._report import Diagnosis, DiagnosisKind, Reason
from .._teardown.claiming import Ending
from .._teardown.request import Request
from .._teardown.worlds import Participant
from .._torch.registries import Backend
from .._torch.watchdogs import QuietBackend
from .._world.world import World
from .process import Process
from .save_queue import Standing
from .supervisor import supervise
from .sweep import Sweep


def _standing_of(request: Request) -> Standing:
    if request.error is None:
        return Standing.WELL
    return Standing.IN_DOUBT if request.is_provisional else Standing.FAILED


class Saves(Participant):
    def __init__(self, process: Process) -> None:
        self._process = process

    def before_teardown(self, request: Request) -> Request:
        process = self._process
        if request.whole_world and request.runs_hooks:
            may_need_peers = request.error is None and process.saves.may_need_peers()
            if may_need_peers and (world := process.world()):
                world.listen_for_failures()
                supervise(process)
            bare = process.job is None and process.torch.world() is None
            hooks = process.run_saves(_standing_of(request), bare=bare)
            request = dataclasses.replace(request, hooks=hooks)
        return dataclasses.replace(request, overran=process.saves.overran())

    def after_teardown(self, request: Request, world: World | None, ending: Ending) -> None:
        report = ending.report
        report.hooks = list(request.hooks)
        lost = self._process.saves.own_losses(report.hooks)
        if lost and report.diagnosis is None and report.rank is not None:
            who = f"rank {report.rank} ({self._process.context.system.origin()})"
            summary = f"{who} lost a save: {lost[0]}."
            report.diagnosis = Diagnosis(DiagnosisKind.SAVE, [report.rank], summary)
        self._process.saves.note_report(report)


class Guards(Participant):
    def __init__(self, process: Process) -> None:
        self._process = process
        self._context = process.context

    def latest_world_changed(self, world: World | None) -> None:
        self._process.follow_world(world)

    def before_teardown(self, request: Request) -> Request:
        process = self._process
        if notice := self._context.hurry.notice.value:  # The launcher is about to kill.
            left = max(notice.cutoff.remaining(), timing.ABORT_RESERVE)
            request = dataclasses.replace(request, budget=request.budget.within(left))
        if (world := process.world()) is not None:
            process.share_facts(world)
        if not request.whole_world or process.options is None:
            return request

        communicators = self._context.communicators
        if request.users is None and communicators.usable():
            sweep = Sweep(self._context, request, communicators.kept_by(request.ending_job))
            request = dataclasses.replace(request, sweep=sweep)
        if world is None:
            return request
        if request.error is not None:
            process.exit.suspect(world, Cause(Reason.ERROR, describe(request.error), world.rank))
        elif request.mode != "abort" and (trouble := process.watchdog.trouble()):
            world.discarded = trouble.detail  # Even if that work has finished since.
        return request

    def after_teardown(self, request: Request, world: World | None, ending: Ending) -> None:
        process = self._process
        for recorder in process.recorders():
            recorder.note_results(ending.swept)
        if world is None or not request.whole_world:
            return
        if process.options is not None and world.peers and (first := world.peers.aborted_over()):
            process.exit.suspect(world, first)
        if process.job is not None and not (self._awaits_news(world) or world.teardowns.running):
            world.close(wait=False)

    def _awaits_news(self, world: World) -> bool:
        process = self._process
        is_listening = process.jobs or (world.is_monitored and process.options)
        return bool(is_listening) and world.failure_may_follow()

    def needs_past_world(self, world: World) -> bool:
        return self._process.job is not None or self._awaits_news(world)

    def stop_watching(self, backends: list[Backend]) -> None:
        self._process.watchdog.release(backends)

    def replaces_watchdog(self) -> bool:
        options = self._process.options
        return options is not None and not options.keep_watchdog

    def watch(self, backends: list[QuietBackend]) -> None:
        with self._process.lock:
            self._process.watchdog.take(backends)
        supervise(self._process)

    def exits_after_any_failure(self) -> bool:
        options = self._process.options
        return bool(self._process.jobs and options and options.on_peer_failure == "exit")
