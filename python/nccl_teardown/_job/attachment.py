"""install() and uninstall(), and the patches that they share with the guard and the runner."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from multiprocessing.process import BaseProcess
from typing import Any

from .._base.arguments import Seconds
from .._base.patching import Function, Patches
from . import patched_destroy, saves
from .options import Options
from .process import Process, current
from .side_exit import respond_to_breakage


def torch_patches(process: Process) -> Callable[[Patches], None]:
    """They look the Process up at each call, since the child of a fork inherits them."""
    return functools.partial(_patch_torch, process)


def _patch_torch(process: Process, patches: Patches) -> None:
    destroy = patched_destroy.destroy_process_group
    process.torch.watch_groups(patches, destroy, lambda: current().world_changed())
    process.torch.watch_async_saves(patches, _save_started)
    process.torch.watch_captures(patches, lambda: current().torch.captures)
    take_over_watchdog(process, patches, lambda: None)
    patches.wrap(BaseProcess, "start", _start_process)


def _start_process(original: Function, child: BaseProcess) -> None:
    process = current()
    process.aftermath.writers.start(original, child, process.sigterm.signals())


def take_over_watchdog(
    process: Process, patches: Patches, expected: Callable[[], Options | None]
) -> None:
    """`expected` gives the options of a job that has yet to open."""

    def make_group(make: Callable[[], Any]) -> Any:
        now = current()
        options = now.options or expected()
        if options is None or options.keep_watchdog:
            return make()
        return now.make_watched_group(make, functools.partial(respond_to_breakage, now))

    process.torch.watch_new_groups(patches, make_group)


def _save_started(future: Any) -> None:
    if current().options is not None:
        saves.track_unasked(future)


def install_with(options: Options, integrations: Mapping[str, Callable[[Patches], None]]) -> None:
    process = current()
    process.install(options, torch_patches(process), integrations)


def install(
    *,
    teardown_timeout: Seconds = 30,
    peer_timeout: Seconds = 600,
    wake_proxies: bool = False,
    keep_watchdog: bool = False,
) -> None:
    """Makes `torch.distributed.destroy_process_group` the bounded one, whoever calls it.

    It still returns None, and raises AssertionError and ValueError where torch does. Saves from
    `dcp.async_save` are tracked. Groups that are made later get our watchdog in place of torch's,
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
    current().uninstall()
