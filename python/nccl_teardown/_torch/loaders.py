"""A DataLoader's workers, which a launcher's signal kills together with their rank."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType

from .._base.patching import Function, Patches

_CHECK = "_error_if_any_worker_fails"


def excuse_workers(patches: Patches, while_true: Callable[[], bool]) -> None:
    """When a worker dies, torch raises wherever the main thread is, even in the middle of a save.
    This stops that. The loader still raises if it is asked for a batch that cannot come."""

    def check(original: Function) -> None:
        if not while_true():
            original()

    def attach(module: ModuleType) -> None:
        if hasattr(module, _CHECK):  # This runs in a signal handler, which must not raise.
            patches.wrap(module, _CHECK, check)

    patches.when_imported("torch.utils.data._utils.signal_handling", attach)
