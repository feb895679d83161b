"""Threads as greenlets, on a clock that jumps to the next event. A seed decides every race."""

import heapq
import itertools
import random
import sys

import greenlet

from nccl_teardown._base.clock import Clock

EPOCH = 1.8e9


class Scheduler:
    def __init__(self, seed):
        self.dice, self.now, self.errors = random.Random(seed), 0.0, []
        self._events, self._order, self._tasks = [], itertools.count(), []
        self._loop, self.over = greenlet.getcurrent(), False

    def at(self, moment, action):
        heapq.heappush(self._events, (moment, next(self._order), action))

    def jitter(self):
        """Usually microseconds, and now and then a thread that the system has kept waiting."""
        return self.dice.random() * (0.004 if self.dice.random() < 0.02 else 1e-4)

    def run(self, until, done=lambda: False):
        while self._events and self._events[0][0] <= until and not done():
            moment, _, action = heapq.heappop(self._events)
            self.now = max(self.now, moment)
            action()
        if not done():
            self.now = max(self.now, until)
        assert not self.errors, self.errors

    def new_task(self, function):
        def body():
            try:
                function()
            except Exception as error:
                self.errors.append(error)

        self._tasks.append(Task(body, self._loop))
        return self._tasks[-1]

    def pause(self):
        if self.over:
            raise greenlet.GreenletExit
        self._loop.switch()

    def close(self):
        self.over = True
        while self._tasks:
            self._tasks.pop().throw()


class Alarm:
    def __init__(self, clock):
        self._clock, self._rung, self._wake = clock, False, None

    def ring(self):
        if not self._rung and self._wake:
            self._clock.soon(self._wake)
        self._rung = True

    def sleep(self, seconds):
        if not self._rung:
            self._clock.block(seconds, lambda wake: setattr(self, "_wake", wake))
        self._rung, self._wake = False, None


class Task(greenlet.greenlet):
    """It plays a thread."""

    daemon, steps, waits_for_device, ident = True, 0, False, None
    reads_records = False

    def is_alive(self):
        return not self.dead


class ProcessClock(Clock):
    """The clock and the threads of one process, which can be frozen, killed and signalled."""

    def __init__(self, scheduler):
        self.scheduler, self.alive, self.frozen_until = scheduler, True, 0.0
        self.stopped_for = self.stopped_until = (
            0.0  # As the real clock, this one does not count that.
        )
        self.main, self.threads, self.can_start_threads = None, [], True
        self.handled = None  # The exception that the main thread had in hand when it last waited.
        self._handlers, self._wake_main, self._countdown = [], None, None
        self.on_step = lambda: None  # Called on each thread as it blocks or ends.

    def now(self):
        self._may_take_signal()
        stopped = self.stopped_for - max(self.stopped_until - self.scheduler.now, 0)
        return self.scheduler.now - stopped

    def wall(self):
        return EPOCH + self.scheduler.now

    def alarm(self):
        return Alarm(self)

    def start_thread(self, name, function):
        if not self.can_start_threads:
            raise RuntimeError("Resource temporarily unavailable")

        def run():
            function()
            self.on_step()

        task = self.scheduler.new_task(run)
        self.threads.append((name, task))
        self.soon(task.switch)
        self._may_take_signal()

    def start_main(self, function):
        self.main = self.first_thread = self.scheduler.new_task(function)
        self.soon(self.main.switch)

    def running(self):
        return sorted(name for name, task in self.threads if not task.dead)

    def soon(self, action, delay=0.0):
        def run_unless_stopped():
            if self.alive and self.frozen_until > self.scheduler.now:
                self.soon(action, self.frozen_until - self.scheduler.now)
            elif self.alive:
                action()

        self.scheduler.at(self.scheduler.now + delay + self.scheduler.jitter(), run_unless_stopped)

    def block(self, seconds, hand_over_waker):
        task, waiting = greenlet.getcurrent(), [True]

        def wake():
            if waiting:
                waiting.clear()
                task.switch()

        hand_over_waker(wake)
        if task is self.main:
            self._wake_main, self.handled = wake, sys.exc_info()[1]
        if seconds < 1e6:
            self.soon(wake, seconds)
        self.on_step()
        self.scheduler.pause()
        task.steps += 1
        self._may_take_signal()

    def sleep(self, seconds):
        self.after(seconds).wait()

    def signal(self, handler):
        """Runs `handler` on the main thread, as Python would."""
        self._handlers.append(handler)
        if self._wake_main:
            self.soon(self._wake_main)

    def signal_after(self, steps, handler):
        """The same, at the main thread's `steps`th use of the clock from now."""
        self._countdown = [steps, handler]

    def _may_take_signal(self):
        if (self._handlers or self._countdown) and self.is_on_main():
            if self._countdown:
                self._countdown[0] -= 1
                if self._countdown[0] <= 0:
                    self._handlers.append(self._countdown[1])
                    self._countdown = None
            while self._handlers:
                self._handlers.pop(0)()

    def ignore_signals(self):
        self._handlers, self._countdown, self.main, self.handled = [], None, None, None

    def is_on_main(self):
        return greenlet.getcurrent() is self.main
