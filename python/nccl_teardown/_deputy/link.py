"""The deputy's questions to the native thread of its rank, which `csrc/deputy.cpp` answers."""

from __future__ import annotations

import contextlib
import json
import re
import select
import socket
import struct
import threading
from pathlib import Path
from typing import Any, NamedTuple

from .._base import timing
from .._diagnosis import errors
from .._torch.calls import Activity, activity_in

_LINK = 3
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_NATIVE = re.compile(r"^native (\S*) (\S*)$", re.MULTILINE)
_NOT_THE_PROGRAMS = re.compile(r"/torch/|/lib(64)?/python3[.\d]*/(?!(site|dist)-packages)|^<")
_SCAFFOLDING = re.compile(r"/nccl_teardown/|runpy(>|\.py)$")


class Facts(NamedTuple):
    """The first three are as in `Torch.stillness`. `error` is 1 for a timeout."""

    nccl: float
    gloo: float
    pending: float
    error: float
    signal: float
    has_saves: float


class Link:
    """Any thread may call, and waits a second at most for each call ahead of it. Once the rank has
    ended or runs Python again, a call raises ConnectionError."""

    def __init__(self) -> None:
        self._socket, self._lock = socket.socket(fileno=_LINK), threading.Lock()
        self._socket.settimeout(timing.STORE_LIMIT)
        self._answers = self._socket.makefile("rb")
        self.brief: dict[str, Any] = json.loads(self._ask("B"))

    def _ask(self, question: str, argument: int = 0) -> bytes:
        with self._lock:
            self._socket.sendall(struct.pack("=ii", ord(question), argument))
            if len(length := self._answers.read(8)) < 8:
                raise ConnectionError("the rank has dismissed its deputy")
            return self._answers.read(struct.unpack("=Q", length)[0])

    def wait_for_dismissal(self, seconds: float) -> bool:
        poll = select.poll()
        poll.register(self._socket, select.POLLRDHUP)
        return bool(poll.poll(1000 * seconds))

    def end_rank(self, code: int) -> None:
        with contextlib.suppress(OSError):
            self._ask("X", code)

    def facts(self) -> Facts:
        return Facts(*map(float, self._ask("F").split()))

    def records(self, recorder: int) -> dict[str, Any]:
        """In the order of `csrc/flight_records.h`."""
        return dict(json.loads(self._ask("R", recorder) or b"{}"))

    def _stacks(self, thread: int) -> str:
        return self._ask("S", thread).decode(errors="replace")

    def activity(self) -> Activity:
        """Of the training thread, or of a backward pass that it may be waiting for."""
        threads = [self.brief["thread"]]
        for task in Path(f"/proc/{self.brief['pid']}/task").iterdir():
            with contextlib.suppress(OSError):
                is_backward = (task / "comm").read_bytes().startswith(b"pt_autograd")
                threads += [int(task.name)] * is_backward
        found = (activity_in(_NATIVE.findall(self._stacks(thread))) for thread in threads)
        return next((wait for wait in found if wait is not Activity.WORKING), Activity.WORKING)

    def place(self) -> dict[str, Any]:
        """The fields of Evidence that say where the training thread is."""
        frames = _FRAME.findall(self._stacks(self.brief["thread"]))[::-1]
        listed = [
            errors.Line(name, path, int(line), is_own=not _NOT_THE_PROGRAMS.search(path))
            for path, line, name in frames
            if not _SCAFFOLDING.search(path)
        ]
        stack, where = errors.describe_lines(listed)
        return {"stack": stack, "where": where, "holds_gil": True}
