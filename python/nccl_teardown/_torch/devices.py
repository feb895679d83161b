"""The GPUs that torch uses."""

from __future__ import annotations

import contextlib
import sys

from .registries import need


def _in_use() -> list[int]:
    torch = sys.modules["torch"]
    has_context = need(torch._C, "_cuda_hasPrimaryContext")
    return [index for index in range(torch.cuda.device_count()) if has_context(index)]


def current(training_device: int | None = None) -> int | None:
    """The device to give a helper thread. Without one it would create a context on device 0.

    A thread that never chose a device is told device 0 by CUDA, so it passes `training_device`.
    """
    torch = sys.modules.get("torch")
    if torch is None or not hasattr(torch, "cuda") or not torch.cuda.is_initialized():
        return None
    try:
        in_use = _in_use()
        device = int(torch.cuda.current_device())
    except RuntimeError:  # CUDA is in an error state.
        return None
    if device == 0 and training_device in in_use:
        return training_device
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
    for device in _in_use():
        bind(device)
        sys.modules["torch"].cuda.synchronize()
