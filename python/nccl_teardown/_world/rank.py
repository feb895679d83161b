"""This process as a rank of one world: its training thread, its groups and its teardowns."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from .._base import timing
from .._base.background_call import BackgroundCall
from .._base.clock import Clock, Latch
from .._context import Context
from .._report import Report
from .._torch.registries import Group
from .._torch.target import Target
from .progress import StallTimer

_RESULTS_KEPT, _KEYS_KEPT = 256, 32


class RunningTeardown(Protocol):
    """What any thread may see of a teardown."""

    began: float
    whole_world: bool
    has_error: bool
    keys: list[str]  # Of the groups on which the program has chosen to start nothing more.
    is_draining: bool  # Whether it is waiting for this rank's work.
    is_stuck: Latch[None]  # Whoever can prove that this work will never end sets it.
    finished: Latch[None]
    stays_registered: bool

    def report(self) -> Report: ...
    def take_postponed_clearing(self) -> Callable[[], None] | None: ...


class TeardownLog:
    """Any thread may read. Only the threads of teardowns write, under the lock of the claims."""

    def __init__(self, clock: Clock, rank: int) -> None:
        self._clock, self._past = clock, Report(rank=rank)
        self.running: list[RunningTeardown] = []
        self.freed: list[str] = []  # The latest keys.
        self.have_ended_world = False  # Whether one of them has taken the whole world.

    def add(self, teardown: RunningTeardown) -> None:
        self.running = [*self.running, teardown]
        self.have_ended_world |= teardown.whole_world

    def keep_report_of(self, teardown: RunningTeardown) -> None:
        self._past = self._merged(self._past, teardown)

    def remove(self, teardown: RunningTeardown) -> None:
        self.freed = [*self.freed, *teardown.keys][-_KEYS_KEPT:]
        self.running = [other for other in self.running if other is not teardown]

    def note_rebuilt(self, key: str) -> None:
        self.freed = [other for other in self.freed if other != key]

    def report(self) -> Report:
        """Every teardown so far, whether or not its caller waited for it."""
        running = self.running
        return functools.reduce(self._merged, running, self._past)

    def _merged(self, past: Report, teardown: RunningTeardown) -> Report:
        """A name that comes back replaces its namesake, unless that one has leaked. Of the other
        groups that were freed, only the latest are kept, since a server may make ever more."""
        new, seconds = teardown.report(), self._clock.now() - teardown.began
        names, fresh = {result.name for result in new.results}, set(map(id, new.results))
        kept = [
            r for r in past.results if id(r) not in fresh and not (r.name in names and r.released)
        ]
        stale = set(map(id, [result for result in kept if result.released][:-_RESULTS_KEPT]))
        kept = [result for result in kept if id(result) not in stale]
        notes = list(dict.fromkeys([*past.notes, *new.notes]))
        merged = Report([*kept, *new.results], [], seconds, new.phases, notes, past.rank)
        merged.diagnosis = new.diagnosis or past.diagnosis
        return merged

    def draining(self) -> list[RunningTeardown]:
        return [teardown for teardown in self.running if teardown.is_draining]

    def are_ending_world(self) -> bool:
        return any(t.whole_world and not t.finished.is_set for t in self.running)

    def has_freed_groups_registered(self) -> bool:
        return any(teardown.stays_registered for teardown in self.running)

    def unregister_freed_groups(self) -> None:
        """Ends the teardowns that were asked to leave their groups in torch's registries."""
        for teardown in self.running:
            if (clear := teardown.take_postponed_clearing()) is not None:
                call = BackgroundCall(self._clock, "unregister", clear)
                self._clock.after(timing.DROP_LIMIT + timing.BACKSTOP).wait(call.ended)


class LocalRank:
    """Its World owns it. Any thread or signal handler may call. It keeps no group alive.

    The Process has one with no group, for the time before and after a world.
    """

    def __init__(self, context: Context, group: Group | None, rank: int, size: int) -> None:
        self._torch, self._system = context.torch, context.system
        self._group = None if group is None else weakref.ref(group)
        self.rank, self.size, self.has_world = rank, size, group is not None
        self.stall = StallTimer(context, has_world=self.has_world)
        self.teardowns = TeardownLog(context.clock, self.rank)
        # The job layer keeps these current. `facts` are fields of Evidence.
        self.is_saving, self.facts = False, dict[str, Any]()
        # The thread that trains, and its device, which no other thread can ask CUDA for.
        self._trainer: tuple[threading.Thread, int | None] | None = None
        self.device_at_end: int | None = None

    def is_of(self, group: Group | None) -> bool:
        return group is not None and self._group is not None and self._group() is group

    def groups(self) -> list[Group]:
        return self._torch.groups() if self.has_world and self.is_of(self._torch.world()) else []

    def targets(self) -> list[Target]:
        try:
            targets = [self._torch.target_of(group, "auto") for group in self.groups()]
        except KeyError:  # Another thread is destroying them.
            return []
        return [target for target in targets if target.is_registered]

    def note_training_thread(self) -> None:
        self._trainer = (self._system.current_thread(), self._torch.current_device())

    def training_thread(self) -> threading.Thread:
        """The one that made the world, for as long as it lives."""
        is_known = self._trainer is not None and self._trainer[0].is_alive()
        return self._trainer[0] if self._trainer and is_known else self._system.main_thread()

    def device(self) -> int | None:
        """The device for work that is done on the calling thread's behalf."""
        if self._trainer is None or self._trainer[0] is self._system.current_thread():
            return self._torch.current_device()
        return self._torch.current_device(self._trainer[1])
