"""A process group as a teardown sees it."""

from __future__ import annotations

import enum
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from .._base.ranks import pack
from . import registries, stand_in, stores
from .registries import Backend, Group

_NOT_OWN = ("torch", "pybind11_builtins", "builtins")


class Kind(enum.Enum):
    """Told by class, since the name "nccl" means different backends in different versions."""

    NCCL = enum.auto()
    NCCL2 = enum.auto()
    GLOO = enum.auto()
    RELEASED = enum.auto()  # It stands in for an NCCL backend.
    OTHER = enum.auto()

    @classmethod
    def of(cls, backend: Backend) -> Kind:
        if stand_in.refusal_of(backend):
            return cls.RELEASED
        if registries.is_instance(backend, "ProcessGroupNCCL2", "ProcessGroupNCCLLazy"):
            return cls.NCCL2
        if registries.is_instance(backend, "ProcessGroupNCCL"):
            return cls.NCCL
        return cls.GLOO if registries.is_instance(backend, "ProcessGroupGloo") else cls.OTHER

    @property
    def is_nccl(self) -> bool:
        return self in (Kind.NCCL, Kind.NCCL2)


def key_of(name: str, sorted_ranks: list[int]) -> str:
    return hashlib.blake2b(repr((name, sorted_ranks)).encode(), digest_size=10).hexdigest()


@dataclass(eq=False)
class Target:
    """`key` is the same on all members, and differs between siblings that share a name."""

    group: Group
    name: str
    key: str
    size: int
    mode: str
    backends: list[tuple[Kind, Backend]]
    ranks: Sequence[int] = ()
    has_own_store: bool = False
    description: str = ""
    is_registered: bool = True  # torch records the work of no other group under its name.
    stage: str = ""  # Tells the teardowns of a group that is released and rebuilt apart.

    @classmethod
    def of(cls, group: Group, mode: str, stage: str = "") -> Target:
        name, ranks = registries.name_of(group), sorted(registries.ranks_of(group))
        is_registered = registries.is_registered(group)
        key = key_of(name, ranks)
        backends = [(Kind.of(backend), backend) for backend in registries.backends_of(group)]
        backends = backends or [(Kind.OTHER, group)]
        more = (stores.has_own_store(group), registries.description_of(group), is_registered)
        return cls(group, name, key, len(ranks), mode, backends, ranks, *more, stage)

    @property
    def label(self) -> str:
        return self.description or self.name

    @property
    def members(self) -> str:
        return pack(self.ranks)

    @property
    def uses_gloo(self) -> bool:
        return any(kind is Kind.GLOO for kind, _ in self.backends)

    @property
    def cannot_be_freed(self) -> bool:
        """True for a group in Python that torch did not make, and that has no way to end."""
        if self.is_registered or self.backends[0][1] is not self.group:
            return False
        own = [
            kind
            for kind in type(self.group).__mro__
            if kind.__module__.split(".")[0] not in _NOT_OWN
        ]
        return bool(own) and not any({"shutdown", "abort"} & vars(kind).keys() for kind in own)

    @property
    def is_released(self) -> bool:
        return any(kind is Kind.RELEASED for kind, _ in self.backends)

    @property
    def uses_nccl(self) -> bool:
        return any(kind.is_nccl for kind, _ in self.backends)
