"""Megatron-Bridge: bounds the success, failure and planned-exit paths of its pretrain."""

from __future__ import annotations

from typing import Any

from .._base import interpreter
from .._base.arguments import Seconds
from .._base.patching import Function, Patches, attachment_point
from .._job import patched_destroy
from .._job.attachment import install_with, uninstall
from .._job.current import current
from .._job.options import DEFAULT, Options
from . import _install, megatron

__all__ = ["install", "uninstall"]


def install(
    *,
    teardown_timeout: Seconds = DEFAULT.teardown_timeout,
    peer_timeout: Seconds = DEFAULT.peer_timeout,
    wake_proxies: bool = DEFAULT.on,
    keep_watchdog: bool = DEFAULT.off,
) -> None:
    """The megatron integration, plus Bridge's own ends. A second call only changes the options."""
    options = Options.checked(
        teardown_timeout=teardown_timeout,
        peer_timeout=peer_timeout,
        wake_proxies=wake_proxies,
        keep_watchdog=keep_watchdog,
    )
    install_with(options, {megatron.__name__: megatron._attach, __name__: _attach})


def _attach(patches: Patches) -> None:
    module = _install.framework("megatron.bridge.training.pretrain", "install megatron-bridge")
    patches.intercept(attachment_point(module, "pretrain"), _pretrain)
    patches.wrap(module, "_cleanup_after_pretrain_failure", _clean_up)
    patches.wrap(module, "_maybe_destroy_process_group", _destroy_world)


def _pretrain(original: Function, *args: Any, **kwargs: Any) -> Any:
    if current().torch.world() is not None:  # Bridge leaves the caller's world to the caller.
        return original(*args, **kwargs)
    return _install.guarded(original, *args, **kwargs)


def _clean_up(original: Function, *args: Any, **kwargs: Any) -> None:
    """Bridge comes here for a planned sys.exit too, and begins by killing its checkpoint writer."""
    process = current()
    patched_destroy.finish_saves(process)
    token = process.known_failure.set(interpreter.handled_failure())
    try:
        original(*args, **kwargs)
    finally:
        process.known_failure.reset(token)


def _destroy_world(original: Function, should_destroy: bool, **how: bool) -> None:
    """The wait for peers replaces Bridge's barrier, and the exception at hand its `abort`."""
    if should_destroy:
        patched_destroy.tear_down_groups(current(), None)
