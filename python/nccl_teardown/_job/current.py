"""This process's Process. The child of a fork gets its own, with only the patches and options."""

from __future__ import annotations

import functools
import os

from .._base import timing
from .._context import Context, current_context
from .process import Process
from .shutdown import after_atexit, run_last_saves


def assemble(context: Context) -> Process:
    process = Process(context)
    context.exit_steps = (
        functools.partial(run_last_saves, process),
        functools.partial(after_atexit, process),
    )
    return process


_process = assemble(current_context())


def current() -> Process:
    return _process


def _after_fork() -> None:
    global _process
    parent, child = _process, assemble(current_context())
    parent.is_current = False
    parent.signals.held.clear()
    parent.signals.follow(set(), timing.PREEMPT_TIMEOUT)  # It must die of SIGTERM as without us.
    parent.exit.hide_signs()
    parent.close_status_socket()
    child.patches, child.installed = parent.patches, parent.installed
    child.choices = parent.choices
    child.has_checkpoint_library = parent.has_checkpoint_library
    child.inherited, child.is_forked = parent.torch.world(), True
    child.handover.inherit(parent.handover)
    # The parent's connections and groups must not be closed by the child's garbage collector.
    parent.torch.leak(parent)
    _process = child


# At import, because a fork can come before the first call. It does nothing in this process.
os.register_at_fork(after_in_child=_after_fork)
