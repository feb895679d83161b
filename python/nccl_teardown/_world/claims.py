"""Which teardown has which group, and what became of the groups that are gone."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from .._report import Result
from .._torch.registries import Group
from .._torch.target import Target


def _parts(target: Target) -> list[Any]:
    return [target.group, *(backend for _, backend in target.backends)]


class Claims:
    """The Process owns it, since a group need not belong to a world. It keeps no group alive.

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

    def is_done(self, group: Group) -> bool:
        """Whether it has had its teardown, whatever came of that."""
        return group in self._done

    def leak_of(self, group: Group) -> Result | None:
        leak = self._leaks.get(group)
        return None if leak is None else leak()
