"""Who is in charge of the process: install(), the open jobs, and the patches that they share."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from multiprocessing.process import BaseProcess
from typing import Any

from .._base import early_wake
from .._base.arguments import Seconds
from .._base.patching import Function, Patches
from .._errors import describe
from .._exit import watch_exit
from .current import current
from .known_saves import watch_known_saves
from .observer import is_switched_off, keep_record
from .options import DEFAULT, Mode, Options, mode, warn_once
from .patched_abort import before_free
from .patched_destroy import patched_destroy_process_group
from .process import OpenJob, Process
from .saving import follow_signals, track_unasked
from .supervisor import supervise, watch_programs_end

_INTEGRATION = "integration "
Patcher = Callable[[Patches], None]


def torch_patches(process: Process) -> Patcher:
    """They look the Process up at each call, since the child of a fork inherits them."""

    def patch(patches: Patches) -> None:
        torch = process.torch
        if mode() is Mode.ON:
            patches.on_late_error = lambda error: warn_once(describe(error))
        torch.watch_groups(patches, patched_destroy_process_group, lambda: world_changed(current()))
        torch.watch_async_saves(patches, _save_started)
        torch.watch_captures(patches, lambda: current().torch.captures)
        torch.watch_pools(patches, lambda *change: current().torch.releases.note_pool(*change))
        torch.watch_frees(patches, before_free)
        take_over_watchdog(process, patches, None)
        watch_known_saves(patches)
        patches.wrap(BaseProcess, "start", _start_process)

    return patch


def _start_process(original: Function, child: BaseProcess) -> None:
    process = current()
    process.exit.children.start(original, child, process.signals.chained)


def _save_started(future: Any) -> None:
    if current().options is not None:
        track_unasked(future)


def _prepare_wake(process: Process, options: Options | None) -> None:
    """Call before torch makes a communicator, so that its threads' first poll can be ended."""
    if options is None or not options.wake_proxies:
        return
    if (library := process.torch.nccl_library()) is not None:
        early_wake.prepare(library)


def take_over_watchdog(process: Process, patches: Patches, expected: Options | None) -> None:
    """`expected` are the options of a job that has yet to open."""

    def make_group(make: Callable[[], Any]) -> Any:
        now = current()
        options = now.options or expected
        _prepare_wake(now, options)
        if options is None or options.keep_watchdog:
            return make()
        made, backends = now.torch.watchdogs.make_quietly(make)
        if backends:
            with now.lock:
                watch_exit(now.context)
                now.watchdog.take(backends)
            supervise(now)
        return made

    process.torch.watch_new_groups(patches, make_group)


def world_changed(process: Process) -> None:
    """Call when torch has gained or lost its default group. A teardown's thread may call."""
    if process.torch.world() is None:
        process.torch.records.forget_world()
        if (past := process.latest_world) is not None:
            past.group_unregistered()
    elif process.options is not None:
        process.torch.clear_mesh_caches()
        with process.lock:
            _follow_charge(process)


def _follow_charge(process: Process) -> None:
    """Brings the patches, the monitor and the signals into line. For the holder of the lock."""
    options = process.options
    process.context.wake_proxies = options is None or options.wake_proxies
    process.context.peer_timeout = None if options is None else options.peer_timeout
    _prepare_wake(process, options)
    if options is None:
        process.patches.undo(["torch"])
        process.watchdog.tidy()
        if process.latest_world is not None:
            process.latest_world.withdraw()
    elif world := process.world():
        world.local.note_training_thread()
        world.start_monitor(silence=2 * options.teardown_timeout)
        for recorder in process.recorders():
            recorder.note_world(world)
    if options is not None:
        process.exit.ends_hung_rank = options.ends_hung
        process.note_charge(options)
    process.context.communicators.keepers = process.jobs
    follow_signals(process)


def _name_termination_log(process: Process) -> None:
    if process.options is not None and process.options.termination_log is not None:
        process.exit.termination_log.path = process.options.termination_log


def _take_charge(process: Process, options: Options) -> None:
    watch_exit(process.context)
    watch_programs_end(process)
    _follow_charge(process)
    if not options.keep_watchdog and (world := process.world()):
        process.watchdog.warn_if_late(world.rank)


def open_job(process: Process, job: OpenJob, patch_torch: Patcher) -> bool:
    """False if another job is in charge. Only the runner's makes way for a second."""
    with process.lock:
        if any(other.owns_process == job.owns_process for other in process.jobs):
            return False
        process.patches.apply({"torch": patch_torch})
        process.worlds.let_go_of_past(wait=True)  # Its failure is not this job's.
        process.saves.new_attempt()
        process.jobs = (job, *process.jobs) if job.owns_process else (*process.jobs, job)
        try:
            _name_termination_log(process)
            if process.latest_world is None:
                process.exit.new_attempt(None)
            process.exit.termination_log.new_attempt()
            _take_charge(process, process.options_over(job.options))
        except BaseException:
            close_job(process, job)
            raise
        return True


def close_job(process: Process, job: OpenJob) -> None:
    with process.lock:
        process.worlds.let_go_of_past(wait=True)
        if (world := process.latest_world) and world.teardowns.has_freed_groups_registered():
            # The patches must stay, or torch's own destroy would free these again.
            process.installed = process.installed or dataclasses.replace(
                job.options, given=frozenset()
            )
        process.jobs = tuple(other for other in process.jobs if other is not job)
        process.context.communicators.release(job)
        if process.options is None and not process.context.hurry.fatal_notice:
            process.context.hurry.lapse()
        _follow_charge(process)


def add_integration(process: Process, name: str, patch: Patcher) -> None:
    with process.lock:
        process.patches.apply({_INTEGRATION + name: patch})


def add_choices(process: Process, options: Options) -> None:
    """For an integration's options, which also hold for a job that another way in has opened."""
    with process.lock:
        process.choices = options
        if process.options is not None:
            _name_termination_log(process)
            _follow_charge(process)


def install_with(
    options: Options, integrations: Mapping[str, Patcher], process: Process | None = None
) -> None:
    """Applies each integration once. If one cannot attach, nothing is changed."""
    process = process or current()
    if is_switched_off(process, options):
        return
    with process.lock:
        named = {_INTEGRATION + name: patch for name, patch in integrations.items()}
        process.patches.apply({**named, "torch": torch_patches(process)})
        process.installed = options
        process.handover.resume()
        _name_termination_log(process)
        keep_record(process, options)
        _take_charge(process, process.options_over(options))


def install(
    *,
    teardown_timeout: Seconds = DEFAULT.teardown_timeout,
    peer_timeout: Seconds = DEFAULT.peer_timeout,
    wake_proxies: bool = DEFAULT.on,
    keep_watchdog: bool = DEFAULT.off,
) -> None:
    """Makes `torch.distributed.destroy_process_group` the bounded one, whoever calls it.

    It still returns None, and raises AssertionError and ValueError where torch does. The common
    saves are waited for, also at SIGTERM.
    Groups that are made later get our watchdog in place of torch's,
    unless `keep_watchdog` is set. A second call only changes the options.
    """
    options = Options.checked(
        teardown_timeout=teardown_timeout,
        peer_timeout=peer_timeout,
        wake_proxies=wake_proxies,
        keep_watchdog=keep_watchdog,
    )
    install_with(options, {})


def uninstall() -> None:
    """Gives torch and the frameworks their own functions back. Harmless if nothing is installed."""
    process = current()
    if process.observed is not None:
        return
    if (world := process.latest_world) is not None:
        world.teardowns.unregister_freed_groups()
    with process.lock:
        process.patches.undo(n for n in process.patches.names() if n.startswith(_INTEGRATION))
        process.installed = None
        _follow_charge(process)
        if not process.jobs:
            process.worlds.let_go_of_past(wait=False)
            process.handover.disable()
