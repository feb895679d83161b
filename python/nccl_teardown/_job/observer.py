"""Watches and records a process in which no job is open: under NCCL_TEARDOWN=observe, which acts on
nothing, and for the report file of install()."""

from __future__ import annotations

import functools

from .._base import arguments, interpreter, program_end, timing
from .._diagnosis import errors
from .._errors import exit_code
from .._exit import watch_exit
from .current import current
from .options import Mode, Options, mode
from .process import Process
from .reports import Recorder, file_for
from .supervisor import supervise, watch_programs_end

_AT_END = {
    False: "waited for saves and for late ranks, and destroyed the groups",
    True: "let every rank's saves finish, aborted the groups, and told the launcher the cause",
}


def is_switched_off(process: Process, options: Options) -> bool:
    """For each way in, which then does nothing more."""
    if mode() is Mode.OBSERVE:
        observe(process, options)
    return not mode().acts


def observe(process: Process, options: Options) -> None:
    """A second call only adds the values that it was given."""
    with process.lock:
        earlier = process.observed
        process.observed = options if earlier is None else earlier.with_given([earlier, options])
        process.note_charge(process.observed)
        if earlier is not None:
            return
        process.context.only_observes = True
        watch = functools.partial(
            process.torch.watch_world,
            ending=lambda: _world_is_ending(current()),
            changed=lambda: _follow_world(current()),
        )
        process.patches.apply({"observe": watch})
        watch_exit(process.context)
        watch_programs_end(process)
        keep_record(process, options)
        _follow_world(process)


def _follow_world(process: Process) -> None:
    if (options := process.observed) is None:
        return
    if (world := process.world()) is not None:
        world.local.note_training_thread()
        world.start_monitor(silence=2 * options.teardown_timeout)
        for recorder in process.recorders():
            recorder.note_world(world)
    elif (past := process.latest_world) is not None:
        process.torch.records.forget_world()
        if not past.teardowns.have_ended_world:  # torch expects its store to go with it.
            process.worlds.let_go_of_past(wait=True)
    supervise(process)


def _world_is_ending(process: Process) -> None:
    """A `finally` destroys it before an error gets out, and its records go with it."""
    handled, world = interpreter.handled_failure(), process.latest_world
    is_watched = process.observed and world and not world.teardowns.have_ended_world
    if is_watched and handled is not None and errors.proves_failure(handled):
        _diagnose(process, handled)


def _diagnose(process: Process, error: BaseException) -> None:
    limit = process.clock.after(timing.OBSERVED_FAILURE)
    if (world := process.tell_peers(error)) is not None:
        world.inquiries.diagnosis(max(limit.remaining(), timing.FIRST_POLL))


def keep_record(process: Process, options: Options) -> None:
    """Harmless if repeated."""
    file = file_for(process, options)
    if process.recorder is not None or (file is None and process.observed is None):
        return
    process.recorder = recorder = Recorder(process, file)

    def conclude(error: BaseException | None) -> None:
        if process.observed is not None and (world := process.latest_world) is not None:
            world.inquiries.diagnosis(timing.FIRST_POLL)  # It waits for no peer's evidence.
        recorder.conclude(error)
        recorder.note_exit_code(process.exit.code(program=exit_code(error)))

    def program_ended(error: BaseException | None) -> None:
        error = arguments.failure(error)
        if process.observed is not None and process.torch.world() is not None:
            process.would_have[_AT_END[error is not None]] = None
        if process.observed is not None and error is not None:
            _diagnose(process, error)
        if error is not None or process.is_forked:  # A launcher's signal, or os._exit, may be next.
            conclude(error)
        # torch may need what an error's frames hold to be gone, so only install() keeps one.
        if error is None or process.observed is None:
            process.record_end = functools.partial(conclude, error)

    program_end.watch(program_ended)
