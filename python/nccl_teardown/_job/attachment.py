"""Keeps torch patched while install() holds or a guard is open."""

from __future__ import annotations

import atexit
import functools
import os
from types import ModuleType
from typing import Any

from .. import _exit
from .._groups import torch_internals as internals
from .._patching import Patches
from .._policy import Seconds
from . import patched_destroy, tracking
from .options import Options
from .supervisor import supervisor

# The integrations' patches, which last until uninstall().
integrations: dict[str, Patches] = {}
_patches: Patches | None = None


def attach() -> None:
    """Brings the patches and the monitor into line with the supervisor's `job` and `installed`."""
    global _patches
    if supervisor.options is None:
        supervisor.drop_monitor()
        if _patches is not None:
            _patches.undo()
            _patches = None
        return
    _watch_process()
    patch()
    if internals.world() is None:
        supervisor.drop_monitor()  # The failure of a past world is not the next job's.
    supervisor.world_changed()


@functools.cache
def _watch_process() -> None:
    _exit.watch()
    atexit.register(supervisor.drop_idle_monitor)
    os.register_at_fork(after_in_child=supervisor.forked)


def patch() -> None:
    """The patches alone, which do nothing while the supervisor has no options."""
    global _patches
    if _patches is not None:
        return
    patches = Patches()

    def patch_c10d(c10d: ModuleType) -> None:
        patches.wrap(c10d, "destroy_process_group", patched_destroy.destroy_process_group)
        internals.watch_world(patches, supervisor.world_changed)

    try:
        patches.when_imported(internals.C10D, patch_c10d)
        internals.watch_async_saves(patches, _save_started)
    except BaseException:
        patches.undo()
        supervisor.job = supervisor.installed = None
        raise
    _patches = patches


def _save_started(future: Any) -> None:
    if supervisor.options is not None:
        tracking.track_unasked(future)


def install(
    *, teardown_timeout: Seconds = 30, peer_timeout: Seconds = 600, wake_proxies: bool = False
) -> None:
    """Makes `torch.distributed.destroy_process_group` the bounded one, whoever calls it.

    It still returns None, and raises AssertionError and ValueError where torch does. Saves from
    `dcp.async_save` are tracked. A second call only changes the options.
    """
    supervisor.installed = Options.checked(
        teardown_timeout=teardown_timeout, peer_timeout=peer_timeout, wake_proxies=wake_proxies
    )
    attach()


def uninstall() -> None:
    """Gives torch and the frameworks their own functions back. Harmless if nothing is installed."""
    while integrations:
        integrations.popitem()[1].undo()
    supervisor.installed = None
    attach()
