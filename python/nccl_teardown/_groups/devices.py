"""The GPUs that torch uses, and the NCCL that it calls."""

from __future__ import annotations

import contextlib
import sys
import threading

from .. import _core
from . import torch_internals as internals

# The thread that made the world, and its device then.
_home: tuple[int, int | None] = (0, None)


def remember() -> None:
    """Records the training thread's device, which no other thread can ask CUDA for."""
    global _home
    _home = (threading.get_ident(), current())


def current() -> int | None:
    """The device to give a helper thread. Without one it would create a context on device 0."""
    torch = sys.modules.get("torch")
    if torch is None or not hasattr(torch, "cuda") or not torch.cuda.is_initialized():
        return None
    try:
        in_use = internals.devices_in_use()
        device = int(torch.cuda.current_device())
    except RuntimeError:  # CUDA is in an error state.
        return None
    thread, home = _home
    if device == 0 and thread != threading.get_ident() and home in in_use:
        return home
    return device if device in in_use else next(iter(in_use), None)


def bind(device: int | None) -> None:
    if device is not None:
        sys.modules["torch"].cuda.set_device(device)


def try_to_bind(device: int | None) -> None:
    """For work that must go ahead even if CUDA is in an error state."""
    with contextlib.suppress(RuntimeError):
        bind(device)


def synchronize_all() -> None:
    """Can block for ever."""
    for device in internals.devices_in_use():
        bind(device)
        sys.modules["torch"].cuda.synchronize()


def torch_nccl() -> _core.Library | None:
    """None if torch has linked NCCL statically and hidden it."""
    try:
        return _core.Library.bind(internals.gpu_library_path())
    except RuntimeError:
        return None
