"""Frees the communicators of torch's two NCCL backends."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
import threading
from collections.abc import Callable

from .. import _core
from .._base import timing
from .._errors import NcclError, NcclResult
from .libraries import gpu_library, path_of
from .registries import C10D, Backend, Group, c10d, need
from .watchdogs import is_reconfigurable

_LOG_ERRORS_ONLY = 2


def library() -> _core.Library | None:
    """The NCCL that torch calls. None if torch has linked it statically and hidden it, or if
    the program has not imported torch."""
    if C10D not in sys.modules:
        return None
    try:
        return _core.Library.bind(gpu_library())
    except RuntimeError:
        return None


def wait_for_completion_hooks(group: Group) -> None:
    """They run Python on a thread of torch's, so they must end before the interpreter does."""
    if type(group) is c10d().ProcessGroup and need(group, "_has_hooks")():
        need(group, "_wait_for_pending_works")()


def free_classic(backend: Backend, *, abort: bool, begun: Callable[[], object]) -> None:
    """ProcessGroupNCCL, whose shutdown() crashes inside an NCCL group. Can block for ever."""
    begun()
    backend.abort() if abort else backend.shutdown()


def free_nccl2(
    backend: Backend,
    library: _core.Library | None,
    log_level_lock: threading.Lock | None,
    *,
    abort: bool,
    begun: Callable[[], object],
) -> None:
    """ProcessGroupNCCL2. Can block for ever.

    It holds one process-wide mutex around every NCCL call, so a blocked free would keep the other
    groups from raising their abort flags. Inside an NCCL group the call only raises the flag and
    queues the free, which then runs here, outside the mutex. With no `log_level_lock`, an abort
    leaves the backend as torch's own would.
    """
    if abort and is_reconfigurable(backend):
        _revoke_and_free(backend, begun)
        return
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
    if abort and log_level_lock is not None:
        _mark_finalized(backend, log_level_lock)


def _revoke_and_free(backend: Backend, begun: Callable[[], object]) -> None:
    """With enable_reconfigure, abort() only stops the work and keeps the communicator."""
    try:
        backend.abort()
    finally:
        begun()
    with contextlib.suppress(RuntimeError):  # It reports the revoked work, after the free.
        backend.shutdown()
    if hasattr(backend, "_comm_ptr") and backend._comm_ptr():
        raise RuntimeError("torch has revoked the communicator, but not freed it")


@functools.cache
def _log_level() -> ctypes.c_int:
    try:
        c10 = ctypes.CDLL(path_of("libc10.so"))
        return ctypes.c_int.in_dll(c10, "FLAGS_caffe2_log_level")
    except (OSError, ValueError):
        return ctypes.c_int()


def _mark_finalized(backend: Backend, log_level_lock: threading.Lock) -> None:
    """An aborted ProcessGroupNCCL2 warns of a leak when it is collected.

    Only shutdown() prevents that. It frees nothing now, but logs a stack trace as a warning, so
    torch's C++ log level is raised for those milliseconds.
    """
    level = _log_level()
    if not log_level_lock.acquire(timeout=timing.LOG_LEVEL_LOCK):
        return
    before, level.value = level.value, max(level.value, _LOG_ERRORS_ONLY)
    try:
        backend.shutdown()
    finally:
        level.value = before
        log_level_lock.release()
