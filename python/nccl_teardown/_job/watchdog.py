"""Does the duty of torch's watchdog, for the backends that were made with a quiet one."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass

from .._base import timing
from .._base.clock import Latch
from .._base.patching import PatchSets
from .._base.stop import Cause
from .._context import Context
from .._report import log
from .._torch.registries import Backend
from .._torch.watchdogs import QuietBackend

_TOO_LATE = (
    "torch's watchdog stays in charge of the NCCL groups that exist already. After a timeout or a "
    "network error it will kill this process, even during a save. Start the guard or install() "
    "before init_process_group, or pass keep_watchdog=True to accept that"
)


@dataclass(frozen=True)
class Breakage:
    """`freed` is set once someone aborts or shuts down the backend, and so has dealt with it."""

    cause: Cause
    freed: Latch[None]
    at: float


class Watchdog:
    """The Process owns it. Any thread may call, and nothing here waits.

    We keep watching a backend for errors until it is freed, also after a guard's end or
    uninstall(). The supervisor calls `look`, and acts on what it finds.
    """

    def __init__(self, context: Context) -> None:
        self._context, self._clock = context, context.clock
        self._watched: dict[int, tuple[QuietBackend, Latch[None]]] = {}
        self._patches, self._warned = PatchSets(), Latch[None]()
        self._breakage: Breakage | None = None
        # The rank under which torch saves its flight recorder, and when it began, on the wall
        # clock.
        self._dump: tuple[int, float] | None = None

    def take(self, backends: list[QuietBackend]) -> None:
        """For the holder of the Process's lock."""
        watch_frees = self._context.torch.watch_frees
        self._patches.apply({"frees": lambda patches: watch_frees(patches, self._freeing)})
        for quiet in backends:
            self._watched[id(quiet.backend)] = quiet, Latch()
            quiet.watch_natively()

    def _freeing(self, backends: list[Backend], is_abort: bool) -> None:
        self.release(backends)

    def has_backends(self) -> bool:
        return bool(self._watched)

    def timeout_of(self, backends: list[Backend]) -> float:
        watched = filter(None, (self._watched.get(id(backend)) for backend in backends))
        return max((quiet.timeout() for quiet, _ in watched), default=math.inf)

    def warn_if_late(self, rank: int) -> None:
        torch = self._context.torch
        if any(map(torch.watchdogs.is_lethal, torch.groups())) and self._warned.set(None):
            log(logging.WARNING, rank, _TOO_LATE)

    def release(self, backends: list[Backend]) -> None:
        for backend in backends:
            if (entry := self._watched.get(id(backend))) is not None:
                self._note_dump(entry[0])
                entry[0].unwatch()
                entry[1].set(None)
                self._watched.pop(id(backend), None)

    def tidy(self) -> None:
        """Undoes the patches, if nothing is left to watch. As for `take`."""
        if not self._watched:
            self._patches.undo(["frees"])

    def release_all(self) -> tuple[bool, float] | None:
        """For the exit, at which torch's destructors must run as they would without us. Of the
        backends that were left, returns whether one is broken, and the longest timeout."""
        if not (left := [quiet for quiet, _ in tuple(self._watched.values())]):
            return None
        is_broken = self._find(everywhere=True) is not None
        self.release([quiet.backend for quiet in left])
        return is_broken, max(quiet.timeout() for quiet in left)

    def breakage(self) -> Breakage | None:
        """One that nobody has dealt with."""
        known = self._breakage
        return None if known is None or known.freed.is_set else known

    def trouble(self) -> Cause | None:
        """The same, after a fresh look."""
        found = self.breakage() or self._find(everywhere=True)
        return None if found is None else found.cause

    def _note_dump(self, quiet: QuietBackend) -> None:
        if self._dump is None and quiet.will_dump_records():  # torch does so only once.
            self._dump = quiet.rank, self._clock.wall()

    def is_dumping(self, *, peers_too: bool) -> bool:
        """Whether torch is still saving a flight recorder after an error. The peers write theirs a
        little later, where this rank cannot see it."""
        if self._dump is None:
            return False
        rank, began = self._dump
        age = self._clock.wall() - began
        is_written = self._context.torch.watchdogs.last_dump(rank) > began - timing.RECORDS_DUMP
        limit = timing.RECORDS_DUMP * peers_too if is_written else timing.TORCH_KILL_DELAY
        return 0 <= age < limit

    def look(self) -> Breakage | None:
        """Returns one that is new."""
        any_is_broken = bool(self._watched) and self._context.torch.watchdogs.feed()
        if self.breakage() is None and (found := self._find(everywhere=any_is_broken)):
            self._breakage = found
            return found
        return None

    def _find(self, *, everywhere: bool) -> Breakage | None:
        for quiet, freed in tuple(self._watched.values()):
            trouble = (everywhere or not quiet.is_watched_natively) and quiet.trouble()
            if trouble and not (self._context.blocks.cover(quiet.backend) or freed.is_set):
                self._note_dump(quiet)
                return Breakage(trouble, freed, self._clock.now())
        return None
