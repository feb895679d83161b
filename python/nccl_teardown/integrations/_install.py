"""What the patching integrations share."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import Any

from .._base import arguments
from .._base.patching import Function
from .._job.current import current
from .._job.guard import Guard
from .._job.options import Options


def framework(module: str, hint: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"this integration cannot import {module} ({error}); {hint}") from error


def guarded(original: Function, *args: Any, **kwargs: Any) -> Any:
    """Runs a framework's training function as one attempt of the job, under a guard.

    The program did not write this guard, so under the runner it takes the runner's options.
    """
    process = current()
    guard, failed = Guard(process.options or Options()), False
    try:
        with guard:
            return original(*args, **kwargs)
    except BaseException as error:
        failed = arguments.failure(error) is not None
        raise
    finally:
        if guard.report is not None:
            process.saves.note_attempt(guard.report, failed=failed)
