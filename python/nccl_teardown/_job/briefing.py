"""What a rank tells the native thread that may start its deputy. `_deputy` says what that is."""

from __future__ import annotations

import json
import math
from typing import Any

from .._base import threads, timing
from .._report import logger
from .._world.evidence import EvidenceTaker
from .._world.world import World
from .options import Options
from .process import Process


def brief_deputy(
    process: Process, world: World | None, taker: EvidenceTaker, options: Options, pause: float
) -> None:
    """Call at each of the supervisor's looks, with the time until the next."""
    system, local, job = process.context.system, taker.local, process.job
    file = next((one.file for one in process.recorders() if one.file), None)
    peers = world.peers if world is not None and world.is_monitored else None
    seat = None if peers is None else peers.seat()
    listener = process.status_socket

    def text() -> str:
        brief: dict[str, Any] = {
            "pid": system.pid(),
            "rank": local.rank,
            "size": local.size,
            "has_world": world is not None,
            "thread": threads.native_id(local.training_thread()),
            "others_work": system.other_threads_are_working(),
            "options": options.to_dict(),
            "has_job": job is not None,
            "observes": process.observed is not None,
            "is_launched": process.exit.is_launched,
            "file": None if file is None else file.to_dict(),
            "job_name": process.job_name(),
            "has_status_socket": listener is not None,
            "seat": seat,
            "records": process.torch.records.to_dict(),
            "log_level": logger.getEffectiveLevel(),
        }
        return json.dumps(brief)

    limit = min(options.hang_warning or math.inf, options.hang_timeout or math.inf)
    if seat is not None and seat["socket"] < 0:  # Nothing would show that a peer has asked.
        limit = min(limit, timing.SHORTEST_SILENCE)
    system.brief_deputy(
        text,
        -1 if listener is None else listener.fileno(),
        -1 if seat is None else seat["socket"],
        has_failed=world is not None and world.stop.has_failed,
        longest_stall=limit - timing.HEARTBEAT,
        seconds=pause + timing.SIGNAL_SLICE,
    )
