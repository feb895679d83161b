"""The one thread that keeps the deadlines of all blocks."""

from __future__ import annotations

import logging
import math

from .._base import timing
from .._base.clock import Clock, Latch
from .._context import Blocks
from .._errors import describe
from .._report import log


def start(clock: Clock, blocks: Blocks) -> None:
    """Raises RuntimeError if the system has no thread left. Harmless if repeated."""
    if blocks.has_keeper.set(None):
        try:
            clock.start_thread("deadlines", lambda: _keep(clock, blocks))
        except RuntimeError:
            blocks.has_keeper = Latch()
            raise


def _look(clock: Clock, blocks: Blocks) -> float:
    """Returns when to look again. While blocks come and go it stays awake, so that entering one
    need not wake it."""
    were_used, blocks.were_used = blocks.were_used, False
    listed = tuple(blocks.open)
    for block in listed:
        try:
            block.look()
        except Exception as error:  # The other blocks still need their deadlines.
            log(logging.ERROR, None, f"could not look at a block's targets: {describe(error)}")
    pause = timing.BLOCK_LOOK if listed or were_used else timing.FOREVER
    return min([clock.now() + pause, *(b.deadline.at for b in listed if not b.fate.is_set)])


def _keep(clock: Clock, blocks: Blocks) -> None:
    while True:
        blocks.next_look = math.inf  # So a block that comes during the look rings.
        blocks.next_look = due = _look(clock, blocks)
        blocks.alarm.sleep(clock.at(due).remaining())
