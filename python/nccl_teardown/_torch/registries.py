"""torch's tables of process groups.

A name that every supported version has goes through `need`, which fails clearly. The others are
used where they exist.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable
from typing import Any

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


def need(owner: object, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        version = sys.modules["torch"].__version__
        raise RuntimeError(
            f"nccl-teardown does not support torch {version}: it has no "
            f"{getattr(owner, '__name__', type(owner).__name__)}.{name}"
        ) from None


def c10d() -> Any:
    return sys.modules[C10D]


def registry(name: str) -> Any:
    return need(need(c10d(), "_world"), name)


def native() -> Any:
    return need(sys.modules["torch"]._C, "_distributed_c10d")


def check_support() -> None:
    """Raises now, before anything is touched, for what clearing the registries will need."""
    for name in (*_BY_GROUP, "tags_to_pg", "group_count"):
        registry(name)
    for name in (
        "_update_default_pg",
        "_unregister_process_group",
        "_unregister_all_process_groups",
        "_new_process_group_helper",
    ):
        need(c10d(), name)


def world() -> Group | None:
    module = sys.modules.get(C10D)
    return registry("default_pg") if hasattr(module, "_world") else None


def groups() -> list[Group]:
    return list(registry("pg_map")) if world() is not None else []


def destroy_plainly() -> None:
    """Can block for ever."""
    c10d().destroy_process_group()


def is_communicating(module: str) -> bool:
    """Whether a thread whose innermost Python frame is in `module` is in a call to its peers."""
    return module == C10D


def is_group(value: object) -> bool:
    return C10D in sys.modules and isinstance(value, c10d().ProcessGroup)


def is_backend(value: object) -> bool:
    return C10D in sys.modules and isinstance(value, native().Backend)


def is_registered(group: Group) -> bool:
    return group in registry("pg_map")


def owner_of(backend: Backend, groups: Iterable[Group]) -> Group | None:
    """The one of `groups`, or else of the registered groups, that has this backend."""
    backend = getattr(backend, "wrapped_pg", backend)
    candidates = filter(is_group, (*groups, *registry("pg_map")))
    return next((g for g in candidates if any(b is backend for b in backends_of(g))), None)


def resolve(name: str) -> Group | None:
    try:
        return native()._resolve_process_group(name)
    except RuntimeError:
        return None


def own_name(group: Group) -> str:
    try:
        return str(getattr(group, "group_name", ""))
    except RuntimeError:  # It has none.
        return ""


def was_unregistered(group: Group) -> bool:
    """Whether torch made it, and has since destroyed or aborted it."""
    name, described = own_name(group), getattr(group, "group_desc", "")
    is_torchs = described in ("undefined", "default_pg") or re.fullmatch(r"\d+|[0-9a-f]{40}", name)
    return bool(name and described and is_torchs) and resolve(name) is not group


def is_non_member(value: object) -> bool:
    """Whether it is what new_group returns on a rank that is not in the group."""
    return (
        C10D in sys.modules
        and isinstance(value, int)
        and value == c10d().GroupMember.NON_GROUP_MEMBER
    )


def records_by_default() -> bool:
    """From torch 2.8, whose flight recorder also covers Gloo."""
    return hasattr(native(), "_dump_fr_trace_json")


def records_gloo_sends() -> bool:
    """From the version whose flight recorder is a hook on every backend."""
    return hasattr(native(), "_dump_fr_trace_file")


def has_recorder(group: Group) -> bool:
    """Whether that hook is on this group. Only the groups that torch has made get it."""
    return group in getattr(c10d()._world, "pg_flight_recorder_hooks", ())


def description_of(group: Group) -> str:
    """A DeviceMesh describes each of its groups by its dimension."""
    return described_as(str(getattr(group, "group_desc", "") or ""))


def described_as(text: str) -> str:
    described = text.removeprefix("mesh_")
    return {"undefined": "", "default_pg": "world"}.get(described, described)


def name_of(group: Group) -> str:
    """A group that torch did not make may have none, and is then called by its class."""
    name = registry("pg_names").get(group) or own_name(group)
    return str(name or f"{type(group).__name__} at {id(group):#x}")


def ranks_of(group: Group) -> list[int]:
    """A group that was made through torch's private helper may have no entry."""
    return list(registry("pg_group_ranks").get(group) or range(group.size()))


def backends_of(group: Group) -> list[Backend]:
    """Empty for a group that is implemented in Python. A bare backend is its own."""
    if not hasattr(group, "_get_backend") and is_backend(group):
        return [getattr(group, "wrapped_pg", group)]
    found = {}
    for device in need(group, "_device_types"):
        backend = need(group, "_get_backend")(device)
        backend = getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL
        found[id(backend)] = backend
    return list(found.values())


def is_instance(backend: Backend, *class_names: str) -> bool:
    classes = (getattr(native(), name, None) for name in class_names)
    return any(cls is not None and isinstance(backend, cls) for cls in classes)


def forget(doomed: Iterable[Group], *, whole_world: bool) -> list[object]:
    """Takes groups out of torch's registries. Returns what the caller must drop with care."""
    module = c10d()
    recorders = getattr(module._world, "pg_flight_recorder_hooks", {})
    held: list[object] = []
    for group in doomed:
        if comms := _torchcomms_of(backends_of(group)):
            module._world.comms[:] = [c for c in module._world.comms if c not in comms]
            held += comms
        name = registry("pg_names").get(group)
        if name is None and (own := own_name(group)) and resolve(own) is group:
            name = own
        held += [registry(table).pop(group, None) for table in _BY_GROUP]
        held.append(recorders.pop(group, None))
        for tagged in registry("tags_to_pg").values():
            tagged[:] = [other for other in tagged if other is not group]
        if name is not None and not whole_world:
            module._unregister_process_group(name)
    if whole_world:
        registry("tags_to_pg").clear()
        module._unregister_all_process_groups()
        module._world.group_count = 0
        module._update_default_pg(None)  # Last, since another thread may then initialize again.
    return held


def entries_of(group: Group) -> dict[str, Any]:
    """What `enter` needs to undo `forget`."""
    tables = (table for table in _BY_GROUP if table != "pg_coalesce_state")
    entries = {table: registry(table)[group] for table in tables if group in registry(table)}
    return entries | {"tags": [tag for tag, all in registry("tags_to_pg").items() if group in all]}


def has_name(name: str) -> bool:
    return name in registry("pg_names").values()


def enter(group: Group, entries: dict[str, Any]) -> None:
    for table in reversed(_BY_GROUP):  # Other threads find it through the first.
        if table in entries:
            registry(table)[group] = entries[table]
    for tag in entries["tags"]:
        registry("tags_to_pg").setdefault(tag, []).append(group)
    c10d()._register_process_group(entries["pg_names"], group)


def _torchcomms_of(backends: Iterable[Backend]) -> list[Any]:
    """Up to torch 2.14, a backend can wrap a torchcomms communicator, which has a registry too."""
    registered = getattr(c10d()._world, "comms", ())
    wrapped = [b.get_comm() for b in backends if registered and hasattr(b, "get_comm")]
    return [comm for comm in wrapped if comm in registered]


def finalize_torchcomms(backend: Backend) -> None:
    """What torch does before such a backend's shutdown(). Can block for ever."""
    for comm in _torchcomms_of([backend]):
        comm.finalize()


def has_team_pools() -> bool:
    return hasattr(native(), "_release_nvshmem_team_pool")


def release_team_pools(names: Iterable[str]) -> None:
    """NVSHMEM's. torch does this before a destroy, but after an abort: it waits for the device."""
    for name in names if has_team_pools() else ():
        native()._release_nvshmem_team_pool(name)


def release_extras(names: Iterable[str], held: Iterable[object]) -> None:
    """What newer versions of torch also do for a group that is gone. May wait for the device."""
    for item in held:
        if is_instance(item, "FlightRecorderHook") and hasattr(item, "remove"):
            item.remove()
    release_team_pools(names)


def is_unique(name: str) -> bool:
    """Whether torch made this name from its count of groups, so that the world will not see it
    again. An older torch hashes the number of groups that are alive."""
    hashing = getattr(c10d(), "_hash_ranks_to_str", None)
    hashes_count = hashing is not None and "group_count" in hashing.__code__.co_names
    return name.isdecimal() or (hashes_count and bool(re.fullmatch("[0-9a-f]{40}", name)))
