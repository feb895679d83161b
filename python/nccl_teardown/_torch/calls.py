"""Which threads are inside a call to torch.distributed, and what a thread is waiting for."""

from __future__ import annotations

import enum
import threading
import time
from dataclasses import dataclass

from .. import _core
from .._base import threads
from . import registries
from .registries import Group

_DEVICE_LIBRARIES = ("libcuda", "libnccl", "librccl", "libamdhip64", "libhsa-runtime")


class Activity(enum.Enum):
    WORKING = enum.auto()  # Whatever is not known to be a wait: also a write, a sleep or a child.
    DEVICE = enum.auto()
    PEERS = enum.auto()  # In torch.distributed, as while it connects or waits on the store.
    GLOO = enum.auto()  # Unlike the others, this wait ends with an error when the peer goes.


def _native_activity(thread: int) -> Activity:
    return activity_in(_core.native_stack(thread))


def activity_in(stack: list[tuple[str, str]]) -> Activity:
    """`stack` has the library and the symbol of each native frame."""
    if any(library.startswith(_DEVICE_LIBRARIES) for library, _ in stack):
        return Activity.DEVICE
    symbols = " ".join(symbol for _, symbol in stack)
    if "gloo" in symbols.lower() or "4c10d4Work4wait" in symbols:  # NCCL's work has its own wait.
        return Activity.GLOO
    return Activity.PEERS if "4c10d" in symbols else Activity.WORKING


def _own_activity(thread: threading.Thread) -> Activity:
    found, place = _native_activity(threads.native_id(thread)), threads.place_of(thread)
    if found is not Activity.WORKING or place.frame is None:
        return found
    if place.module.startswith("torch.cuda") and place.frame.f_code.co_name == "synchronize":
        return Activity.DEVICE
    return Activity.PEERS if registries.is_communicating(place.module) else Activity.WORKING


def activity_of(thread: threading.Thread) -> Activity:
    """A thread that has handed its work to others waits for whatever they wait for."""
    place, helpers = threads.place_of(thread), []
    if place.is_parked:
        others = [t for t in threads.of_program() if not threads.place_of(t).is_parked]
        found = [(other.daemon, _own_activity(other)) for other in others]
        helpers = [] if (False, Activity.WORKING) in found else [wait for _, wait in found]
    elif (own := _own_activity(thread)) is not Activity.WORKING:
        return own
    elif place.module.startswith("torch.autograd"):
        helpers = list(map(_native_activity, threads.named("pt_autograd")))
    return next((wait for wait in helpers if wait is not Activity.WORKING), Activity.WORKING)


def others_work(thread: threading.Thread, *, daemons: bool) -> bool:
    """Whether another thread of the program's is at work, and in no wait that we know of. With
    `daemons`, one of those counts too while it is in the program's own code."""

    def works(other: threading.Thread) -> bool:
        if not (threads.is_working(other) or (daemons and threads.runs_programs_code(other))):
            return False
        if threads.place_of(other).is_parked:
            return threads.manages_processes(other)
        return _own_activity(other) is Activity.WORKING

    return any(works(other) for other in threads.of_program() if other is not thread)


@dataclass(frozen=True)
class Call:
    """`group` is the world's for a call that names none."""

    thread: threading.Thread
    place: threads.Place
    group: Group

    def __str__(self) -> str:
        function = self.place.frame.f_code.co_name if self.place.frame else "a call"
        return f"thread {self.thread.name!r} is still inside torch's {function}"

    def seen_for(self) -> float:
        """The seconds since this was first asked. The time is kept among the frame's own locals:
        the next call's frame can have the same address, and holding it would hold its tensors."""
        assert self.place.frame is not None
        now = time.monotonic()
        return now - float(self.place.frame.f_locals.setdefault("_nccl_teardown_seen_at", now))

    def has_moved(self) -> bool:
        return threads.place_of(self.thread) != self.place


def in_progress() -> list[Call]:
    frames, calls = threads.tops_of_others(), []
    for thread in threading.enumerate():
        frame = frames.get(thread.ident or 0)
        if frame is not None and registries.is_communicating(frame.f_globals.get("__name__", "")):
            named = frame.f_locals.get("group")
            group = named if registries.is_group(named) else registries.world()
            calls.append(Call(thread, threads.Place(frame, frame.f_lasti), group))
    return calls
