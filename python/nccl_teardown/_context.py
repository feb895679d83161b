"""What every layer shares within one process: its clock, its seams and its registries."""

from __future__ import annotations

import contextvars
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from ._base.background_call import BackgroundCall
from ._base.clock import Alarm, Clock, Deadline, Latch
from ._base.stop import Hurry
from ._base.system import System
from ._report import Result
from ._torch.registries import Group
from ._torch.seam import Torch
from ._torch.target import Target


def _parts(target: Target) -> list[Any]:
    return [target.group, *(backend for _, backend in target.backends)]


class Claims:
    """Which teardown has which group, and what became of those that are gone. It keeps none alive.

    A program can name a group or one of its backends, so both are listed. Any thread may read.
    Only the threads of teardowns take the lock, and `take` and `give_up` need it.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        # A group is added to one of these before its work is stopped or its free begins.
        self.aborted, self.destroyed = weakref.WeakSet[Any](), weakref.WeakSet[Any]()
        self._owners = weakref.WeakKeyDictionary[Any, tuple[Any, str]]()
        self._leaks = weakref.WeakKeyDictionary[Any, Callable[[], Result | None]]()
        self._done = weakref.WeakSet[Any]()

    def take(self, teardown: Any, targets: Iterable[Target]) -> None:
        for target in targets:
            for part in _parts(target):
                self._owners[part] = teardown, target.name

    def owner_of(self, group: Group) -> tuple[Any, str] | None:
        """The teardown that has it, and its name there."""
        return self._owners.get(group)

    def note_free(self, target: Target, *, abort: bool) -> None:
        (self.aborted if abort else self.destroyed).update(_parts(target))

    def note_leak(self, target: Target, leak: Callable[[], Result | None]) -> None:
        """`leak()` gives the result for as long as it is true."""
        for part in _parts(target):
            self._leaks[part] = leak

    def give_up(self, targets: Iterable[Target]) -> None:
        for part in (part for target in targets for part in _parts(target)):
            self._done.add(part)
            self._owners.pop(part, None)

    def revive(self, group: Group) -> None:
        """For a group that lives on with other backends."""
        for known in (self.aborted, self.destroyed, self._done):
            known.discard(group)
        self._leaks.pop(group, None)

    def is_done(self, group: Group) -> bool:
        """Whether it has had its teardown, whatever came of that."""
        return group in self._done

    def leak_of(self, group: Group) -> Result | None:
        leak = self._leaks.get(group)
        return None if leak is None else leak()


class OpenBlock(Protocol):
    thread: int

    def uses(self, target: object) -> bool: ...


class Blocks:
    """The open blocks of `abort_after`. Any thread or signal handler may call, and nothing waits.

    A block has a deadline of its own and expects trouble. So neither an error on its groups nor a
    wait inside it means that the job has failed.
    """

    def __init__(self) -> None:
        self.open: dict[Any, None] = {}
        self.innermost = contextvars.ContextVar[Any]("block", default=None)
        # The thread that keeps the deadlines sleeps on `alarm` until `next_look`.
        self.has_keeper, self.alarm, self.next_look = Latch[None](), Alarm(), math.inf
        self.were_used = False

    def _listed(self) -> tuple[OpenBlock, ...]:
        return tuple(self.open)

    def cover(self, target: object) -> bool:
        """Whether one has this group or backend among its targets."""
        return any(block.uses(target) for block in self._listed())

    def hold(self, thread: threading.Thread) -> bool:
        return any(block.thread == thread.ident for block in self._listed())


class Leaks:
    """The backends that a teardown in this process has not freed. Any thread may call."""

    def __init__(self) -> None:
        self._frees: list[BackgroundCall[Any] | None] = []
        self._destructors: list[BackgroundCall[Any]] = []
        self.has_failed_watchdog = False  # Of a classic backend, whose destructor was put off.
        self.doomed = False  # As in Report. Nothing undoes it.

    def add(self, free: BackgroundCall[Any] | None) -> None:
        """`free` may yet succeed. None stands for a backend whose free was never started."""
        self._frees.append(free)

    def add_destructors(self, call: BackgroundCall[Any]) -> None:
        """For groups that have been freed, but whose destructors are still running."""
        self._destructors.append(call)

    def wait_for_destructors(self, deadline: Deadline) -> None:
        """Call at exit. The classic backend's destructor joins its watchdog."""
        for call in tuple(self._destructors):
            deadline.wait(call.ended)

    def count(self) -> int:
        return sum(free is None or not free.succeeded() for free in self._frees)

    def any_stuck(self) -> bool:
        """Whether one may hold up the exit. A free that has failed cannot."""
        return any(free is None or not free.ended.is_set for free in self._frees)


class OpenCommunicators:
    """The raw communicators. Any thread may call, and nothing here waits.

    One that was made during a job is kept alive until that job's end, which could otherwise not
    abort it: the program's variables are gone by then.
    """

    def __init__(self) -> None:
        self.keepers: tuple[object, ...] = ()  # Those that keep whatever is made now.
        self._all = weakref.WeakKeyDictionary[Any, None]()
        self._kept: dict[Any, tuple[object, ...]] = {}

    def add(self, comm: Any) -> None:
        self._all[comm] = None
        if keepers := self.keepers:
            self._kept[comm] = keepers

    def discard(self, comm: Any) -> None:
        self._all.pop(comm, None)
        self._kept.pop(comm, None)

    def usable(self) -> list[Any]:
        alive = (ref() for ref in self._all.keyrefs())
        return [comm for comm in alive if comm is not None and comm._is_usable()]

    def kept_by(self, keeper: object) -> list[Any]:
        return [comm for comm, keepers in self._kept.copy().items() if keeper in keepers]

    def release(self, keeper: object) -> None:
        for comm, keepers in self._kept.copy().items():
            if keepers[0] is keeper:
                self._kept.pop(comm, None)


class Context:
    """Any thread or signal handler may use it. The child of a fork gets a new one."""

    def __init__(
        self, clock: Clock | None = None, system: System | None = None, torch: Torch | None = None
    ) -> None:
        self.clock, self.system, self.torch = clock or Clock(), system or System(), torch or Torch()
        self.hurry, self.leaks, self.claims, self.blocks = Hurry(), Leaks(), Claims(), Blocks()
        self.only_observes = False  # Then even a job that has failed may still capture a graph.
        self.wake_proxies = True  # The option of the job in charge, which holds for every call.
        self.communicators = OpenCommunicators()
        self.changed = self.clock.alarm()  # Rung for news, such as a failure or a peer's question.
        # What runs as an atexit handler, and what runs after all of them.
        self.exit_steps: tuple[Callable[[], None], Callable[[], None]] | None = None
        self._watches_exit = Latch[None]()

    def watch_exit(self) -> None:
        """Call before starting anything that might still be stuck at exit."""
        if self.exit_steps is not None and self._watches_exit.set(None):
            self.system.at_exit(*self.exit_steps)


_context = Context()


def current_context() -> Context:
    return _context


def _after_fork() -> None:
    global _context
    _context = Context()


# At import, because a fork can come before the first call. It does nothing in this process.
os.register_at_fork(after_in_child=_after_fork)
