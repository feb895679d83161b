"""The owner of all that the package keeps for one process. It is the only mutable global."""

from __future__ import annotations

import contextvars
import os
import signal
import threading
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from .._base.background_call import BackgroundCall
from .._base.clock import Latch
from .._base.patching import Patches, PatchSets
from .._base.stop import StopSignal
from .._diagnosis.errors import is_own_loss
from .._errors import describe, traceback_of, underlying
from .._report import HookResult, Result, lost_saves
from .._torch.registries import Group
from .._world.context import Context
from .._world.handover import Handover
from .._world.world import World
from .aftermath import Aftermath
from .exit_status import ExitStatus
from .exit_steps import ExitSteps
from .hook_queue import HookQueue, Occasion
from .hooks import Hook, Work
from .options import Options
from .signals import SigtermHandler
from .stalls import StallWatch
from .sweep import OpenCommunicators
from .watchdog import Breakage, Watchdog

_INTEGRATION = "integration "


class OpenJob(Protocol):
    """What the process needs from a guard's or the runner's job."""

    options: Options
    owns_process: bool

    def note_world(self, world: World) -> None: ...
    def note_evidence(self, world: World) -> None: ...
    def note_hook(self, result: HookResult) -> None: ...
    def note_results(self, results: list[Result]) -> None: ...
    def claim_end_from_side(self) -> bool: ...
    def end_in_deadlock(self, error: BaseException) -> None: ...
    def conclude_from_side(self, error: BaseException) -> None: ...


class Process:
    """Any thread or signal handler may call. Only `run_hooks` waits for long.

    The lock guards who is in charge: the jobs, the installed options and the patches. No teardown
    thread takes it, so a signal handler that interrupts its holder can still tear down. The child
    of a fork gets a Process of its own, which inherits only the patches and the options.
    """

    def __init__(self, context: Context) -> None:
        self.context, self.clock, self.torch = context, context.clock, context.torch
        self.hooks = HookQueue(context, self._hook_ended, lambda s: self.aftermath.saves_changed(s))
        self.exit = ExitStatus(context.system, self.hooks.not_run)
        self.sigterm = SigtermHandler(
            context,
            self.exit,
            self.device,
            self.hooks.awaits_save,
            self._has_failed,
            self._code_for,
        )
        self.handover, self.watchdog = Handover(context), Watchdog(context)
        self.communicators = OpenCommunicators()
        self.aftermath: Aftermath = Aftermath(
            context, self.hooks, self.exit, lambda: self.options, self.watchdog, self._log_path
        )
        # While a thread has a list here, the patched destroy adds subgroups to it and frees none.
        self.collected_groups = contextvars.ContextVar[list[Any] | None]("groups", default=None)
        # Set around a framework's clean-up by a caller that knows that the job has failed.
        self.known_failure = contextvars.ContextVar[BaseException | None]("failure", default=None)
        self._lock = threading.RLock()
        self._patches = PatchSets()
        self._open_saves: dict[Work, Latch[bool]] = {}
        self._installed: Options | None = None
        self._jobs: tuple[OpenJob, ...] = ()
        self._worlds = weakref.WeakKeyDictionary[Group, World]()
        self._last_world: World | None = None
        self._inherited: Group | None = None
        self._watches_exit, self._watches_main_thread = Latch[None](), Latch[None]()
        self._exit_steps = ExitSteps(self, lambda: self._last_world)
        self._is_current, self.is_forked = True, False

    def is_current(self) -> bool:
        """False for the parent's Process in the child of a fork."""
        return self._is_current

    def child(self) -> Process:
        """The Process for the child of a fork."""
        self._is_current = False
        self.sigterm.restore()
        self.aftermath.hide_signs()
        child = Process(Context())
        child._patches, child._installed = self._patches, self._installed
        child._inherited, child.is_forked = self.torch.world(), True
        child.handover.inherit(self.handover)
        # The parent's connections and groups must not be closed by the child's garbage collector.
        self.torch.leak(self)
        return child

    # Worlds.

    def world_is_inherited(self) -> bool:
        return self._inherited is not None and self.torch.world() is self._inherited

    def world(self) -> World | None:
        """The owner of torch's default group. None if there is none, or it is the parent's."""
        group = self.torch.world()
        if group is None or group is self._inherited:
            return None
        world = self._worlds.get(group)
        if world is None:
            made = World(self.context, self.handover, group, self)
            world = self._worlds.setdefault(group, made)
        if world is not (previous := self._last_world):
            self._last_world = world
            self.hooks.new_attempt()
            self.aftermath.new_attempt(world)
            if previous is not None:
                previous.close(wait=False)
        return world

    def last_world(self) -> World | None:
        """Also a world that is gone, while a job is open that may have to tell of its failure."""
        return self.world() or self._last_world

    def let_go_of_past_world(self, *, wait: bool) -> None:
        past = self._last_world
        if past is not None and not past.is_of(self.torch.world()):
            self._last_world = None
            past.close(wait=wait)

    def stop_signal(self) -> StopSignal:
        world = self.last_world()
        return StopSignal(self.context.hurry) if world is None else world.usable

    def device(self) -> int | None:
        world = self.last_world()
        return self.torch.current_device() if world is None else world.device()

    def is_side_thread(self) -> bool:
        """Whether the caller is a restart or a watchdog, and not the thread that trains."""
        world = self.last_world()
        trains = world is not None and world.is_training_thread()
        return not (trains or threading.current_thread() is threading.main_thread())

    def world_changed(self) -> None:
        """Call when torch has gained or lost its default group. A teardown's thread may call."""
        if self.torch.world() is None:
            self.torch.records.forget_world()
            if (past := self._last_world) is not None:
                past.group_unregistered()
        elif self.options is not None:
            self.torch.clear_mesh_caches()
            self._supervise()

    def _supervise(self) -> None:
        with self._lock:
            options = self.options
            if options is None:
                if self._last_world is not None:
                    self._last_world.withdraw()
            elif world := self.world():
                world.note_training_thread()
                world.start_monitor(silence=2 * options.teardown_timeout)
                for job in self._jobs:
                    job.note_world(world)
                if world.peers is not None and world.watched_for_stalls.set(None):
                    watch = StallWatch(
                        self.context, world, lambda: self.options is not None, self._deadlocked
                    )
                    BackgroundCall(self.clock, "stalls", watch.run)

    def _deadlocked(self, error: BaseException) -> None:
        if (job := self.job) is not None:
            job.end_in_deadlock(error)

    def make_watched_group(
        self, make: Callable[[], Any], respond: Callable[[Breakage], None]
    ) -> Any:
        """Calls `make()`, and takes over the watchdog's duty for the group that it gives."""
        made, backends = self.torch.watchdogs.make_quietly(make)
        if backends:
            with self._lock:
                self.watch_exit()
                self.watchdog.take(backends, respond)
        return made

    # Failures.

    def fail(self, error: BaseException, text: str | None = None) -> World | None:
        """Tells the peers and the launcher that the job has failed here, unless it had before."""
        world, error, notice = self.last_world(), underlying(error), self.sigterm.notice()
        if notice and isinstance(error, SystemExit):
            text = f"it got {notice.number.name}"
        if world is not None:
            world.note_error(error)
            world.fail(text or describe(error), traceback=traceback_of(error))
        self.aftermath.note_error(error)
        return world

    def _has_failed(self) -> bool:
        world = self._last_world
        return world is not None and world.stop.has_failed

    def _code_for(self, number: signal.Signals) -> int:
        return 1 if self.aftermath.would_hide_culprits_code() else 128 + number

    def _log_path(self) -> Path | None:
        paths = [job.options.termination_log for job in self._jobs]
        return next(filter(None, reversed(paths)), None)

    def world_failed(self, world: World) -> None:
        if world is self._last_world:
            self.aftermath.world_failed(world)

    def world_explained(self, world: World) -> None:
        if world is self._last_world:
            self.aftermath.note_diagnosis(world.inquiries.diagnosis())
            for job in self._jobs:
                job.note_evidence(world)

    def is_saving(self) -> bool:
        return self.hooks.is_running() or bool(self._open_saves)

    def known_trouble(self) -> dict[str, Any]:
        """Fields of this rank's evidence."""
        known: dict[str, Any] = {}
        if (breakage := self.watchdog.breakage()) is not None:
            detail = breakage.cause.detail
            known = {"gave_up": True} if "timed out" in detail else {"network_error": detail}
        if lost := [hook for hook in self.exit.lost() if is_own_loss(hook)]:
            known["lost_save"] = str(lost[-1])[:300]
        return known

    # Who is in charge.

    @property
    def jobs(self) -> tuple[OpenJob, ...]:
        """Outermost first. There are two only for a guard inside the runner."""
        return self._jobs

    @property
    def job(self) -> OpenJob | None:
        return jobs[-1] if (jobs := self._jobs) else None

    @property
    def options(self) -> Options | None:
        """None while nothing is guarded or installed, and then the patches do nothing."""
        return self._installed if (job := self.job) is None else job.options

    def open_job(self, job: OpenJob, patch_torch: Callable[[Patches], None]) -> bool:
        """False if another job is in charge. Only the runner's makes way for a second."""
        with self._lock:
            if self._jobs and not self._jobs[-1].owns_process:
                return False
            self.apply_patches({"torch": patch_torch})
            self.watch_exit()
            self.let_go_of_past_world(wait=True)  # Its failure is not this job's.
            self.hooks.new_attempt()
            if self._last_world is None:
                self.aftermath.new_attempt(None)
            self._jobs += (job,)
            self.aftermath.termination_log.new_attempt()
            try:
                self._take_charge(job.options)
            except BaseException:
                self.close_job(job)
                raise
            return True

    def close_job(self, job: OpenJob) -> None:
        with self._lock:
            self.let_go_of_past_world(wait=True)
            if (
                self._last_world is not None
                and self._last_world.teardowns.has_freed_groups_registered()
            ):
                # The patches must stay, or torch's own destroy would free these again.
                self._installed = self._installed or job.options
            self._jobs = tuple(other for other in self._jobs if other is not job)
            self.communicators.job_closed(job)
            self._unpatch_if_idle()

    def install(
        self,
        options: Options,
        patch_torch: Callable[[Patches], None],
        integrations: Mapping[str, Callable[[Patches], None]],
    ) -> None:
        """Applies each integration once. If one cannot attach, nothing is changed."""
        with self._lock:
            named = {_INTEGRATION + name: patch for name, patch in integrations.items()}
            self.apply_patches({**named, "torch": patch_torch})
            self.watch_exit()
            self._installed = options
            self.handover.resume()
            self._take_charge(options)

    def _take_charge(self, options: Options) -> None:
        self._supervise()
        if not options.keep_watchdog and (world := self.world()):
            self.watchdog.warn_if_late(world.rank)

    def add_integration(self, name: str, patch: Callable[[Patches], None]) -> None:
        self.apply_patches({_INTEGRATION + name: patch})

    def uninstall(self) -> None:
        if (world := self._last_world) is not None:
            world.teardowns.unregister_freed_groups()
        with self._lock:
            self._patches.undo(n for n in self._patches.names() if n.startswith(_INTEGRATION))
            self._installed = None
            self._unpatch_if_idle()
            if not self._jobs:
                self.handover.disable()

    def apply_patches(self, makers: Mapping[str, Callable[[Patches], None]]) -> None:
        with self._lock:
            self._patches.apply(makers)

    def _unpatch_if_idle(self) -> None:
        if self.options is None:
            self._patches.undo(["torch"])
            self.watchdog.tidy()
            self._supervise()

    # Hooks.

    def add_hook(self, work: Work) -> Hook:
        self.watch_exit()
        if self._watches_main_thread.set(None):
            self.context.system.when_main_thread_ends(self._exit_steps.main_thread_ended)
        return self.hooks.add(work)

    def add_open_save(self, work: Work, outcome: Latch[bool]) -> Callable[[], None]:
        """For a save that the program is making now. Returns what to call when that has ended."""
        hook = self.add_hook(work)
        self._open_saves[work] = outcome

        def ended() -> None:
            outcome.set(True)
            self._open_saves.pop(work, None)
            hook.remove()

        return ended

    def abandon_saves_of(self, blocked: threading.Thread) -> None:
        for work, outcome in tuple(self._open_saves.items()):
            if work.thread is blocked:
                outcome.set(False)

    def run_hooks(self, *, success: bool, **how: bool) -> list[HookResult]:
        """`how` holds the other fields of an Occasion."""
        self.sigterm.notice()
        if not how.get("saves_only") and (breakage := self.watchdog.breakage()):
            self.stop_signal().fail(breakage.cause)
        if success and self.hooks.may_need_peers() and (world := self.world()):
            world.listen_for_failures()
        patience = (self.options or Options()).preempt_timeout
        return self.hooks.run(Occasion(success, self.stop_signal(), self.device(), patience, **how))

    def _hook_ended(self, result: HookResult) -> None:
        if lost_saves([result]):
            self.exit.note_lost(result)
        for job in self._jobs:
            job.note_hook(result)

    def watch_exit(self) -> None:
        """Call before starting anything that might still be stuck at exit."""
        if self._watches_exit.set(None):
            self.context.system.at_exit(
                self._exit_steps.run_last_hooks, self._exit_steps.after_atexit
            )


_process = Process(Context())


def current() -> Process:
    return _process


def _after_fork() -> None:
    global _process
    _process = _process.child()


# At import, because a fork can come before the first call. It does nothing in this process.
os.register_at_fork(after_in_child=_after_fork)
