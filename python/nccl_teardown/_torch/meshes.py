"""Device meshes, and the caches in which DTensor keeps them."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from . import registries
from .registries import Group

_TENSOR = "torch.distributed.tensor"


def is_mesh(value: object) -> bool:
    module = sys.modules.get("torch.distributed.device_mesh")
    return module is not None and isinstance(value, module.DeviceMesh)


def groups_of(mesh: Any) -> list[Group]:
    """Those of its dimensions, and of the meshes that were flattened from it."""
    if mesh.get_coordinate() is None:
        return []
    root = getattr(mesh, "_root_mesh", None) or mesh
    # A name can pass to a group of a later world, so the mesh's own table comes first.
    own, groups = getattr(root, "_pg_registry", {}), []
    for part in (mesh, *getattr(mesh, "_flatten_mapping", {}).values()):
        names = getattr(part, "_dim_group_names", None)
        if names is None:  # torch 2.7
            names = [name for *_, name in getattr(part, "_dim_group_infos", ())]
        groups += [own.get(name) or registries.resolve(name) for name in names]
    return [group for group in groups if group is not None]


def is_of_mesh(group: Group) -> bool:
    return str(getattr(group, "group_desc", "")).startswith("mesh_")


def clear_caches() -> None:
    """DTensor takes two meshes of the same ranks for equal, so its caches would hand a new tensor
    the old mesh, whose groups are gone. Some of the caches belong to the calling thread."""
    if (tensor := sys.modules.get(_TENSOR)) is None:
        return
    planner = sys.modules.get(f"{_TENSOR}._redistribute")
    for clear in (
        lambda: (
            tensor.DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache_clear()
        ),
        lambda: sys.modules["torch"]._C._clear_DTensor_sharding_propagator_cache(),
        lambda: planner._gen_transform_infos.cache_clear(),  # type: ignore[union-attr]
        lambda: planner.clear_redistribute_planner_cache(),  # type: ignore[union-attr]
    ):
        with contextlib.suppress(AttributeError):  # Not in this version.
            clear()  # type: ignore[no-untyped-call]
