"""A rank's answers to `nccl-teardown status`.

The rank says whether it can reach its peers, the caller says in one byte whether to ask them, and
lines of JSON come back: this rank's evidence, what is known of silent ranks, and the others'.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import socket

from .._base import local_sockets, timing
from .._base.background_call import BackgroundCall
from .._world.evidence import EvidenceTaker
from .._world.world import World
from .process import Process

NAME = "status/"  # Then the user, the job and the process.
WHOLE_JOB, ONE_RANK = b"J", b"R"
_MOST_CALLERS = 8


class StatusServer:
    """The supervisor owns it, and its looks set the pace at which callers are taken. Nothing here
    blocks that thread."""

    def __init__(self, process: Process) -> None:
        self._process, self._clock, self._system = process, process.clock, process.context.system
        self._name = ""
        self._serving: list[BackgroundCall[None]] = []

    def look(self, world: World | None, taker: EvidenceTaker | None) -> None:
        """With no `taker`, this process is no guarded rank, and does not listen."""
        process = self._process
        name = "" if taker is None else f"{NAME}{os.geteuid()}/{process.job_name()}/"
        if name != self._name:
            self._name = name
            process.close_status_socket()
            if name:
                process.status_socket = self._system.listen(f"{name}{self._system.pid()}")
        if taker is None or (listener := process.status_socket) is None:
            return
        self._serving = [call for call in self._serving if not call.ended.is_set]
        for caller in local_sockets.callers(listener):
            if len(self._serving) < _MOST_CALLERS:
                serve = functools.partial(self._serve, caller, world, taker)
                self._serving.append(BackgroundCall(self._clock, "status", serve))
            else:
                caller.close()

    def _serve(self, caller: socket.socket, world: World | None, taker: EvidenceTaker) -> None:
        deadline = self._clock.after(timing.status_limit(taker.local.size) + timing.STORE_PATIENCE)
        can_ask = world is not None and world.inquiries.can_survey()
        with caller, contextlib.suppress(OSError):
            local_sockets.send(caller, WHOLE_JOB if can_ask else ONE_RANK, deadline)
            wanted = local_sockets.receive(caller, deadline.within(timing.STORE_PATIENCE), 1)
            if wanted not in (WHOLE_JOB, ONE_RANK):
                return
            survey = world.inquiries.survey() if world and can_ask and wanted == WHOLE_JOB else None
            if (own := taker.current()) is not None:
                local_sockets.send(caller, f"{own.encode()}\n".encode(), deadline)
            if own and survey and deadline.wait(survey.ended) and survey.value:
                lines, absence = survey.value
                head = json.dumps(absence.to_dict()).encode()
                local_sockets.send(caller, b"\n".join([head, *lines]), deadline)
            caller.shutdown(socket.SHUT_RDWR)  # A forked child may hold a copy.
