"""megatron-core: destroy_model_parallel frees its groups at once, and pretrain ends the job."""

from __future__ import annotations

import contextvars
import functools
import sys
import weakref
from types import ModuleType
from typing import Any

from .._calls import Call
from .._errors import TeardownError
from .._groups import devices
from .._groups import torch_internals as internals
from .._groups.rendezvous import Rendezvous
from .._job import hooks, patched_destroy, world
from .._job.attachment import uninstall
from .._job.options import Options
from .._job.supervisor import supervisor
from .._patching import Function, Patches, attachment_point
from .._policy import Budget, Deadline, Seconds
from . import _install

__all__ = ["install", "uninstall"]

_STATE = "megatron.core.parallel_state"
_GROUPS = "_global_process_group_list"
_SAVE_QUEUES = (
    "megatron.core.dist_checkpointing.strategies.async_utils",
    "nvidia_resiliency_ext.checkpointing.async_ckpt.core",
)
# In-process restart calls from a side thread, and gives that thread 10 s.
_RESTART_LIMIT = 8.0
# Callbacks that take longer than this may be waiting for a peer.
_QUICK = 1.0

# Set by a caller that knows that the job has failed.
_failure = contextvars.ContextVar[BaseException | None]("failure", default=None)
_save_hooks = weakref.WeakKeyDictionary[Any, hooks.Hook]()


def install(
    *, teardown_timeout: Seconds = 30, peer_timeout: Seconds = 600, wake_proxies: bool = False
) -> None:
    """`nccl_teardown.install`, plus Megatron's own ends. A second call only changes the options."""
    options = Options.checked(
        teardown_timeout=teardown_timeout, peer_timeout=peer_timeout, wake_proxies=wake_proxies
    )
    _install.install(options, {__name__: _attach})


def _attach(patches: Patches) -> None:
    state = _install.framework(_STATE, "install nccl-teardown's `megatron` extra")
    attachment_point(state, _GROUPS)
    patches.wrap(state, "destroy_model_parallel", _destroy_model_parallel)
    patches.when_imported_from(
        "megatron.training",
        "training",
        lambda training: patches.wrap(training, "pretrain", _install.guarded),
    )
    for name in _SAVE_QUEUES:
        patches.when_imported(name, functools.partial(_attach_to_saves, patches))


def _attach_to_saves(patches: Patches, module: ModuleType) -> None:
    queue = attachment_point(module, "AsyncCallsQueue")
    patches.wrap(queue, "schedule_async_request", _schedule)


def _schedule(original: Function, queue: Any, *args: Any, **kwargs: Any) -> Any:
    """Finalizing a save takes collectives, so it can only be done while the peers are well."""
    if queue in _save_hooks:
        _save_hooks[queue].remove()
    reference = weakref.ref(queue)

    def unsaved() -> bool:
        alive = reference()
        return alive is not None and alive.get_num_unfinalized_calls() > 0

    def finalize() -> None:
        if (alive := reference()) is not None and unsaved():
            alive.maybe_finalize_async_calls(blocking=True)

    _save_hooks[queue] = hooks.Hook(
        "Megatron async save",
        finalize,
        timeout=hooks.SAVE_TIMEOUT,
        always=False,
        is_save=True,
        unsaved=unsaved,
    )
    return original(queue, *args, **kwargs)


def _destroy_model_parallel(original: Function) -> None:
    if internals.world() is None:
        original()
        return
    options, aside = supervisor.options or Options(), supervisor.called_aside()
    limit = min(options.teardown_timeout, _RESTART_LIMIT) if aside else options.teardown_timeout
    if not aside:
        patched_destroy.finish_saves()
    state, error, device = sys.modules[_STATE], _failure.get(), devices.current()
    groups, grace = list(getattr(state, _GROUPS) or ()), Budget.of(limit).grace

    def reset_state() -> None:
        devices.bind(device)
        with patched_destroy.collecting() as asked:
            original()
        groups.extend(asked)

    # Megatron's callbacks need the groups, so they go first. They can wait for the device, though.
    reset = Call(reset_state)
    peers = Rendezvous("megatron", reset.done)
    if not (aside or world.handling_failure() or reset.wait(Deadline.after(_QUICK))):
        peers.wait(options.peer_timeout, grace)
    deadline = Deadline.after(limit)
    if not reset.wait(deadline.within(grace / (5 if error else 1))):
        error = error or TimeoutError("Megatron's teardown callbacks are stuck")
    elif reset.error is not None:
        raise reset.error  # Megatron keeps its groups when a callback refuses.
    patched_destroy.tear_down(groups, error=error, within=deadline.remaining())
    # A reset that went on later would clear the state of the next initialize_model_parallel.
    if not reset.wait(deadline):
        raise TeardownError("Megatron's teardown callbacks are still running")
    if reset.error is not None:
        raise reset.error
    # This cache belongs to a thread, and the reset has cleared only its own.
    getattr(state, "_clear_dtensor_sharding_cache", lambda: None)()
