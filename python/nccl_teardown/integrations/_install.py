"""What the patching integrations share."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .. import _policy
from .._job import attachment
from .._job.guard import Guard
from .._job.options import Options
from .._job.supervisor import supervisor
from .._patching import Function, Patches
from .._report import Report

_failed_attempts: list[Report] = []


def framework(module: str, hint: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"this integration cannot import {module} ({error}); {hint}") from error


def install(options: Options, integrations: dict[str, Callable[[Patches], None]]) -> None:
    """Applies each integration once. If one cannot attach, nothing is changed."""
    missing = {name: Patches() for name in integrations if name not in attachment.integrations}
    try:
        for name, patches in missing.items():
            integrations[name](patches)
        supervisor.installed = options
        attachment.attach()
    except BaseException:
        for patches in reversed(missing.values()):
            patches.undo()
        raise
    attachment.integrations |= missing


def guarded(original: Function, *args: Any, **kwargs: Any) -> Any:
    """A training run that succeeds makes up for the saves that its failed attempts lost."""
    guard, failed = Guard(supervisor.installed or Options()), False
    try:
        with guard:
            return original(*args, **kwargs)
    except BaseException as error:
        failed = _policy.failure(error) is not None
        raise
    finally:
        if not failed:
            while _failed_attempts:
                _failed_attempts.pop()._raised = True
        elif guard.report is not None:
            _failed_attempts.append(guard.report)
