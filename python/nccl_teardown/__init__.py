"""Tear down NCCL communicators and torch process groups under a deadline.

Importing this package has no side effects, and does not import torch.
"""

from ._communicators.communicator import Communicator, Phase, Status, async_error, unique_id
from ._communicators.teardown import PendingTeardown, start_teardown, teardown
from ._errors import NcclError, NcclResult, PeerFailedError, ReleasedError, TeardownError
from ._job.attachment import install, uninstall
from ._job.ending import destroy_process_group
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
    "teardown",
    "track",
    "uninstall",
    "unique_id",
]
