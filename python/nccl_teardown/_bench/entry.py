"""What every contender does inside a rank: make communicators, get them stuck, and free them."""

from __future__ import annotations

import abc
from ctypes import c_void_p
from typing import Any

from nccl_teardown import Report

from .._cli.workload import Rank
from . import stall
from .cases import RAW_STACKS, STUCK_COMMUNICATORS, Case
from .device import Device
from .layout import Layout
from .timers import Timers

# Where nothing can prove that the work is stuck, the default grace would only be waited out.
_GRACE = 1.0


class Entry(abc.ABC):
    """One contender's part in one case, for the rank's main thread.

    `make`, `cause_trouble` and `free` are called in that order, as often as there are cycles. Any
    of them may block for ever, and the rank's parent then kills it.
    """

    def __init__(self, case: Case, rank: Rank, layout: Layout, device: Device) -> None:
        self.case = case
        self.rank = rank
        self.layout = layout
        self.device = device
        self.count = 1 if case.way.is_single else case.count

    @abc.abstractmethod
    def make(self, timers: Timers) -> None:
        """Makes `count` communicators, and finishes one collective on each."""

    @abc.abstractmethod
    def enqueue(self, index: int) -> c_void_p:
        """Starts a collective on that communicator. Returns a stream that waits for it."""

    @abc.abstractmethod
    def free(self, timers: Timers) -> Report | None:
        """The teardown that is timed. Only this package has a report to return."""

    def working_stream(self) -> c_void_p:
        """One whose work a teardown has to wait for."""
        return self.device.stream(0)

    def cause_trouble(self) -> list[c_void_p]:
        """Sets the scenario up. Returns the streams that are stuck behind a collective."""
        if self.case.scenario == "stalled":
            stall.stall(self.working_stream(), self.rank.folder)
        if self.rank.rank != 0:
            return []
        stuck = min(self.count, STUCK_COMMUNICATORS.get(self.case.scenario, 0))
        streams = []
        for index in range(self.count - stuck, self.count):
            streams.append(self.enqueue(index))
            for _ in range(self.case.depth):
                self.enqueue(index)
        return streams

    def wake_option(self) -> dict[str, bool]:
        return {} if self.case.way.wakes else {"wake_proxies": False}

    def teardown_options(self) -> dict[str, Any]:
        """For this package's teardown: its defaults, wherever those can end the case."""
        case = self.case
        options: dict[str, Any] = self.wake_option()
        if case.way.aborts:
            options["mode"] = "abort"
        is_provable = case.scenario in ("stuck", "one-stuck") and case.stack not in RAW_STACKS
        if case.scenario == "stalled":
            options |= {"grace": _GRACE, "timeout": 2 * _GRACE}
        elif case.scenario != "healthy" and not is_provable:
            options |= {"grace": _GRACE, "timeout": case.cut_off - 1}
        return options
