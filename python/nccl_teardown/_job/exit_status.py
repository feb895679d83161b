"""The exit code, as a function of what happened, and the timer that bounds the exit."""

from __future__ import annotations

import dataclasses
import logging
import signal
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

from .._base import timing
from .._base.system import System
from .._report import HookResult, Report, log


@dataclass(frozen=True)
class Facts:
    # The code that the program chose. None until its job has ended, and where Python hides it.
    program: int | None = None
    # The code of an error that the job met at its end, where nothing could raise it.
    ending: int = 0
    # Whether a hook or a save did not finish, and no exception has told the program so.
    unsaved: bool = False
    preempted: bool = False
    # The code that the user chose for finished work whose teardown leaked, if it did.
    leaked: int = 0
    preempted_by: int = signal.SIGTERM


def exit_code(facts: Facts) -> int:
    """A failure never becomes 0, and the program's own failure keeps its code."""
    if facts.program or facts.ending:
        return facts.program or facts.ending
    if facts.unsaved or facts.program is None:
        return 128 + facts.preempted_by if facts.preempted else 1
    return facts.leaked


class ExitStatus:
    """The Process owns it. Any thread or signal handler may call, and nothing here waits.

    Others tell it what happened; only it decides the code. `not_run` lists the hooks that are
    still queued.
    """

    def __init__(self, system: System, not_run: Callable[[], list[HookResult]]) -> None:
        self._system, self._not_run = system, not_run
        self._known: dict[str, Any] = {}
        # All by id. A result is a value, and two losses can be equal.
        self._lost: dict[int, HookResult] = {}
        self._excused: dict[int, HookResult] = {}
        self._reports: dict[int, Report] = {}
        self._failed_attempts: list[Report] = []
        self._timer_is_armed = False
        self.skips_finalization = False  # Whether the process is to end right after atexit.

    def note(self, **facts: Any) -> None:
        """Records fields of `Facts`."""
        self._known.update(facts)
        if self._timer_is_armed:
            self._system.arm_exit_timer(timing.FOREVER, self.code())

    # Hooks and saves.

    def note_lost(self, result: HookResult) -> None:
        self._lost[id(result)] = result

    def lost(self) -> list[HookResult]:
        return list(self._lost.values())

    def note_report(self, report: Report) -> None:
        """If the program raises `report`, it has been told of the hooks in it."""
        if any(hook.status != "finished" for hook in report.hooks):
            self._reports[id(report)] = report

    def excuse(self, results: Iterable[HookResult]) -> None:
        self._excused.update((id(result), result) for result in results)

    def note_attempt(self, report: Report, *, failed: bool) -> None:
        """A training run that succeeds makes up for the saves that its failed attempts lost."""
        if failed:
            self._failed_attempts.append(report)
        while not failed and self._failed_attempts:
            self.excuse(self._failed_attempts.pop().hooks)

    def untold(self, results: Iterable[HookResult]) -> list[HookResult]:
        raised = [report for report in tuple(self._reports.values()) if report._raised]
        told = {id(hook) for report in raised for hook in report.hooks} | self._excused.keys()
        return [result for result in results if id(result) not in told]

    def _unsaved(self) -> list[HookResult]:
        return self.untold([*self._lost.values(), *self._not_run()])

    # The code.

    def code(self, **assumed: Any) -> int:
        facts = Facts(unsaved=bool(self._unsaved()), **self._known)
        return exit_code(dataclasses.replace(facts, **assumed))

    def code_in_place_of_0(self) -> int:
        """What to exit with if the program's own code turns out to be 0. Logs a lost save."""
        if not (self._known.get("program") or self._known.get("ending")):
            unsaved = self._unsaved()
            if any(result.status != "skipped" for result in unsaved):
                log(logging.ERROR, None, "a save was lost, so this process will not exit 0")
            for result in unsaved:
                if result.status == "skipped":
                    log(logging.ERROR, None, f"{result}, so this process will not exit 0")
        return self.code(program=0)

    def enforce(self) -> None:
        """Call once nothing more can happen."""
        if code := self.code_in_place_of_0():
            self._system.replace_exit_0(code)

    def bound(self, limit: float) -> None:
        """Ends the process in `limit` seconds, after dumping its stacks.

        Only for the runner, or an exit that has begun. A library call never ends its host.
        """
        first, self._timer_is_armed = not self._timer_is_armed, True
        self._system.arm_exit_timer(limit, self.code())
        if first:
            self._system.prepare_for_exit_timer(limit)

    def postpone(self, limit: float) -> None:
        """Makes a timer that is armed wait at least `limit` seconds from now."""
        if self._timer_is_armed:
            self._system.postpone_exit_timer(limit)

    def exit_now(self) -> NoReturn:
        self._system.exit_now(self.code())
