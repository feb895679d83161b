"""Carries a job's failure between ranks."""

from __future__ import annotations

import contextlib
import dataclasses
import logging

from .._base import timing
from .._base.background_call import BackgroundCall
from .._base.clock import Deadline, Latch
from .._base.stop import Cause, StopSignal
from .._context import Context
from .._errors import PeerFailedError, TeardownError, describe
from .._report import log
from .ballot import Ballot
from .counts import Counts
from .handover import Handover
from .liveness import Liveness
from .membership import WORLD, WORLD_VERDICT, Membership
from .messages import Action


def as_error(failure: Cause, own_rank: int | None = None) -> PeerFailedError | TeardownError:
    """For a failure that no exception of this rank's stands for."""
    if failure.rank is None or failure.rank == own_rank:
        return TeardownError(failure.detail)
    return PeerFailedError(failure.rank, failure.detail)


class Monitor:
    """Its World owns it. Any thread may call, and no method blocks past a duration in `timing`.

    Its thread takes this rank's seat and then blocks on the news, so a healthy job that is
    training only renews that wait. All that it does about a failure is to name it and set the stop
    signal. Once it is stopped, the thread ends at the next news, which the last monitor to stop
    posts, or when the client is closed.
    """

    def __init__(
        self,
        context: Context,
        member: Membership,
        handover: Handover,
        stop: StopSignal,
        usable: StopSignal,
    ) -> None:
        self._context, self._handover = context, handover
        self._is_seated = self.store_is_gone = False
        self.questions: list[str] = []  # The inquiries that peers have begun, for the taking.
        self.is_finishing = False  # Set by the world's teardown, which then looks after itself.
        # A rank that will start no more collectives: it is gone, or has finished too early.
        self.departure = Latch[Cause]()
        self._silent: tuple[Cause, Deadline] | None = None
        self._member, self._clock, self._stop, self._usable = member, member.clock, stop, usable
        # Whether it was started by a guard or install(), as every rank's then is.
        self.since_init = False
        self._silence = timing.SHORTEST_SILENCE
        self._stopped = Latch[None]()
        self._stopped.set(None)
        self._named, self._warned = Latch[None](), Latch[None]()
        self._lease = self._clock.after(0)
        self._liveness: Liveness | None = None
        self._listener: BackgroundCall[None] | None = None
        self._watcher: BackgroundCall[None] | None = None

    @property
    def is_on(self) -> bool:
        return not self._stopped.is_set

    @property
    def can_hear_verdict(self) -> bool:
        """Whether it is blocked on the news of the right epoch, as far as is known."""
        is_listening = self._listener is not None and not self._listener.ended.is_set
        return self._is_seated and is_listening and not self._member.news.has_told_verdict

    def silent_peer(self) -> Cause | None:
        """A rank that has recently been called silent."""
        silent = self._silent
        return None if silent is None or silent[1].passed() else silent[0]

    def someone_is_waiting(self) -> bool:
        return not self._lease.shifted(
            timing.WATCH_RENEWAL + timing.LATE - timing.WATCH_LEASE
        ).passed()

    def start_late(self) -> None:
        """For a world that nothing guards, once its hooks need to hear of a peer's failure."""
        if not self.is_on:
            self.start(2 * timing.TEARDOWN_TIMEOUT, since_init=False)
            look = BackgroundCall(self._clock, "read-verdict", self._look_at_verdict)
            self._clock.after(timing.STORE_PATIENCE).wait(look.ended)

    def _look_at_verdict(self) -> None:
        verdict = self._member.read(WORLD_VERDICT)
        if verdict is not None and verdict.is_failure:
            self._usable.fail(verdict.cause)

    def start(self, silence: float, *, since_init: bool = True) -> None:
        """Also after `stop`. For one thread at a time."""
        self.since_init = since_init
        self._silence = max(silence, timing.SHORTEST_SILENCE)
        if self.is_on:
            return
        self._stopped = stopped = Latch[None]()
        self._member.attend(True)
        previous = self._listener
        self._listener = BackgroundCall(
            self._clock, "monitor", lambda: self._listen(stopped, previous)
        )

    def stop(self) -> None:
        """Never blocks."""
        self.since_init = self._is_seated = False
        self._stopped.set(None)

    def wait_for_end(self, deadline: Deadline) -> bool:
        """Whether its threads have ended, so that none has a request under way."""
        # In this order, since the listener starts the watcher.
        listener_ended = self._listener is None or deadline.wait(self._listener.ended)
        return listener_ended and (self._watcher is None or deadline.wait(self._watcher.ended))

    def log_lost_store(self, why: str) -> None:
        """Once for the world."""
        if self._warned.set(None):
            text = "while the store is gone, peers' failures go unnoticed and a teardown aborts"
            log(logging.WARNING, self._member.rank, f"{text}: {why}")

    def delete_keys(self) -> None:
        """**This can block for ever.**"""
        if self._liveness is not None:
            self._liveness.delete()

    # These run in background calls.

    def _listen(self, stopped: Latch[None], previous: BackgroundCall[None] | None) -> None:
        member, pause, joined = self._member, timing.FIRST_RECONNECT, False
        if self.since_init and previous is None:
            with contextlib.suppress(Exception):  # The loop tells of a store that is lost.
                member.client.written.update(member.client.store.let_torch_connect_first(stopped))
        while not member.client.is_closed:
            try:
                if not joined and member.verdict is None:
                    member.join()
                    joined = True
                    self._prepare()
                    self._is_seated = not stopped.is_set
                    self._context.changed.ring()  # A deputy needs to know the seat.
                if previous is not None:  # It passes on whatever it hears last.
                    self._clock.never().wait(previous.ended, stopped)
                    previous = None
                news = None if stopped.is_set else member.news.next(stopped)
                pause, self.store_is_gone = timing.FIRST_RECONNECT, False
                if news is None or news.action in (Action.CLOSED, Action.DESTROY):
                    return
                if news.is_failure:
                    # A rank whose world has ended with no failure keeps its exit code.
                    if member.verdict is None or member.verdict.is_failure:
                        self.learn(news.cause)
                    return
                if news.action is Action.ABORTED:
                    self._usable.fail(news.cause)
                elif news.action is Action.GONE:
                    self.departure.set(news.cause)
                elif news.action is Action.SILENT:
                    self._silent = (news.cause, self._clock.after(timing.WATCH_LEASE))
                elif news.action is Action.WAITING:
                    self._renew_lease()
                elif news.action is Action.EXPLAIN and self.is_on:
                    self.questions.append(news.text)
                elif news.action is Action.RECHECK and self.is_on:
                    joined = self._is_seated = False
                self._context.changed.ring()
            except Exception as error:
                self._is_seated = False
                # The first failure may be one connection's. The second is the store's.
                lost = pause > timing.FIRST_RECONNECT and member.verdict is None
                self.store_is_gone = lost
                if lost:
                    self.log_lost_store(describe(error))
                if self._clock.after(pause).wait(stopped):
                    return
                pause = min(2 * pause, timing.LONGEST_RECONNECT)

    def _prepare(self) -> None:
        """Makes the requests that the teardown would otherwise have to."""
        if self._member.client.store.is_remote:
            self._handover.label(self._member)

    def _renew_lease(self) -> None:
        self._lease = self._clock.after(timing.WATCH_LEASE)
        if self.is_on and (self._watcher is None or self._watcher.ended.is_set):
            self._watcher = BackgroundCall(self._clock, "liveness", self._watch_peer)

    def _watch_peer(self) -> None:
        member = self._member
        self._liveness = liveness = Liveness(member, self._silence)
        counts = Counts(self._context, member)
        while self.is_on and not self._lease.passed() and member.verdict is None:
            try:
                liveness.beat()
                self._look_for_trouble(liveness, counts)
            except Exception:  # Without the store, nobody's silence means anything.
                liveness = Liveness(member, self._silence)
            pause = timing.heartbeat(member.size)
            if self._clock.after(pause).wait(self._stopped, self._stop.failure):
                return

    def _look_for_trouble(self, liveness: Liveness, counts: Counts) -> None:
        member = self._member
        if self.departure.is_set:
            return
        if suspicion := liveness.suspect_peer():
            action, cause = suspicion
            # A rank that ended with the world is no news.
            if action is Action.GONE and member.read(WORLD_VERDICT) is None:
                self.departure.set(cause)
                self.end_waits(Action.ABORT, cause)
                member.post(action, cause)
            elif action is Action.SILENT and self.silent_peer() is None:
                member.post(action, cause)
        torch, blocks = self._context.torch, self._context.blocks
        groups = [] if self.is_finishing else [g for g in torch.groups() if not blocks.cover(g)]
        if finished := counts.find_finished_peer([torch.target_of(g, "auto") for g in groups]):
            self.departure.set(finished)
            self.end_waits(Action.ABORT, dataclasses.replace(finished, rank=None))

    def end_waits(self, action: Action, cause: Cause | None = None) -> None:
        """Forces the world's verdict. **This can block for ever.**"""
        Ballot(self._member, WORLD, self._member.size).decide(self._member.message(action, cause))

    def _post(self, failure: Cause) -> None:
        member = self._member
        verdict = member.read(WORLD_VERDICT)
        if verdict is not None and verdict.everyone_voted:
            return  # The peers have left the store, so nobody would read this.
        # A peer that aborted over an exception is the likely cause of this rank's own. If that peer
        # may have caught it, only a symptom is put down to it.
        by_peer = verdict is not None and verdict.is_failure and verdict.rank != failure.rank
        if verdict and by_peer and not (verdict.is_provisional and failure.origin):
            failure = dataclasses.replace(verdict.cause, is_provisional=False)
        first = member.post(Action.ABORT, failure)
        if first.is_failure:
            failure = first.cause
        self.learn(failure)
        self.end_waits(Action.ABORT, failure)

    def learn(self, failure: Cause) -> None:
        """Sets the stop signal, and names a peer's failure once. Never blocks."""
        if failure.rank != self._member.rank and self._named.set(None):
            log(logging.ERROR, self._member.rank, str(as_error(failure)))
        self._stop.fail(dataclasses.replace(failure, is_provisional=False))
        self._context.changed.ring()

    # These are for the end of a job.

    def tell_peers(self, failure: Cause) -> None:
        """Posts this rank's failure. If another came first, that is the one that gets named."""
        call = BackgroundCall(self._clock, "post-failure", lambda: self._post(failure))
        self._stop.hurry.wait(self._clock.after(timing.POST_LIMIT), call.ended)
