"""The public context manager."""

from __future__ import annotations

import threading
from types import TracebackType
from typing import Any

from .._base import arguments
from .._base.arguments import Seconds
from .._job.current import current
from . import keeper
from . import targets as checks
from .block import Block
from .targets import Targets


class AbortAfter:
    """See `abort_after`. Each entry has a deadline of its own, so one object can be used again,
    also inside itself and by several threads."""

    def __init__(self, seconds: object, targets: object, timeout: object) -> None:
        self._seconds = arguments.seconds("seconds", seconds)
        self._timeout = arguments.seconds("timeout", timeout)
        self._groups, self._raw, self._streams = checks.checked(current().torch, targets)
        self._entries: list[Block] = []

    def __enter__(self) -> None:
        process = current()
        context = process.context
        if process.is_forked and self._groups and process.world_is_inherited():
            raise RuntimeError("these process groups were inherited across a fork")
        if not context.blocks.has_keeper.is_set:
            keeper.start(context.clock, context.blocks)
        targets = Targets(context, self._groups, self._raw, self._streams)
        block = Block(process, targets, self._seconds, self._timeout)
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

    `targets` are process groups, backends, device meshes and Communicators, in any mix. The block's
    end waits for their work, which can mean all work on the device. With CUDA streams among the
    targets, it waits for those streams alone. `timeout` bounds the wait for the frees after that.

    Blocks nest, and any thread may have one. An exception of the block's own goes on unchanged; the
    targets are then aborted only if their work does not finish within `seconds`.
    """
    return AbortAfter(seconds, targets, timeout)
