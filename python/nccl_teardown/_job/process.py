"""Holds all that the job layer keeps for one process."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import socket
import threading
from collections.abc import Callable
from typing import Any, Protocol

from .._base import launchers
from .._base.clock import Latch
from .._base.patching import PatchSets
from .._base.stop import Cause, StopSignal
from .._report import Diagnosis, HookResult, Reason, Result
from .._teardown.ending import cause_in
from .._teardown.worlds import Worlds
from .._world.evidence import EvidenceTaker, cause_of
from .._world.rank import LocalRank
from .._world.world import World
from .exit import Exit
from .options import Options
from .save_queue import Occasion, SaveQueue, Standing
from .signals import Signals
from .watchdog import Watchdog


class Recording(Protocol):
    """What any thread may tell a report."""

    file: Any  # Its ReportFile, if it has one.

    def note_world(self, world: World) -> None: ...
    def note_evidence(self) -> None: ...
    def note_results(self, results: list[Result]) -> None: ...
    def conclude_from_side(self, error: BaseException) -> None: ...


class OpenJob(Recording, Protocol):
    """What any thread may see of a Job."""

    options: Options
    owns_process: bool
    is_ending: bool
    error: BaseException | None  # The one that it is ending with.


class Process:
    """Any thread or signal handler may call. Only `run_saves` and `fail` wait.

    `lock` guards who is in charge: the jobs, the installed options and the patches. No teardown
    thread takes it, so a signal handler that interrupts its holder can still tear down.
    """

    def __init__(self, worlds: Worlds) -> None:
        context = worlds.context
        self.worlds = worlds
        self.context, self.clock, self.torch = context, context.clock, context.torch
        self.saves, self.watchdog = SaveQueue(context), Watchdog(context)
        self.signals, self.handover = Signals(context, self.saves), worlds.handover
        self.exit = Exit(context, self.saves, self.watchdog)
        self.lock, self.patches = threading.RLock(), PatchSets()
        self.installed: Options | None = None
        self.jobs: tuple[OpenJob, ...] = ()  # Outermost first: the runner's, and a guard's in it.
        self.choices: Options | None = None  # An integration's, which may open no job of its own.
        # With NCCL_TEARDOWN=observe there are these and no `options`, so that nothing acts.
        self.observed: Options | None = None
        self.would_have: dict[str, None] = {}
        self.recorder: Recording | None = None  # For a process that has a file, and no job.
        self.has_seen_init = Latch[None]()
        # Steps of the exit that come after every atexit handler: before ours, and after them.
        self.job_end: Callable[[], None] | None = None
        self.record_end: Callable[[], None] | None = None
        self.hung_seconds = 0.0
        self.supervisors: dict[None, object] = {}  # It has an entry while that thread runs.
        # While a thread has a list here, the patched destroy adds subgroups to it and frees none.
        self.collected_groups = contextvars.ContextVar[list[Any] | None]("groups", default=None)
        # Set around a framework's clean-up by a caller that knows that the job has failed.
        self.known_failure = contextvars.ContextVar[BaseException | None]("failure", default=None)
        self.owed_exits: list[SystemExit] = []  # A handler's, which an exception kept back.
        self.has_checkpoint_library = False  # One whose saves every rank takes part in.
        self.watches_main_thread = Latch[None]()
        self.main_thread_code: int | None = None
        self.is_current, self.is_forked = True, False
        # These outlast a world and a guard, for a process that then cannot exit.
        self.last_options: Options | None = None
        self.place: tuple[int, int] | None = None  # Its rank, and the world's size.
        self.known_job_name = ""
        self.watches_programs_end, self.program_ended = Latch[None](), Latch[None]()
        self.is_finalizing = False  # Once set, no thread of ours has a duty left.
        self._without_world: EvidenceTaker | None = None
        self._has_had_world = False
        self.status_socket: socket.socket | None = None
        self.hang_warning: tuple[Diagnosis, bool] | None = None  # With whether that hang goes on.

    @property
    def job(self) -> OpenJob | None:
        return jobs[-1] if (jobs := self.jobs) else None

    @property
    def options(self) -> Options | None:
        """None while nothing is guarded or installed, and then the patches do nothing."""
        own = self.installed if (job := self.job) is None else job.options
        return None if own is None else self.options_over(own)

    def options_over(self, own: Options) -> Options:
        """`own`, with what any way in was given. The program's values beat the runner's flags."""
        flags = [job.options for job in self.jobs if job.owns_process]
        guards = [job.options for job in self.jobs if not job.owns_process]
        return own.with_given(filter(None, [*flags, self.installed, self.choices, *guards]))

    def recorders(self) -> list[Recording]:
        return [*self.jobs, *filter(None, [self.recorder])]

    def may_be_rank(self) -> bool:
        """False for a child, such as a pool's or a loader's worker, until it has a world or a guard
        of its own."""
        is_child = self.is_forked or self.context.system.is_multiprocessing_child()
        return (
            not is_child
            or self.latest_world is not None
            or self.has_seen_init.is_set
            or any(not j.owns_process for j in self.jobs)
        )

    def note_charge(self, options: Options) -> None:
        self.last_options = options
        if self.place is None and self.may_be_rank():
            rank, size = self.context.system.rank_and_size()
            self.place = (rank, size) if rank is not None and size and rank < size else None

    def job_name(self) -> str:
        """The same on all of the job's ranks."""
        return self.known_job_name or launchers.job_name()

    def evidence_taker(self) -> EvidenceTaker | None:
        """The latest world's, or one for a rank that has none. None if this process is no rank."""
        if (world := self.latest_world) is not None:
            return world.evidence
        if self._without_world is None and self.place is not None:
            local = LocalRank(self.context, None, *self.place)
            local.teardowns.have_ended_world = self._has_had_world
            self._without_world = EvidenceTaker(self.context, local, StopSignal(self.context.hurry))
        return self._without_world

    def close_status_socket(self) -> None:
        listener, self.status_socket = self.status_socket, None
        if listener is not None:
            listener.close()

    # Worlds.

    @property
    def latest_world(self) -> World | None:
        return self.worlds.latest

    def world(self) -> World | None:
        return self.worlds.current()

    def last_world(self) -> World | None:
        return self.worlds.last()

    def follow_world(self, world: World | None) -> None:
        """Call when there is a new world, or with None when the last one has been let go."""
        self.signals.world = world if self.has_checkpoint_library else None
        if world is None:
            return
        self.place = (world.rank, world.size)
        self._without_world, self._has_had_world = None, True
        self.known_job_name = world.peers.job_name if world.peers else self.known_job_name
        self.saves.new_attempt()
        self.exit.new_attempt(world)

    def is_side_thread(self) -> bool:
        """Whether the caller is neither the main thread nor the one that trains."""
        world, system = self.last_world(), self.context.system
        trainer = None if world is None else world.local.training_thread()
        return system.current_thread() not in (trainer, system.main_thread())

    # Failures and saves.

    def share_facts(self, world: World) -> None:
        """Gives the world what only this layer knows, for its evidence."""
        facts: dict[str, Any] = {}
        if (breakage := self.watchdog.breakage()) is not None:
            cause = breakage.cause
            facts = {"gave_up": True} if cause.timed_out else {"network_error": cause.detail}
        if lost := self.saves.own_losses():
            facts["lost_save"] = str(lost[-1])[:300]
        world.local.facts = facts
        world.local.is_saving = self.saves.is_running() or self.saves.has_open_block()

    def fail(self, error: BaseException, cause: Cause | None = None) -> World | None:
        """Tells the peers and the launcher that the job has failed here, unless it had before.
        `cause` says why, if `error` does not."""
        world = self.tell_peers(error, cause)
        self.exit.note_error(cause_in(self.context, error))
        return world

    def tell_peers(self, error: BaseException, cause: Cause | None = None) -> World | None:
        """That leads to a diagnosis. It ends only peers that are guarded."""
        world, error, notice = (
            self.last_world(),
            cause_in(self.context, error),
            self.context.hurry.notice.value,
        )
        by_signal = notice.number.name if notice and isinstance(error, SystemExit) else ""
        if world is not None:
            self.share_facts(world)
            world.evidence.note_error(error, by_signal)
            if by_signal:
                cause = Cause(Reason.ERROR, f"it got {by_signal}", world.rank)
            world.fail(cause or cause_of(self.context, world.rank, error))
            self.exit.follow_failure(world, is_guarded=self.options is not None)
        elif any(recorder.file for recorder in self.recorders()):
            self._note_error_without_world(error, by_signal)
        return world

    def _note_error_without_world(self, error: BaseException, by_signal: str) -> None:
        """For the report file, which is all that such a rank has."""
        with contextlib.suppress(Exception):  # The failure goes on without a diagnosis.
            if (taker := self.evidence_taker()) is not None:
                taker.note_error(error, by_signal)
                taker.take(self.clock.after(0), brief=True)

    def run_saves(
        self, standing: Standing, *, in_flight_only: bool = False, bare: bool = False
    ) -> list[HookResult]:
        world = self.last_world()
        if world is None:
            stop, device = StopSignal(self.context.hurry), self.torch.current_device()
            return self.saves.run(Occasion(standing, stop, device, list, in_flight_only, bare))
        if not in_flight_only and (breakage := self.watchdog.breakage()):
            world.usable.fail(breakage.cause)
        if standing is not Standing.FAILED and self.saves.may_need_peers():
            world.listen_for_failures()
        device, targets = world.local.device(), world.local.targets
        occasion = Occasion(standing, world.usable, device, targets, in_flight_only, bare)
        results = self.saves.run(occasion)
        is_in_doubt = world.usable.has_failed and not world.usable.proven_failure
        if (
            standing is Standing.SUCCEEDED
            and is_in_doubt
            and not in_flight_only
            and self.saves.may_need_peers()
        ):
            world.wait_for_outcome((self.options or Options()).peer_timeout)
            return self.saves.run(dataclasses.replace(occasion, stop=world.stop))
        return results
