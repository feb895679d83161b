"""Which calls end the poll of the real NCCL early, on the simulated device."""

import time

import pytest

import nccl_teardown as nt
from support import rank


def test_each_way_to_free_a_raw_communicator_wakes(raw_ranks):
    def main():
        from nccl_teardown._base import early_wake

        me = rank.raw()
        live = me.connect("live")
        library = live._library
        is_on = not early_wake.why_not(library)

        def wakes(free):
            comm = me.connect("a")
            before = library.early_wake_counts()[2]
            free(comm)
            teardowns, _, ended_early = library.early_wake_counts()
            assert teardowns == 0
            return ended_early > before

        def in_a_block(comm):
            with comm:
                pass

        assert (library.early_wake_counts()[1] > 0) == is_on
        assert wakes(nt.Communicator.destroy) == is_on
        assert wakes(nt.Communicator.abort) == is_on
        assert wakes(in_a_block) == is_on
        assert wakes(lambda comm: nt.teardown([comm])) == is_on
        time.sleep(0.2)  # For the last short polls to run out.
        assert not wakes(lambda comm: nt.teardown([comm], mode="abort", wake_proxies=False))
        with nt.guard(wake_proxies=False):
            assert not wakes(nt.Communicator.abort)

    raw_ranks(main, size=1).succeed()


def frees_a_world(way_in, options):
    import contextlib
    from unittest import mock

    import torch.distributed as dist

    from nccl_teardown._torch import nccl

    wake = nt._core.EarlyWake = mock.Mock(wraps=nt._core.EarlyWake)
    if way_in == "install":
        nt.install(**options)
    with nt.guard(**options) if way_in == "guard" else contextlib.nullcontext():
        (world,) = rank.init("nccl")
        rank.note(is_set_up=nccl.library().early_wake_counts()[1] > 0)
        if way_in == "call":
            nt.destroy_process_group(**options)
        elif way_in == "release":
            nt.release([world])
        else:
            dist.destroy_process_group()
        rank.note(has_woken=wake.called)


OFF = {"wake_proxies": False}
VARIABLE = {"NCCL_TEARDOWN_WAKE_PROXIES": "0"}


@pytest.mark.parametrize(
    ("way_in", "start", "is_set_up", "has_woken"),
    [
        ("install", {}, True, True),
        ("guard", {}, True, True),
        ("runner", {"runner": []}, True, True),
        ("on", {"env": {"NCCL_TEARDOWN": "on"}}, True, True),
        ("call", {}, False, True),
        ("release", {}, False, True),
        ("install", {"options": OFF}, False, False),
        ("call", {"options": OFF}, False, False),
        ("release", {"runner": ["--no-wake-proxies"]}, False, False),
        ("call", {"env": VARIABLE}, False, False),
        ("install", {"env": {"NCCL_TEARDOWN": "observe"}}, False, False),
    ],
    ids=str,
)
def test_each_way_in_sets_it_up_before_the_first_poll(ranks, way_in, start, is_set_up, has_woken):
    # The ranks' torch is imported already, so its entry point has to be called again for `on`.
    around = "__import__('nccl_teardown_autoload').load()\n{}"
    job = ranks(frees_a_world, size=1, around=around, way_in=way_in, **{"options": {}} | start)
    assert job.succeed()[0].notes == {"is_set_up": is_set_up, "has_woken": has_woken}
