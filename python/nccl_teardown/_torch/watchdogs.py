"""torch's NCCL watchdogs: whether they would end the process, and how to make ones that do not."""

from __future__ import annotations

import contextlib
import glob
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from .. import _core
from .._base import threads, timing
from .._base.clock import Clock
from .._base.stop import Cause
from .._errors import one_line
from .._report import Reason
from . import registries
from .flight_recorder import finished_counts
from .libraries import gpu_library
from .registries import Backend, Group
from .target import Kind

# A backend reads these when it is made. It then still records a timeout or an error.
_QUIET = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0"}
# After any rank's error on any group, the classic backend's heartbeat monitor kills every rank of
# the world.
_NO_MONITOR = {"TORCH_NCCL_ENABLE_MONITORING": "0"}
# The default from torch 2.8. Only the records prove that work is queued behind stuck work.
_RECORDER = {"TORCH_NCCL_TRACE_BUFFER_SIZE": "2000"}
_CLASSIC_THREAD = "pt_nccl_watchdg"
_TRUE = ("1", "y", "yes", "t", "true")


def _setting(name: str, default: str) -> str:
    return os.environ.get(f"TORCH_{name}", os.environ.get(name, default)).strip().lower()


def would_kill() -> bool:
    """Whether a backend that is made now would end the process over a timeout or an error."""
    catches = _setting("NCCL_BLOCKING_WAIT", "0") in _TRUE
    return not catches and _setting("NCCL_ASYNC_ERROR_HANDLING", "3") in ("1", "3")


def aborts_before_it_kills() -> bool:
    return _setting("NCCL_ASYNC_ERROR_HANDLING", "3") == "1"


def _longest_silence() -> float:
    """By when that monitor would have seen that the watchdog is stuck: after two of its looks. 0 if
    it would not, or if we cannot do so in its place."""
    seconds = _setting("NCCL_HEARTBEAT_TIMEOUT_SEC", "")
    if _setting("NCCL_ENABLE_MONITORING", "1") not in _TRUE:
        return 0
    if not _core.heartbeats_can_be_read(gpu_library()):
        return 0
    return 2 * (int(seconds) if seconds.isdecimal() else timing.TORCH_HEARTBEAT)


def is_reconfigurable(backend: Backend) -> bool:
    """Such a backend is revoked after an error, and its program is meant to go on."""
    return bool(getattr(getattr(backend, "options", None), "enable_reconfigure", False))


def _with_watchdog(group: Group) -> list[Backend]:
    backends = registries.backends_of(group)
    return [b for b in backends if Kind.of(b).is_nccl and not is_reconfigurable(b)]


def _new_watchdog_thread(before: set[int]) -> str:
    """Its path in /proc, or "" unless exactly one is new. It names itself as it starts."""
    Clock().after(timing.THREAD_NAME).poll(lambda: set(threads.named(_CLASSIC_THREAD)) - before)
    new = set(threads.named(_CLASSIC_THREAD)) - before
    return f"/proc/self/task/{new.pop()}" if len(new) == 1 else ""


@dataclass(eq=False)
class QuietBackend:
    """A backend whose watchdog only records errors. Any thread may call, and nothing waits long.

    `thread` is the classic backend's watchdog, which ends over a CUDA error and records nothing.
    """

    backend: Backend
    name: str
    shown: str  # The name, with the group's description.
    rank: int  # In the world.
    thread: str
    is_watched_natively: bool = False

    def watch_natively(self) -> None:
        if (native := _core.TorchBackend.of(gpu_library(), self.backend)) is not None:
            _core.watch_backend(
                id(self.backend), native, self.thread, timing.TORCH_KILL_DELAY, _longest_silence()
            )
            self.is_watched_natively = True

    def unwatch(self) -> None:
        _core.unwatch_backend(id(self.backend))

    def will_dump_records(self) -> bool:
        """Whether torch now writes every rank's flight recorder to a file, which takes seconds."""
        wanted = _setting("FR_DUMP_ON_TIMEOUT", _setting("NCCL_DUMP_ON_TIMEOUT", "1")) in _TRUE
        # torch 2.14's newer backend has no recorder, and later ones dump from an abort hook.
        can = Kind.of(self.backend) is Kind.NCCL or hasattr(self.backend, "supports_abort_hooks")
        return wanted and can and self.backend.get_error().name != "SUCCESS"

    def trouble(self) -> Cause | None:
        error, group = self.backend.get_error().name, self.shown
        if error == "TIMEOUT":
            text = f"an operation on group {group} timed out after {self.timeout():g} s"
        elif error != "SUCCESS":
            text = f"group {group} has a network or device error"
        elif self.thread and not os.path.exists(self.thread):
            text = f"torch's watchdog for group {group} has stopped over a device error"
        elif _core.watchdog_is_silent(id(self.backend)):
            error, text = (
                "TIMEOUT",
                f"torch's NCCL watchdog is stuck in a CUDA call, on group {group}",
            )
        else:
            return None
        return Cause(Reason.NCCL_ERROR, text, group=self.name, timed_out=error == "TIMEOUT")

    def timeout(self) -> float:
        limit = getattr(getattr(self.backend, "options", None), "_timeout", None)
        return timing.PEER_TIMEOUT if limit is None else float(limit.total_seconds())


def _as_quiet(backend: Backend, group: Group, name: str, before: set[int] | None) -> QuietBackend:
    """`before` has the watchdogs' threads from before it was made, if it was made alone."""
    description = one_line(registries.description_of(group)[:80])
    shown = f"{name!r} [{description}]" if description else repr(name)
    is_classic = Kind.of(backend) is Kind.NCCL
    thread = _new_watchdog_thread(before) if is_classic and before is not None else ""
    return QuietBackend(backend, name, shown, (registries.world() or group).rank(), thread)


def _last_dump(rank: int) -> float:
    """When torch last wrote that rank's flight recorder to a file, on the wall clock."""
    cache = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
    names = ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
    starts = [glob.escape(os.environ[name]) for name in names if name in os.environ]
    times = [0.0]
    for start in starts or [f"{glob.escape(cache)}/torch/*_trace_rank_"]:
        with contextlib.suppress(OSError):
            times += map(os.path.getmtime, glob.glob(f"{start}{rank}"))
    return max(times)


class Watchdogs:
    """The seam owns it. It remembers which groups were made quiet. Any thread may call."""

    aborts_before_it_kills = staticmethod(aborts_before_it_kills)
    last_dump = staticmethod(_last_dump)
    feed = staticmethod(_core.feed_watchdog)

    def __init__(self) -> None:
        self._quiet = weakref.WeakSet[Group]()
        self._lock, self._classic_turn = threading.RLock(), threading.Lock()
        self._makers: list[set[int]] = []  # For each group that is being made, who else made one.

    @contextlib.contextmanager
    def _quiet_environment(self) -> Iterator[set[int]]:
        """Only for as long as a group is being made, and not in os.environ: a child process, or a
        backend that the program makes by itself, would be left with no watchdog at all. Gives the
        threads that make a group meanwhile."""
        quiet, makers = _QUIET | (_NO_MONITOR if _longest_silence() else {}), set[int]()
        if starts_recorder := not registries.records_by_default():
            quiet |= {name: os.environ.get(name, size) for name, size in _RECORDER.items()}
        try:
            with self._lock:
                for other in self._makers:
                    makers |= other
                self._makers.append(makers)
                for listed in self._makers:
                    listed.add(threading.get_ident())
                _core.replace_variables({**quiet})
            if starts_recorder:  # It reads its variable when it is first used.
                finished_counts(nccl=True)
            yield makers
        finally:
            with self._lock:
                self._makers = [other for other in self._makers if other is not makers]
                if not self._makers:
                    names = _QUIET | _NO_MONITOR | _RECORDER
                    _core.replace_variables({name: os.environ.get(name) for name in names})

    def make_quietly(self, make: Callable[[], Any]) -> tuple[Any, list[QuietBackend]]:
        """Calls `make()`, which gives a group, or a tuple that begins with one. Returns that, and
        the backends whose duty has now passed to the caller."""
        if not would_kill():
            return make(), []
        before = set(threads.named(_CLASSIC_THREAD))
        with self._quiet_environment() as makers:
            made = make()
        group = made[0] if isinstance(made, tuple) else made
        if not registries.is_group(group) or group in self._quiet:
            return made, []
        self._quiet.add(group)
        name = str(registries.registry("pg_names").get(group, "?"))
        alone = before if len(makers) == 1 else None
        return made, [_as_quiet(b, group, name, alone) for b in _with_watchdog(group)]

    def remake(
        self, group: Group, kind: Kind, make: Callable[[], Backend], *, quietly: bool
    ) -> tuple[Backend, list[QuietBackend]]:
        """The same for a new backend of `group`. That is quiet also if the last one was."""
        if not (kind.is_nccl and would_kill() and (quietly or group in self._quiet)):
            return make(), []
        # One at a time, so that its thread can be told. The classic constructor waits for nobody.
        with self._classic_turn if kind is Kind.NCCL else contextlib.nullcontext():
            before = set(threads.named(_CLASSIC_THREAD))
            with self._quiet_environment() as makers:
                backend = make()
            self._quiet.add(group)
            alone = before if len(makers) == 1 else None
            return backend, [_as_quiet(backend, group, registries.name_of(group), alone)]

    def is_lethal(self, group: Group) -> bool:
        """Whether its watchdog ends the process after an error, as far as the variables tell."""
        return group not in self._quiet and would_kill() and bool(_with_watchdog(group))
