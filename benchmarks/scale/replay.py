"""One thread plays thousands of ranks, by replaying what one real rank sent and read.

That rank is recorded in a small world first. In the large one, the rank that votes last or fails is
real too. Unlike a thread for each rank, this keeps up with the server, as real ranks would.
"""

from __future__ import annotations

import contextlib
import functools
import select
import socket
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from nccl_teardown._base.background_call import BackgroundCall
from nccl_teardown._base.clock import Clock
from nccl_teardown._base.stop import Cause
from nccl_teardown._bench.processes import SETUP_LIMIT
from nccl_teardown._report import Reason
from nccl_teardown._store.membership import EXPECTED
from nccl_teardown._store.messages import Action
from nccl_teardown._torch import store_protocol as protocol
from nccl_teardown._world import survey

from .stand_ins import WAKE, StandIn, Step

# "notice" is a wait, and then a read of one key: the least in which news can reach every rank.
ENDINGS = ("barrier", "notice", "runner", "failure", "missing", "status")
_SURVEY = "status-00000000"


class _Rank:
    def __init__(self, port: int) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port), SETUP_LIMIT)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.settimeout(None)  # It reads only what has come.
        self.steps, self._unread = deque[Step](), b""

    def start(self, steps: list[Step]) -> None:
        self.steps.extend([Step(b"", []), *steps])
        self._go_on()

    def receive(self) -> None:
        if not (data := self.socket.recv(1 << 16)):
            raise RuntimeError("the store closed a connection")
        self._unread += data
        self._go_on()

    def _go_on(self) -> None:
        rest = b""

        def read(length: int) -> bytes:
            nonlocal rest
            if len(rest) < length:
                raise EOFError
            found, rest = rest[:length], rest[length:]
            return found

        with contextlib.suppress(EOFError):
            while self.steps:
                rest = self._unread
                for parse in self.steps[0].answers:
                    parse(read)
                self._unread = rest
                self.steps.popleft()
                if self.steps and self.steps[0].data:
                    self.socket.sendall(self.steps[0].data)


class Crowd:
    """For one thread. Its ranks have connected."""

    def __init__(self, port: int, count: int) -> None:
        self._ranks, self._poll = dict[int, _Rank](), select.epoll()
        for _ in range(count):
            rank = _Rank(port)
            self._ranks[rank.socket.fileno()] = rank
            self._poll.register(rank.socket, select.EPOLLIN)
            rank.start([Step(protocol.HELLO.data, [protocol.HELLO.parse])])
            while rank.steps:
                rank.receive()

    def play(self, steps: list[Step]) -> None:
        busy, deadline = 0, Clock().after(SETUP_LIMIT)
        for rank in self._ranks.values():
            rank.start(steps)
            busy += bool(rank.steps)
        while busy:
            if not (ready := self._poll.poll(deadline.remaining())):
                raise TimeoutError("a replayed rank had no answer")
            for descriptor, _ in ready:
                was_busy = bool((rank := self._ranks[descriptor]).steps)
                rank.receive()
                busy -= was_busy and not rank.steps


def _joined(store: Any, rank: int, size: int) -> StandIn:
    one = StandIn(store, rank, size, [], exits=True)
    _until(one.is_ready)
    return one


def _until(condition: Callable[[], object]) -> None:
    if not Clock().after(SETUP_LIMIT).poll(condition):
        raise RuntimeError("a real rank did not get through")


def _end(one: StandIn, ending: str) -> None:
    if ending == "failure":
        BackgroundCall(Clock(), "rank", lambda: one.process.fail(RuntimeError("bad batch")))
    elif ending == "missing":  # As a monitor does when it finds its neighbour gone.
        cause = Cause(Reason.PEER_MISSING, "a rank's process is gone")
        BackgroundCall(Clock(), "rank", lambda: one.peers.monitor.end_waits(Action.ABORT, cause))
    else:
        BackgroundCall(Clock(), "rank", one.finish)


def _record(store: Any, ending: str) -> tuple[str, Step, list[Step]]:
    """The epoch, a rank's last step before the ending, and its steps from there to the verdict."""
    first, last = (_joined(store, rank, 2) for rank in (0, 1))
    start = len(first.steps)
    if ending == "status":
        survey.ask(last.peers.member, _SURVEY)
        return first.peers.member.epoch or "", first.steps[start - 1], first.steps[start:]
    if ending != "failure":
        _end(first, "runner")
        _until(lambda: "append" in first.calls if ending == "missing" else first.steps[start:])
        time.sleep(0.1)
        start = len(first.steps) if ending == "missing" else start
    _end(last, ending)
    _until(lambda: first.told.at)
    steps = first.steps[start : first.told.steps]
    return first.peers.member.epoch or "", first.steps[start - 1], steps


def _survey(real: StandIn, crowd: Crowd, steps: list[Step]) -> int:
    asking = BackgroundCall(Clock(), "rank", lambda: survey.ask(real.peers.member, _SURVEY))
    crowd.play(steps)
    _until(lambda: asking.ended.is_set)
    if (answers := len(asking.value[0]) if asking.value else 0) != real.world.size:
        raise RuntimeError(f"only {answers} ranks answered in time")
    return sum(bool(step.data) for step in steps)


def prepare(prefixed: Callable[[str], Any], port: int, size: int, ending: str) -> Callable[[], int]:
    """Returns the ending to time, which returns how many times a rank sent something."""
    if ending == "barrier":
        crowd, steps = Crowd(port, size), [Step(protocol.barrier("/all", size), WAKE.answers)]

        def meet() -> int:
            crowd.play(steps)
            return 1

        return meet
    crowd, begin = Crowd(port, size - 1), functools.partial(prefixed("0/").set, "news", "x" * 400)
    if ending == "notice":
        read = protocol.compare_set("/0//news", "none", "none")
        training, steps = Step(protocol.wait("/0//news"), []), [WAKE, Step(read.data, [read.parse])]
    else:
        recorded, training, steps = _record(prefixed("1/"), ending)
        real = _joined(prefixed("0/"), 0, size)
        old, new = (
            f"/{n}//nccl_teardown/{e}".encode()
            for n, e in ((1, recorded), (0, real.peers.member.epoch))
        )
        training, *steps = (s._replace(data=s.data.replace(old, new)) for s in (training, *steps))
        begin = functools.partial(_end, real, ending)
        if ending == "missing":
            real.peers.member.post(Action.WAITING)
        if ending == "status":
            real.peers.member.count(EXPECTED, size - 1)
            crowd.play([training])
            return functools.partial(_survey, real, crowd, steps)
    crowd.play([training])
    woken = [step.answers for step in steps].index(WAKE.answers)

    def play() -> int:
        crowd.play(steps[:woken])
        begin()
        crowd.play(steps[woken:])
        _until(lambda: ending in ("notice", "missing") or real.told.at)
        if ending == "runner" and not (
            real.peers.member.verdict and real.peers.member.verdict.everyone_voted
        ):
            raise RuntimeError(f"the verdict is wrong: {real.peers.member.verdict}")
        return sum(bool(step.data) for step in steps)

    return play
