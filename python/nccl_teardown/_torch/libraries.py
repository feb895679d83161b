"""Where torch's shared libraries are."""

from __future__ import annotations

import os
import sys


def is_rocm() -> bool:
    return "torch" in sys.modules and bool(sys.modules["torch"].version.hip)


def path_of(name: str) -> str:
    return os.path.join(sys.modules["torch"].__path__[0], "lib", name)


def gpu_library() -> str:
    """The one that has the NCCL backends."""
    return path_of("libtorch_hip.so" if is_rocm() else "libtorch_cuda.so")
