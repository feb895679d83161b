"""The benchmark's parts that run inside a rank, and its example, on the simulated device."""

import os
import re
import time

import pytest

from support import rank
from support.launcher import ROOT


@pytest.mark.parametrize(
    ("contender", "calls", "is_woken"),
    [
        ("raw in turn", ["finalize", "destroy"], False),
        ("one abort", ["abort"], False),
        ("ours first call", [], False),
        ("ours", [], True),
        pytest.param(
            "nccl4py", ["finalize", "destroy"], False, marks=pytest.mark.framework("nccl.core")
        ),
    ],
)
def test_only_our_own_contender_has_the_wake_before_its_teardown(
    raw_ranks, contender, calls, is_woken
):
    def main(contender, calls, is_woken):
        from unittest import mock

        from nccl_teardown._base import early_wake
        from nccl_teardown._bench import cases, contenders, layout, timers

        case = cases.Case("nonblocking", "healthy", 1, contender)
        own = timers.Timers()
        with mock.patch.object(early_wake, "prepare", wraps=early_wake.prepare) as prepare:
            entry = contenders.enter(case, rank.raw(), layout.Layout.of(2))
            entry.make(own)
        assert prepare.called == is_woken
        free_before = entry.device.free_bytes()
        entry.free(own)
        assert entry.device.free_bytes() > free_before
        assert list(own.samples) == ["init", "all-reduce", "synchronize", *calls]

    raw_ranks(main, contender=contender, calls=calls, is_woken=is_woken).succeed()


def test_the_watchers_note_nothing_until_the_abort(raw_ranks):
    def main():
        from nccl_teardown._bench import cases, contenders, layout, timers, watchers

        case = cases.Case("blocking", "one-stuck", 1, "ours abort", depth=3)
        entry = contenders.enter(case, rank.raw(), layout.Layout.of(2))
        device = entry.device
        goal = device.free_bytes()
        entry.make(timers.Timers())
        if rank.index == 0:
            (stream,) = entry.cause_trouble()
            caller = watchers.BlockedCaller(device, stream)
            assert caller.released_at(0.1) is None
            assert watchers.MemoryWatcher(device, goal).back_at(0.1) is None
            memory = watchers.MemoryWatcher(device, device.free_bytes() + 1)
        entry.rank.meet()
        began = time.perf_counter()
        entry.free(timers.Timers())
        if rank.index == 0:
            assert caller.released_at(30) > began
            assert memory.back_at(30) > began

    raw_ranks(main).succeed()


def test_a_communicator_that_is_not_freed_shows_as_a_leak(raw_ranks):
    def main():
        from nccl_teardown._bench import cases, contenders, layout, leaks, timers

        case = cases.Case("blocking", "healthy", 1, "one destroy")
        entry = contenders.enter(case, rank.raw(), layout.Layout.of(2))
        entry.make(timers.Timers())
        before = leaks.held(entry.device, 0)
        entry.make(timers.Timers())
        during = leaks.held(entry.device, 0)
        entry.free(timers.Timers())
        after = leaks.held(entry.device, 0)
        for name in ("device_bytes", "descriptors", "threads"):
            assert before[name] < during[name] > after[name], (name, before, during, after)
        os._exit(0)

    raw_ranks(main).succeed()


def test_the_example_times_a_layout(ranks):
    job = ranks(ROOT / "examples" / "time_teardown.py", args=["--trials", "2"])
    first, _ = job.succeed()
    lines = re.findall(r"(\w+): max .* (\d+) samples \(simulated device\)", first.out)
    assert lines == [("teardown", "4"), ("shutdown", "8")], job
    job = ranks(ROOT / "examples" / "time_teardown.py", args=["--trials", "1", "--plain"])
    assert re.match(r"torch: max .* 2 samples", job.succeed()[0].out), job
