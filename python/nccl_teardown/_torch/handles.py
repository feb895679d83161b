"""The NCCL communicators inside torch's backends: whether they are there, and can be revoked."""

from __future__ import annotations

import os
from collections.abc import Sequence

from .. import _core
from .._base import graphs
from . import registries
from .flight_recorder import Records
from .libraries import gpu_library
from .registries import Backend
from .target import Kind, Target
from .watchdogs import is_reconfigurable


def communicator_of(backend: Backend) -> int:
    """The handle of an NCCL backend on this thread's device, or 0. Can block for ever."""
    native = _core.TorchBackend.of(gpu_library(), backend)
    return 0 if native is None else native.communicator()


def handles_of(backends: Sequence[Backend]) -> list[int]:
    """Can block for ever."""
    return [handle for b in backends if Kind.of(b).is_nccl and (handle := communicator_of(b))]


def _is_blocking(backend: Backend) -> bool:
    """A non-blocking revoke leaves a job that only a poll may reap, and torch does the polling."""
    config = getattr(getattr(backend, "options", None), "config", None)
    return getattr(config, "blocking", 0) != 0 and os.environ.get("NCCL_COMM_BLOCKING") != "0"


def _may_send(records: Records, target: Target) -> bool:
    """The classic backend has further communicators for sends and receives, which we cannot reach.
    A revoke would wait for ever for a collective that is queued behind one of those."""
    entries = [e for e in records.history(nccl=True)[0] if e["process_group"][0] == target.name]
    return not entries or any(e["is_p2p"] and e["state"] != "completed" for e in entries)


def revocable(records: Records, targets: Sequence[Target]) -> list[int] | None:
    """The handles of all their NCCL backends. None if one of them needs torch's own abort to stop
    its work. Can block for ever."""
    mark = graphs.mark_work()
    is_idle, handles = mark is not None and mark.wait(0) == 0, []
    for target in targets:
        for kind, backend in target.backends:
            if kind is Kind.GLOO:
                continue
            if not kind.is_nccl or is_reconfigurable(backend) or not _is_blocking(backend):
                return None
            if kind is Kind.NCCL and not is_idle and _may_send(records, target):
                return None
            # After an error, torch's own watchdog may be freeing it at this moment.
            if int(backend.get_error()) or not (handle := communicator_of(backend)):
                return None
            handles.append(handle)
    return handles


def may_be_aborting(targets: Sequence[Target]) -> bool:
    """Whether a ProcessGroupNCCL2 has an error, and still has its communicator."""
    backends = (b for target in targets for kind, b in target.backends if kind is Kind.NCCL2)
    return any(int(backend.get_error()) and communicator_of(backend) for backend in backends)


def is_gone(group: registries.Group) -> bool:
    """For a group outside the registry: whether torch or the program has freed it already. Can
    block for ever."""
    backends = [b for b in registries.backends_of(group) if Kind.of(b).is_nccl]
    natives = [_core.TorchBackend.of(gpu_library(), backend) for backend in backends]
    if any(
        native and Kind.of(b) is Kind.NCCL and native.was_aborted()
        for b, native in zip(backends, natives, strict=True)
    ):
        return True
    return registries.was_unregistered(group) and not any(map(communicator_of, backends))
