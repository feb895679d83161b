"""This process's Process. The child of a fork gets its own, with only the patches and options."""

from __future__ import annotations

import os

from .. import _load_teardown
from .._base import timing
from .._context import Context, current_context
from .._forks import inheritance
from .._teardown.worlds import Worlds, current_worlds
from .participants import Guards, Saves
from .process import Process
from .shutdown import ExitSteps


def assemble(context: Context, worlds: Worlds | None = None) -> Process:
    """Puts a job layer on top of the core."""
    process = Process(worlds or Worlds(context))
    process.worlds.register(Saves(process))
    process.worlds.register(Guards(process))
    context.exit_steps = ExitSteps(process)
    return process


_load_teardown()  # A job may end when no file can be read any more.
_process = assemble(current_context(), current_worlds())
_process.is_forked = inheritance.was_forked


def current() -> Process:
    return _process


def _after_fork() -> None:
    global _process
    parent, child = _process, assemble(current_context(), current_worlds())
    parent.is_current = False
    parent.signals.held.clear()
    parent.signals.follow(set(), timing.PREEMPT_TIMEOUT)  # It must die of SIGTERM as without us.
    parent.exit.hide_signs()
    parent.close_status_socket()
    child.patches, child.installed = parent.patches, parent.installed
    child.choices = parent.choices
    if (options := child.options) is not None:
        child.context.wake_proxies = options.wake_proxies
        child.context.peer_timeout = options.peer_timeout
    child.has_checkpoint_library = parent.has_checkpoint_library
    child.is_forked = True
    _process = child


os.register_at_fork(after_in_child=_after_fork)
