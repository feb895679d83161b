"""Tear down NCCL communicators and torch process groups under a deadline.

Importing this package starts nothing, changes nothing and does not import torch. Each name loads
its own modules when it is first used, so a program that makes only the explicit calls never loads
the job layer.
"""

import importlib
import os
import resource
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

# These are loaded with any other name. They must work in a __del__ as the interpreter ends, when
# nothing can be imported.
_LOW_LEVEL = {
    "_calls": "PendingTeardown destroy_process_group start_teardown status teardown",
    "_communicators.communicator": "Communicator async_error unique_id",
    "_communicators.status": "Phase Status",
    "_errors": "NcclError NcclResult PeerFailedError ReleasedError TeardownError",
    "_report": "AbortedError Diagnosis HookResult Outcome Reason Report Result",
}
_OTHERS = {
    "_job.attachment": "install uninstall",
    "_job.guard": "guard",
    "_job.saving": "before_teardown saving track",
    "_recovery.abort_after": "abort_after",
    "_recovery.rebuild": "rebuild",
    "_recovery.release": "release",
}

# All that a teardown, or its diagnosis, imports only when it needs them.
_LOADED_LATE = (
    "_calls",
    "_communicators.diagnosis",
    "_teardown.ending",
    "_torch.observation",
    "_world.inquiries",
)


def _load_teardown() -> None:
    for module in _LOADED_LATE:
        importlib.import_module(f"{__name__}.{module}")


def _load_teardown_if_out_of_descriptors() -> None:
    """An import needs a descriptor, and jobs often fail by using them all up. So the limit is
    lifted for as long as the imports take."""
    try:
        os.close(os.open("/", os.O_PATH))
    except OSError:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        try:
            _load_teardown()
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


# Hidden from type checkers, which would otherwise accept any name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        _load_teardown_if_out_of_descriptors()
        own = {module: names for module, names in _OTHERS.items() if name in names.split()}
        for module, names in (_LOW_LEVEL | own).items():
            loaded = importlib.import_module(f"{__name__}.{module}")
            for one in names.split():
                globals().setdefault(one, getattr(loaded, one))
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
