"""What the patching integrations share."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._job.guard import Guard
from .._job.options import Options
from .._job.supervisor import supervisor
from .._patching import Function, Patches


def framework(module: str, hint: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"this integration cannot import {module} ({error}); {hint}") from error


def install(options: Options, integrations: dict[str, Callable[[Patches], None]]) -> None:
    """Applies each integration once. If one cannot attach, nothing is changed."""
    missing = {name: Patches() for name in integrations if name not in supervisor.integrations}
    try:
        for name, patches in missing.items():
            integrations[name](patches)
        supervisor.installed = options
        supervisor.attach()
    except BaseException:
        for patches in reversed(missing.values()):
            patches.undo()
        raise
    supervisor.integrations |= missing


def guarded(original: Function, *args: Any, **kwargs: Any) -> Any:
    with Guard(supervisor.installed or Options()):
        return original(*args, **kwargs)
