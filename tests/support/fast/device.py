"""A device with one stream. Its work takes time, and its collectives wait for their members."""

import collections

from nccl_teardown._base.clock import Latch


class CaptureSpoiledError(RuntimeError):
    pass


class Device:
    """It stops with its process. `meetings` is shared by all ranks."""

    def __init__(self, clock, meetings):
        self._clock, self._meetings = clock, meetings
        self._queue, self._idle = collections.deque(), Latch()
        self._idle.set(None)
        self._is_spoiled, self.discarded = False, 0

    @property
    def is_busy(self):
        return not self._idle.is_set

    def _launch(self, work):
        self._queue.append(work)
        if not self.is_busy:
            self._idle = Latch()
            self._clock.soon(self._clock.scheduler.new_task(self._run).switch)

    def _run(self):
        while self._queue:
            self._queue.popleft()()
        self._idle.set(None)

    def kernel(self, seconds):
        self._launch(lambda: self._clock.sleep(seconds))

    def collective(self, group, number, seconds):
        def run():
            key = group.name, group.members[0], number
            came, all_came = self._meetings.setdefault(key, (set(), Latch()))
            came.add(group.rank())
            if len(came) == group.size():
                all_came.set(None)
            self._clock.never().wait(all_came, group.aborted)
            self.discarded += self._clock.after(seconds).wait(group.aborted)
            group.pending.remove(number)

        self._launch(run)

    def synchronize(self):
        self._is_spoiled = True
        self._clock.never().wait(self._idle)

    def capture(self, seconds):
        """Raises if any thread synchronizes meanwhile."""
        self._is_spoiled = False
        self._clock.sleep(seconds)
        if self._is_spoiled:
            raise CaptureSpoiledError
