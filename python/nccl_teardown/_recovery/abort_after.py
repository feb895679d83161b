"""The public context manager."""

from __future__ import annotations

import threading
from types import TracebackType
from typing import Any

from .._base import arguments
from .._base.arguments import Seconds
from .._context import current_context
from .._forks import default_group, inheritance
from . import keeper
from .block import Block
from .targets import Named, Targets


class AbortAfter:
    """See `abort_after`. Each entry has a deadline of its own, so one object can be used again,
    also inside itself and by several threads."""

    def __init__(self, seconds: object, targets: object, timeout: object) -> None:
        self._seconds = arguments.seconds("seconds", seconds)
        self._timeout = arguments.seconds("timeout", timeout)
        self._named = Named.checked(current_context(), targets)
        self._entries: list[Block] = []

    def __enter__(self) -> None:
        context = current_context()
        has_parents_world = inheritance.world is not None and inheritance.world is default_group()
        if has_parents_world and self._named.groups:
            raise RuntimeError("these process groups were inherited across a fork")
        if not context.blocks.has_keeper.is_set:
            keeper.start(context.clock, context.blocks)
        block = Block(context, Targets(context, self._named), self._seconds, self._timeout)
        block.open()
        self._entries.append(block)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        entries, thread = tuple(self._entries), threading.get_ident()
        if (block := entries[-1]).thread != thread:
            block = ([entry for entry in entries if entry.thread == thread] or entries)[-1]
        self._entries.remove(block)
        block.close(error)


def abort_after(seconds: Seconds, targets: Any, timeout: Seconds = 30) -> AbortAfter:
    """A block that must finish within `seconds`, with the work that it enqueues on `targets`.

    Otherwise, or as soon as NCCL reports an error, the targets are aborted together and the block
    raises AbortedError, whose `report` says whether they were freed. Nothing that the block
    received may be used then. Other groups stay usable, and the job has not failed.

    `targets` are those of `teardown`, in any mix. Another library's communicator is adopted, and
    goes on working. The block's end waits for their work, which can mean all work on the device.
    With CUDA streams among the targets, it waits for those streams alone. `timeout` bounds the wait
    for the frees after that.

    Blocks nest, and any thread may have one. An exception of the block's own goes on unchanged; the
    targets are then aborted only if their work does not finish within `seconds`.
    """
    return AbortAfter(seconds, targets, timeout)
