"""Takes a handle out of the object that owns it, so that the object cannot free it as well."""

from __future__ import annotations

import ctypes
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Owner:
    """`disarm` is called only once the adoption has succeeded."""

    handle: int
    disarm: Callable[[], None] = lambda: None
    library: str | None = None


def address(handle: object) -> int:
    value = (handle.value or 0) if isinstance(handle, ctypes.c_void_p) else handle
    if isinstance(value, bool) or not isinstance(value, int | numbers.Integral):
        raise TypeError(f"a handle must be an int or a c_void_p, not {type(handle).__name__}")
    if not 0 < int(value) < 2**64:
        raise ValueError("the handle is null" if value == 0 else f"{value} is not an address")
    return int(value)


def owner_of(source: Any) -> Owner:
    """Recognizes the owner by its class, so that none of these packages is imported."""
    if isinstance(source, numbers.Integral | ctypes.c_void_p):
        return Owner(address(source))
    classes = {(cls.__module__.partition(".")[0], cls.__name__) for cls in type(source).__mro__}
    if ("nccl", "Communicator") in classes:
        return _nccl4py(source)
    if classes & {("cupy", "NcclCommunicator"), ("cupy_backends", "NcclCommunicator")}:
        return _cupy(source)
    if any(name == "PyNcclCommunicator" for _, name in classes):
        return _pynccl(source)
    if any(name.startswith("ProcessGroup") for _, name in classes):
        raise TypeError("torch frees its own communicators; use destroy_process_group instead")
    raise TypeError(
        "adopt takes an int, a c_void_p, or a communicator of nccl4py, CuPy, vLLM or SGLang, "
        f"not {type(source).__name__}"
    )


def _nccl4py(source: Any) -> Owner:
    def disarm() -> None:
        source.close_all_resources()  # They hold the pointer too, and would outlive it.
        source.__init__(0)  # What nccl4py calls a null communicator.

    return Owner(address(source.ptr), disarm)


def _cupy(source: Any) -> Owner:
    # CuPy frees the handle in destroy() and when collected, and has no way to give it up. The
    # field is found by its value, so no layout is assumed.
    handle = address(source.comm)
    size = type(source).__basicsize__ // ctypes.sizeof(ctypes.c_size_t)
    words = (ctypes.c_size_t * size).from_address(id(source))
    fields = [index for index in range(size) if words[index] == handle]
    if len(fields) != 1:
        raise TypeError("this version of CuPy keeps its handle where it cannot be taken over")

    def disarm() -> None:
        words[fields[0]] = 0

    return Owner(handle, disarm)


def _pynccl(source: Any) -> Owner:
    """vLLM's and SGLang's, which may have loaded their own copy of the library."""
    if not isinstance(getattr(source, "comm", None), ctypes.c_void_p):
        raise ValueError("this PyNcclCommunicator is disabled and holds no handle")

    def disarm() -> None:
        source.available, source.disabled, source.comm = False, True, ctypes.c_void_p()

    return Owner(address(source.comm), disarm, source.nccl.lib._name)
