"""The one thread that looks at this rank, asks the policy, and takes its step."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import threading
import traceback

from .._base import interpreter, timing
from .._base.background_call import BackgroundCall
from .._base.clock import Clock
from .._base.stop import Cause
from .._diagnosis.analysis import Finding
from .._errors import describe, exit_code
from .._report import Reason, log
from .._store.monitor import as_error
from .._torch.calls import Activity
from .._world.inquiry import Inquiry
from .._world.progress import Progress, ProgressMeter, awaits_peer
from .._world.world import World
from .briefing import brief_deputy
from .hangs import HangWatch
from .options import Options
from .policy import Situation, State, Step, decide
from .process import Process
from .shutdown import stop_process
from .status_server import StatusServer

# The steps that NCCL_TEARDOWN=observe only notes. A signal ends the process with or without us.
_WOULD_HAVE = {
    Step.LET_PEERS_GO: "let the finished ranks stop waiting for this one",
    Step.ABORT_WORK: "aborted work that was proven stuck",
    Step.EXIT_AFTER_PEER: "ended this rank after its saves, because a peer had failed",
    Step.EXIT_AFTER_ERROR: "ended this rank after its saves, because of an NCCL error or a timeout",
    Step.EXIT_WITHOUT_PEER: "ended this rank, which was waiting for one that had gone",
    Step.EXIT_IN_CYCLE: "ended this rank, which was in a deadlock",
    Step.EXIT_AFTER_HANG: "ended the job after its saves, at the hang_timeout",
}


def log_traceback(
    rank: int | None, error: BaseException, why: str = "the job failed", level: int = logging.ERROR
) -> None:
    log(level, rank, f"{why}\n{''.join(traceback.format_exception(error)).rstrip()}")


def supervise(process: Process) -> None:
    """Makes sure that the thread runs, for as long as there is something to look after."""
    token = object()
    if _is_needed(process) and process.supervisors.setdefault(None, token) is token:
        if BackgroundCall(process.clock, "supervisor", Supervisor(process).run).error:
            process.supervisors.clear()
    else:
        process.context.changed.ring()


def watch_programs_end(process: Process) -> None:
    def ended(code: int | None) -> None:
        process.program_ended.set(None)
        supervise(process)

    if process.watches_programs_end.set(None):
        process.context.system.when_main_thread_ends(ended)


def _watched_options(process: Process) -> Options | None:
    """Those of whoever is in charge, or was last in a process that has yet to exit."""
    if process.is_finalizing or not (process.may_be_rank() or process.place):
        return None
    return (
        process.options
        or process.observed
        or (process.last_options if process.program_ended.is_set and process.place else None)
    )


def _is_needed(process: Process) -> bool:
    world, is_guarded = process.latest_world, process.options is not None and process.may_be_rank()
    has_duty = is_guarded or process.watchdog.has_backends() or process.signals.chained
    return bool(has_duty or _watched_options(process) or (world is not None and world.is_monitored))


def _rank_of(world: World | None) -> int | None:
    return None if world is None else world.rank


class _CycleSearch:
    """Asks the peers at growing intervals. Their evidence is not all of one moment, so an answer
    counts only if the next one says the same and this rank has stood still throughout."""

    def __init__(self, clock: Clock, reason: object = None) -> None:
        self._clock, self.reason = clock, reason
        self._inquiry: Inquiry | None = None
        self._next, self._pause, self._since = clock.after(0), timing.LATE, clock.now()
        self.findings: list[Finding] = []

    def follow(self, progress: Progress, rank: int, *, is_draining: bool) -> None:
        inquiry, now = self._inquiry, self._clock.now()
        if not (progress.stands_still or is_draining):  # A teardown starts no more operations.
            self._inquiry, self._since, self.findings = None, now - progress.still_for, []
        elif inquiry is not None and not inquiry.is_open():
            self._inquiry, self._since = None, inquiry.began
            found = None if (answer := inquiry.answer.value) is None else answer.finding
            is_grave = found is not None and (rank in found.stuck or found.nobody_works)
            self.findings = [*self.findings[-1:], found] if found and is_grave else []
            if len(self.findings) == 1:
                self._next = self._clock.after(0)

    def ask(self, world: World) -> None:
        if self._inquiry is None and self._next.passed():
            self._inquiry = world.inquiries.about_stall(self._since)
            self._next, self._pause = (
                self._clock.after(self._pause),
                min(2 * self._pause, timing.REMINDER),
            )

    def is_stuck(self, rank: int) -> bool:
        return sum(rank in found.stuck for found in self.findings) == 2

    def nobody_works(self) -> bool:
        return sum(found.nobody_works for found in self.findings) == 2


class Supervisor:
    """For its own thread. Between two looks it holds nothing of the program's."""

    def __init__(self, process: Process) -> None:
        self._process, self._context, self._clock = process, process.context, process.clock
        self._meter, self._search = ProgressMeter(process.context), _CycleSearch(process.clock)
        self._shown: object = None  # Stands for the exception that has been logged.
        self._hangs, self._status = HangWatch(process), StatusServer(process)
        self._holding: list[str] = []
        self._reported: object = None  # Stands for what the report files hold.

    def run(self) -> None:
        process = self._process
        try:
            while _is_needed(process):
                is_calm = self._look_safely()
                is_watching = process.signals.chained or process.watchdog.has_backends()
                pause = timing.HEARTBEAT if is_calm and not is_watching else timing.LOOK
                if (
                    0 < process.exit.failed_for() < timing.STANDSTILL
                ):  # The launcher is about to signal.
                    pause = timing.LONGEST_POLL
                with contextlib.suppress(Exception):  # As in a look.
                    self._be_reachable(pause)
                self._context.changed.sleep(pause)
        finally:
            self._hangs.forget()
            self._context.system.withdraw_brief()
            process.close_status_socket()
            process.supervisors.clear()
        supervise(process)  # Somebody may have needed it since the last look.

    def _be_reachable(self, pause: float) -> None:
        """For `nccl-teardown status`, and through a deputy if this thread cannot run again."""
        process, world, options = (
            self._process,
            self._process.latest_world,
            _watched_options(self._process),
        )
        taker = None if options is None else process.evidence_taker()
        self._status.look(world, taker)
        if options is None or taker is None or process.exit.has_begun.is_set:
            self._context.system.withdraw_brief()
        else:
            brief_deputy(process, world, taker, options, pause)

    def _look_safely(self) -> bool:
        """Returns whether nothing is amiss."""
        try:
            world = self._process.latest_world
            self._follow_events(world)
            situation = self._observe(world)
            if _watched_options(self._process) and (taker := self._process.evidence_taker()):
                situation = self._hangs.observe(situation, taker)
            if (step := decide(situation)) is not Step.GO_ON:
                self._take(step, world, situation)
            return self._search.reason is None
        except Exception as error:  # Other threads change torch's registries under it.
            log(logging.DEBUG, None, f"could not look at this rank: {describe(error)}")
            return False

    def _follow_events(self, world: World | None) -> None:
        process = self._process
        process.signals.look()
        if (breakage := process.watchdog.look()) and not (world and world.stop.has_failed):
            log(logging.ERROR, _rank_of(world), breakage.cause.detail)
        if blocks := process.saves.blocks():
            process.exit.postpone(timing.FINALIZE_LIMIT)
        if world is not None:
            process.share_facts(world)
            world.follow_news()
            is_ending = process.saves.is_running() or world.teardowns.are_ending_world()
            if (breakage := process.watchdog.breakage()) and is_ending:
                world.usable.fail(breakage.cause)  # So that neither waits for the peers.
            for block in blocks if world.stop.has_failed or breakage else ():
                block.look(self._context, world.local.targets(), world.local.device())
            process.exit.follow_failure(world, is_guarded=process.options is not None)
            if process.observed is not None and not world.stop.has_failed:
                self._look_for_torchs_errors(world)
        self._report(world, [block.name for block in blocks if process.signals.waiting()])

    def _look_for_torchs_errors(self, world: World) -> None:
        """Its own watchdog is in charge, and leaves us some seconds for the evidence."""
        process, blocks = self._process, self._context.blocks
        probes = (process.torch.probe(g) for g in world.local.groups() if not blocks.cover(g))
        # The program's own abort leaves any other error too.
        if name := next((probe.name for probe in probes if probe.error() == "TIMEOUT"), None):
            text = f"an operation on group {name!r} timed out"
            world.evidence.gave_up = True
            process.would_have[_WOULD_HAVE[Step.EXIT_AFTER_ERROR]] = None
            world.fail(Cause(Reason.ERROR, text, world.rank, timed_out=True))

    def _report(self, world: World | None, holding: list[str]) -> None:
        """Writes what is new, for a rank that is killed later."""
        process, epoch = self._process, world and world.peers and world.peers.member.epoch
        news: tuple[object, ...] = (
            (world and world.inquiries.findings) or 0,
            holding,
            process.hang_warning,
            epoch,
        )
        news += len(process.would_have), process.hung_seconds // timing.REMINDER
        if news == self._reported or not any(news):
            return
        self._reported = news
        if holding and holding != self._holding:
            names = ", ".join(number.name for number in process.signals.waiting())
            log(logging.WARNING, _rank_of(world), f"{names} waits for {', '.join(holding)}")
        self._holding = holding

        def write() -> None:
            process.exit.note_diagnosis(None if world is None else world.inquiries.diagnosis())
            for recorder in process.recorders():
                recorder.note_evidence()

        BackgroundCall(self._clock, "write-files", write)

    def _state(self, world: World | None) -> State:
        process = self._process
        if process.exit.has_begun.is_set:
            return State.STOPPING
        if world is not None and world.teardowns.draining():
            return State.DRAINING
        is_ending = process.saves.is_running() or any(job.is_ending for job in process.jobs)
        return (
            State.ENDING
            if is_ending or (world and world.teardowns.are_ending_world())
            else State.RUNNING
        )

    def _thread(self, world: World | None) -> threading.Thread:
        return (
            self._context.system.main_thread() if world is None else world.local.training_thread()
        )

    def _handled(self, world: World | None) -> BaseException | None:
        return interpreter.as_failure(self._context.system.handled_by(self._thread(world)))

    def _observe(self, world: World | None) -> Situation:
        process, state, handled = self._process, self._state(world), self._handled(world)
        breakage, is_guarded = (
            process.watchdog.breakage(),
            bool(process.options or process.observed),
        )
        is_live = is_guarded and world is not None and not world.stop.has_failed
        options = process.options or _watched_options(process) or Options()
        if _WOULD_HAVE[Step.EXIT_AFTER_HANG] in process.would_have:  # The warnings go on.
            options = dataclasses.replace(options, hang_timeout=None)
        now = Situation(
            state,
            options=options,
            has_job=bool(process.jobs or process.observed),
            has_fatal_signal=self._context.hurry.fatal_notice is not None,
            broken_for=None if breakage is None else self._clock.now() - breakage.at,
            timed_out=breakage is not None and breakage.cause.timed_out,
            has_handled_signal=is_live and process.signals.has_come(),
            handles_exception=is_live and handled is not None,
            exception_is_shown=id(handled) == self._shown,
            has_waiting_peer=is_live and world is not None and world.has_waiting_peer(),
        )
        if world is not None and world.failure_elsewhere() is not None:
            now = self._with_peers_failure(now, world)
        has_departure = is_live and world is not None and world.departure.is_set
        reasons = (
            now.handles_exception and id(handled),
            now.has_handled_signal,
            now.has_waiting_peer,
            has_departure,
            state is State.DRAINING,
            breakage is not None,
            world is not None and world.stop.has_failed,
        )
        if (reason := reasons if any(reasons) else None) != self._search.reason:
            self._search = _CycleSearch(self._clock, reason)
        if reason is None or state in (State.ENDING, State.STOPPING):
            self._meter = ProgressMeter(self._context)
            return now
        progress = self._meter.look(None if state is State.DRAINING else self._thread(world))
        now = dataclasses.replace(now, progress=progress)
        if world is None:
            return now
        self._search.follow(progress, world.rank, is_draining=state is State.DRAINING)
        is_blocked, local = progress.stands_still and state is State.RUNNING, world.local
        is_on_device = is_blocked and progress.activity is Activity.DEVICE
        return dataclasses.replace(
            now,
            others_work=is_blocked
            and process.torch.others_work(self._thread(world), daemons=False),
            may_only_compute=is_on_device
            and now.peer_failed_for is not None
            and not awaits_peer(self._context, local.targets(), local.device(), None),
            in_abort_after=self._context.blocks.hold(self._thread(world)),
            needs_departed_peer=has_departure
            and progress.is_blocked
            and world.needs_departed_peer(),
            is_stuck=self._search.is_stuck(world.rank),
            nobody_works=self._search.nobody_works(),
        )

    def _with_peers_failure(self, now: Situation, world: World) -> Situation:
        exit_, cause, found = (
            self._process.exit,
            world.stop.failure.value,
            world.inquiries.diagnosis(),
        )
        is_awaited = found is not None and (world.rank in found.culprits or not found.culprits)
        return dataclasses.replace(
            now,
            peer_failed_for=exit_.failed_for(),
            peer_timed_out=bool(cause and cause.timed_out),
            is_overdue=bool(cause and cause.timed_out) and is_awaited,
            launcher_is_due=exit_.is_awaited_by_launcher()
            and not self._process.signals.has_own_handler(),
        )

    def _take(self, step: Step, world: World | None, now: Situation) -> None:
        if self._process.observed is not None and step in _WOULD_HAVE:
            self._process.would_have[_WOULD_HAVE[step]] = None
            is_due = now.stalled_for >= now.next_question and now.peer_failed_for is None
            if is_due and (taker := self._process.evidence_taker()):
                self._hangs.ask(now, world, taker)
        elif step.name.startswith("EXIT"):
            self._stop(step, world, now)
        elif step is Step.LOOK_FOR_HANG and (taker := self._process.evidence_taker()):
            self._hangs.ask(now, world, taker)
        elif world is None:
            return
        elif step is Step.ASK_PEERS:
            self._search.ask(world)
        elif step is Step.SHOW_EXCEPTION:
            self._show_handled(
                world, "blocked while handling this exception, perhaps only for a slow peer"
            )
        elif step is Step.LET_PEERS_GO:
            self._search.findings = []
            world.let_finished_peers_go()
        elif step is Step.ABORT_WORK:
            for teardown in world.teardowns.draining():
                teardown.is_stuck.set(None)

    def _show_handled(self, world: World | None, why: str) -> None:
        if (handled := self._handled(world)) is not None and id(handled) != self._shown:
            self._shown = id(handled)
            log_traceback(_rank_of(world), handled, why, logging.WARNING)

    def _stop(self, step: Step, world: World | None, now: Situation) -> None:
        process, exit_, cause = self._process, self._process.exit, None
        error: BaseException | None = None if world is None else world.failure_elsewhere()
        if step is Step.EXIT_BY_SIGNAL and (notice := self._context.hurry.fatal_notice):
            ending = next((job.error for job in process.jobs if job.error is not None), None)
            error = SystemExit(128 + notice.number) if ending is None else ending
            exit_.note_signal(notice.number)
            if ending is None:
                self._show_handled(
                    world, f"{notice.number.name} came while handling this exception"
                )
            else:
                exit_.note(ending=exit_code(ending))
            exit_.bound(notice.end.remaining())
        elif step is Step.EXIT_IN_CYCLE and (handled := self._handled(world)) is not None:
            self._show_handled(world, "blocked while handling this exception, in a deadlock")
            exit_.note(program=exit_code(error := handled))
        else:
            cause = self._cause(step, world, now)
            own = process.place[0] if world is None and process.place else _rank_of(world)
            error = as_error(cause, own) if error is None and cause else error
            exit_.note(ending=1)
        if exit_.has_begun.set(None):
            stop = functools.partial(
                stop_process, process, SystemExit(1) if error is None else error, cause
            )
            if BackgroundCall(self._clock, "exit", stop).error:
                stop()

    def _cause(self, step: Step, world: World | None, now: Situation) -> Cause | None:
        rank, breakage = _rank_of(world), self._process.watchdog.breakage()
        if step is Step.EXIT_AFTER_HANG and (taker := self._process.evidence_taker()):
            return self._hangs.give_up(now, taker)
        if step is Step.EXIT_AFTER_ERROR and breakage is not None:
            return Cause(
                Reason.ERROR, breakage.cause.detail, rank, timed_out=breakage.cause.timed_out
            )
        if step is Step.EXIT_WITHOUT_PEER and world and (departed := world.departure.value):
            return Cause(Reason.ERROR, departed.detail, departed.rank)
        if step is Step.EXIT_IN_CYCLE:
            return Cause(Reason.ERROR, "the ranks are in a deadlock after a signal", rank)
        return None
