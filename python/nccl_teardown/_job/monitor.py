"""Carries a job failure between ranks, and tells a dead peer from a late one."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable

from .._calls import Call, poll
from .._errors import PeerFailedError, describe
from .._groups import identity
from .._groups.ballot import Ballot
from .._groups.messages import Action, Message
from .._groups.session import WORLD, WORLD_ARRIVALS, WORLD_VERDICT, Session
from .._policy import Deadline
from .._report import Reason, log

_FAILURE = "failure"
_POST_LIMIT = 1.0


class Monitor:
    """Enrols this rank and polls the store from a thread. No method blocks for more than seconds.

    Each rank watches the next one, so its traffic does not depend on the size of the world. That
    rank is dead if its process is gone or, where that cannot be seen, if it has been silent for
    `silence`. This is looked at only while some rank is waiting for its peers.
    """

    def __init__(
        self, session: Session, silence: float, on_failure: Callable[[PeerFailedError], None]
    ) -> None:
        self.session = session
        session.enrols = True
        # Up to 8,000 ranks, keeps the load from all monitors near 4,000 requests a second.
        self._interval = min(max(session.size / 1000, 0.2), 8.0)
        self._silence = max(silence, 5 * max(self._interval, 1.0))
        self._on_failure = on_failure
        self._heard: tuple[int, float] | None = None
        self._farewell: Call[None] | None = None
        self._announced = self._world_is_ending = False
        self._lock = threading.RLock()
        self._stop = threading.Event()
        self._call = Call(self._watch)

    def _watch(self) -> None:
        try:
            self._poll()
        except Exception as error:
            if not self._stop.is_set() and self.session.verdict is None:
                text = f"peers' failures will go unnoticed, as the store is gone: {describe(error)}"
                log(logging.WARNING, self.session.rank, text)

    def _poll(self) -> None:
        session = self.session
        next_beat = 0.0
        while session.verdict is None:
            if time.monotonic() >= next_beat:
                next_beat = time.monotonic() + 1.0
                session.join()
                session.count(f"beat/{session.rank}", 1)
                self._world_is_ending = session.count(WORLD_ARRIVALS) > 0
            failure = session.read(_FAILURE) or self._look_for_death()
            if failure is not None:
                if peer := self._learn(failure):
                    self._on_failure(peer)
                self.linger()
                return
            if self._stop.wait(self._interval):
                break
        if session.verdict is None and session.failure is None:  # It will never vote.
            session.count(f"left/{session.rank}", 1)
            session.count("joined", -1)

    def _look_for_death(self) -> Message | None:
        session = self.session
        if not (session.waiting or self._world_is_ending):
            self._heard = None
            return None
        peer = (session.rank + 1) % session.size
        process = session.client.peek(session.key(f"rank/{peer}"))
        running = True if process is None else identity.is_running(process)
        if running is None:
            beats = session.count(f"beat/{peer}")
            if self._heard is None or self._heard[0] != beats:
                self._heard = (beats, time.monotonic())
            if time.monotonic() < self._heard[1] + self._silence:
                return None
        if running or session.count(f"left/{peer}") or session.read(WORLD_VERDICT):
            return None
        text = "its process is gone" if running is False else f"silent for {self._silence:g} s"
        return self._post(Message(Action.ABORT, peer, Reason.ERROR, text))

    def _post(self, failure: Message) -> Message:
        # A peer that aborted over an exception is the likely cause of this rank's own.
        vote = self.session.read(WORLD_VERDICT)
        first = self.session.write_once(
            _FAILURE, vote if vote and vote.is_failure and vote.rank != failure.rank else failure
        )
        Ballot(self.session, WORLD, self.session.size).decide(first)
        return first

    def _learn(self, failure: Message) -> PeerFailedError | None:
        """Records the failure, and names it once if it is another rank's."""
        self.session.failure = failure
        if not failure.is_failure or failure.rank == self.session.rank:
            return None
        error = PeerFailedError(failure.rank, failure.text)
        with self._lock:
            if not self._announced:
                self._announced = True
                log(logging.ERROR, self.session.rank, str(error))
        return error

    def tell_peers(self, text: str) -> None:
        """Posts this rank's failure. If another came first, that is the one that gets named."""
        failure = Message(Action.ABORT, self.session.rank, Reason.ERROR, text)
        Call(lambda: self._learn(self._post(failure))).wait(Deadline.after(_POST_LIMIT))

    def peer_failure(self) -> PeerFailedError | None:
        """A peer that voted to abort over an exception gets a moment to say that it was fatal."""
        session = self.session
        verdict = session.verdict
        if session.failure is None and verdict and verdict.is_failure:
            deadline = Deadline.after(2.0 if verdict.rank != session.rank else 0)

            def read() -> bool:
                session.failure = session.read(_FAILURE)
                return session.failure is not None

            Call(lambda: poll(read, deadline)).wait(deadline)
        return self._learn(session.failure) if session.failure else None

    def linger(self) -> None:
        """After a failure, keeps the store's host until its peers have had time to read of it."""
        if self.session.failure is None:
            return
        deadline = Deadline.after(self._interval + 1.5)
        with self._lock:
            if self._farewell is None:
                self._farewell = Call(lambda: self.session.sign_off(_FAILURE, "joined", deadline))
        hosting = self.session.client.is_hosted_here()
        self._farewell.wait(deadline if hosting else deadline.within(0.5))

    def stop(self) -> None:
        self._stop.set()

    def close(self) -> None:
        self.stop()
        self._call.wait(Deadline.after(0.25))
        self.session.client.close()
