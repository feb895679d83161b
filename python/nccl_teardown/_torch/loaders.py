"""A DataLoader's workers, which a launcher's signal kills together with their rank."""

from __future__ import annotations

import sys
from collections.abc import Callable

_CHECK = "_error_if_any_worker_fails"


def excuse_workers(while_true: Callable[[], bool]) -> None:
    """When a worker dies, torch raises wherever the main thread is, even in the middle of a save.
    This stops that. The loader still raises if it is asked for a batch that cannot come."""
    module = sys.modules.get("torch.utils.data._utils.signal_handling")
    check = getattr(module, _CHECK, None)
    if check is None or check.__module__ == __name__:
        return

    def check_unless_excused() -> None:
        if not while_true():
            check()

    setattr(module, _CHECK, check_unless_excused)
