"""NCCL_TEARDOWN=on and observe, for a process that names us nowhere.

Launchers and data loaders import torch too, so nothing begins before init_process_group.
"""

from __future__ import annotations

import multiprocessing
import os
import sys

from .._base import program_end
from .._base.patching import Function, Patches
from .._errors import exit_code
from . import observer
from .attachment import close_job
from .current import current
from .job import Job
from .options import DEFAULT, Mode, Options, mode
from .process import Process
from .reports import file_for
from .runner import Lifetime
from .shutdown import leave


def await_world() -> None:
    process = current()
    with process.lock:
        process.patches.apply({"autoload": lambda p: process.torch.watch_init_call(p, _begin)})


def _begin() -> None:
    process = current()
    is_runners = any(job.owns_process for job in process.jobs)
    # A daemon is a data loader, a pool's worker or a checkpoint's writer.
    if (
        is_runners
        or multiprocessing.current_process().daemon
        or not process.has_seen_init.set(None)
    ):
        return
    options = Options.checked(on_peer_failure=DEFAULT.exit)
    if mode() is Mode.OBSERVE:
        observer.observe(process, process.options_over(options))
    elif mode() is Mode.ON:
        _guard(process, options)


def _guard(process: Process, options: Options) -> None:
    """Python has shown the program's error by the time that the job hears of it."""
    process.torch.check_support()
    file = file_for(process, options)
    for earlier in (one for one in process.recorders() if one.file):  # This job outlasts a guard's.
        file, earlier.file = earlier.file, None
    job = Job(process, options, owns_process=True, show=lambda *_: None, file=file)
    job.open()
    try:
        process.handover.enable(across_restarts=True)
        lifetime = Lifetime(job, is_last=True)
        program_end.watch(lambda error: lifetime.main_ended(error, exit_code(error)))
    except Exception:
        close_job(process, job)
        raise
    process.exit.is_launched = not process.context.system.is_multiprocessing_child()

    def exit_(original: Function, status: int) -> None:
        """A forked child of multiprocessing leaves by this, past the interpreter's exit."""
        caller = str(sys._getframe(2).f_globals.get("__name__"))
        if process.is_current and caller.startswith("multiprocessing."):
            lifetime.finish()
            leave(process)
            status = status or process.exit.code_in_place_of_0()
        original(status)

    if not process.exit.is_launched:
        Patches().wrap(os, "_exit", exit_)
