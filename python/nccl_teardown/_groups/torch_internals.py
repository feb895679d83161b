"""Every private torch name that the package uses. torch itself is imported by the caller's program.

A name that every supported version has goes through `_need`, which fails clearly. The others are
used where they exist.
"""

from __future__ import annotations

import ctypes
import json
import os
import sys
import threading
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from .._patching import Function, Patches

Group = Any
Backend = Any
Store = Any

C10D = "torch.distributed.distributed_c10d"
_BY_GROUP = (
    "pg_map",
    "pg_names",
    "pg_group_ranks",
    "pg_backend_config",
    "pg_to_tag",
    "pg_coalesce_state",
)
_SAVERS = {
    "_async_thread_executor": "_ThreadBasedAsyncCheckpointExecutor",
    "_async_process_executor": "_ProcessBasedAsyncCheckpointExecutor",
}
_LOG_ERRORS = 2
_log_level_lock = threading.Lock()


def _need(owner: object, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        version = sys.modules["torch"].__version__
        raise RuntimeError(
            f"nccl-teardown does not support torch {version}: it has no "
            f"{getattr(owner, '__name__', type(owner).__name__)}.{name}"
        ) from None


def _c10d() -> Any:
    return sys.modules[C10D]


def _registry(name: str) -> Any:
    return _need(_need(_c10d(), "_world"), name)


def _native() -> Any:
    return _need(sys.modules["torch"]._C, "_distributed_c10d")


def check_support() -> None:
    """Raises now, before anything is touched, for what clearing the registries will need."""
    for name in (*_BY_GROUP, "tags_to_pg", "group_count"):
        _registry(name)
    for name in (
        "_update_default_pg",
        "_unregister_process_group",
        "_unregister_all_process_groups",
        "_new_process_group_helper",
    ):
        _need(_c10d(), name)


# Groups


def world() -> Group | None:
    module = sys.modules.get(C10D)
    return _registry("default_pg") if hasattr(module, "_world") else None


def groups() -> list[Group]:
    return list(_registry("pg_map")) if world() is not None else []


def is_group(value: object) -> bool:
    return C10D in sys.modules and isinstance(value, _c10d().ProcessGroup)


def is_non_member(value: object) -> bool:
    """Whether it is what new_group returns on a rank that is not in the group."""
    return (
        C10D in sys.modules
        and isinstance(value, int)
        and value == _c10d().GroupMember.NON_GROUP_MEMBER
    )


def name_of(group: Group) -> str:
    return str(_registry("pg_names")[group])


def ranks_of(group: Group) -> list[int]:
    return list(_registry("pg_group_ranks")[group])


def backends_of(group: Group) -> list[Backend]:
    """Empty for a group that is implemented in Python."""
    found = {}
    for device in _need(group, "_device_types"):
        backend = _need(group, "_get_backend")(device)
        backend = getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL
        found[id(backend)] = backend
    return list(found.values())


def is_instance(backend: Backend, *class_names: str) -> bool:
    classes = (getattr(_native(), name, None) for name in class_names)
    return any(cls is not None and isinstance(backend, cls) for cls in classes)


def gloo_context_count(backend: Backend) -> int:
    return len(getattr(getattr(backend, "options", None), "_devices", ())) or 1


def groups_with_pending_work() -> set[str]:
    """Names of the groups with an unfinished NCCL operation, as far as the flight recorder saw."""
    dumps: list[Callable[[], bytes]] = [
        lambda: _native()._dump_nccl_trace_json(True, True),
        lambda: _native()._dump_fr_trace_json(True, True, backend="nccl2"),
        lambda: _native()._dump_fr_trace_json(True, True, backend="nccl"),
    ]
    names = set()
    for dump in dumps:
        try:
            entries = json.loads(dump()).get("entries", [])
        except (AttributeError, TypeError, RuntimeError):  # Not in this version.
            continue
        names |= {entry["process_group"][0] for entry in entries if entry["state"] != "completed"}
    return names


def wait_for_completion_hooks(group: Group) -> None:
    """They run Python on a thread of torch's, so they must end before the interpreter does."""
    if type(group) is _c10d().ProcessGroup and _need(group, "_has_hooks")():
        _need(group, "_wait_for_pending_works")()


def mark_finalized(backend: Backend) -> None:
    """For a ProcessGroupNCCL2 that has been aborted, and would warn of a leak when collected.

    Only shutdown() prevents that. It frees nothing now, but logs a stack trace as a warning, so
    torch's C++ log level is raised for those milliseconds.
    """
    try:
        level = ctypes.c_int.in_dll(
            ctypes.CDLL(_library_path("libc10.so")), "FLAGS_caffe2_log_level"
        )
    except (OSError, ValueError):
        level = ctypes.c_int()
    if not _log_level_lock.acquire(timeout=1):
        return
    before, level.value = level.value, max(level.value, _LOG_ERRORS)
    try:
        backend.shutdown()
    finally:
        level.value = before
        _log_level_lock.release()


def forget(doomed: Iterable[Group], *, whole_world: bool) -> list[object]:
    """Takes groups out of torch's registries. Returns what the caller must drop with care."""
    c10d = _c10d()
    recorders = getattr(c10d._world, "pg_flight_recorder_hooks", {})
    held: list[object] = []
    for group in doomed:
        name = _registry("pg_names").get(group)
        held += [_registry(registry).pop(group, None) for registry in _BY_GROUP]
        held.append(recorders.pop(group, None))
        for tagged in _registry("tags_to_pg").values():
            tagged[:] = [other for other in tagged if other is not group]
        if name is not None and not whole_world:
            c10d._unregister_process_group(name)
    if whole_world:
        c10d._update_default_pg(None)
        _registry("tags_to_pg").clear()
        c10d._unregister_all_process_groups()
        c10d._world.group_count = 0
    return held


def release_extras(names: Iterable[str], held: Iterable[object]) -> None:
    """What newer versions of torch also do for a destroyed group. May wait for the device."""
    for item in held:
        if is_instance(item, "FlightRecorderHook") and hasattr(item, "remove"):
            item.remove()
    if release := getattr(_native(), "_release_nvshmem_team_pool", None):
        for name in names:
            release(name)


# Devices and libraries


def devices_in_use() -> list[int]:
    torch = sys.modules["torch"]
    has_context = _need(torch._C, "_cuda_hasPrimaryContext")
    return [index for index in range(torch.cuda.device_count()) if has_context(index)]


def _library_path(name: str) -> str:
    return os.path.join(sys.modules["torch"].__path__[0], "lib", name)


def gpu_library_path() -> str:
    """torch's own GPU library. A symbol looked up in it comes from the NCCL that torch uses."""
    rocm = sys.modules["torch"].version.hip
    return _library_path("libtorch_hip.so" if rocm else "libtorch_cuda.so")


# Stores


def store_of(group: Group) -> Store | None:
    """None for the backends that meet without a store."""
    backend, store = _registry("pg_map")[group]
    return None if str(backend) in ("fake", "mpi") else store


def base_store(store: Store) -> Store:
    while isinstance(store, _c10d().PrefixStore):
        store = store.underlying_store
    return store


def store_was_made_by_torch() -> bool:
    return _need(_c10d(), "_default_pg_init_method") is not None


# Attachment points


def wrap_world_store(patches: Patches, choose: Callable[[Store, int], Store]) -> None:
    """Makes init_process_group build the world on `choose(store, size)`."""

    def create(original: Function, *args: Any, **kwargs: Any) -> Any:
        # The helper takes size, rank, the members (none for the world), backend and store.
        if len(args) > 4 and not args[2] and str(args[3]) not in ("fake", "mpi"):
            args = (*args[:4], choose(args[4], args[0]), *args[5:])
        return original(*args, **kwargs)

    patches.wrap(_c10d(), "_new_process_group_helper", create)


def before_rendezvous(patches: Patches, prepare: Callable[[str], None]) -> None:
    """Calls `prepare(url)` before init_process_group makes a store of its own."""

    def rendezvous(original: Function, url: str, *args: Any, **kwargs: Any) -> Any:
        prepare(url)
        return original(url, *args, **kwargs)

    patches.wrap(_c10d(), "rendezvous", rendezvous)


def watch_world(patches: Patches, changed: Callable[[], None]) -> None:
    """Calls `changed()` whenever the world is created or destroyed, by anyone."""

    def update(original: Function, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        changed()

    patches.wrap(_c10d(), "_update_default_pg", update)


def watch_async_saves(patches: Patches, started: Callable[[Any], None]) -> None:
    """Calls `started(future)` for each dcp.async_save, however the program imported that."""

    def execute(original: Function, *args: Any, **kwargs: Any) -> Any:
        future = original(*args, **kwargs)
        started(future)
        return future

    def attach(module: ModuleType) -> None:
        saver = _SAVERS[module.__name__.rpartition(".")[2]]
        patches.wrap(_need(module, saver), "execute_save", execute)

    for name in _SAVERS:
        patches.when_imported_from("torch.distributed.checkpoint", name, attach)
