"""The process's worlds, and the one list of steps that come with a teardown of groups.

The explicit calls need nothing else. Whatever has more to do registers a `Participant`: the job
layer has one for hooks and saves, and one for guards. So every call runs the same steps, and this
side never imports the other.
"""

from __future__ import annotations

import os
import weakref
from typing import TYPE_CHECKING

from .._context import Context, current_context
from .._forks import inheritance
from .._store.handover import Handover
from .._torch.registries import Backend, Group
from .._world.world import World

if TYPE_CHECKING:
    from .._torch.watchdogs import QuietBackend
    from .claiming import Ending
    from .request import Request


class Participant:
    """Hears of worlds and teardowns, on whichever thread they happen. This base does nothing."""

    def latest_world_changed(self, world: World | None) -> None:
        """With None, the world that had ended has been let go."""

    def before_teardown(self, request: Request) -> Request:
        """May block under deadlines of its own. Returns the request to go on with."""
        return request

    def after_teardown(self, request: Request, world: World | None, ending: Ending) -> None:
        """May add to the report."""

    def needs_past_world(self, world: World) -> bool:
        """Whether a world that has been torn down must keep its store, for news of a failure."""
        return False

    # For abort_after and rebuild, where we have taken the place of torch's watchdog.

    def stop_watching(self, backends: list[Backend]) -> None:
        """A block is about to abort these, so their errors no longer fail the job."""

    def replaces_watchdog(self) -> bool:
        return False

    def watch(self, backends: list[QuietBackend]) -> None:
        """These have been made with a watchdog that only records errors."""

    def exits_after_any_failure(self) -> bool:
        return False


class Worlds:
    """One for each process. Any thread or signal handler may call, and only `let_go_of_past` waits.

    `inherited` is the parent's default group, in the child of a fork.
    """

    def __init__(self, context: Context, inherited: Group | None = None) -> None:
        self.context = context
        self.handover = Handover(context)
        self.participants: list[Participant] = []
        self.latest: World | None = None  # Unlike `last`, reading it changes nothing.
        self._inherited = inherited
        self._by_group = weakref.WeakKeyDictionary[Group, World]()
        context.close_world = self._close_latest

    def register(self, participant: Participant) -> None:
        self.participants = [*self.participants, participant]
        if self.latest is not None:  # An explicit call has come first.
            participant.latest_world_changed(self.latest)

    def is_inherited(self) -> bool:
        return self._inherited is not None and self.context.torch.world() is self._inherited

    def current(self) -> World | None:
        """The owner of torch's default group. None if there is none, or it is the parent's."""
        group = self.context.torch.world()
        if group is None or group is self._inherited:
            return None
        world = self._by_group.get(group)
        if world is None:
            world = self._by_group.setdefault(group, World(self.context, self.handover, group))
        previous = self.latest
        if world is not previous:
            self._set_latest(world)
            if previous is not None:
                previous.close(wait=False)
        return world

    def last(self) -> World | None:
        """Also a world that is gone, while its failure may have to be told."""
        return self.current() or self.latest

    def let_go_of_past(self, *, wait: bool) -> None:
        past = self.latest
        if past is not None and not past.local.is_of(self.context.torch.world()):
            self._set_latest(None)
            past.close(wait=wait)

    def _set_latest(self, world: World | None) -> None:
        self.latest = world
        for participant in self.participants:
            participant.latest_world_changed(world)

    def _close_latest(self) -> None:
        if self.latest is not None:
            self.latest.close()


_worlds = Worlds(current_context(), inheritance.world)


def current_worlds() -> Worlds:
    return _worlds


def _after_fork() -> None:
    global _worlds
    parent = _worlds
    _worlds = Worlds(current_context(), inheritance.world)
    _worlds.handover.inherit(parent.handover)
    # The parent's connections and groups must not be closed by the child's garbage collector.
    parent.context.torch.leak(parent)


os.register_at_fork(after_in_child=_after_fork)
