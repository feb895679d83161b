"""The places in torch at which the package attaches itself."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from .._base.patching import Function, Patches
from .._errors import describe
from .._report import log
from . import registries, stores
from .captures import Captures
from .registries import C10D, Backend, Store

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


def watch_world(patches: Patches, ending: Callable[[], None], changed: Callable[[], None]) -> None:
    """Only tells, before a world ends and after one has begun or ended."""

    def update(original: Function, group: Any) -> None:
        with _kept_from_torch("follow the end of the default group"):
            ending() if group is None else None
        original(group)
        with _kept_from_torch("follow a change of the default group"):
            changed()

    patches.when_imported(C10D, lambda c10d: patches.wrap(c10d, "_update_default_pg", update))


def watch_init_call(patches: Patches, calling: Callable[[], None]) -> None:
    def init(original: Function, *args: Any, **kwargs: Any) -> Any:
        with _kept_from_torch("act on NCCL_TEARDOWN"):
            calling()
        return original(*args, **kwargs)

    patches.when_imported(C10D, lambda c10d: patches.wrap(c10d, "init_process_group", init))


def watch_new_groups(patches: Patches, around: Callable[[Callable[[], Any]], Any]) -> None:
    """Makes each function that builds a group's backends go through `around(make)`."""

    def create(original: Function, *args: Any, **kwargs: Any) -> Any:
        return around(lambda: original(*args, **kwargs))

    def attach(c10d: ModuleType) -> None:
        patches.wrap(c10d, "_new_process_group_helper", create)
        for name in ("split_group", "shrink_group"):
            if hasattr(c10d, name):
                patches.wrap(c10d, name, create)

    patches.when_imported(C10D, attach)


def watch_frees(patches: Patches, freeing: Callable[[list[Backend], bool], object]) -> None:
    """Calls `freeing(backends, is_abort)` before anyone aborts or shuts down a group or a backend.
    If that returns true, it has made the call itself."""

    def is_taken(target: Any, *, is_abort: bool) -> object:
        with _kept_from_torch("follow the end of a group"):
            is_group = registries.is_group(target)
            return freeing(registries.backends_of(target) if is_group else [target], is_abort)

    # For a Python subclass, pybind11 takes these for overrides. It knows that the C++ method is
    # wanted only if the calling frame has the method's name, and the object as its first argument.
    def for_abort(original: Function) -> Function:
        def abort(self: Any, *args: Any, **kwargs: Any) -> Any:
            return None if is_taken(self, is_abort=True) else original(self, *args, **kwargs)

        return abort

    def for_shutdown(original: Function) -> Function:
        def shutdown(self: Any, *args: Any, **kwargs: Any) -> Any:
            return None if is_taken(self, is_abort=False) else original(self, *args, **kwargs)

        return shutdown

    def attach(_: ModuleType) -> None:
        for class_name in ("ProcessGroup", "Backend", "ProcessGroupNCCL"):
            owner = getattr(registries.native(), class_name, object)
            for name, make in (("abort", for_abort), ("shutdown", for_shutdown)):
                if name in vars(owner):
                    patches.replace(owner, name, make)

    patches.when_imported(C10D, attach)


def watch_pools(patches: Patches, changed: Callable[[Backend, Any, bool], None]) -> None:
    """Calls `changed(backend, pool, is_registered)` for the memory pools of NCCL's backends."""

    def tell(
        is_on: bool, original: Function, backend: Any, pool: Any, *more: Any, **kw: Any
    ) -> Any:
        result = original(backend, pool, *more, **kw)
        with _kept_from_torch("follow a memory pool"):
            changed(backend, pool, is_on)
        return result

    def attach(_: ModuleType) -> None:
        names = ("ProcessGroupNCCL", "ProcessGroupNCCL2")
        for owner in {getattr(registries.native(), name, None) for name in names}:
            if hasattr(owner, "register_mem_pool"):
                patches.wrap(owner, "register_mem_pool", functools.partial(tell, True))
                patches.wrap(owner, "deregister_mem_pool", functools.partial(tell, False))

    patches.when_imported(C10D, attach)


def watch_captures(patches: Patches, captures: Callable[[], Captures]) -> None:
    """Tells `captures()` of the beginning and the end of each CUDA graph's capture."""

    def begin(original: Function, graph: Any, *args: Any, **kwargs: Any) -> Any:
        with _kept_from_torch("follow a graph's capture"):
            captures().begun(graph)
        return original(graph, *args, **kwargs)

    def end(original: Function, graph: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(graph, *args, **kwargs)
        with _kept_from_torch("follow a graph's capture"):
            captures().ended(graph)
        return result

    def attach(module: ModuleType) -> None:
        patches.wrap(module.CUDAGraph, "capture_begin", begin)
        for name in ("capture_end", "capture_end_post"):
            if hasattr(module.CUDAGraph, name):
                patches.wrap(module.CUDAGraph, name, end)

    patches.when_imported("torch.cuda.graphs", attach)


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
