"""The only Python code that ends the process or changes its exit code.

- `Exit.now`: for a step of `policy.py` that begins with EXIT. Also for a child of multiprocessing
  that has lost a save, and would otherwise exit with 0.
- `Exit.bound`: a timer, for a process that is leaving already. Its deadline is `exit_timeout` after
  a failure under the runner, `preempt_timeout` after a signal that is fatal or whose handler has
  called sys.exit, `hang_timeout` for the interpreter's own end, and FINALIZE_LIMIT behind a free,
  a save or a group that is stuck.
- `Exit.enforce`: the program exits with 0, and `exit_code_for` says otherwise.

Two native threads stand in when Python cannot run at all: `csrc/exit_timer.cpp` after a signal that
the program does not handle, and `csrc/watchdog.cpp` after an NCCL error.
"""

from __future__ import annotations

import dataclasses
import logging
from dataclasses import dataclass
from typing import Any, NoReturn

from .._base import timing
from .._base.background_call import BackgroundCall
from .._base.clock import Latch
from .._base.stop import Cause
from .._context import Context
from .._errors import describe, traceback_of
from .._report import Diagnosis, Reason, log
from .._world.world import World
from .children import Children
from .failure_files import Failure, TerminationLog, remove_error_file, write_error_file
from .save_barrier import SaveBarrier, Sign
from .save_queue import SaveQueue
from .watchdog import Watchdog


@dataclass(frozen=True)
class Facts:
    # The code that the program chose. None until its job has ended, and where Python hides it.
    program: int | None = None
    # The code of an error that the job met at its end, where nothing could raise it.
    ending: int = 0
    # Whether a save or some work did not finish, and no exception has told the program so.
    unsaved: bool = False
    signal: int = 0  # One that has come, and that the program does not handle.
    # The code that the user chose for finished work whose teardown leaked, if it did.
    leaked: int = 0


def exit_code_for(facts: Facts) -> int:
    """A failure never becomes 0, and the program's own failure keeps its code. A negative code is
    death by that signal."""
    if facts.program or facts.ending or facts.signal:
        return facts.program or facts.ending or -facts.signal
    return 1 if facts.unsaved or facts.program is None else facts.leaked


class Exit:
    """The Process owns it. Any thread or signal handler may call. Only the two waits block: for the
    peers' saves and the culprit's exit, each of which has a limit, and less after SIGTERM.

    A launcher signals every rank once the first has exited, and blames that one. So nobody exits
    while a save is in flight, and then the culprit goes first.
    """

    def __init__(self, context: Context, saves: SaveQueue, watchdog: Watchdog) -> None:
        self._context, self._clock, self._system = context, context.clock, context.system
        self._saves, self._watchdog = saves, watchdog
        self.termination_log, self.children = TerminationLog(context), Children()
        self.is_launched = False  # Whether this process is the runner's own, and no child of it.
        self.ends_hung_rank = True  # False under on_peer_failure="report".
        self.has_begun = Latch[None]()  # Set once a side thread is ending the process.
        # What work patched calls have discarded, and whether a new world makes up for it.
        self._discarded: dict[str, bool] = {}
        self._known: dict[str, Any] = {}
        self._timer_is_armed = self._is_first_signalled = False
        self._culprit = Sign(context, "culprit")
        self.failure: Failure | None = None
        # A world that was aborted over an exception, which the program may yet survive.
        self._suspected: Failure | None = None
        self._barrier = Latch[tuple[SaveBarrier | None, float]]()  # With the time of the failure.

    def new_attempt(self, world: World | None) -> None:
        """Call when a world begins, or a guard with no world: the last failure was not fatal."""
        if self.failure is not None and self._speaks_for_process(self.failure):
            remove_error_file()
        self.termination_log.new_attempt()
        self.failure = self._suspected = None
        self._barrier = Latch()
        self._culprit.hide()
        if world is not None:
            self._discarded = {k: v for k, v in self._discarded.items() if not v}
        if world is not None and world.peers is not None:
            for sign in (self._saves.sign, self._culprit):
                sign.join(world.peers.job_name)

    def hide_signs(self) -> None:
        """For the child of a fork, which would keep its parent's alive."""
        self._saves.sign.hide()
        self._culprit.hide()

    # The code.

    def note(self, **facts: Any) -> None:
        """Records fields of `Facts`."""
        self._known.update(facts)
        if self._timer_is_armed:
            self._system.arm_exit_timer(timing.FOREVER, self.code())

    def note_signal(self, number: int) -> None:
        self._is_first_signalled = self.failure is None
        self.note(signal=number)

    def note_discarded(self, work: str, *, is_restart: bool) -> None:
        self._discarded[work] = is_restart and self._discarded.get(work, True)

    def code(self, **assumed: Any) -> int:
        facts = Facts(unsaved=bool(self._saves.unsaved() or self._discarded), **self._known)
        code = exit_code_for(dataclasses.replace(facts, **assumed))
        return 1 if code < 0 and self._would_hide_culprits_code() else code

    def code_in_place_of_0(self) -> int:
        """What to exit with if the program's own code turns out to be 0. Logs the reason."""
        if not (self._known.get("program") or self._known.get("ending")):
            unsaved = self._saves.unsaved()
            reasons = ["a save was lost"] * any(result.status != "skipped" for result in unsaved)
            reasons += [str(result) for result in unsaved if result.status == "skipped"]
            for reason in (*reasons, *self._discarded):
                log(logging.ERROR, None, f"{reason}, so this process will not exit 0")
        return self.code(program=0)

    # The three ways.

    def enforce(self) -> None:
        """Call once nothing more can happen."""
        if code := self.code_in_place_of_0():
            self._system.replace_exit_0(code)

    def bound(self, limit: float) -> None:
        """Ends the process in `limit` seconds, after dumping its stacks."""
        first, self._timer_is_armed = not self._timer_is_armed, True
        self._system.arm_exit_timer(limit, self.code())
        if first:
            self._system.prepare_for_exit_timer(limit)

    def now(self) -> NoReturn:
        self.children.end()
        self._system.exit_now(self.code())

    def postpone(self, limit: float) -> None:
        """Makes a timer that is armed wait at least `limit` seconds from now."""
        if self._timer_is_armed:
            self._system.postpone_exit_timer(limit)

    # The failure, and its files.

    def follow_failure(self, world: World, *, is_guarded: bool) -> None:
        """Call again and again once the job has failed. Tells the peers whether this rank has
        something to save. Never blocks."""
        if (cause := world.stop.failure.value) is None:
            return
        can_tell = cause.rank is not None and world.peers and world.failure_may_follow()
        barrier = SaveBarrier(world.peers.member) if can_tell and world.peers else None
        if self._barrier.set((barrier, self._clock.now())) and is_guarded:
            own = "" if self.failure is None else self.failure.own
            found = world.inquiries.diagnosis()
            self._record(Failure(world.rank, cause, self._clock.wall(), own, found), write=False)
            BackgroundCall(self._clock, "write-files", self._write)
        barrier, began = self._barrier.value or (None, 0)
        # A hook that has not started counts only where this rank is about to be made to run it.
        soon = is_guarded and self.ends_hung_rank and self._clock.now() < began + timing.HOOKS_START
        saves, sign = self._saves.under_way(began, queued=soon), self._saves.sign
        sign.show(max(save.timeout for save in saves)) if saves else sign.hide()
        is_inquiring = (inquiry := world.inquiries.of_end()) is not None and inquiry.is_open()
        if barrier is not None and not world.closed.is_set:
            barrier.tell(saving=bool(saves) or is_inquiring or self._awaits_records())

    def failed_for(self) -> float:
        return 0.0 if self._barrier.value is None else self._clock.now() - self._barrier.value[1]

    def note_error(self, error: BaseException) -> None:
        """For the error that ends this rank's job, once the peers have been told."""
        if (known := self.failure or self._suspected) is None:
            known = Failure(None, Cause(Reason.ERROR, describe(error)), self._clock.wall())
        self._record(dataclasses.replace(known, own=traceback_of(error)))

    def note_diagnosis(self, diagnosis: Diagnosis | None) -> None:
        if self.failure is not None and diagnosis is not None:
            self._record(dataclasses.replace(self.failure, diagnosis=diagnosis))

    def suspect(self, world: World, cause: Cause) -> None:
        """Call when the world is aborted over an exception, which need not end the job."""
        if self.failure is None:
            at = self._clock.wall() if self._suspected is None else self._suspected.at
            self._suspected = Failure(world.rank, cause, at, diagnosis=world.inquiries.diagnosis())
            self._claim(self._suspected)

    def _record(self, failure: Failure, *, write: bool = True) -> None:
        self.failure = failure
        self._claim(failure)
        if write:
            self._write()

    def _speaks_for_process(self, failure: Failure) -> bool:
        """A child that is no rank has inherited the name of its parent's error file."""
        return failure.rank is not None or self.is_launched

    def _write(self) -> None:
        if (failure := self.failure) is not None and self._speaks_for_process(failure):
            write_error_file(failure, self._clock.wall())
            self.termination_log.write(failure)

    # The order among the ranks.

    def _claim(self, failure: Failure) -> None:
        limit = timing.TEARDOWN_TIMEOUT + timing.EXIT_TIMEOUT
        self._culprit.show(limit) if self._leads(failure) else self._culprit.hide()

    def _leads(self, failure: Failure) -> bool:
        """Whether this node's other ranks wait for this one's exit. One that is hung keeps them, so
        it leads only if it will be ended, and the launcher has no other way to learn its name."""
        launcher = self._system.launcher()
        needs_order = launcher is not None and not launcher.reads_error_files
        return failure.is_culprit and (failure.arose_here or (needs_order and self.ends_hung_rank))

    def is_awaited_by_launcher(self) -> bool:
        """Whether this rank is to blame, and its peers only keep the launcher's signal from it."""
        failure, launcher = self.failure, self._system.launcher()
        return bool(failure and failure.is_culprit and launcher and launcher.keeps_first_code)

    def _would_hide_culprits_code(self) -> bool:
        """Whether the code of a signal would, since the launcher reports the highest."""
        failure, launcher = self.failure, self._system.launcher()
        is_victim = failure is not None and not failure.is_culprit and not self._is_first_signalled
        return is_victim and launcher is not None and launcher.keeps_highest_code

    def keep_code_low(self) -> None:
        """Call once no handler of ours stands between SIGTERM and the process's death."""
        if self._would_hide_culprits_code():
            self._system.exit_1_on_sigterm()

    def _awaits_records(self) -> bool:
        """Only where the error came first. After a peer's failure the records say nothing new."""
        is_first = self.failure is not None and self.failure.arose_here
        return is_first and self._watchdog.is_dumping(peers_too=True)

    def wait_for_saves(self, world: World | None, *, exiting: bool = False) -> None:
        """Call when this rank's own saves have ended. With `exiting`, it first lets go of what a
        peer's save may be waiting for, as its exit would."""
        hurry = self._context.hurry
        if exiting:
            self.children.kill_writers()
            self._clock.never().poll(lambda: hurry.notice.is_set or not self._awaits_records())
        if world is not None:
            self.note_diagnosis(world.inquiries.diagnosis(timing.FOREVER))
            if exiting:
                world.close_gloo()
            if (barrier := (self._barrier.value or (None,))[0]) and world.failure_may_follow():
                barrier.wait(hurry)
        self._saves.sign.wait_for_others(self._stay_alive)

    def wait_for_turn(self) -> None:
        """The last step. The error file is written again, since `@record` may have replaced it.

        The culprit may be on another node, or the launcher may look only now and then. Such a
        launcher's signal is the proof that it has seen an exit.
        """
        if (failure := self.failure) is None:
            return
        self._write()
        self.wait_for_saves(None, exiting=True)
        if self._leads(failure):
            return
        self._culprit.wait_for_others(self._stay_alive)
        launcher, is_signalled = self._system.launcher(), self._context.hurry.notice
        has_culprit = failure.cause.rank is not None and not failure.is_culprit
        if launcher and launcher.keeps_first_code and has_culprit and not is_signalled.is_set:
            self._stay_alive()
            self._clock.after(timing.LAUNCHER_LOOK).wait(is_signalled)
            self._culprit.wait_for_others(self._stay_alive)

    def _stay_alive(self) -> None:
        if not self._context.hurry.notice.is_set:
            self.postpone(timing.FINALIZE_LIMIT)
