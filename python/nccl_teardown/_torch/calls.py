"""The threads that are inside a call to torch.distributed."""

from __future__ import annotations

import sys
import threading
from dataclasses import dataclass

from .._base import interpreter
from . import registries
from .registries import Group


@dataclass(frozen=True)
class Call:
    """`group` is the world's for a call that names none."""

    thread: threading.Thread
    place: interpreter.Place
    group: Group

    def __str__(self) -> str:
        function = self.place.frame.f_code.co_name if self.place.frame else "a call"
        return f"thread {self.thread.name!r} is still inside torch's {function}"

    def has_moved(self) -> bool:
        return interpreter.place_of(self.thread) != self.place


def in_progress() -> list[Call]:
    frames, calls = sys._current_frames(), []
    del frames[threading.get_ident()]  # This frame would hold itself, and the caller's groups.
    for thread in threading.enumerate():
        frame = frames.get(thread.ident or 0)
        if frame is not None and registries.is_communicating(frame.f_globals.get("__name__", "")):
            named = frame.f_locals.get("group")
            group = named if registries.is_group(named) else registries.world()
            calls.append(Call(thread, interpreter.Place(frame, frame.f_lasti), group))
    return calls
