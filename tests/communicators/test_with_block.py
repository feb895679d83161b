"""How `with comm:` ends, with the real NCCL on the simulated device."""

import os
import re
import signal
import time

import pytest

import nccl_teardown as nt
from support import rank
from support.launcher import SEPARATE_HOSTS

IMPATIENT = {"NCCL_TEARDOWN_PEER_TIMEOUT": "1"}


@pytest.mark.parametrize("leaving", ["sys.exit(0)", "1 / 0"])
def test_a_block_destroys_or_on_an_exception_aborts(raw_ranks, leaving):
    def main(leaving):
        import pytest

        me = rank.raw()
        before = rank.live_blocks()
        with pytest.raises((SystemExit, ZeroDivisionError)), me.connect("a") as comm:
            eval(leaving)
        assert comm.status().phase == "closed" and rank.live_blocks() == before
        rank.note(outcome=comm.destroy().outcome)

    for process in raw_ranks(main, leaving=leaving).succeed():
        assert process.notes == {"outcome": "aborted" if leaving == "1 / 0" else "destroyed"}


@pytest.mark.parametrize("raises", [True, False])
def test_nested_blocks_that_are_all_stuck_are_freed(raw_ranks, raises):
    def main(raises):
        import pytest

        me = rank.raw()
        before = rank.live_blocks()
        expected = pytest.raises(KeyError if raises else nt.TeardownError)
        with expected, me.connect("a") as outer, me.connect("b") as inner:
            rank.idle() if rank.index else None
            me.all_reduce(outer)
            me.all_reduce(inner)
            if raises:
                raise KeyError
        assert outer.status().phase == inner.status().phase == "closed"
        assert rank.live_blocks() == before

    job = raw_ranks(main, env=IMPATIENT, raises=raises).wait(20, ranks=[0])
    assert job[0].code == 0 and "abandoned" not in job[0].err, job


@pytest.mark.parametrize("asked", [False, True])
def test_a_block_raises_if_its_end_discards_work_unasked(raw_ranks, asked):
    def main(asked):
        me = rank.raw()
        with me.connect("a") as comm:
            rank.idle() if rank.index else me.all_reduce(comm)
            if asked:
                comm.destroy(timeout=4, grace=0.2)

    (process, _) = raw_ranks(main, env=IMPATIENT, asked=asked).wait(ranks=[0])
    assert process.code == (not asked), process
    assert asked or re.search("TeardownError: a: aborted .* must not be used", process.err)


@pytest.mark.slow
@pytest.mark.parametrize("late_with", ["a save", "its work"])
def test_a_block_waits_for_a_late_rank_and_says_so(raw_ranks, late_with):
    def main(late_with):
        me = rank.raw()
        with me.connect("dp") as comm:
            time.sleep(0 if rank.index else 33)
            if late_with == "its work":
                me.all_reduce(comm)
        assert nt.status(comm).outcome == "destroyed"

    job = raw_ranks(main, late_with=late_with).succeed()
    (message,) = job[1].messages
    assert "'dp' has been waiting 10 s for rank 0" in message


@pytest.mark.parametrize("hosts", [1, 2])
def test_a_block_ends_early_on_proof_that_its_peer_is_gone(raw_ranks, hosts):
    def main():
        me = rank.raw()
        with me.connect("dp") as comm:
            me.meet()
            os.kill(os.getpid(), signal.SIGKILL) if rank.index else me.all_reduce(comm)

    process = raw_ranks(main, env=SEPARATE_HOSTS if hosts == 2 else {}).wait(40)[0]
    assert process.code == 1 and re.search("TeardownError: dp: aborted|NcclError", process.err)


def test_a_block_ends_early_on_proof_that_its_peer_has_finished(raw_ranks):
    def main():
        me = rank.raw()
        with me.connect("dp") as comm:
            me.all_reduce(comm) if rank.index == 0 else None

    process = raw_ranks(main).wait(40)[0]
    assert process.code == 1 and "TeardownError: dp: aborted" in process.err, process


@pytest.mark.parametrize("made_by", ["create", "adopt"])
def test_nested_blocks_may_hold_two_ends_of_one_communicator(raw_ranks, made_by):
    def main(made_by):
        import ctypes

        me = rank.raw()
        before = rank.live_blocks()
        if made_by == "create":
            identity = nt.unique_id()
            ends = [nt.Communicator.create(identity, end, 2, device=end) for end in range(2)]
        else:
            handles = (ctypes.c_void_p * 2)()
            assert me.nccl.ncclCommInitAll(handles, 2, None) == 0
            ends = [nt.Communicator.adopt(handle) for handle in handles]
        with ends[0], ends[1]:
            for end in ends:
                end.wait_ready()
        assert [nt.status(end).outcome for end in ends] == ["destroyed"] * 2
        assert rank.live_blocks() == before

    assert raw_ranks(main, size=1, made_by=made_by).succeed(20)[0].messages == []
