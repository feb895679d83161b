"""Puts a job's report together from its hooks and its worlds."""

from __future__ import annotations

from .._base import timing
from .._report import HookResult, Outcome, Reason, Report, Result
from .._world.world import World
from .process import Process


class JobReport:
    """Its Job owns it. Any thread may call. Only `complete` waits, for the diagnosis.

    The report has every hook, the groups of the job's last world, and whatever its earlier worlds
    leaked. It does not matter who tore a group down, the job or the program.
    """

    def __init__(self, process: Process) -> None:
        self.report = Report()
        self._process = process
        self._hooks: dict[int, HookResult] = {}  # By id, since one can be noted twice.
        self._world: World | None = None
        self._past_leaks: list[Result] = []
        self._past_notes: list[str] = []
        self._communicators: list[Result] = []
        self._leaks_before = process.context.leaks.count()
        world = process.world()
        self._before = Report() if world is None else world.teardowns.report()

    def note_world(self, world: World) -> bool:
        """Returns whether it is a new one."""
        if world is self._world:
            return False
        past = self._of_world()
        self._past_leaks += [result for result in past.results if not result.released]
        self._past_notes = list(dict.fromkeys(self._past_notes + past.notes))
        self._leaks_before = self._process.context.leaks.count()
        self._world, self.report.rank = world, world.rank
        return True

    def note_hook(self, result: HookResult) -> None:
        self._hooks[id(result)] = result

    def note_communicators(self, results: list[Result]) -> None:
        self._communicators += results

    def hooks(self) -> list[HookResult]:
        """A hook that was skipped, and has since run or been removed, is not listed as skipped."""
        waiting = set(map(id, self._process.hooks.not_run()))
        noted = tuple(self._hooks.items())
        return [hook for key, hook in noted if hook.status != "skipped" or key in waiting]

    def _of_world(self) -> Report:
        """Without the subgroups that were torn down before the job began."""
        report = Report() if self._world is None else self._world.teardowns.report()
        old = set(map(id, self._before.results))
        results = [result for result in report.results if id(result) not in old]
        return Report(results, [], report.seconds, report.phases, report.notes)

    def complete(self, *, process_exits: bool = False) -> None:
        process, report, last = self._process, self.report, self._of_world()
        results = last.results
        if process_exits:
            targets = [] if self._world is None else self._world.targets()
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
        if self._world is not None:
            of_end = self._world.inquiries.diagnosis(timing.FOREVER)
            report.diagnosis = of_end or (
                None if report.clean else self._world.teardowns.report().diagnosis
            )
        report.doomed = process.context.leaks.doomed
        process.exit.note_report(report)
