"""megatron-core: destroy_model_parallel frees its groups at once, and pretrain ends the job."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import MutableMapping
from types import ModuleType
from typing import Any

from .._base import interpreter, timing
from .._base.arguments import Budget, Seconds
from .._base.background_call import BackgroundCall
from .._base.patching import Function, Patches, attachment_point
from .._base.stop import Cause
from .._errors import TeardownError
from .._job import patched_destroy
from .._job.attachment import install_with, uninstall
from .._job.current import current
from .._job.options import DEFAULT, Options
from .._job.save import Hook, Save
from .._job.saving import add_save
from .._report import Reason, Report
from .._world.world import World
from . import _install

__all__ = ["install", "uninstall"]

_STATE = "megatron.core.parallel_state"
_GROUPS = "_global_process_group_list"
_SAVE_QUEUES = (
    "megatron.core.dist_checkpointing.strategies.async_utils",
    "nvidia_resiliency_ext.checkpointing.async_ckpt.core",
)


def install(
    *,
    teardown_timeout: Seconds = DEFAULT.teardown_timeout,
    peer_timeout: Seconds = DEFAULT.peer_timeout,
    wake_proxies: bool = DEFAULT.on,
    keep_watchdog: bool = DEFAULT.off,
) -> None:
    """`nccl_teardown.install`, plus Megatron's own ends. A second call only changes the options.

    `destroy_model_parallel` then returns its Report, under whatever name you have imported it.
    """
    options = Options.checked(
        teardown_timeout=teardown_timeout,
        peer_timeout=peer_timeout,
        wake_proxies=wake_proxies,
        keep_watchdog=keep_watchdog,
    )
    install_with(options, {__name__: _attach})


def _attach(patches: Patches) -> None:
    state = _install.framework(_STATE, "install nccl-teardown's `megatron` extra")
    attachment_point(state, _GROUPS)
    patches.intercept(attachment_point(state, "destroy_model_parallel"), _destroy_model_parallel)
    patches.when_imported_from(
        "megatron.training",
        "training",
        lambda training: patches.intercept(
            attachment_point(training, "pretrain"), _install.guarded
        ),
    )
    for name in _SAVE_QUEUES:
        patches.when_imported(name, functools.partial(_attach_to_saves, patches))


def _attach_to_saves(patches: Patches, module: ModuleType) -> None:
    queue = attachment_point(module, "AsyncCallsQueue")
    hooks = weakref.WeakKeyDictionary[Any, Hook]()
    patches.wrap(queue, "schedule_async_request", functools.partial(_schedule, hooks))


def _schedule(
    hooks: MutableMapping[Any, Hook], original: Function, queue: Any, *args: Any, **kwargs: Any
) -> Any:
    """Finalizing a save takes collectives, so it can only be done while the peers are well."""
    if queue in hooks:
        hooks[queue].remove()
    reference = weakref.ref(queue)

    def unsaved() -> bool:
        alive = reference()
        return alive is not None and alive.get_num_unfinalized_calls() > 0

    def finalize() -> None:
        if (alive := reference()) is not None and unsaved():
            alive.maybe_finalize_async_calls(blocking=True)

    limit = timing.SAVE_TIMEOUT
    hooks[queue] = add_save(
        current(),
        Save(
            "Megatron async save",
            finalize,
            timeout=limit,
            always=False,
            is_in_flight=True,
            unsaved=unsaved,
        ),
    )
    return original(queue, *args, **kwargs)


class _Barrier:
    """Every rank passes it, and only one that needs to waits for the others. Making one counts as
    arriving. For one thread, except for `release`."""

    def __init__(self, world: World) -> None:
        self._peers, self._clock, self._stop = world.peers, world.clock, world.usable.child()
        sizes = {"megatron": world.size}
        self._agreement = world.peers and world.peers.agree(sizes, self._stop, whole_world=False)
        if self._agreement:
            self._agreement.arrive()

    def release(self) -> None:
        """Says that this rank has no need to wait."""
        self._stop.fail(Cause(Reason.INTERRUPTED))

    def wait(self, limit: float, grace: float) -> None:
        """Waits `limit` for late ranks, and `grace` for ranks that are unguarded."""
        if self._peers and self._agreement:
            self._peers.wait_for_late_ranks(self._agreement, self._clock.after(limit), grace)

    def leave(self) -> None:
        if self._peers and self._agreement:
            self._peers.leave_subgroups(self._agreement, self._clock.never())


def _destroy_model_parallel(original: Function) -> Report:
    process = current()
    world, clock = process.world(), process.clock
    if world is None:
        original()
        return Report()
    options, from_side = process.options or Options(), process.is_side_thread()
    limit = min(options.teardown_timeout, timing.MEGATRON_RESTART if from_side else timing.FOREVER)
    if not from_side:
        patched_destroy.finish_saves(process)
    state, error, device = sys.modules[_STATE], process.known_failure.get(), world.local.device()
    groups, grace = list(getattr(state, _GROUPS) or ()), Budget.of(limit).grace
    barrier = _Barrier(world)

    def reset_state() -> None:
        try:
            process.torch.bind(device)
            with patched_destroy.collecting(process) as asked:
                original()
            groups.extend(asked)
        finally:
            barrier.release()

    # Megatron's callbacks need the groups, so they go first. They can wait for the device, though.
    reset = BackgroundCall(clock, "megatron", reset_state)
    patient = not (from_side or interpreter.handled_failure())
    if patient and not clock.after(timing.MEGATRON_CALLBACKS).wait(reset.ended):
        barrier.wait(options.peer_timeout, grace)
    barrier.leave()
    deadline = clock.after(limit)
    if not deadline.within(grace * (1 if error is None else timing.MEGATRON_FAILED_SHARE)).wait(
        reset.ended
    ):
        error = error or TimeoutError("Megatron's teardown callbacks are stuck")
    elif reset.error is not None:
        raise reset.error  # Megatron keeps its groups when a callback refuses.
    report = patched_destroy.tear_down_groups(
        process, groups, error=error, within=deadline.remaining(), is_restart=from_side
    )
    # A reset that went on later would clear the state of the next initialize_model_parallel.
    if not deadline.wait(reset.ended):
        raise TeardownError("Megatron's teardown callbacks are still running")
    if reset.error is not None:
        raise reset.error
    # This cache belongs to a thread, and the reset has cleared only its own.
    getattr(state, "_clear_dtensor_sharding_cache", lambda: None)()
    return report
