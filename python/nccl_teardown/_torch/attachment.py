"""The places in torch at which the package attaches itself."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from .._base.patching import Function, Patches
from .._errors import describe
from .._report import log
from . import registries, stores
from .registries import C10D, Store

_SAVERS = {
    "_async_thread_executor": "_ThreadBasedAsyncCheckpointExecutor",
    "_async_process_executor": "_ProcessBasedAsyncCheckpointExecutor",
}


@contextlib.contextmanager
def _kept_from_torch(what: str) -> Iterator[None]:
    """torch's call has worked, so an error in our bookkeeping is no reason for it to raise."""
    try:
        yield
    except Exception as error:
        log(logging.WARNING, None, f"could not {what}: {describe(error)}")


def watch_groups(patches: Patches, destroy: Function, world_changed: Callable[[], None]) -> None:
    """Sends torch's destroy to `destroy(original, ...)`, and tells when a world begins or ends."""

    def update(original: Function, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        with _kept_from_torch("follow a change of the default group"):
            world_changed()

    def attach(c10d: ModuleType) -> None:
        patches.wrap(c10d, "destroy_process_group", destroy)
        patches.wrap(c10d, "_update_default_pg", update)

    patches.when_imported(C10D, attach)


def watch_async_saves(patches: Patches, started: Callable[[Any], None]) -> None:
    """Calls `started(future)` for each dcp.async_save, however the program imported that."""

    def execute(original: Function, *args: Any, **kwargs: Any) -> Any:
        future = original(*args, **kwargs)
        with _kept_from_torch("track a save"):
            started(future)
        return future

    def attach(module: ModuleType) -> None:
        saver = _SAVERS[module.__name__.rpartition(".")[2]]
        patches.wrap(registries.need(module, saver), "execute_save", execute)

    for name in _SAVERS:
        patches.when_imported_from("torch.distributed.checkpoint", name, attach)


def watch_init(
    patches: Patches,
    before_store: Callable[[str], None],
    build_world: Callable[[Callable[[Store], Any], Store, int, int], Any],
) -> None:
    """Makes init_process_group call `before_store(url)` before it makes a store of its own, and
    build the world through `build_world(build, store, rank, size)`."""

    def rendezvous(original: Function, url: str, *args: Any, **kwargs: Any) -> Any:
        before_store(str(url))
        return original(url, *args, **kwargs)

    def create(original: Function, *args: Any, **kwargs: Any) -> Any:
        # The helper takes size, rank, the members (none for the world), backend and store.
        # Programs also call it themselves, for a group that spans two worlds.
        is_world = len(args) > 4 and not args[2] and registries.world() is None
        if not (is_world and stores.is_used_by(args[3])):
            return original(*args, **kwargs)

        def build(store: Store) -> Any:
            return original(*args[:4], store, *args[5:], **kwargs)

        return build_world(build, args[4], args[1], args[0])

    def attach(c10d: ModuleType) -> None:
        patches.wrap(c10d, "rendezvous", rendezvous)
        patches.wrap(c10d, "_new_process_group_helper", create)

    patches.when_imported(C10D, attach)
