"""Frees the communicators of torch's two NCCL backends."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable

from .. import _core
from .._base import timing
from .._errors import NcclError, NcclResult
from .registries import Backend, Group, c10d, need

_LOG_ERRORS_ONLY = 2


def _library_path(name: str) -> str:
    return os.path.join(sys.modules["torch"].__path__[0], "lib", name)


def library() -> _core.Library | None:
    """The NCCL that torch calls. None if torch has linked it statically and hidden it."""
    rocm = sys.modules["torch"].version.hip
    try:
        return _core.Library.bind(_library_path("libtorch_hip.so" if rocm else "libtorch_cuda.so"))
    except RuntimeError:
        return None


def wait_for_completion_hooks(group: Group) -> None:
    """They run Python on a thread of torch's, so they must end before the interpreter does."""
    if type(group) is c10d().ProcessGroup and need(group, "_has_hooks")():
        need(group, "_wait_for_pending_works")()


def free_classic(backend: Backend, *, abort: bool, begun: Callable[[], None]) -> None:
    """ProcessGroupNCCL, whose shutdown() crashes inside an NCCL group. Can block for ever."""
    begun()
    backend.abort() if abort else backend.shutdown()


def free_nccl2(
    backend: Backend,
    library: _core.Library | None,
    log_level_lock: threading.Lock,
    *,
    abort: bool,
    begun: Callable[[], None],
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
        _mark_finalized(backend, log_level_lock)


@functools.cache
def _log_level() -> ctypes.c_int:
    try:
        c10 = ctypes.CDLL(_library_path("libc10.so"))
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
