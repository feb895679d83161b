"""What a failed job's rank owes the launcher and its peers before it exits."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable
from pathlib import Path

from .._base import timing
from .._base.background_call import BackgroundCall
from .._base.clock import Latch
from .._base.stop import Cause
from .._errors import describe, traceback_of
from .._report import Diagnosis, Reason
from .._world.blockage import Blockage
from .._world.context import Context
from .._world.world import World
from . import error_file
from .error_file import Failure
from .exit_status import ExitStatus
from .hook_queue import HookQueue
from .node import Sign
from .options import Options
from .termination_log import TerminationLog
from .watchdog import Watchdog
from .writers import Writers


class Aftermath:
    """The Process owns it. Any thread may call. The two waits last as long as the peers' saves and
    the culprit's exit, each of which has a limit, and end early after SIGTERM.

    A launcher signals every rank once the first has exited, and blames that one. So nobody exits
    while a save is in flight, and then the culprit goes first.
    """

    def __init__(
        self,
        context: Context,
        hooks: HookQueue,
        exit_status: ExitStatus,
        options: Callable[[], Options | None],
        watchdog: Watchdog,
        log_path: Callable[[], Path | None],
    ) -> None:
        self._watchdog, self.termination_log = watchdog, TerminationLog(context, log_path)
        self._context, self._clock, self._system = context, context.clock, context.system
        self._hooks, self._exit, self._options = hooks, exit_status, options
        self.writers = Writers()
        self.is_launched = False  # Whether this process is the runner's own, and no child of it.
        self._saving, self._culprit = Sign(context, "saving"), Sign(context, "culprit")
        self._longest_save = 0.0
        self._failure: Failure | None = None
        # A world that was aborted over an exception, which the program may yet survive.
        self._suspected: Failure | None = None
        self._keeping, self._attempt_ended = Latch[None](), Latch[None]()
        self._culprits_time = timing.TEARDOWN_TIMEOUT + timing.EXIT_TIMEOUT

    def new_attempt(self, world: World | None) -> None:
        """Call when a world begins, or a guard with no world: the last failure was not fatal."""
        self._attempt_ended.set(None)
        self._keeping, self._attempt_ended = Latch(), Latch()
        if self._failure is not None and self._speaks_for_process(self._failure):
            error_file.remove()
        self.termination_log.new_attempt()
        self._failure = self._suspected = None
        self._culprit.hide()
        if world is not None and world.peers is not None:
            for sign in (self._saving, self._culprit):
                sign.join(world.peers.job_name)

    def hide_signs(self) -> None:
        """For the child of a fork, which would keep its parent's alive."""
        self._saving.hide()
        self._culprit.hide()

    # Saves.

    def saves_changed(self, added: float = 0.0) -> None:
        """`added` is the timeout of a new one. The sign goes up before any failure, so that it is
        there even if this rank is too busy to hear of that."""
        if added > self._longest_save or not self._hooks.has_local_saves():
            self._longest_save = added
        if not self._hooks.has_local_saves():
            self._saving.hide()
        elif added:
            self._saving.show(self._longest_save)

    def _keep_saves(self, world: World, over: Latch[None]) -> None:
        """Tells the peers for how long this rank has something to save."""
        began, blockage = self._clock.now(), Blockage(self._context)
        stuck: set[threading.Thread] = set()
        while True:
            # A hook that has not started counts only where this rank is about to be made to run it.
            options = self._options()
            soon = options is not None and options.on_peer_failure == "exit"
            soon &= self._clock.now() < began + timing.HOOKS_START
            works = [w for w in self._hooks.local_work(began, queued=soon) if w.thread not in stuck]
            self._saving.show(max(w.timeout for w in works)) if works else self._saving.hide()
            inquiry = world.inquiries.of_end()
            is_inquiring = inquiry is not None and inquiry.is_open()
            world.tell_saving(bool(works) or is_inquiring or self._awaits_records())
            for thread in {work.thread for work in works if work.thread and world.uses_nccl()}:
                if blockage.holds(thread, over):
                    stuck.add(thread)
            if self._clock.after(timing.THREAD_LOOK).wait(over):
                return

    def _awaits_records(self) -> bool:
        """Only where the error came first. After a peer's failure the records say nothing new."""
        failure = self._failure
        is_first = failure is not None and failure.cause.rank == failure.rank
        return is_first and self._watchdog.is_dumping(peers_too=True)

    # The failure.

    def world_failed(self, world: World) -> None:
        """Call once the world's stop signal is set. Harmless if repeated, and never blocks."""
        cause, over = world.stop.failure.value, self._attempt_ended
        if cause is None or not self._keeping.set(None):
            return
        if self._options() is not None:
            own = "" if self._failure is None else self._failure.own
            found = world.inquiries.diagnosis()
            self._record(Failure(world.rank, cause, self._clock.wall(), own, found), write=False)

        def run() -> None:
            self._write()
            self._keep_saves(world, over)

        BackgroundCall(self._clock, "keep-saves", run)

    def note_error(self, error: BaseException) -> None:
        """For the error that ends this rank's job, once the peers have been told."""
        own = traceback_of(error)
        if (known := self._failure or self._suspected) is None:
            known = Failure(None, Cause(Reason.ERROR, describe(error)), self._clock.wall())
        self._record(dataclasses.replace(known, own=own))

    def note_diagnosis(self, diagnosis: Diagnosis | None) -> None:
        if self._failure is not None and diagnosis is not None:
            self._record(dataclasses.replace(self._failure, diagnosis=diagnosis))

    def suspect(self, world: World, cause: Cause) -> None:
        """Call when the world is aborted over an exception, which need not end the job."""
        if self._failure is None:
            at = self._clock.wall() if self._suspected is None else self._suspected.at
            self._suspected = Failure(world.rank, cause, at, diagnosis=world.inquiries.diagnosis())
            self._claim(self._suspected)

    def _record(self, failure: Failure, *, write: bool = True) -> None:
        self._failure = failure
        self._claim(failure)
        if write:
            self._write()

    def _claim(self, failure: Failure) -> None:
        self._culprit.show(self._culprits_time) if self._leads(failure) else self._culprit.hide()

    def _leads(self, failure: Failure) -> bool:
        """Whether this node's other ranks wait for this one's exit. One that is hung keeps them, so
        it leads only if it will be ended, and the launcher has no other way to learn its name."""
        launcher, options = self._system.launcher(), self._options()
        needs_order = launcher is not None and not launcher.reads_error_files
        will_end = options is None or options.on_peer_failure == "exit"
        return failure.is_culprit and (failure.arose_here or (needs_order and will_end))

    def is_awaited_by_launcher(self) -> bool:
        """Whether this rank is to blame, and its peers only keep the launcher's signal from it."""
        failure, launcher = self._failure, self._system.launcher()
        return bool(failure and failure.is_culprit and launcher and launcher.keeps_first_code)

    def would_hide_culprits_code(self) -> bool:
        """Whether the code of a signal would, since the launcher reports the highest."""
        failure, launcher = self._failure, self._system.launcher()
        return bool(failure and not failure.is_culprit and launcher and launcher.keeps_highest_code)

    def exit_has_begun(self) -> None:
        """Call once no handler of ours stands between SIGTERM and the process's death."""
        if self.would_hide_culprits_code():
            self._system.exit_1_on_sigterm()

    def _speaks_for_process(self, failure: Failure) -> bool:
        """A child that is no rank has inherited the name of its parent's error file."""
        return failure.rank is not None or self.is_launched

    def _write(self) -> None:
        if (failure := self._failure) is not None and self._speaks_for_process(failure):
            error_file.write(failure, self._clock.wall())
            self.termination_log.write(failure)

    # The waits.

    def wait_for_saves(self, world: World | None, *, exiting: bool = False) -> None:
        """Call when this rank's own saves have ended. With `exiting`, it first lets go of what a
        peer's save may be waiting for, as its exit would."""
        if exiting:
            self.writers.kill()
            hurry = self._context.hurry
            self._clock.never().poll(lambda: hurry.notice.is_set or not self._awaits_records())
        if world is not None:
            self.note_diagnosis(world.inquiries.diagnosis(timing.FOREVER))
            world.say_farewell(exiting=exiting)
        self._saving.wait_for_others(self._stay_alive)

    def before_exit(self) -> None:
        """The last step. The error file is written again, since `@record` may have replaced it."""
        if (failure := self._failure) is None:
            return
        self.exit_has_begun()
        self._write()
        self.wait_for_saves(None, exiting=True)
        if not self._leads(failure):
            self._let_culprit_go_first(failure)

    def _let_culprit_go_first(self, failure: Failure) -> None:
        """It may be on another node, or the launcher may look only now and then. Such a launcher's
        signal is the proof that it has seen an exit."""
        self._culprit.wait_for_others(self._stay_alive)
        launcher, is_signalled = self._system.launcher(), self._context.hurry.notice
        has_culprit = failure.cause.rank is not None and not failure.is_culprit
        if launcher and launcher.keeps_first_code and has_culprit and not is_signalled.is_set:
            self._stay_alive()
            self._clock.after(timing.LAUNCHER_LOOK).wait(is_signalled)
            self._culprit.wait_for_others(self._stay_alive)

    def _stay_alive(self) -> None:
        if not self._context.hurry.notice.is_set:
            self._exit.postpone(timing.FINALIZE_LIMIT)
