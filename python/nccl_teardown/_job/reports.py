"""A job's report, from its hooks and its worlds, and what goes into its file."""

from __future__ import annotations

import json
from typing import Any

from .._base import timing
from .._report import DiagnosisKind, HookResult, Outcome, Reason, Report, Result
from .._world.world import World
from .options import Options
from .process import Process
from .report_file import ReportFile


class JobReport:
    """Its Job owns it. Any thread may call. Only `complete` waits, for the diagnosis.

    The report has every hook, the groups of the job's last world, and whatever its earlier worlds
    leaked. It does not matter who tore a group down, the job or the program.
    """

    def __init__(self, process: Process) -> None:
        self.report = Report()
        self._process = process
        if not process.jobs:
            process.saves.results = {}
        self._earlier_hooks = process.saves.results.copy()
        self.world: World | None = None
        self._past_leaks: list[Result] = []
        self._past_notes: list[str] = []
        self._communicators: list[Result] = []
        self._leaks_before = process.context.leaks.count()
        world = process.world()
        self._before = Report() if world is None else world.teardowns.report()

    def note_world(self, world: World) -> bool:
        """Returns whether it is a new one."""
        if world is self.world:
            return False
        past = self._of_world()
        self._past_leaks += [result for result in past.results if not result.released]
        self._past_notes = list(dict.fromkeys(self._past_notes + past.notes))
        self._leaks_before = self._process.context.leaks.count()
        self.world, self.report.rank = world, world.rank
        return True

    def note_communicators(self, results: list[Result]) -> None:
        self._communicators += results

    def hooks(self) -> list[HookResult]:
        """A hook that was skipped, and has since run or been removed, is not listed as skipped."""
        saves = self._process.saves
        waiting = set(map(id, saves.not_run()))
        return [
            hook
            for key, hook in saves.results.copy().items()
            if (key in waiting if hook.status == "skipped" else key not in self._earlier_hooks)
        ]

    def _of_world(self) -> Report:
        """Without the subgroups that were torn down before the job began."""
        report = Report() if self.world is None else self.world.teardowns.report()
        old = set(map(id, self._before.results))
        results = [result for result in report.results if id(result) not in old]
        return Report(results, [], report.seconds, report.phases, report.notes)

    def complete(self, *, process_exits: bool = False) -> None:
        process, report, last = self._process, self.report, self._of_world()
        results = last.results
        if process_exits:
            targets = [] if self.world is None else self.world.local.targets()
            freed = {result.name for result in results if result.released}
            live = {
                t.name: (None, t.description, t.members) for t in targets if t.name not in freed
            }
            state = (Outcome.ABANDONED, Reason.PROCESS_EXIT, 0.0, "freed by the end of the process")
            results = [result for result in results if result.name not in live]
            results += [Result(name, "auto", *state, *live[name]) for name in sorted(live)]
        report.results = self._past_leaks + results + self._communicators
        report.hooks = self.hooks()
        report.notes = list(dict.fromkeys(self._past_notes + last.notes))
        report.seconds, report.phases = last.seconds, last.phases
        report.earlier_leaks = min(self._leaks_before, process.context.leaks.count())
        if self.world is not None:
            # An exception that the program went on to catch has explained nothing.
            was_caught = not (self.world.stop.has_failed or self.world.usable.proven_failure)
            found = None if report.clean else self.world.teardowns.report().diagnosis
            found = (
                None if found and found.kind is DiagnosisKind.EXCEPTION and was_caught else found
            )
            report.diagnosis = self.world.inquiries.diagnosis(timing.FOREVER) or found
        report.doomed = process.context.leaks.doomed
        process.saves.note_report(report)


class Recorder:
    """Keeps a job's report and its file up to date. Any thread may call."""

    def __init__(self, process: Process, file: ReportFile | None) -> None:
        self.process, self.file = process, file
        self._record = JobReport(process)
        self.report = self._record.report  # Complete once the job has ended.

    def note_world(self, world: World) -> None:
        if self._record.note_world(world) and self.file:
            self.file.update(world)

    def note_evidence(self) -> None:
        saves, is_due = (
            self.process.saves,
            self.process.signals.held or self.process.exit.has_begun.is_set,
        )
        saving = saves.under_way(self.process.clock.now(), queued=False) if is_due else []
        if self.file:
            self.file.more = self._more_for_file()
            self.file.update(self._record.world, [save.name for save in saving])

    def _more_for_file(self) -> dict[str, Any]:
        process, more = self.process, dict[str, Any]()
        if (warning := process.hang_warning) is not None:
            more["hang_warning"] = warning[0].to_dict() | {"goes_on": warning[1]}
        if seconds := round(process.hung_seconds, 1):
            more["hung_seconds"] = seconds
        if process.observed is not None:
            more["would_have"] = list(process.would_have)
        taker = process.evidence_taker() if process.latest_world is None else None
        if taker is not None and taker.latest is not None:
            more["evidence"] = json.loads(taker.latest.encode())
        return more

    def note_results(self, results: list[Result]) -> None:
        self._record.note_communicators(results)

    def note_exit_code(self, code: int) -> None:
        if self.file:
            self.file.note_exit_code(code)

    def conclude(self, error: BaseException | None, *, process_exits: bool = False) -> None:
        self._record.complete(process_exits=process_exits)
        if self.file:
            self.file.more = self._more_for_file()
            self.file.finish(self.report, error)

    def conclude_from_side(self, error: BaseException) -> None:
        self.conclude(error, process_exits=True)
        self.note_exit_code(self.process.exit.code())


def file_for(process: Process, options: Options) -> ReportFile | None:
    """None if there is no folder, or another way in is writing this process's file. A child of
    multiprocessing leaves its mark only once it has a world, since RANK is inherited."""
    if options.report_dir is None or any(one.file for one in process.recorders()):
        return None
    file = ReportFile(options.report_dir)
    if not (process.is_forked or process.context.system.is_multiprocessing_child()):
        file.mark_start()
    return file
