"""One run of a block under a deadline."""

from __future__ import annotations

import re
import threading
from typing import TYPE_CHECKING

from .._base import timing
from .._base.clock import Deadline, Latch
from .._base.stop import Cause
from .._context import Context
from .._errors import NcclError, PeerFailedError, describe
from .._report import AbortedError, Reason
from .abort import Abort
from .targets import Targets
from .work import Work

if TYPE_CHECKING:
    from .lookout import Lookout

_NCCL_ERROR = re.compile(r"NCCL error|NCCL \w+ failed")


def _is_from_communication(error: BaseException) -> bool:
    if isinstance(error, NcclError):
        return True
    if not isinstance(error, RuntimeError) or isinstance(error, PeerFailedError | AbortedError):
        return False
    from .._diagnosis import errors
    from .._diagnosis.evidence import SYMPTOM, TIMEOUT

    is_nccls = errors.is_from_communication(error) and _NCCL_ERROR.search(describe(error))
    return errors.classify(error)[0] in (SYMPTOM, TIMEOUT) or bool(is_nccls)


class Block:
    """The thread that enters it calls `open` and `close`. The keeper calls `look`.

    `fate` is set once: to None if the block has finished, and otherwise to its abort. No lock is
    needed between entering and aborting. An entry lists the block and then looks at the targets,
    and an abort marks the targets and then looks at the list, so one of them sees the other.
    """

    def __init__(self, context: Context, targets: Targets, seconds: float, timeout: float) -> None:
        self._context, self._blocks, self.targets = context, context.blocks, targets
        self._seconds, self._timeout = seconds, timeout
        self.deadline, self.thread = context.clock.after(seconds), threading.get_ident()
        self.fate: Latch[Abort | None] = Latch()
        self._outer: Block | None = self._blocks.innermost.get()
        self._has_left = False
        self._lookout: Lookout | None = None
        self._in_use = 0

    def uses(self, target: object) -> bool:
        return self.targets.include(target)

    def _overrun(self) -> Cause:
        return Cause(Reason.GRACE_EXPIRED, f"the block did not finish within {self._seconds:g} s")

    def open(self) -> None:
        blocks, claims = self._blocks, self._context.claims
        try:
            blocks.open[self], blocks.were_used = None, True
            blocks.innermost.set(self)
            gone = [probe.name for probe in self.targets.probes if probe.group in claims.destroyed]
            for handle in self.targets.raw:
                if not (handle.begin_use() or handle.native.is_aborted()):
                    gone.append(handle.name)
                self._in_use += 1
            if gone:
                raise ValueError(f"{gone[0]!r} has been destroyed, so it cannot be a target")
            if self.deadline.at - max(self._seconds - timing.BLOCK_LOOK, 0) < blocks.next_look:
                blocks.alarm.ring()
            if (cause := self.targets.trouble()) is not None:
                self._has_left = True
                self.abort(cause)
                self._raise_if_aborted(None)
        except BaseException:
            self._leave()
            raise

    def close(self, error: BaseException | None) -> None:
        self._has_left = True
        try:
            try:
                cause = None if self.fate.is_set else self._wait(error)
            except BaseException as interruption:  # Nobody would watch the work after this.
                self.abort(Cause(Reason.INTERRUPTED, describe(interruption)))
                raise
            if cause is not None:
                self.abort(cause)
            elif self.fate.set(None):
                return
            if cause is not None and cause.reason is Reason.ERROR:
                self._report()
            else:
                self._raise_if_aborted(error)
        finally:
            self._leave()

    def _wait(self, error: BaseException | None) -> Cause | None:
        """Why the targets must be aborted, or None."""
        if error is not None and _is_from_communication(error):
            return Cause(Reason.NCCL_ERROR, describe(error))
        if self.deadline.passed():
            return self._overrun()
        work = Work(self._context, self.targets)
        if error is None:
            if not work.finishes(self.deadline, self.fate):
                return self._overrun()
        elif not work.finishes(self._patience_with(error), self.fate):
            return Cause(Reason.ERROR, describe(error))
        # Only now, since an abort also makes work finish.
        return work.error or (None if self.fate.is_set else self.targets.trouble(thorough=True))

    def _patience_with(self, error: BaseException) -> Deadline:
        """An exception is no proof that the work is stuck. Ctrl-C and an exit wait less."""
        is_leaving = isinstance(error, KeyboardInterrupt | SystemExit)
        return self.deadline.within(timing.HANDLED_GRACE if is_leaving else timing.FOREVER)

    def _report(self) -> AbortedError:
        abort = self.fate.value
        assert abort is not None
        return AbortedError(abort.cause.detail, abort.report(self.thread))

    def _raise_if_aborted(self, error: BaseException | None) -> None:
        aborted = self._report()
        is_told = isinstance(error, AbortedError) and error.report is aborted.report
        if error is None:
            raise aborted
        if isinstance(error, Exception) and not is_told:
            raise aborted from error

    def _leave(self) -> None:
        if not self.fate.is_set:
            self.fate.set(None)
        for handle in self.targets.raw[: self._in_use]:
            handle.native.end_use(self.thread)
        self._blocks.open.pop(self, None)
        if self._blocks.innermost.get() is self:
            self._blocks.innermost.set(self._outer)
        self._outer = None

    def look(self) -> None:
        """Never blocks."""
        if self.fate.is_set:
            return
        outer = self._outer
        around = None if outer is None or outer.thread != self.thread else outer.fate.value
        if self.deadline.passed():
            self.abort(self._overrun())
        elif around is not None and outer in self._blocks.open:
            # The outer block cannot end while this one holds its thread.
            if self._context.clock.now() > around.began + timing.WAKING_THREAD:
                self.abort(around.cause)
        elif (cause := self.targets.trouble()) is not None:
            self.abort(cause)
        elif self._lookout is None and self.deadline.remaining() < self._lookout_lead():
            from .lookout import Lookout  # The diagnosis is loaded only on trouble.

            self._lookout = Lookout(self._context, self.targets)

    def _lookout_lead(self) -> float:
        """0 for a block that is too short for an answer."""
        lead = min(timing.LOOKOUT, self._seconds / 3)
        return lead if lead >= timing.BLOCK_LOOK else 0

    def abort(self, cause: Cause) -> None:
        """Also ends the open blocks that share a target, and so on. Never blocks."""
        abort = Abort(self._context, cause, self._timeout, self._lookout)
        if not self.fate.set(abort):
            return
        doomed = [self]
        try:
            for block in doomed:
                abort.add(block.targets, block.thread, has_left=block._has_left)
                for other in tuple(self._blocks.open):
                    if any(map(other.uses, block.targets.parts)) and other.fate.set(abort):
                        doomed.append(other)
        finally:
            abort.start()
