"""A raw communicator on the simulated clock.

Only the native object is a fake, so `RawHandle`, `RawTeardown` and the diagnosis are the real ones.
The native ladder has schedules of its own, in `tests/native`.
"""

import types

from nccl_teardown._base import timing
from nccl_teardown._base.clock import Latch
from nccl_teardown._communicators.status import Phase
from nccl_teardown._errors import NcclResult

# A version that has no RAS to ask.
LIBRARY = types.SimpleNamespace(
    version=21803,
    rccl=False,
    prepare_early_wake=lambda: None,
    error_string=lambda error: b"",
    last_error=lambda: b"",
)


class NativeCommunicator:
    """Plays `_core.Communicator`. It shares the device of `torch`, and its free waits for that."""

    device = 0

    def __init__(self, torch, name):
        self._torch = torch
        self._clock = torch.clock
        self.name = name
        self.frees = []
        self.work = None  # As a group's: a latch that its stuck work waits for.
        self.error = NcclResult.SUCCESS
        self.free_hangs = False
        self._phase = Phase.READY
        self._began = 0.0
        self._grace_end = self._clock.never()
        self._abort_requested = Latch()
        self._flag = Latch()
        self._ended = Latch()

    def stall(self):
        """Enqueues a collective that only an abort ends."""
        self.work = self._flag

    # The native object's methods.

    def status(self):
        return self.error * len(Phase) + list(Phase).index(self._phase)

    def handle(self):
        if self._phase is not Phase.READY:
            raise RuntimeError("its teardown has begun")
        return id(self)

    def membership(self):
        return None

    def in_progress_for(self):
        return 0.0

    def disown(self):
        return False

    def is_aborted(self):
        if self._ended.is_set:
            return self.frees == ["abort"]
        return self._abort_requested.is_set or self._flag.is_set

    def synchronize(self):
        self._torch.synchronize()
        return True

    def request_destroy(self, grace, wake):
        self._grace_end = min(self._grace_end, self._clock.after(grace))
        self._begin_closing()

    def request_abort(self, wake):
        self._abort_requested.set(None)
        self._begin_closing()

    def wait(self, seconds):
        return self._clock.after(seconds).wait(self._ended)

    def result(self):
        if self._ended.is_set:
            return self._ended.value
        return self._result("abandoned", "deadline")

    # Its worker.

    def _begin_closing(self):
        if self._phase is Phase.READY:
            self._phase = Phase.CLOSING
            self._began = self._clock.scheduler.now
            self._clock.soon(self._clock.scheduler.new_task(self._tear_down).switch)

    def _reason_to_abort(self):
        """The graceful wait. None if its work has finished."""
        while not self._abort_requested.is_set:
            if self.error.is_error:
                return "nccl_error"
            if self.work is None:
                return None
            if self._grace_end.passed():
                return "grace_expired"
            self._grace_end.within(timing.NCCL_PROXY_POLL).wait(self._abort_requested)
        return "requested"

    def _tear_down(self):
        reason = self._reason_to_abort()
        self.frees.append("destroy" if reason is None else "abort")
        if reason is not None:
            self._flag.set(None)
        self._torch.synchronize()
        if self.free_hangs:
            self._clock.never().wait()
        self._clock.sleep(timing.NCCL_PROXY_POLL * self._clock.scheduler.dice.random())
        outcome = "destroyed" if reason is None else "aborted"
        self._ended.set(self._result(outcome, reason or "requested"))
        self._phase = Phase.CLOSED
        self._clock.on_step()

    def _result(self, outcome, reason):
        seconds = self._clock.scheduler.now - self._began
        call = self.frees[0] if self.frees else "finalize"
        return outcome, reason, self.error, f"ncclComm{call.title()}", seconds, {call: seconds}
