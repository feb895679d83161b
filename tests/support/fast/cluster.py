"""Ranks that run the real job layer, each with a Process of its own."""

import contextlib
import functools
import types

from nccl_teardown._base import timing
from nccl_teardown._base.stop import Notice
from nccl_teardown._communicators.communicator import Communicator
from nccl_teardown._communicators.handle import RawHandle
from nccl_teardown._communicators.teardown import RawTeardown
from nccl_teardown._context import Context
from nccl_teardown._errors import exit_code
from nccl_teardown._job.attachment import install_with, world_changed
from nccl_teardown._job.current import assemble
from nccl_teardown._job.job import Job
from nccl_teardown._job.options import Options
from nccl_teardown._job.runner import Lifetime
from nccl_teardown._job.save import Save
from nccl_teardown._job.saving import add_save
from nccl_teardown._teardown.ending import BackgroundEnding, end_for_caller
from nccl_teardown._teardown.request import Request

from .communicators import LIBRARY, NativeCommunicator
from .fakes import FakeSystem, FakeTorch, nothing
from .scheduler import ProcessClock, Scheduler
from .store import Link, Server


class Rank:
    """The methods that are named like the public API do what that does, on this rank's Process."""

    def __init__(self, cluster, index, size, host):
        self.cluster, self.index, self.size, self.host = cluster, index, size, host
        self.pid, self.clock = len(cluster.processes), ProcessClock(cluster.scheduler)
        self.link = Link(cluster.server, self.clock)
        self.torch = FakeTorch(self.clock, self.link, cluster.meetings)
        self.system = FakeSystem(self)
        self.process = assemble(Context(self.clock, self.system, self.torch))
        self.torch.world_changed = functools.partial(world_changed, self.process)
        self.sleep = self.clock.sleep
        self.code = self.error = self.ended_at = None
        self.reports, self.ran = [], []
        self.calls = []  # Each call's beginning, end, and the longest that it may take.

    def start(self, program):
        def main():
            try:
                program(self)
            except (Exception, KeyboardInterrupt, SystemExit) as error:
                self.error = error
            self.clock.ignore_signals()
            self.system.exit_interpreter(exit_code(self.error))

        self.clock.start_main(main)

    def end(self, code):
        if self.clock.alive and not self.cluster.scheduler.over:
            self.clock.alive, self.code, self.ended_at = False, code, self.cluster.scheduler.now
            if self.link.is_hosted_here():
                self.cluster.server.kill()

    def freeze(self, seconds, is_stopped=True):
        """A process that is only starved, as of the GIL, has a clock that runs on."""
        until, now = self.cluster.scheduler.now + seconds, self.cluster.scheduler.now
        if is_stopped:
            self.clock.stopped_for += until - max(self.clock.stopped_until, now)
            self.clock.stopped_until = until
        self.clock.frozen_until = until
        if self.link.is_hosted_here():
            self.cluster.server.frozen_until = self.clock.frozen_until

    def sigterm(self, limit, is_fatal=False):
        """What our handler notes. Unless it `is_fatal`, the program's own handler has returned."""
        end = self.clock.after(limit)
        cutoff = end.shifted(-limit * timing.SIGNAL_RESERVE)
        self.process.context.hurry.notice.set(Notice(cutoff, end, is_fatal=is_fatal))
        self.process.context.changed.ring()

    @contextlib.contextmanager
    def _timed(self, worst):
        began = self.cluster.scheduler.now
        try:
            yield
        finally:
            self.calls.append((began, self.cluster.scheduler.now, worst))

    def init(self):
        return self.torch.new_group("0", self.index, range(self.size))

    def new_group(self, name, members):
        return self.torch.new_group(name, members.index(self.index), members)

    def before_teardown(self, name, seconds=0.0, *, timeout=600, then=lambda: None, **kind):
        def work():
            self.sleep(seconds)
            then()
            self.ran.append(name)

        return add_save(self.process, Save(name, work, timeout=timeout, **{"always": False} | kind))

    def destroy_process_group(self, group=None, *, timeout=30, hooks=0, **options):
        request = Request.checked(self.torch, group, timeout=timeout, **options)
        with self._timed(timing.worst_destroy(timeout, request.peer_timeout or 0, hooks)):
            self.reports.append(end_for_caller(self.process.worlds, request).report)
        return self.reports[-1]

    def new_communicator(self, name):
        native = NativeCommunicator(self.torch, name)
        self.torch.natives.append(native)
        return Communicator._wrap(RawHandle(self.process.context, native, LIBRARY, name))

    def teardown(self, targets, *, timeout=30, hooks=0, in_background=False, **options):
        """For groups together with raw communicators. In the background it is `start_teardown`,
        followed by the wait."""
        groups = [target for target in targets if self.torch.is_group(target)]
        request = Request.checked(self.torch, groups, timeout=timeout, **options)
        modes = {target._raw: request.mode for target in targets if target not in groups}
        if modes:
            context = self.process.context
            raw = RawTeardown(context, modes, request.budget, peer_timeout=request.peer_timeout)
            request = request.with_communicators(raw, targets)
        with self._timed(timing.worst_destroy(timeout, request.peer_timeout or 0, hooks)):
            if in_background:
                pending = BackgroundEnding(self.process.worlds, request)
                pending.is_over(timing.FOREVER)
                report = pending.report()
            else:
                report = end_for_caller(self.process.worlds, request).report
            self.reports.append(report)
        return report

    def install(self, **options):
        install_with(Options(**options), {}, self.process)

    def _job(self, options, **more):
        job = Job(
            self.process,
            Options(**options),
            show=lambda rank, error: None,
            file=types.SimpleNamespace(
                finish=lambda report, error: self.reports.append(report),
                update=nothing,
                note_exit_code=nothing,
            ),
            **more,
        )
        job.open()
        return job

    @contextlib.contextmanager
    def guard(self, hooks=0, **options):
        job, error = self._job(options), None
        try:
            yield job
        except (Exception, KeyboardInterrupt, SystemExit) as raised:
            error = raised
        limits = job.options.teardown_timeout, job.options.peer_timeout
        with self._timed(timing.worst_guard_exit(*limits, hooks)):
            job.finish(error)
        if error is not None:
            raise error

    def runner(self, main, **options):
        lifetime = Lifetime(self._job({"on_peer_failure": "exit"} | options, owns_process=True))
        try:
            main()
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            lifetime.main_ended(error, exit_code(error))
            raise
        lifetime.main_ended(None, 0)


class Cluster:
    def __init__(self, seed=0):
        self.scheduler, self.meetings = Scheduler(seed), {}
        self.server, self.processes, self.at = Server(self.scheduler), [], self.scheduler.at

    def start(self, program, size=2, *, per_host=8, rank_0_hosts_store=False):
        ranks = []
        for index in range(size):
            ranks.append(Rank(self, index, size, index // per_host))
            self.processes.append(ranks[-1])
            ranks[-1].start(program)
        if rank_0_hosts_store:
            self.server.host = ranks[0].link
        return ranks

    def run(self, limit=3000):
        """Until every rank has ended or is frozen for good."""
        until, waiting = self.scheduler.now + limit, list(self.processes)

        def done():
            while waiting and (
                not waiting[-1].clock.alive or waiting[-1].clock.frozen_until > until
            ):
                waiting.pop()
            return not waiting

        self.scheduler.run(until, done)

    def finish(self, program, size=2, **placement):
        """Runs a job to its end. An assertion that fails inside a rank fails the test."""
        ranks = self.start(program, size, **placement)
        self.run()
        for rank in ranks:
            if isinstance(rank.error, AssertionError):
                raise rank.error
            assert not rank.clock.alive, f"rank {rank.index} hangs in {rank.clock.running()}"
        return ranks

    def key_names(self):
        return [key.removeprefix("nccl_teardown/") for key in self.server.keys]


def later(rank, seconds, action, *arguments):
    """Does something to a rank from outside."""
    rank.cluster.at(rank.cluster.scheduler.now + seconds, functools.partial(action, *arguments))
