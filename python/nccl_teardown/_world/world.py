"""The owner of everything that lasts as long as one default process group."""

from __future__ import annotations

import re
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from .._base import interpreter, timing
from .._base.background_call import BackgroundCall
from .._base.clock import Latch
from .._base.stop import Cause, StopSignal
from .._diagnosis.evidence import ENDING, FINISHED, SAVING, TRAINING
from .._errors import PeerFailedError, TeardownError, underlying
from .._report import DiagnosisKind, Reason
from .._torch.registries import Group
from .._torch.target import Target
from .context import Context
from .farewell import Farewell
from .handover import Handover
from .inquiries import Inquiries
from .inquiry import Inquiry
from .messages import Action
from .monitor import as_error
from .peers import Peers
from .request import Request
from .teardowns import Ending, Teardowns
from .witness import View, Witness

_POINT_TO_POINT = re.compile("send|recv|coalesced")


class Owner(Protocol):
    """What a world tells and asks the job layer. None of it blocks."""

    def world_failed(self, world: World) -> None: ...
    def world_explained(self, world: World) -> None: ...
    def is_saving(self) -> bool: ...
    def known_trouble(self) -> dict[str, Any]: ...


class World:
    """The Process owns it. Any thread may call, and so may a signal handler.

    It does not keep torch's group alive, and making one starts nothing.
    """

    def __init__(self, context: Context, handover: Handover, group: Group, owner: Owner) -> None:
        self._owner = owner
        self.discarded = ""  # As in Ending, if that leaves the job without a result.
        self._context, self.clock, self._torch = context, context.clock, context.torch
        self.rank: int = group.rank()
        self.size: int = group.size()
        self.stop = StopSignal(context.hurry)  # Fails when the job has.
        # Also fails when a peer aborts the world over an exception, although the job may try again.
        self.usable = self.stop.child()
        self.closed, self.watched_for_stalls = Latch[None](), Latch[None]()
        store = self._torch.store_of(group) if self.size > 1 else None
        self.peers: Peers | None = None
        if store is not None:
            self.peers = Peers(
                context,
                handover,
                store,
                self.stop,
                self.usable,
                self.rank,
                self.size,
                self._place_if_training,
                self.device,
                self._failed,
            )
        self.departure = self.peers.monitor.departure if self.peers else Latch[Cause]()
        self._group = weakref.ref(group, self._group_died)
        self._guarded = False
        # The thread that trains, and its device, which no other thread can ask CUDA for.
        self._trainer: tuple[threading.Thread, int | None] | None = None
        self._device_at_end: int | None = None
        view = View(
            self.training_thread,
            self._trainers_device,
            self.targets,
            self._phase,
            lambda: self.teardowns.keys_being_freed(),
            owner.known_trouble,
        )
        witness = Witness(context, view, self.rank, self.size)
        self.inquiries = Inquiries(context, witness, self.peers, self.rank, self._explained)
        self.teardowns: Teardowns = Teardowns(
            context, self.rank, self.peers, self.usable, self.inquiries, self._groups
        )
        if self.peers is not None:
            self.peers.monitor.asked = self.inquiries.asked

    def is_of(self, group: Group | None) -> bool:
        return group is not None and self._group() is group

    # Threads and devices.

    def note_training_thread(self) -> None:
        self._trainer = (threading.current_thread(), self._torch.current_device())

    def is_training_thread(self) -> bool:
        return self._trainer is not None and self._trainer[0] is threading.current_thread()

    def training_thread(self) -> threading.Thread:
        return threading.main_thread() if self._trainer is None else self._trainer[0]

    def uses_nccl(self) -> bool:
        return any(target.uses_nccl for target in self.targets())

    def _place_if_training(self) -> interpreter.Place | None:
        thread = self.training_thread()
        if self.teardowns.are_running() or self._context.blocks.hold(thread):
            return None
        return self._context.system.place_of(thread)

    def _groups(self) -> list[Group]:
        return self._torch.groups() if self.is_of(self._torch.world()) else []

    def targets(self) -> list[Target]:
        try:
            targets = [self._torch.target_of(group, "auto") for group in self._groups()]
        except KeyError:  # Another thread is destroying them.
            return []
        return [target for target in targets if target.is_registered]

    def trains_on_another_thread(self) -> bool:
        """One that Python will wait for."""
        thread = None if self._trainer is None or self.is_training_thread() else self._trainer[0]
        return thread is not None and thread.is_alive() and not thread.daemon

    def device(self) -> int | None:
        """The device for work that is done on the calling thread's behalf."""
        if self._trainer is None or self.is_training_thread():
            return self._torch.current_device()
        return self._torch.current_device(self._trainer[1])

    def _trainers_device(self) -> int | None:
        return self.device() if self._device_at_end is None else self._device_at_end

    def _phase(self) -> str:
        if self.teardowns.have_finished_job():
            return FINISHED
        if self.teardowns.are_running():
            return ENDING
        return SAVING if self._owner.is_saving() else TRAINING

    def tear_down(self, request: Request, running_hooks: Callable[[], list[str]] = list) -> Ending:
        """Returns within `timing.worst_destroy`, and DEVICE_LOOK more if the driver is stuck."""
        self._device_at_end = device = self.device()
        if request.whole_world and request.error is not None:
            self.note_error(request.error)
        ending = self.teardowns.run(request, device, running_hooks)
        self.discarded = self.discarded or ending.discarded
        return ending

    # Failures.

    def start_monitor(self, silence: float) -> None:
        self._guarded = True
        if self.peers and not self.teardowns.have_ended_world:
            self.peers.monitor.start(silence)

    def listen_for_failures(self) -> None:
        if self.peers and not (self.teardowns.have_ended_world or self._guarded):
            self.peers.monitor.start_late()

    def withdraw(self) -> None:
        """Stops the monitor, and tells the peers that this rank is not guarded any more."""
        self._guarded = False
        if self.peers and self.peers.monitor.is_on:
            self.clock.after(timing.MONITOR_END).wait(self.peers.withdraw())

    def fail_if_waiting_for_departed(self) -> bool:
        """For a rank that is blocked. **This can block for ever,** since it asks the device."""
        if (departed := self.departure.value) is None:
            return False
        if departed.group is None:
            self._torch.try_to_bind(self.device())
            pending = self._torch.pending_work()
            # A send or a receive may be between two ranks that are both still there.
            if not any(
                departed.rank in target.ranks
                and target.name in pending
                and not self._context.blocks.cover(target.group)
                and (target.size == 2 or not _POINT_TO_POINT.search(pending[target.name]))
                for target in self.targets()
            ):
                return False
        self.fail(departed.detail, departed.rank)
        return True

    def note_error(self, error: BaseException) -> None:
        notice = self.stop.hurry.notice.value
        by_signal = notice.number.name if notice and isinstance(error, SystemExit) else ""
        self.inquiries.witness.note_error(underlying(error), by_signal)

    def _failed(self) -> None:
        if (cause := self.stop.failure.value) is not None:
            alone = self.peers is None or not self.peers.failure_may_follow()
            self.inquiries.about_failure(cause, alone=alone)
        self._owner.world_failed(self)

    def _explained(self, inquiry: Inquiry | None) -> None:
        answer = None if inquiry is None else inquiry.answer.value
        if answer is not None and self.rank in answer.finding.stuck:
            found = answer.finding.diagnosis
            if found.kind is DiagnosisKind.UNEVEN:  # The rank that this one needs has finished.
                self.departure.set(Cause(Reason.PEER_ABORTED, found.summary, found.culprits[0], ""))
        self._owner.world_explained(self)

    def fail(self, text: str, rank: int | None = None, traceback: str = "") -> None:
        """Says that the job has failed, on this rank by default, unless that is known already."""
        cause = self.inquiries.witness.cause(text, traceback)
        if rank is not None:
            cause = Cause(Reason.ERROR, text, rank)
        if not self.stop.failure.is_set and self.peers and self.peers.failure_may_follow():
            self.peers.monitor.tell_peers(cause)
        if self.peers and not self.stop.failure.is_set:  # The store has not answered.
            self.peers.monitor.learn(self.peers.aborted_over() or cause)
        self.stop.fail(cause)
        self._failed()

    def _farewell(self) -> Farewell | None:
        """None unless the peers can be hearing of a failure."""
        cause, peers = self.stop.failure.value, self.peers
        if cause is None or cause.rank is None or peers is None or not peers.failure_may_follow():
            return None
        return peers.farewell

    def tell_saving(self, saving: bool) -> None:
        """After a failure, says whether this rank has a save in flight. Never blocks."""
        if farewell := self._farewell():
            farewell.tell(saving=saving)

    def say_farewell(self, *, exiting: bool) -> None:
        """Call last after a failure. Waits until every rank has heard of it and has saved."""
        if exiting and (groups := [target.group for target in self.targets()]):
            close = self._torch.close_gloo
            BackgroundCall(self.clock, "close-gloo", lambda: [close(group) for group in groups])
        if farewell := self._farewell():
            farewell.wait(self.stop.hurry)

    def left_peers_blocked(self) -> str:
        """The diagnosis, if this rank has finished while peers wait for it on NCCL for ever."""
        inquiry = self.inquiries.of_end()
        answer = None if inquiry is None else inquiry.answer.value
        if answer is None or not (answer.finding.stuck and self._device_at_end is not None):
            return ""
        found = answer.finding.diagnosis
        return (
            found.summary
            if found.kind is DiagnosisKind.UNEVEN and self.rank not in answer.finding.stuck
            else ""
        )

    def failure_elsewhere(self, *, wait: bool = False) -> PeerFailedError | TeardownError | None:
        """With `wait`, news that may be on its way after the teardown gets a moment."""
        if wait and self.peers:
            self.peers.wait_for_fatal_news()
        cause = self.stop.failure.value
        return None if cause is None or cause.rank == self.rank else as_error(cause)

    # The end.

    def is_needed_after_teardown(self) -> bool:
        """Whether a failure could still be told or heard."""
        return self.peers is not None and self.peers.failure_may_follow()

    def group_unregistered(self) -> None:
        """Call when torch has no default group any more. Never blocks."""
        if not self.teardowns.have_ended_world and self.peers and self.peers.monitor.is_on:
            # After an exception the peers go on waiting, to hear whether it is fatal.
            failing = interpreter.handled_failure() is not None
            self.peers.prepare_next_init()
            self.peers.withdraw() if failing else self.peers.leave_to_torch(Action.ABORT)

    def leave_to_torch(self, *, destroying: bool) -> None:
        """Call when the world is about to end in torch's own destroy, or with the process."""
        if not self.teardowns.have_ended_world and self.peers and self.peers.monitor.is_on:
            action = Action.FOLLOW if destroying else Action.ABORT
            self.clock.after(timing.MONITOR_END).wait(self.peers.leave_to_torch(action))

    def _group_died(self, _: object) -> None:
        # torch's own destroy has ended it, and the store must not outlive it on our account.
        if not (self.teardowns.have_ended_world or self._guarded):
            self.close(wait=False)

    def close(self, *, wait: bool = True) -> None:
        """Lets go of the store. Harmless if repeated."""
        self.closed.set(None)
        if self.peers:
            self.clock.after(timing.MONITOR_END if wait else 0).wait(self.peers.close())
