"""Cheap questions about a group that is in use."""

from __future__ import annotations

import weakref

from .. import _core
from . import flight_recorder, registries
from .libraries import gpu_library
from .registries import Backend, Group
from .target import Kind


class Probe:
    """Any thread may call. `classic` has the native view of each classic backend."""

    def __init__(self, group: Group, kinds: list[Kind], classic: list[_core.TorchBackend]) -> None:
        self.group, self._classic = group, classic
        self.backends = registries.backends_of(group)
        self._nccl: list[Backend] = []
        self._gloo: list[Backend] = []
        for kind, backend in zip(kinds, self.backends, strict=True):
            if kind is Kind.GLOO or kind.is_nccl:
                (self._gloo if kind is Kind.GLOO else self._nccl).append(backend)
        self._gloo_count = self._gloo and self._count_gloo()
        self.uses_device = len(self._gloo) < len(kinds) or not kinds

    @property
    def name(self) -> str:
        return registries.name_of(self.group)

    def _count_gloo(self) -> list[int]:
        return [backend._get_sequence_number_for_group() for backend in self._gloo]

    def error(self) -> str | None:
        """What torch's watchdog has recorded. Never blocks."""
        for backend in self._nccl:
            if hasattr(backend, "get_error") and int(error := backend.get_error()):
                return str(error.name)
        return None

    def was_aborted(self) -> bool:
        """The classic backend records no error for that. Blocks while its abort is under way."""
        return any(map(_core.TorchBackend.was_aborted, self._classic))

    def gloo_is_idle(self) -> bool:
        """Whether no collective is pending. Only the groups in torch's registry are on record."""
        if not self._gloo or self._count_gloo() == self._gloo_count:
            return True
        return self.name not in flight_recorder.pending_gloo_collectives()


class Probes:
    """The seam owns it. It remembers what is slow to find out, and keeps no group alive."""

    def __init__(self) -> None:
        self._known = weakref.WeakKeyDictionary[
            Group, tuple[list[Kind], list[_core.TorchBackend]]
        ]()

    def forget(self, group: Group) -> None:
        """Call before it loses a backend."""
        self._known.pop(group, None)

    def __call__(self, group: Group) -> Probe:
        if (known := self._known.get(group)) is None:
            backends = registries.backends_of(group)
            kinds = list(map(Kind.of, backends))
            classic = [b for kind, b in zip(kinds, backends, strict=True) if kind is Kind.NCCL]
            natives = [_core.TorchBackend.of(gpu_library(), backend) for backend in classic]
            known = self._known[group] = kinds, [native for native in natives if native]
        return Probe(group, *known)
