"""The targets of one block."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .._base.stop import Cause
from .._communicators.communicator import Communicator, Phase
from .._context import Context
from .._errors import NcclResult, one_line
from .._report import Reason
from .._teardown.request import hint_for, listed_groups
from .._torch.seam import Torch


def checked(torch: Torch, targets: object) -> tuple[list[Any], list[Communicator], list[Any]]:
    """The groups, the raw communicators and the streams, each once. Raises for anything else."""
    if targets is None:
        raise TypeError("targets must name what to abort; for the world, pass dist.group.WORLD")
    many = isinstance(targets, list) or (
        isinstance(targets, Iterable) and not isinstance(targets, str | bytes)
    )
    items = list(targets) if many else [targets]  # type: ignore[call-overload]
    if not items:
        raise ValueError("targets is empty, so nothing could be aborted")
    groups: list[Any] = []
    raw: list[Communicator] = []
    for item in items:
        raw.append(item) if isinstance(item, Communicator) else groups.append(item)
    streams: list[Any] = []
    if not all(map(torch.is_group, groups)):
        streams = list(filter(torch.is_stream, groups))
        groups = [item for item in groups if not torch.is_stream(item)]
        if not (groups or raw):
            raise ValueError("targets has only streams, so nothing could be aborted")
        for item in groups:
            known = (torch.is_group, torch.is_backend, torch.is_mesh, torch.is_non_member)
            if item is not None and not any(test(item) for test in known):
                raise TypeError(
                    "a target must be a process group, a backend, a DeviceMesh or a Communicator, "
                    f"not {one_line(repr(item))}{hint_for(item)}"
                )
        groups = listed_groups(torch, groups)
    return list(dict.fromkeys(groups)), list(dict.fromkeys(raw)), streams


class Targets:
    """Any thread may call."""

    def __init__(
        self, context: Context, groups: list[Any], raw: list[Communicator], streams: list[Any]
    ) -> None:
        self._claims, self.raw, self.streams = context.claims, raw, streams
        self.probes = list(map(context.torch.probe, groups))
        self.parts, self.use_device = groups + raw, bool(raw)
        for probe in self.probes:
            self.parts += probe.backends
            self.use_device |= probe.uses_device

    def include(self, target: object) -> bool:
        return any(part is target for part in self.parts)

    def have_call_in_progress(self) -> bool:
        """A non-blocking call that has yet to end may not have put its work on the device."""
        for comm in self.raw:
            phase, state = comm.status()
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
        for comm in self.raw:
            if comm._native.is_aborted():
                return _aborted(comm.name)
            if (code := comm.status().error).is_error:
                return Cause(Reason.NCCL_ERROR, f"{comm.name!r} has {code.name}")
        return None


def _aborted(name: str) -> Cause:
    return Cause(Reason.INTERRUPTED, f"{name!r} had been aborted")
