"""Tear down NCCL communicators and torch process groups under a deadline.

Importing this package starts nothing, changes nothing and does not import torch. Each name loads
its own modules when it is first used, so a program that makes only the explicit calls never loads
the job layer.
"""

import importlib
from typing import TYPE_CHECKING

from . import _forks  # noqa: F401  A fork can come before the first call.

if TYPE_CHECKING:
    from ._calls import PendingTeardown, destroy_process_group, start_teardown, status, teardown
    from ._communicators.communicator import Communicator, async_error, unique_id
    from ._communicators.status import Phase, Status
    from ._errors import NcclError, NcclResult, PeerFailedError, ReleasedError, TeardownError
    from ._job.attachment import install, uninstall
    from ._job.guard import guard
    from ._job.saving import before_teardown, saving, track
    from ._recovery.abort_after import abort_after
    from ._recovery.rebuild import rebuild
    from ._recovery.release import release
    from ._report import AbortedError, Diagnosis, HookResult, Outcome, Reason, Report, Result

__version__ = "0.2.0"

__all__ = [
    "AbortedError",
    "Communicator",
    "Diagnosis",
    "HookResult",
    "NcclError",
    "NcclResult",
    "Outcome",
    "PeerFailedError",
    "PendingTeardown",
    "Phase",
    "Reason",
    "ReleasedError",
    "Report",
    "Result",
    "Status",
    "TeardownError",
    "abort_after",
    "async_error",
    "before_teardown",
    "destroy_process_group",
    "guard",
    "install",
    "rebuild",
    "release",
    "saving",
    "start_teardown",
    "status",
    "teardown",
    "track",
    "uninstall",
    "unique_id",
]

_NAMES_BY_MODULE = {
    "_calls": "PendingTeardown destroy_process_group start_teardown status teardown",
    "_communicators.communicator": "Communicator async_error unique_id",
    "_communicators.status": "Phase Status",
    "_errors": "NcclError NcclResult PeerFailedError ReleasedError TeardownError",
    "_job.attachment": "install uninstall",
    "_job.guard": "guard",
    "_job.saving": "before_teardown saving track",
    "_recovery.abort_after": "abort_after",
    "_recovery.rebuild": "rebuild",
    "_recovery.release": "release",
    "_report": "AbortedError Diagnosis HookResult Outcome Reason Report Result",
}

# Hidden from type checkers, which would otherwise accept any name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names.split():
                value = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                globals()[name] = value
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
