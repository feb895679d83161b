"""Runs the job layer for a rank in which no Python can run.

A compiled kernel's launcher keeps the GIL while the launch queue is full, which is the usual state
of a compiled model whose peer hangs. The rank's native thread then starts this process. It takes
over the rank's seat in the store, its status socket and its report file, and follows the same
policy. It leaves as soon as the rank runs Python again.
"""

from __future__ import annotations

import contextlib
import os
import signal
from typing import Any, NoReturn

from .._base import timing
from .._base.background_call import BackgroundCall
from .._base.stop import Notice
from .._context import Context
from .._job.current import assemble
from .._job.job import Job
from .._job.options import Options
from .._job.process import Process
from .._job.report_file import ReportFile
from .._job.reports import Recorder
from .._job.save import Save
from .._job.supervisor import supervise
from .._report import logger
from .._torch.calls import Activity
from . import seams
from .link import Link


def _wait_for_saves(process: Process, link: Link, options: Options) -> None:
    """Only the rank can run them. It gets their time, unless it is blocked for good."""

    def is_blocked() -> bool:
        facts = link.facts()
        limit = timing.STANDSTILL if facts.error else options.preempt_timeout
        return facts.pending >= limit and link.activity() is Activity.DEVICE

    def wait() -> None:
        process.clock.never().poll(is_blocked, timing.HEARTBEAT, timing.LOOK)
        raise RuntimeError("they cannot run while a thread holds the GIL")

    process.saves.add(Save("its saves and hooks", wait, timeout=timing.SAVE_TIMEOUT, always=True))


def _take_over(process: Process, link: Link, backend: Any) -> None:
    brief, options = link.brief, Options.from_dict(link.brief["options"])
    process.place, process.context.only_observes = (brief["rank"], brief["size"]), brief["observes"]
    process.installed, process.observed = (None, options) if brief["observes"] else (options, None)
    process.known_job_name = brief["job_name"]
    process.exit.is_launched, process.exit.ends_hung_rank = brief["is_launched"], options.ends_hung
    process.exit.termination_log.path = None if brief["observes"] else options.termination_log
    file = brief["file"] and ReportFile.from_dict(brief["file"])
    if brief["has_job"]:
        process.jobs = (Job(process, options, file=file),)
    elif file:
        process.recorder = Recorder(process, file)
    if (world := process.world()) is not None:
        if world.peers is not None:
            world.peers.member.resume(brief["seat"]["epoch"], brief["seat"]["unread"])
        world.start_monitor(silence=2 * options.teardown_timeout)
        for recorder in process.recorders():
            recorder.note_world(world)
    process.watchdog.take([backend])
    if link.facts().has_saves:
        _wait_for_saves(process, link, options)
    supervise(process)


def _follow_signal(process: Process, link: Link) -> None:
    """With saves, the rank's own native timer keeps the signal's deadline."""
    if (facts := link.facts()).signal and not facts.has_saves:
        end = process.clock.after(timing.SIGNAL_WITHOUT_PYTHON / 2)
        notice = Notice(end.shifted(-timing.LOOK), end, signal.Signals(int(facts.signal)), True)
        process.context.hurry.notice.set(notice)
        process.context.changed.ring()


def main() -> NoReturn:
    def leave() -> NoReturn:
        with contextlib.suppress(Exception):
            if (world := process.latest_world) and world.peers:
                closing = BackgroundCall(process.clock, "close-store", world.peers.drop_connection)
                process.clock.after(timing.MONITOR_END).wait(closing.ended)
        os._exit(0)

    try:
        link = Link()
        logger.setLevel(link.brief["log_level"])
        backend = seams.Backend(link)
        system, torch = seams.system_of(link, leave), seams.torch_of(link, backend)
        process = assemble(Context(system=system, torch=torch))
        _take_over(process, link, backend)
        while not link.wait_for_dismissal(timing.SIGNAL_SLICE):
            _follow_signal(process, link)
    except OSError:  # It has been dismissed already.
        pass
    leave()
