"""Waking NCCL's proxy threads, with the real NCCL on the simulated device."""

import signal
import threading
import time

import pytest

import nccl_teardown as nt
from support import rank


@pytest.mark.slow
def test_a_storm_of_wakes_harms_neither_live_communicators_nor_other_threads(raw_ranks):
    def main():
        import ctypes
        import random

        me = rank.raw()
        survivor = me.connect("survivor")
        library, before = survivor._library, rank.live_blocks()
        usable = not library.why_proxies_cannot_wake()
        assert usable == (library.version >= 22000)
        woken, polls, stop = [], [], threading.Event()

        def storm():
            while usable and not stop.wait(0.001):
                woken.append(library.wake_proxies())

        def bystander():
            while not stop.is_set():
                began = time.monotonic()
                polls.append((ctypes.CDLL(None).poll(None, 0, 500), time.monotonic() - began))

        threads = [threading.Thread(target=target, daemon=True) for target in (storm, bystander)]
        for thread in threads:
            thread.start()
        dice = random.Random(0)
        for _ in range(12):
            comms = [me.connect(name, blocking=dice.random() < 0.5) for name in "ab"]
            me.all_reduce(survivor)
            rank.until(lambda: me.is_idle(survivor))
            stuck = dice.random() < 0.5
            if stuck and rank.index == 0:
                me.all_reduce(comms[0])
            report = nt.teardown(comms, mode="abort" if stuck else "auto", wake_proxies=True)
            assert report.clean and rank.live_blocks() == before, report
        stop.set()
        for thread in threads:
            thread.join(10)
        assert survivor.destroy().clean
        assert (sum(woken) > 100) == usable
        assert polls and all(result == 0 and seconds >= 0.499 for result, seconds in polls)

    raw_ranks(main).succeed(180)


def test_a_program_that_handles_the_signal_keeps_it(raw_ranks):
    def main():
        received = []
        signal.signal(signal.SIGURG, lambda *_: received.append(1))
        assert nt.teardown([rank.raw().connect("a")], wake_proxies=True).clean
        assert not received
        signal.raise_signal(signal.SIGURG)
        assert received

    assert "wake_proxies is ignored" in raw_ranks(main, size=1).succeed()[0].err
