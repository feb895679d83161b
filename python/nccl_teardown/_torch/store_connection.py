"""A rank's one connection to a TCPStore's server, which all of its threads share.

torch's client cannot serve here. Its timeouts do not hold when the server is frozen, a wait locks
it, and it logs a stack trace for each lost connection.
"""

from __future__ import annotations

import contextlib
import functools
import os
import select
import socket
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._base import timing
from .._base.clock import Clock, Deadline
from . import store_protocol as protocol
from .store_protocol import Request


class Spare(dict[int, tuple[socket.socket, bool]]):
    """Where a closed Connection leaves its socket for the next, by process. The server asks DNS
    about each new one, and serves nobody meanwhile."""

    def __del__(self) -> None:
        for left, _ in self.values():
            left.close()


class BrokenConnectionError(RuntimeError):
    """The connection has been closed, and the next request makes a new one. A server that cannot
    be reached raises OSError."""


@dataclass(eq=False)
class _Wait:
    key: str
    bell: int = field(default_factory=lambda: os.eventfd(0))  # Rung when it leaves the list.
    is_met: bool = False


def _readable(deadline: Deadline, *descriptors: int, slice_: float = timing.HEARTBEAT) -> bool:
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    while not poll.poll(1000 * min(deadline.remaining(), slice_)):
        if deadline.passed():
            return False
    return True


def is_local(own: str, peer: str) -> bool:
    """Whether the two ends of a connection, by their addresses, are on one machine."""
    return own == peer or peer.removeprefix("::ffff:").startswith("127.")


class Connection:
    """Its WorldStore owns it. Any thread but a signal handler's may call. A call takes
    `timing.store_limit` at most for each that is ahead of it, and `close` waits for no other call.

    The server's wake cannot be told from an answer, so a request cancels the waits and renews them.
    """

    def __init__(self, address: tuple[str, int], ranks: int, spare: Spare | None = None) -> None:
        self._spare = spare
        self._address, self._clock, self._lock = address, Clock(), threading.Lock()
        self._patience, self._limit = timing.store_answer(ranks), timing.store_limit(ranks)
        self._least_patience = self._patience
        self._socket: socket.socket | None = None
        self._unanswered: socket.socket | None = None  # The one before, until a new one works.
        self._waits: list[_Wait] = []
        self._armed = 0  # So many of those, from the first on, are known to the server.
        self._fresh = self._clock.after(0)  # Until then, the last answer shows that it works.
        self._is_closed = self.has_worked = False
        self.is_local = True  # Until a connection shows otherwise.

    def open(self) -> None:
        with self._turn():
            pass

    def fileno(self) -> int:
        """-1 unless the server knows of a wait. It is readable once that has been met."""
        return used.fileno() if (used := self._socket) is not None and self._armed else -1

    def close(self) -> None:
        self._is_closed = True
        if self._lock.acquire(blocking=False):  # Otherwise the holder does it.
            try:
                with contextlib.suppress(BrokenConnectionError):
                    if self._armed:  # The server logs a warning if it wakes a closed connection.
                        self._exchange([], renew=False)
                if self._socket is not None and self._spare is not None and not self._spare:
                    self._spare[os.getpid()], self._socket = (self._socket, self.is_local), None
                self._drop()
                self._close_unanswered()
            finally:
                self._lock.release()

    def request(self, request: Request) -> Any:
        with self._turn():
            if not request.is_repeatable and self._fresh.passed():
                self._prove()
            return self._exchange([request])[0]

    def wait(self, key: str, seconds: float) -> bool:
        """Whether `key` came to exist in time."""
        wait, deadline = _Wait(key), self._clock.after(seconds)
        try:
            with self._turn() as used:
                descriptor = used.fileno()
                self._waits.append(wait)
                self._exchange([], cancel=False)
            while True:
                is_woken = _readable(deadline, descriptor, wait.bell, slice_=seconds)
                with self._turn(connect=False):
                    if wait not in self._waits:
                        break
                    if not is_woken:
                        self._waits.remove(wait)
                        self._exchange([])
                        return False
                    if _readable(self._clock.after(0), descriptor):  # Or it was another's answer.
                        self._take_wake()
        finally:
            os.close(wait.bell)
        if not wait.is_met:
            raise BrokenConnectionError("the connection to the store was lost")
        return True

    # These are for the holder of the lock.

    @contextlib.contextmanager
    def _turn(self, *, connect: bool = True) -> Iterator[Any]:
        try:
            with self._lock:
                if connect and self._socket is None:
                    self._connect()
                yield self._socket
        finally:
            if self._is_closed:
                self.close()

    def _connect(self) -> None:
        if self._is_closed:
            raise ConnectionError("the store client is closed")
        with contextlib.suppress(KeyError, BrokenConnectionError):
            self._socket, self.is_local = (self._spare or Spare()).pop(os.getpid())
            self._exchange([protocol.PING])
            self.has_worked = True
            return
        try:
            self._socket = made = socket.create_connection(self._address, self._limit)
            made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.is_local = is_local(made.getsockname()[0], made.getpeername()[0])
            self._send([protocol.HELLO], b"", self._limit)
        except OSError:
            self._drop()
            raise
        finally:
            self._close_unanswered()
        self.has_worked = True

    def _close_unanswered(self) -> None:
        if self._unanswered is not None:
            self._unanswered.close()
        self._unanswered = None

    def _drop(self) -> None:
        dropped, self._socket, self._armed = self._socket, None, 0
        self._end(self._waits)
        if dropped is not None:
            with contextlib.suppress(OSError), dropped:
                dropped.shutdown(socket.SHUT_RDWR)  # A forked child may hold a copy.

    def _end(self, waits: Sequence[_Wait], *, are_met: bool = False) -> None:
        self._waits = [wait for wait in self._waits if wait not in waits]
        for wait in waits:
            wait.is_met = are_met
            os.eventfd_write(wait.bell, 1)

    def _prove(self) -> None:
        """A connection that was dropped in silence must show that before a request is in doubt."""
        try:
            self._exchange([] if self._armed else [protocol.PING], renew=False)
        except BrokenConnectionError:
            self._connect()

    def _take_wake(self) -> None:
        with self._breaking():
            if self._read(self._clock.after(0), 1) != protocol.WOKEN:
                raise ConnectionError("the answer is not a TCPStore's")
        if self._armed == 1:
            self._armed = 0
            self._end(self._waits, are_met=True)
            return
        found = self._exchange([protocol.check([wait.key]) for wait in self._waits], renew=False)
        met = [wait for wait, exists in zip(self._waits, found, strict=True) if exists]
        self._end(met, are_met=True)
        self._exchange([])

    def _exchange(
        self, requests: list[Request], *, cancel: bool = True, renew: bool = True
    ) -> list[Any]:
        """After a pause, what may be repeated gets little time: a NAT may have forgotten us."""
        first = [protocol.CANCEL_WAITS] if cancel and self._armed else []
        kept = 0 if first else self._armed
        waits = self._waits[kept:] if renew else []
        self._armed = kept + len(waits)
        is_hasty = self._fresh.passed() and all(request.is_repeatable for request in requests)
        limit = self._patience if is_hasty else self._limit
        with self._breaking():
            after = b"".join(protocol.wait(wait.key) for wait in waits)
            return self._send(first + requests, after, limit)[len(first) :]

    @contextlib.contextmanager
    def _breaking(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if isinstance(error, TimeoutError):
                # The server may only be slow. It warns if its answer finds the connection closed.
                self._patience = min(2 * self._patience, self._limit)
                self._close_unanswered()
                self._unanswered, self._socket = self._socket, None
            self._drop()
            raise BrokenConnectionError(str(error)) from error

    def _send(self, requests: list[Request], after: bytes, limit: float) -> list[Any]:
        assert self._socket is not None
        if data := b"".join(request.data for request in requests) + after:
            self._socket.sendall(data, socket.MSG_NOSIGNAL)
        read = functools.partial(self._read, self._clock.after(limit))
        promptly = self._clock.after(self._least_patience)
        answers = [request.parse(read) for request in requests]
        if answers:
            self._fresh = self._clock.after(timing.store_answer(0))
            self._patience = self._patience if promptly.passed() else self._least_patience
        return answers

    def _read(self, deadline: Deadline, length: int) -> bytes:
        assert self._socket is not None
        data = bytearray()
        while len(data) < length:
            # A long answer that keeps coming gets the time that it needs.
            deadline = self._clock.after(self._limit) if data else deadline
            if not _readable(deadline, self._socket.fileno()):
                raise TimeoutError("the store does not answer")
            if not (more := self._socket.recv(min(length - len(data), 1 << 20))):
                raise ConnectionResetError("the store has closed the connection")
            data += more
        return bytes(data)


class Keys:
    """The calls of a c10d store that we use, on a Connection, under a prefix."""

    def __init__(self, connection: Connection, prefix: str) -> None:
        self._connection, self._prefix = connection, prefix

    def add(self, key: str, amount: int) -> Any:
        return self._connection.request(protocol.add(self._prefix + key, amount))

    def append(self, key: str, text: str) -> None:
        self._connection.request(protocol.append(self._prefix + key, text))

    def set(self, key: str, value: str) -> None:
        self._connection.request(protocol.put(self._prefix + key, value))

    def compare_set(self, key: str, expected: str, value: str) -> Any:
        return self._connection.request(protocol.compare_set(self._prefix + key, expected, value))

    def check(self, keys: Sequence[str]) -> Any:
        return self._connection.request(protocol.check([self._prefix + key for key in keys]))

    def delete_key(self, key: str) -> None:
        self._connection.request(protocol.delete(self._prefix + key))

    def wait_for(self, key: str, seconds: float) -> bool:
        return self._connection.wait(self._prefix + key, seconds)
