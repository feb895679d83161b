"""Attaches to torch: enrols each new world, and stands in for torch's own destroy calls."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import os
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any, Protocol

from .. import _exit
from .._errors import PeerFailedError
from .._groups import running
from .._groups import session as sessions
from .._groups import torch_internals as internals
from .._groups.request import Request
from .._patching import Function, Patches
from .._policy import Budget, Cause, Seconds
from .._report import Report
from . import hooks, tracking, world
from .monitor import Monitor
from .options import Options

# For a subgroup that is destroyed during an exception, while its peers may be blocked.
_HURRIED_GRACE = 2.0


class Supervised(Protocol):
    """What the supervisor needs from the outermost guard."""

    options: Options

    def world_began(self) -> None: ...
    def peer_failed(self, error: PeerFailedError) -> None: ...
    def record(self, report: Report) -> None: ...
    def interruption(self) -> Cause | None: ...


class Supervisor:
    """One for the process. It is attached while install() holds or a guard is open."""

    def __init__(self) -> None:
        self.job: Supervised | None = None
        self.installed: Options | None = None
        # Outlives its world, since a failure may have to be told after the teardown.
        self.monitor: Monitor | None = None
        # The integrations' patches, which go with `installed`.
        self.integrations: dict[str, Patches] = {}
        self._patches: Patches | None = None
        self._collecting = threading.local()
        self._registered = False
        self._world_thread: threading.Thread | None = None

    @property
    def options(self) -> Options | None:
        return self.job.options if self.job is not None else self.installed

    def attach(self) -> None:
        """Brings the patches and the monitor into line with `job` and `installed`."""
        if self.options is None:
            self._drop_monitor()
            if self._patches is not None:
                self._patches.undo()
                self._patches = None
            return
        if not self._registered:
            self._registered = True
            _exit.watch()
            atexit.register(self._drop_idle_monitor)
            os.register_at_fork(after_in_child=self._forked)
        self.patch()
        if internals.world() is None:
            self._drop_monitor()  # The failure of a past world is not the next job's.
        self._world_changed()

    def patch(self) -> None:
        """The patches alone, which do nothing while there are no options."""
        if self._patches is not None:
            return
        patches = Patches()

        def patch_c10d(c10d: ModuleType) -> None:
            patches.wrap(c10d, "destroy_process_group", self._destroy)
            internals.watch_world(patches, self._world_changed)

        try:
            patches.when_imported(internals.C10D, patch_c10d)
            internals.watch_async_saves(patches, self._save_started)
        except BaseException:
            patches.undo()
            self.job = self.installed = None
            raise
        self._patches = patches

    def _forked(self) -> None:
        self.job = self.monitor = None

    def _drop_monitor(self) -> None:
        if self.monitor is not None:
            self.monitor.close()
            self.monitor = None

    def _drop_idle_monitor(self) -> None:
        if self.job is None:
            self._drop_monitor()

    def _save_started(self, future: Any) -> None:
        if self.options is not None:
            tracking.track_unasked(future)

    def _world_changed(self) -> None:
        options = self.options
        if options is None or sessions.world_is_inherited():
            return
        session = sessions.current()
        if internals.world() is None:
            if self.monitor is not None:
                self.monitor.stop()
            return
        self._world_thread = threading.current_thread()
        if self.monitor is None or self.monitor.session is not session:
            self._drop_monitor()
            if session is not None:
                session.client.open()
                self.monitor = Monitor(session, 2 * options.teardown_timeout, self._peer_failed)
        if self.job is not None:
            self.job.world_began()

    def _peer_failed(self, error: PeerFailedError) -> None:
        if self.job is not None:
            self.job.peer_failed(error)

    @contextlib.contextmanager
    def collecting(self) -> Iterator[list[Any]]:
        """Lists the subgroups that this thread asks torch to destroy, and leaves them alive."""
        self._collecting.groups = groups = list[Any]()
        try:
            yield groups
        finally:
            self._collecting.groups = None

    def called_aside(self) -> bool:
        """Whether the caller is a restart or a watchdog, and not the thread that trains."""
        return threading.current_thread() not in (threading.main_thread(), self._world_thread)

    def finish_saves(self) -> None:
        report = hooks.finish_saves(success=world.handling_failure() is None and world.is_well())
        if self.job is not None and report.hooks:
            self.job.record(report)

    def request(self, groups: Any, error: BaseException | None = None) -> Request:
        options = self.options or Options()
        # A call during an exception may be all that keeps the peers from hearing of it.
        aside = self.called_aside()
        patient = not aside and world.handling_failure() is None
        hurried = groups is not None and not aside and not patient
        return Request.checked(
            groups,
            timeout=options.teardown_timeout,
            grace=min(_HURRIED_GRACE, options.teardown_timeout / 2) if hurried else None,
            error=error,
            peer_timeout=options.peer_timeout if patient else None,
            wake_proxies=options.wake_proxies,
        )

    def tear_down(
        self, groups: Any, *, error: BaseException | None = None, within: float | None = None
    ) -> None:
        """What a patched destroy does. Raises if the program must not go on with what it has."""
        job = self.job
        request = self.request(groups, error)
        if within is not None and within < request.budget.timeout:
            grace = min(Budget.of(within).grace, request.budget.grace)
            request = dataclasses.replace(request, budget=Budget(within, grace))
        interruption = job.interruption if job else lambda: None
        # After a restart the job goes on, so its hooks stay for its real end.
        ending = world.end(request, interruption, with_hooks=not self.called_aside())
        if job is not None:
            job.record(ending.report)
        if request.peer_timeout is not None:
            self._raise_peer_failure(ending)
        if job is None and internals.world() is None:
            self._drop_monitor()

    def _raise_peer_failure(self, ending: running.Ending) -> None:
        if self.job and self.monitor and (failure := self.monitor.peer_failure()):
            raise failure
        if ending.spoiled_by is not None:
            raise PeerFailedError(ending.spoiled_by.rank, ending.spoiled_by.text)

    def _destroy(self, original: Function, group: Any = None) -> Any:
        if sessions.world_is_inherited():
            return None
        doomed = internals.world() if group is None else group
        if self.options is None or not any(doomed is live for live in internals.groups()):
            return original(group)  # Raises torch's own error, if this is one.
        collected = getattr(self._collecting, "groups", None)
        if collected is not None and doomed is not internals.world():
            collected.append(doomed)
            return None
        del doomed
        self.tear_down(group)
        return None


supervisor = Supervisor()


def install(
    *, teardown_timeout: Seconds = 30, peer_timeout: Seconds = 600, wake_proxies: bool = False
) -> None:
    """Makes `torch.distributed.destroy_process_group` the bounded one, whoever calls it.

    It still returns None, and raises AssertionError and ValueError where torch does. Saves from
    `dcp.async_save` are tracked. A second call only changes the options.
    """
    supervisor.installed = Options.checked(
        teardown_timeout=teardown_timeout, peer_timeout=peer_timeout, wake_proxies=wake_proxies
    )
    supervisor.attach()


def uninstall() -> None:
    """Gives torch and the frameworks their own functions back. Harmless if nothing is installed."""
    while supervisor.integrations:
        supervisor.integrations.popitem()[1].undo()
    supervisor.installed = None
    supervisor.attach()
