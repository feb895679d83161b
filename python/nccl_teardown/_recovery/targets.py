"""The targets of one block."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .. import _targets
from .._base.stop import Cause
from .._communicators.handle import RawHandle
from .._communicators.status import Phase
from .._context import Context
from .._errors import NcclResult
from .._report import Reason

if TYPE_CHECKING:
    from .._torch.probe import Probe


def _is_stream(value: object) -> bool:
    torch = sys.modules.get("torch")
    is_torchs = torch is not None and isinstance(value, torch.cuda.Stream)
    return is_torchs or hasattr(value, "__cuda_stream__")


@dataclass(frozen=True)
class Named:
    """What the program has named. Making one raises for anything else, and touches nothing."""

    groups: list[Any]
    raw: list[Any]
    streams: list[Any]
    of_torch: list[Any]  # As it named the groups.

    @classmethod
    def checked(cls, context: Context, targets: object) -> Named:
        if targets is None:
            raise TypeError("targets must name what to abort; for the world, pass dist.group.WORLD")
        given = _targets.as_list(targets)
        if not given:
            raise ValueError("targets is empty, so nothing could be aborted")
        streams = list(filter(_is_stream, given))
        if len(streams) == len(given):
            raise ValueError("targets has only streams, so nothing could be aborted")
        found = _targets.Targets.sort(context, [item for item in given if not _is_stream(item)])
        groups: list[Any] = []
        for target in found.of_torch:
            groups += _targets.groups_of(context.torch, target, found.of_torch) or ()
        return cls(list(dict.fromkeys(groups)), found.raw, streams, found.of_torch)


class Targets:
    """Any thread may call. Making one adopts the communicators of other libraries."""

    def __init__(self, context: Context, named: Named) -> None:
        self._claims = context.claims
        self.named = named
        self.raw: list[RawHandle] = []
        for target in named.raw:
            if (handle := _targets.handle_of(context, target)) is not None:
                self.raw += (one for one in handle.with_children() if one not in self.raw)
        self.probes: list[Probe] = [context.torch.probe(group) for group in named.groups]
        self.parts = named.groups + self.raw
        self.use_device = bool(self.raw)
        for probe in self.probes:
            self.parts += probe.backends
            self.use_device |= probe.uses_device

    def include(self, target: object) -> bool:
        return any(part is target for part in self.parts)

    def have_call_in_progress(self) -> bool:
        """A non-blocking call that has yet to end may not have put its work on the device."""
        for handle in self.raw:
            phase, state = handle.status()
            if state is NcclResult.IN_PROGRESS and phase in (Phase.INITIALIZING, Phase.READY):
                return True
        return False

    def trouble(self, *, thorough: bool = False) -> Cause | None:
        """An error, or somebody's abort. Only `thorough` can block, while such an abort lasts."""
        for probe in self.probes:
            if probe.group in self._claims.aborted:
                return _aborted(probe.name)
            if probe.group in self._claims.destroyed:
                continue
            if error := probe.error():
                return Cause(Reason.NCCL_ERROR, f"torch recorded {error} on {probe.name!r}")
            if thorough and probe.was_aborted():
                return _aborted(probe.name)
        for handle in self.raw:
            code = handle.status().error
            if handle.native.is_aborted():
                return _aborted(handle.name)
            if code.is_error:
                return Cause(Reason.NCCL_ERROR, f"{handle.name!r} has {code.name}")
        return None


def _aborted(name: str) -> Cause:
    return Cause(Reason.INTERRUPTED, f"{name!r} had been aborted")
