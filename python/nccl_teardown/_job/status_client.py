"""Finds the guarded jobs on this machine, and asks one for its ranks' evidence."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import os
import re
from collections import defaultdict
from dataclasses import dataclass

from .._base import identity, local_sockets, marks, timing
from .._base.background_call import BackgroundCall
from .._base.clock import Clock, Deadline, Latch
from .._diagnosis.evidence import Absence, Evidence, read_lines
from .status_server import NAME, ONE_RANK, WHOLE_JOB

_ADDRESS = re.compile(r"(\d{1,10})/([0-9a-f]{16})/(\d{1,9})", re.ASCII)


@dataclass(frozen=True)
class LocalJob:
    """`pids` are its ranks on this machine."""

    user: int
    name: str
    pids: tuple[int, ...]


def jobs() -> list[LocalJob]:
    """This user's, or for root everybody's."""
    found = defaultdict(set)
    for match in filter(None, map(_ADDRESS.fullmatch, marks.shown(NAME))):
        if os.geteuid() in (0, int(match[1])):
            found[int(match[1]), match[2]].add(int(match[3]))
    listed = (LocalJob(*key, tuple(sorted(pids))) for key, pids in found.items())
    return sorted(listed, key=lambda job: job.pids)


def _ask_rank(
    job: LocalJob, pid: int, relay: Latch[int], soon: Deadline
) -> tuple[list[Evidence], Absence | None]:
    """The first rank that can reach its peers is the one to ask them."""
    with local_sockets.connect(f"{NAME}{job.user}/{job.name}/{pid}", job.user, soon) as link:
        relays = local_sockets.receive(link, soon, 1) == WHOLE_JOB and relay.set(pid)
        local_sockets.send(link, WHOLE_JOB if relays else ONE_RANK, soon)
        own, _, rest = local_sockets.receive(link, soon).partition(b"\n")
        if not (found := read_lines([own])) or not relays:
            return found, None
        more = timing.status_limit(found[0].size) - timing.status_limit(0)
        head, *lines = (rest + local_sockets.receive(link, soon.shifted(more))).split(b"\n")
    with contextlib.suppress(ValueError):
        return read_lines(lines) + found, Absence.from_dict(json.loads(head))
    return found, None


def ask(job: LocalJob) -> tuple[list[Evidence], Absence]:
    """Returns within `timing.status_limit`, with no evidence if no rank has answered."""
    clock, relay = Clock(), Latch[int]()
    soon = clock.after(timing.status_limit(0))
    calls = [
        BackgroundCall(clock, "status", functools.partial(_ask_rank, job, pid, relay, soon))
        for pid in job.pids
        if not identity.is_stopped(pid)
    ]
    answers = [call.value for call in calls if clock.never().wait(call.ended) and call.value]
    evidence = {one.rank: one for found, _ in answers for one in found}
    size = max((one.size for one in evidence.values()), default=0)
    absence = next((absence for _, absence in answers if absence), Absence())
    is_live = dataclasses.replace(absence, is_live=True)
    return [one for one in evidence.values() if one.size == size], is_live
