"""Who is in charge of this process's teardown, and the monitor of its current world."""

from __future__ import annotations

import threading
from typing import Protocol

from .._errors import PeerFailedError
from .._groups import devices
from .._groups import session as sessions
from .._groups import torch_internals as internals
from .._policy import Cause
from .._report import Report
from .monitor import Monitor
from .options import Options


class Supervised(Protocol):
    """What the supervisor and the patched destroy need from the outermost guard."""

    options: Options

    def world_began(self) -> None: ...
    def peer_failed(self, error: PeerFailedError) -> None: ...
    def record(self, report: Report) -> None: ...
    def interruption(self) -> Cause | None: ...


class Supervisor:
    """One for the process. Call `attachment.attach` after changing `job` or `installed`."""

    def __init__(self) -> None:
        self.job: Supervised | None = None
        self.installed: Options | None = None
        # Outlives its world, since a failure may have to be told after the teardown.
        self.monitor: Monitor | None = None
        self._world_thread: threading.Thread | None = None

    @property
    def options(self) -> Options | None:
        return self.job.options if self.job is not None else self.installed

    def called_aside(self) -> bool:
        """Whether the caller is a restart or a watchdog, and not the thread that trains."""
        return threading.current_thread() not in (threading.main_thread(), self._world_thread)

    def forked(self) -> None:
        self.job = self.monitor = None

    def drop_monitor(self) -> None:
        if self.monitor is not None:
            self.monitor.close()
            self.monitor = None

    def drop_idle_monitor(self) -> None:
        if self.job is None:
            self.drop_monitor()

    def world_changed(self) -> None:
        options = self.options
        if options is None or sessions.world_is_inherited():
            return
        session = sessions.current()
        if internals.world() is None:
            if self.monitor is not None:
                self.monitor.stop()
            return
        self._world_thread = threading.current_thread()
        devices.remember()
        if self.monitor is None or self.monitor.session is not session:
            self.drop_monitor()
            if session is not None:
                session.client.open()
                self.monitor = Monitor(session, 2 * options.teardown_timeout, self._peer_failed)
        if self.job is not None:
            self.job.world_began()

    def _peer_failed(self, error: PeerFailedError) -> None:
        if self.job is not None:
            self.job.peer_failed(error)


supervisor = Supervisor()
