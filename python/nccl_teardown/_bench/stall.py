"""Stalls a stream with work that no abort can end."""

from __future__ import annotations

import ctypes
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from .. import _core


def available() -> bool:
    return _core.simulated() or shutil.which("nvcc") is not None


def build(folder: Path) -> Path:
    library = folder / "libstall.so"
    if not library.exists():
        source = Path(__file__).with_name("stall.cu")
        command = ["nvcc", "-shared", "-Xcompiler=-fPIC", "-arch=all-major", source, "-o", library]
        subprocess.run(list(map(str, command)), check=True, timeout=300)
    return library


def stall(stream: ctypes.c_void_p, folder: Path) -> Callable[[], object]:
    """Returns the function that lets the stream go on."""
    if _core.simulated():  # It runs no kernels, so a host function waits instead.
        process, semaphore = ctypes.CDLL(None), ctypes.create_string_buffer(64)
        _core.leak(semaphore)
        process.sem_init(semaphore, 0, 0)
        process.cudaLaunchHostFunc(stream, process.sem_wait, semaphore)
        return lambda: process.sem_post(semaphore)
    kernel = ctypes.CDLL(str(build(folder)))
    if code := kernel.stallStream(stream):
        raise RuntimeError(f"the stall kernel did not start: CUDA error {code}")
    return lambda: kernel.releaseStream()
