"""nccl-teardown bench. The engine is in `_bench`."""

from .._bench.command import main

__all__ = ["main"]
