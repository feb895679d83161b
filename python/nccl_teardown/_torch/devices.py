"""The GPUs that torch uses.

torch's own functions hold the GIL while they call the driver, so one blocked call would stop every
deadline in the process. These go to the driver directly, through ctypes, which releases it.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys

from .. import _core
from .._base import timing
from .._base.background_call import BackgroundCall
from .._base.clock import Clock
from .libraries import gpu_library, is_rocm

_HIP_NAMES = {
    "cuDeviceGetCount": "hipGetDeviceCount",
    "cuDevicePrimaryCtxGetState": "hipDevicePrimaryCtxGetState",
    "cuCtxGetDevice": "hipGetDevice",
    "cuCtxSynchronize": "hipDeviceSynchronize",
    "cuMemGetInfo_v2": "hipMemGetInfo",
    "cuGetErrorString": "hipDrvGetErrorString",
    "cuThreadExchangeStreamCaptureMode": "hipThreadExchangeStreamCaptureMode",
}
_RELAXED = 2


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL(gpu_library() if is_rocm() else "libcuda.so.1")


def _call(name: str, *arguments: object) -> int:
    return int(_driver()[_HIP_NAMES.get(name, name) if is_rocm() else name](*arguments))


def _check(code: int) -> None:
    if code:
        text = ctypes.c_char_p(b"")
        _call("cuGetErrorString", code, ctypes.byref(text))
        raise RuntimeError(f"CUDA error {code}: {(text.value or b'').decode()}")


def _in_use() -> list[int]:
    count, flags, used = ctypes.c_int(), ctypes.c_uint(), []
    _call("cuDeviceGetCount", ctypes.byref(count))
    for device in range(count.value):
        active = ctypes.c_int()
        _call("cuDevicePrimaryCtxGetState", device, ctypes.byref(flags), ctypes.byref(active))
        used += [device] * bool(active.value)
    return used


def first_in_use() -> int | None:
    """For a thread that needs some context, and must make none. Can block for ever."""
    return next(iter(_in_use()), None)


def _of_this_thread() -> int:
    """0 for a thread that never chose one, as CUDA's runtime says too."""
    device = ctypes.c_int()
    _call("cuCtxGetDevice", ctypes.byref(device))
    return device.value


class CurrentDevice:
    """The device to give a helper thread. Without one it would create a context on device 0.

    The seam owns it. Any thread may call, and waits DEVICE_LOOK at most. If the driver has not
    answered by then, the last answer stands.
    """

    def __init__(self) -> None:
        self._look: BackgroundCall[list[int]] | None = None
        self._last: int | None = None

    def __call__(self, training_device: int | None = None) -> int | None:
        """A thread that never chose a device passes `training_device`."""
        torch = sys.modules.get("torch")
        if torch is None or not hasattr(torch, "cuda") or not torch.cuda.is_initialized():
            return None
        in_use = self._ask_driver()
        if in_use is None:
            return self._last if training_device is None else training_device
        # Only this thread can ask for its own device. The helper has just shown that this returns.
        device = _of_this_thread() if len(in_use) > 1 else None
        if device == 0 and training_device in in_use:
            device = training_device
        self._last = device if device in in_use else next(iter(in_use), None)
        return self._last

    def _ask_driver(self) -> list[int] | None:
        def look() -> list[int]:
            _of_this_thread()
            return _in_use()

        if self._look is not None and not self._look.ended.is_set:
            return None
        clock = Clock()
        call = BackgroundCall(clock, "find-device", look)
        if not clock.after(timing.DEVICE_LOOK).wait(call.ended):
            self._look = call
        return call.value


def bind(device: int | None) -> None:
    """Can block for ever."""
    if device is not None and is_rocm():
        _check(_call("hipSetDevice", device))
    elif device is not None:
        context = ctypes.c_void_p()  # It stays retained, as torch's own hold on it does.
        _check(_call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device))
        _check(_call("cuCtxSetCurrent", context))


def try_to_bind(device: int | None) -> None:
    """For work that must go ahead even if CUDA is in an error state."""
    with contextlib.suppress(RuntimeError):
        bind(device)


def bind_for_reading(device: int | None) -> None:
    """For a thread that reads torch's records, which queries their events. In CUDA's default mode
    that would spoil a capture on any other thread. Can block for ever."""
    try_to_bind(device)
    if device is not None:
        _call("cuThreadExchangeStreamCaptureMode", ctypes.byref(ctypes.c_int(_RELAXED)))


def is_dead(device: int | None) -> bool:
    """Whether its context has an error that lasts until the process ends. Can block for ever."""
    if device is None:
        return False
    try_to_bind(device)
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    return _core.is_sticky_error(_call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total)))


def free_bytes(device: int | None) -> int | None:
    """Of the whole device. Can block for ever."""
    bind_for_reading(device)
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    failed = device is None or _call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    return None if failed else free.value


def synchronize_all() -> None:
    """Can block for ever, and spoils any graph capture that is under way."""
    for device in _in_use():
        bind(device)
        _check(_call("cuCtxSynchronize"))
