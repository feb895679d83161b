"""After a failure, keeps every rank until all have heard of it and none is saving.

The first exit makes a launcher signal its other ranks, and may take the store along. The ranks of
one machine also tell each other without the store.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Callable

from .._base import timing
from .._base.background_call import BackgroundCall
from .._base.clock import Deadline, Latch
from .._base.stop import Hurry
from .._context import Context
from .._store.membership import EXPECTED, Membership

# One counter holds three numbers: the ranks that have heard, those that are saving, and the
# heartbeats of the latter.
_COUNTER = "failure/heard"
_HEARD, _SAVING, _BEAT = 1, 1 << 20, 1 << 40
_LEFT = "failure/left"
_READY = "failure/ready"  # How many of torchrun's nodes have a rank that is about to exit.
_HOSTS = "failure/hosts"  # How many of those ranks are on the node that hosts the rendezvous.
_GONE = "failure/gone"


class SaveBarrier:
    """The Exit owns it. Any thread may call, and only `wait` blocks.

    It lasts only while the counter keeps changing, so a dead or frozen rank or store holds nobody
    for long, and the ranks that are saving stop at their own timeouts.
    """

    def __init__(self, member: Membership) -> None:
        self._member, self._clock = member, member.clock
        self._saving = False
        self._begun, self._over = Latch[None](), Latch[None]()
        self._lease = self._clock.after(0)
        self._pause = timing.crowd(member.size)

    def tell(self, *, saving: bool) -> None:
        """Call as soon as this rank knows of the failure, and again whenever `saving` changes."""
        self._saving = saving
        if not self._begun.is_set:
            self._lease = self._clock.after(timing.HOST_LINGER + 2 * self._pause)
        if self._begun.set(None):
            BackgroundCall(self._clock, "save-barrier", self._run)

    def wait(self, hurry: Hurry) -> None:
        """For a rank whose own saves have ended."""
        self.tell(saving=False)
        while not (hurry.wait(self._lease, self._over) or hurry.is_out_of_time()):
            if self._lease.passed():
                return
        node, nodes = os.environ.get("GROUP_RANK", ""), os.environ.get("GROUP_WORLD_SIZE", "")
        if self._member.client.is_launchers and nodes.isdecimal() and int(nodes) > 1:
            deadline = self._clock.after(timing.HOOKS_START + timing.NODE_LEAD)
            order = functools.partial(self._let_host_go_last, node, int(nodes))
            hurry.wait(deadline, BackgroundCall(self._clock, "save-barrier", order).ended)

    def _let_host_go_last(self, node: str, nodes: int) -> None:
        """With the c10d rendezvous, an agent that loses its store before any of its own ranks has
        exited crashes, and prints no summary. The first node is the host unless another says so."""
        member = self._member
        if is_host := member.system.agent_hosts_rendezvous():
            member.count(_HOSTS, 1)
        if member.count(f"{_READY}/{node}", 1) == 1:
            member.count(_READY, 1)
        if not is_host and node != "0":
            return
        deadline = self._clock.after(timing.HOOKS_START)
        are_ready = deadline.poll(lambda: member.count(_READY) >= nodes, timing.LATE)
        if are_ready and (is_host or not member.count(_HOSTS)):
            self._clock.after(timing.NODE_LEAD).wait()

    def _run(self) -> None:
        member = self._member
        self._clock.after(self._pause).wait()  # The other ranks are still reading the news.
        with contextlib.suppress(Exception):  # The store may have gone with the rank that failed.
            gone = self._count_dead_neighbours()
            self._await_everyone(_HEARD * (1 + gone))
            member.count(_LEFT, 1 + gone)
            if member.client.is_hosted_here():
                self._lease = self._clock.after(timing.HOST_LINGER)
                self._lease.poll(lambda: member.count(_LEFT) >= member.count(_COUNTER) % _SAVING)
        self._over.set(None)

    def _count_dead_neighbours(self) -> int:
        """Those that no other rank has counted. Each rank looks both ways, to the first live
        one."""
        member, found = self._member, 0
        for step in (1, -1):
            for distance in range(1, member.size):
                peer = (member.rank + step * distance) % member.size
                seat = member.client.glance(member.key(f"seat/{peer}"))
                if seat is None or member.system.is_running(seat) is not False:
                    break
                if not member.client.has(member.key(f"left/{peer}")):
                    found += member.count(f"{_GONE}/{peer}", 1) == 1
        return found

    def _await_everyone(self, heard: int) -> None:
        member, counted, last = self._member, False, None
        expected, next_beat = member.count(EXPECTED), self._clock.after(0)

        def all_are_done() -> bool:
            nonlocal heard, counted, last, next_beat
            saving, beats = self._saving, self._saving and next_beat.passed()
            total = member.count(_COUNTER, heard + (saving - counted) * _SAVING + beats * _BEAT)
            heard, counted, savers = 0, saving, total % _BEAT // _SAVING
            if beats:
                next_beat = self._clock.after(timing.HEARTBEAT)
            if total != last:
                patience = timing.SAVER_SILENCE if savers else timing.HOST_LINGER
                last, self._lease = total, self._clock.after(patience + 2 * self._pause)
            return (total % _SAVING >= expected and not savers) or self._lease.passed()

        self._clock.never().poll(all_are_done, timing.LATE, self._pause)


class Sign:
    """One thing that this rank can show its neighbours, with the seconds that it asks them to wait.

    Any thread or signal handler may call, and only `wait_for_others` blocks.
    """

    def __init__(self, context: Context, kind: str) -> None:
        self._context, self._system, self._kind = context, context.system, kind
        self._job: str | None = None
        self._wanted: str | None = None
        self._marks: dict[str, int | None] = {}

    def join(self, job: str) -> None:
        self._job = job

    def show(self, seconds: float) -> None:
        if self._job is not None:
            self._want(f"{self._job}/{self._kind}/{self._system.pid()}/{math.ceil(seconds)}")

    def hide(self) -> None:
        self._want(None)

    def _want(self, name: str | None) -> None:
        """It takes no lock, so it repeats until no other caller has come in between."""
        self._wanted = name
        while True:
            wanted = self._wanted
            is_missing = wanted is not None and wanted not in self._marks
            if wanted and is_missing and (new := self._system.show_mark(wanted)) is not None:
                self._marks[wanted] = new
            for other in [other for other in tuple(self._marks) if other != wanted]:
                if (mark := self._marks.pop(other, None)) is not None:
                    self._system.hide_mark(mark)
            if self._wanted == wanted:
                return

    def wait_for_others(self, meanwhile: Callable[[], None]) -> None:
        """Until no neighbour shows it, or each one's time is up, or SIGTERM's is."""
        clock, hurry, system = self._context.clock, self._context.hurry, self._system
        limits: dict[str, Deadline] = {}

        def is_awaited(name: str) -> bool:
            pid, _, seconds = name.partition("/")
            if not (pid.isdecimal() and seconds.isdecimal()):
                return False
            limit = limits.setdefault(name, clock.after(min(int(seconds), timing.FOREVER)))
            # A rank that started this one may be waiting for it to exit.
            is_other = int(pid) not in (system.pid(), system.parent_pid())
            return is_other and not (limit.passed() or system.is_stopped(int(pid)))

        def is_over() -> bool:
            names = system.marks_shown(f"{self._job}/{self._kind}/")
            if hurry.is_out_of_time() or not [name for name in names if is_awaited(name)]:
                return True
            meanwhile()
            return False

        if self._job is not None:
            clock.never().poll(is_over, timing.LONGEST_POLL)
