"""Makes a backend like one that a group has had."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from . import registries, slots
from .registries import Backend, Group, Store, c10d
from .target import Kind


@dataclass(frozen=True)
class Identity:
    """What a group's backends know of it. `ranks` are in the world, in the group's own order."""

    name: str
    description: str
    rank: int
    ranks: list[int]
    bound_device: Any

    def carrier_of(self, backend: Backend, devices: list[Any]) -> Group:
        carrier = slots.carrier_of(backend, devices, self.bound_device)
        carrier._set_group_name(self.name)
        carrier._set_group_desc(self.description)
        return carrier


@dataclass(frozen=True)
class Blueprint:
    """It holds nothing of the backend that it was taken from."""

    kind: Kind
    backend_class: type
    options: Any
    devices: list[Any]
    is_checked: bool  # By the wrapper of TORCH_DISTRIBUTED_DEBUG=DETAIL.

    @classmethod
    def of(cls, group: Group, backend: Backend) -> Blueprint:
        served = {device: group._get_backend(device) for device in group._device_types}
        own = {d: b for d, b in served.items() if getattr(b, "wrapped_pg", b) is backend}
        kind, options = Kind.of(backend), backend.options
        if kind.is_nccl:  # Several groups may share one object.
            options = copy.copy(options)
            options.split_from = None  # That would need every member of the parent.
        return cls(kind, type(backend), options, list(own), backend not in own.values())

    def construct(self, identity: Identity, store: Store, device: int | None) -> Backend:
        """Gloo and ProcessGroupNCCL2 also connect, and then this can block for ever."""
        options, size = self.options, len(identity.ranks)
        if self.kind.is_nccl:
            options = copy.copy(options)
            options.group_name, options.global_ranks_in_group = identity.name, identity.ranks
        more = []
        if self.kind is Kind.NCCL2 and hasattr(c10d(), "_nccl2_device"):
            more = [sys.modules["torch"].device("cuda", device or 0)]
        return self.backend_class(store, identity.rank, size, options, *more)

    def carrier_of(self, backend: Backend, identity: Identity, store: Store) -> Group:
        """Can block for ever."""
        if self.is_checked:
            backend = c10d()._create_process_group_wrapper(
                backend, "", store, identity.rank, len(identity.ranks), self.options._timeout
            )
        return identity.carrier_of(backend, self.devices)

    def connect(self, backend: Backend, identity: Identity, device: int | None) -> None:
        """Can block for ever."""
        torch = sys.modules["torch"]
        where = torch.device("cuda", device or 0)
        if self.kind is Kind.NCCL and identity.bound_device is None:
            # A classic backend that was connected eagerly puts all its sends in one queue. NCCL
            # launches nothing for an empty collective.
            backend.allreduce([torch.empty(0, device=where)])
        elif self.kind.is_nccl:
            backend.eager_connect_single_device(where)

    def store_keys(self, identity: Identity, partners: Iterable[int]) -> list[str]:
        """What this rank's backend writes to its store. `partners` are those that it has sent to or
        received from, as ranks of the group."""
        rank = identity.rank
        if self.kind is Kind.GLOO:
            return [f"0/{rank}"]
        if self.kind is Kind.NCCL2:
            return [f"{identity.name}/nccl_storekey_0"] * (rank == 0)
        return ["0"] * (rank == 0) + [f"{rank}:{peer}" for peer in partners if peer > rank]


def blueprints_of(group: Group) -> list[Blueprint]:
    """Of all but a stand-in."""
    own = (b for b in registries.backends_of(group) if Kind.of(b) is not Kind.RELEASED)
    return [Blueprint.of(group, backend) for backend in own]
