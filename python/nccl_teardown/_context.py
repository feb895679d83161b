"""What every layer shares within one process: its clock, its seams and its registries."""

from __future__ import annotations

import contextvars
import functools
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from ._base import interpreter
from ._base.background_call import BackgroundCall
from ._base.clock import Alarm, Clock, Deadline, Latch
from ._base.stop import Hurry
from ._report import Result

if TYPE_CHECKING:
    from ._base.system import System
    from ._torch.seam import Torch
    from ._torch.target import Target

Group = Any

# By the id of a group that `status` has found idle: a function that gives that answer for as long
# as it holds, and a weak reference that takes the entry away with the group.
idle_answers: dict[int, tuple[Callable[[], Any], object]] = {}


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
        self._results = weakref.WeakKeyDictionary[Any, Result]()
        self.world_result: Result | None = None  # The latest default group's, which may be gone.
        # Whether torch's watchdog is going to end the process over that group's error.
        self.dooms = weakref.WeakKeyDictionary[Any, Latch[bool]]()
        self.announced = weakref.WeakSet[Any]()  # Their teardown's thread has yet to claim them.
        # By the id of a backend: the thread and the end of a patched abort() that is still going.
        self.background_aborts: dict[int, tuple[Latch[int], Latch[None]]] = {}

    def announce(self, groups: Iterable[Group]) -> None:
        self.announced.update(groups)
        idle_answers.clear()

    def take(self, teardown: Any, targets: Iterable[Target]) -> None:
        for target in targets:
            for part in _parts(target):
                self._owners[part] = teardown, target.name
        idle_answers.clear()

    def any_is_taken(self) -> bool:
        return bool(self._owners)

    def owner_of(self, group: Group) -> tuple[Any, str] | None:
        """The teardown that has it, and its name there."""
        return self._owners.get(group)

    def note_free(self, target: Target, *, abort: bool) -> None:
        (self.aborted if abort else self.destroyed).update(_parts(target))

    def note_result(self, target: Target, result: Result) -> None:
        for part in _parts(target):
            self._results[part] = result
        if result.description == "world":
            self.world_result = result

    def result_of(self, group: Group) -> Result | None:
        """Of its latest teardown, which may have been a release."""
        return self._results.get(group)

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

    def note_rebuilt(self, group: Group) -> None:
        self.revive(group)
        self._results.pop(group, None)
        self.dooms.pop(group, None)
        idle_answers.clear()

    def is_done(self, group: Group) -> bool:
        """Whether it has had its teardown, whatever came of that."""
        return group in self._done

    def leak_of(self, group: Group) -> Result | None:
        leak = self._leaks.get(group)
        return None if leak is None else leak()


class OpenBlock(Protocol):
    thread: int

    def uses(self, target: object) -> bool: ...


@dataclass(frozen=True)
class Users:
    """The threads that may still be making calls on groups that are to be aborted."""

    threads: set[int] = field(default_factory=set)
    gone: Latch[None] = field(default_factory=Latch)
    report_is_wanted: Latch[None] = field(default_factory=Latch)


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
    """The RawHandles whose teardown has not begun. Any thread may call, and nothing here waits.

    One that was made during a job is kept alive until that job's end, which could otherwise not
    abort it: the program's variables are gone by then.
    """

    def __init__(self) -> None:
        self.keepers: tuple[object, ...] = ()  # Those that keep whatever is made now.
        self.begun_ends: list[Any] = []  # RawTeardowns that wait for another rank in this process.
        self._all = weakref.WeakKeyDictionary[Any, None]()
        self._kept: dict[Any, tuple[object, ...]] = {}

    def add(self, comm: Any) -> None:
        self._all[comm] = None
        if keepers := self.keepers:
            self._kept[comm] = keepers

    def discard(self, comm: Any) -> None:
        self._all.pop(comm, None)
        self._kept.pop(comm, None)

    def all(self) -> list[Any]:
        alive = (reference() for reference in self._all.keyrefs())
        return [comm for comm in alive if comm is not None]

    def usable(self) -> list[Any]:
        return [comm for comm in self.all() if comm.pointer()]

    def kept_by(self, keeper: object) -> list[Any]:
        return [comm for comm, keepers in self._kept.copy().items() if keeper in keepers]

    def release(self, keeper: object) -> None:
        for comm, keepers in self._kept.copy().items():
            if keepers[0] is keeper:
                self._kept.pop(comm, None)


class Pending(Protocol):
    def done(self) -> bool: ...
    def wait(self) -> object: ...


class ExitSteps(Protocol):
    def during_atexit(self) -> None: ...
    def after_atexit(self) -> None: ...


class Context:
    """Any thread or signal handler may use it. The child of a fork gets a new one.

    The seams to the system and to torch are loaded when they are first used, since raw
    communicators need neither.
    """

    def __init__(
        self, clock: Clock | None = None, system: System | None = None, torch: Torch | None = None
    ) -> None:
        self.clock = clock or Clock()
        if system is not None:
            self.system = system
        if torch is not None:
            self.torch = torch
        self.hurry = Hurry()
        self.leaks = Leaks()
        self.claims = Claims()
        self.blocks = Blocks()
        self.communicators = OpenCommunicators()
        self.changed = self.clock.alarm()  # Rung for news, such as a failure or a peer's question.
        self.only_observes = False  # Then even a job that has failed may still capture a graph.

        # The options of the job in charge that also hold for explicit calls.
        self.wake_proxies = True
        self.peer_timeout: float | None = None

        # For `_exit`, which says what each is for.
        self.at_exit = interpreter.at_exit if system is None else system.at_exit
        self.watches_exit = Latch[None]()
        self.pending_teardowns: set[Pending] = set()
        self.close_world: Callable[[], None] | None = None
        self.exit_steps: ExitSteps | None = None

    @functools.cached_property
    def system(self) -> System:
        from ._base.system import System

        return System()

    @functools.cached_property
    def torch(self) -> Torch:
        from ._torch.seam import Torch

        # Of two threads that get here together, the first one's stands.
        seam: Torch = vars(self).setdefault("torch", Torch())
        return seam


_context = Context()


def current_context() -> Context:
    return _context


def _after_fork() -> None:
    global _context
    _context = Context()
    idle_answers.clear()


os.register_at_fork(after_in_child=_after_fork)
