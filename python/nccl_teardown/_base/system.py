"""The seam to the operating system and the interpreter, which the fast tests replace."""

from __future__ import annotations

import contextlib
import faulthandler
import logging
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from .. import _core
from . import identity, interpreter, launchers, local_sockets, marks, threads, timing

_DEPUTY = (
    "import sys; sys.path.insert(0, sys.argv[1]); "
    "from nccl_teardown._deputy.main import main; main()"
)
_PACKAGES = str(Path(__file__).parents[2])


class System:
    """It has no state. Any thread may call, and nothing here waits."""

    this_process = staticmethod(identity.this_process)
    started_at = staticmethod(identity.started_at)
    is_running = staticmethod(identity.is_running)
    is_stopped = staticmethod(identity.is_stopped)
    is_frozen = staticmethod(identity.is_frozen)
    origin = staticmethod(identity.origin)
    launcher = staticmethod(launchers.innermost)
    rank_and_size = staticmethod(launchers.rank_and_size)
    agent_hosts_rendezvous = staticmethod(launchers.agent_hosts_rendezvous)
    exit_1_on_sigterm = staticmethod(_core.exit_1_on_sigterm)
    pid = staticmethod(os.getpid)
    parent_pid = staticmethod(os.getppid)

    show_mark = staticmethod(marks.show)
    hide_mark = staticmethod(marks.hide)
    marks_shown = staticmethod(marks.shown)

    listen = staticmethod(local_sockets.listen)
    withdraw_brief = staticmethod(_core.withdraw_brief)

    at_exit = staticmethod(interpreter.at_exit)
    when_main_thread_ends = staticmethod(interpreter.when_main_thread_ends)
    other_threads_are_working = staticmethod(threads.any_is_working)
    native_threads_run_python = staticmethod(threads.native_ones_run_python)
    is_multiprocessing_child = staticmethod(interpreter.is_multiprocessing_child)
    handled_by = staticmethod(threads.handled_by)
    uncaught = staticmethod(interpreter.uncaught)
    has_forgotten_thread = staticmethod(threads.has_forgotten_thread)
    finalize_program = staticmethod(interpreter.finalize_program)
    place_of = staticmethod(threads.place_of)
    steps_of = staticmethod(threads.steps_of)
    current_thread = staticmethod(threading.current_thread)
    main_thread = staticmethod(threading.main_thread)
    as_ordinary_thread = staticmethod(threads.as_ordinary_thread)

    def can_handle_signals(self) -> bool:
        return threading.current_thread() is threading.main_thread()

    def has_stuck_communicators(self) -> bool:
        return _core.Communicator.unfinished() > 0

    def brief_deputy(
        self,
        text: Callable[[], str],
        status_socket: int,
        store_socket: int,
        *,
        has_failed: bool,
        longest_stall: float,
        seconds: float,
    ) -> None:
        """As in csrc/deputy.h."""
        command = list(map(os.fsencode, (sys.executable or "", "-I", "-c", _DEPUTY, _PACKAGES)))
        sockets = status_socket, store_socket
        _core.brief_deputy(command, text(), *sockets, has_failed, longest_stall, seconds)

    def replace_exit_0(self, code: int) -> None:
        """From now on, a process that would exit with 0 exits with `code`."""
        _core.fail_exit(code)

    def arm_exit_timer(self, limit: float, code: int) -> None:
        """Ends the process in `limit` seconds. The earliest deadline and the latest code hold."""
        _core.arm_exit_timer(limit, code)

    def postpone_exit_timer(self, limit: float) -> None:
        _core.postpone_exit_timer(limit)
        faulthandler.cancel_dump_traceback_later()

    def prepare_for_exit_timer(self, limit: float) -> None:
        """The timer ends the process without Python, so output and stacks must be out before."""
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        with contextlib.suppress(Exception):
            delay = max(limit - timing.STACK_DUMP_LEAD, timing.FIRST_POLL)
            faulthandler.dump_traceback_later(delay, file=2)

    def exit_now(self, code: int) -> NoReturn:
        """Ends the process from any thread. A negative code is death by that signal."""
        _core.arm_exit_timer(timing.FLUSH_LIMIT, code)
        for flush in (sys.stdout.flush, sys.stderr.flush, logging.shutdown):
            with contextlib.suppress(Exception):
                flush()
        _core.end_process(code)
