"""Frees the communicators of torch's two NCCL backends."""

from __future__ import annotations

from collections.abc import Callable

from .. import _core
from .._errors import NcclError, NcclResult
from . import torch_internals as internals
from .torch_internals import Backend


def free_classic(backend: Backend, *, abort: bool, begun: Callable[[], None]) -> None:
    """ProcessGroupNCCL, whose shutdown() crashes inside an NCCL group. Can block for ever."""
    begun()
    backend.abort() if abort else backend.shutdown()


def free_nccl2(
    backend: Backend, library: _core.Library | None, *, abort: bool, begun: Callable[[], None]
) -> None:
    """ProcessGroupNCCL2. Can block for ever.

    It holds one process-wide mutex around every NCCL call, so a blocked free would keep the other
    groups from raising their abort flags. Inside an NCCL group the call only raises the flag and
    queues the free, which then runs here, outside the mutex.
    """
    if library is None or not library.aborts_in_two_phases:
        free_classic(backend, abort=abort, begun=begun)
        return
    library.group_start()
    try:
        backend.abort() if abort else backend.shutdown()
    finally:
        begun()
        result = NcclResult(library.group_end())
    if result.is_error:
        raise NcclError("ncclGroupEnd failed", result)
    if abort:
        internals.mark_finalized(backend)
