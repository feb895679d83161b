"""Finds the copy of NCCL that a handle belongs to."""

from __future__ import annotations

import ctypes
import os
import re
import sys

from .. import _core

Path = str | os.PathLike[str]

_NAME = re.compile(r"lib[nr]ccl(-[0-9a-f]+)?\.so[.\d]*$")
_default: _core.Library | None = None


def loaded_paths() -> list[str]:
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        paths = [line.split(maxsplit=5)[-1].rstrip("\n") for line in maps if "ccl" in line]
    return [path for path in dict.fromkeys(paths) if _NAME.match(os.path.basename(path))]


def loaded(path: Path | None = None) -> _core.Library:
    """The copy at `path`, or the only one that the process has loaded."""
    global _default
    if path is not None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"library must be a path, not {path!r}")
        return _core.Library.bind(os.fspath(path))
    paths = loaded_paths()
    if not paths:
        raise RuntimeError("no NCCL found: this process has loaded neither libnccl nor librccl")
    if len(paths) > 1:
        raise RuntimeError(f"several copies of NCCL are loaded; pass library= one of {paths}")
    _default = _core.Library.bind(paths[0])
    return _default


def last_loaded(path: Path | None) -> _core.Library:
    """Like `loaded`, but cheap enough for a polling loop."""
    return _default if path is None and _default is not None else loaded(path)


def load(path: Path | None = None) -> _core.Library:
    """Like `loaded`, but loads NCCL from disk if it has to."""
    try:
        if isinstance(path, str | os.PathLike):
            ctypes.CDLL(os.fspath(path))
        elif path is None and not loaded_paths():
            _load_installed()
    except OSError as error:
        raise RuntimeError(f"no NCCL found: {error}") from error
    return loaded(path)


def _load_installed() -> None:
    from cuda import pathfinder

    # pathfinder looks only in site-packages, and misses folders that a .pth file adds to the path.
    for folder in sys.path:
        if os.path.isfile(wheel := os.path.join(folder, "nvidia", "nccl", "lib", "libnccl.so.2")):
            ctypes.CDLL(os.path.abspath(wheel))
            return
    try:
        pathfinder.load_nvidia_dynamic_lib("nccl")
    except pathfinder.DynamicLibNotFoundError:
        try:
            ctypes.CDLL("librccl.so.1")
        except OSError:
            raise OSError(
                "install a CUDA build of torch or nvidia-nccl-cu13, "
                "or put libnccl.so.2 or librccl.so.1 on the library path"
            ) from None


def version_text(library: _core.Library) -> str:
    code = library.version
    return f"{code // 10000}.{code // 100 % 100}.{code % 100}"
