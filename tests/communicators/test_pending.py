"""Waiting for a teardown of raw communicators, and what its report says of a slow one. With the
real NCCL on the simulated device."""

import os
import time

import pytest

import nccl_teardown as nt
from support import rank
from support.launcher import NCCL_LOG


def test_a_pending_teardown_can_be_awaited_or_waited_for_a_while(raw_ranks):
    def main():
        import asyncio

        import pytest

        me = rank.raw()
        comm = me.connect("a")
        if rank.index == 1:
            me.meet()
        me.all_reduce(comm)
        pending = nt.start_teardown(comm)
        if rank.index == 0:
            with pytest.raises(TimeoutError, match="still under way"):
                pending.wait(0.2)
            assert nt.status(comm).phase == "closing" and "under way" in repr(pending)

        async def let_the_peer_go_on():
            await asyncio.sleep(0.1)
            if rank.index == 0:
                me.meet()

        async def both():
            return await asyncio.gather(pending, let_the_peer_go_on())

        report, _ = asyncio.run(both())
        assert report.clean and report is pending.wait(0) and pending.done()
        phases = report[comm].phases
        assert {"finalize", "destroy"} <= set(phases)
        assert 0 < sum(phases.values()) <= report["a"].seconds + 0.01
        assert nt.Report.from_dict(report.to_dict()).results[0].phases == phases

    raw_ranks(main).succeed()


@pytest.mark.slow
def test_the_exit_waits_for_one_that_is_under_way(raw_ranks):
    def main():
        me = rank.raw()
        comm = me.connect("a")
        time.sleep(10 * rank.index)
        me.all_reduce(comm)
        nt.start_teardown(comm)

    for process in raw_ranks(main, env=NCCL_LOG).succeed():
        assert len(process.frees) == 1 and process.messages == [], process


@pytest.mark.parametrize("when", ["collected", "at the exit"])
def test_a_finalizer_may_free_it(raw_ranks, when):
    def main(when):
        import subprocess
        import sys

        program = f"""
import gc
import nccl_teardown as nt

class Trainer:
    def __init__(self, comm):
        self.comm, self.cycle = comm, self

    def __del__(self):
        print(nt.teardown(self.comm, timeout=20)[self.comm].outcome)

trainer = Trainer(nt.Communicator.create(nt.unique_id(), 0, 1))
trainer.comm.wait_ready()
if {when == "collected"}:
    del trainer
    gc.collect()
"""
        printed = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=50)
        assert printed == "destroyed\n"

    raw_ranks(main, size=1, when=when).succeed()


def test_each_unfinished_init_has_its_own_age(raw_ranks):
    def main():
        ready = rank.raw().connect("ready")
        for _ in range(2):
            joining = nt.Communicator.create(nt.unique_id(), 0, 2)
            assert nt.status(joining, 0).busy_for < 1
            while nt.status(joining, 0).busy_for < 1.2:
                assert nt.status(ready, 0).busy_for == 0
                time.sleep(0.05)
            assert joining.abort().released
        assert ready.destroy().clean

    raw_ranks(main, size=1).succeed(30)


def test_a_peer_that_has_given_up_on_this_rank_is_not_blamed(raw_ranks):
    def main():
        me = rank.raw()
        comm = me.connect("dp")
        if rank.index == 0:
            me.all_reduce(comm)
            assert comm.abort().released
        me.meet()
        diagnosis = nt.teardown(comm, timeout=10, grace=2).diagnosis
        assert diagnosis is None or 0 not in diagnosis.culprits, diagnosis
        me.meet()

    raw_ranks(main).succeed()


def test_peer_timeout_is_extra_time_for_a_late_rank(raw_ranks):
    def main():
        me = rank.raw()
        comm = me.connect("a")
        time.sleep(3 * rank.index)
        me.all_reduce(comm)
        assert comm.destroy(2, grace=0.2, peer_timeout=30).clean

    raw_ranks(main).succeed()


@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize("call", ["ncclCommFinalize", "ncclCommRevoke"])
def test_the_program_may_have_finalized_or_revoked_it(raw_ranks, call, blocking):
    def main(call, blocking):
        import ctypes

        me = rank.raw()
        if not hasattr(me.nccl, call):
            return rank.note(is_too_old=True)
        before = rank.live_blocks()
        comm = me.connect("a", blocking=blocking)
        assert getattr(me.nccl, call)(ctypes.c_void_p(comm.handle), 0) in (0, 7)
        result = comm.destroy(10)
        assert result.clean and rank.live_blocks() == before, result

    job = raw_ranks(main, call=call, blocking=blocking).succeed()
    if job[0].notes:
        pytest.skip(f"this NCCL has no {call}")


@pytest.mark.parametrize("is_polled", [True, False])
def test_a_free_that_another_communicator_holds_up_says_which(raw_ranks, is_polled):
    def main(is_polled):
        me = rank.raw()
        healthy, stuck = me.connect("healthy"), me.connect("stuck")
        rank.idle() if rank.index else me.all_reduce(stuck)
        if is_polled:
            assert nt.status(stuck, me.streams[stuck]).busy_for
        rank.note(result=str(healthy.abort(3)))
        assert stuck.abort().released
        rank.until(lambda: nt.status(healthy).outcome == "aborted")

    process = raw_ranks(main, is_polled=is_polled).wait(ranks=[0])[0]
    assert process.code == 0, process
    assert "abandoned" in process.notes["result"]
    assert "work of 'stuck' on the same device" in process.notes["result"]


@pytest.mark.parametrize("is_given", [True, False])
def test_a_graph_is_reset_if_given_and_otherwise_named(ranks, is_given):
    def main(is_given):
        import ctypes

        import torch

        me = rank.raw()
        torch.cuda.set_device(rank.index)
        comm = me.connect("dp")
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        me.streams[comm] = ctypes.c_void_p(stream.cuda_stream)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            me.all_reduce(comm)
        report = nt.teardown(comm, timeout=20 if is_given else 3, graphs=[graph] * is_given)
        rank.note(report=str(report))
        assert report.clean == is_given
        os._exit(0)

    for process in ranks(main, is_given=is_given).succeed():
        assert ("live CUDA graph" in process.notes["report"]) != is_given
        assert "error" not in process.notes["report"]


def test_the_raw_calls_load_little(raw_ranks):
    def main():
        import subprocess
        import sys

        program = """
import sys
import nccl_teardown as nt
with nt.Communicator.create(nt.unique_id(), 0, 1) as comm:
    comm.wait_ready()
    assert nt.status(comm, 0).busy_for == 0
    assert nt.start_teardown([comm]).wait().clean
print(*(name for name in sys.modules if name.partition(".")[0] in ("nccl_teardown", "torch")))
"""
        loaded = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=50)
        rank.note(loaded=loaded.split())

    loaded = raw_ranks(main, size=1).succeed()[0].notes["loaded"]
    assert "nccl_teardown._calls" in loaded and len(loaded) <= 30, loaded
    assert not [name for name in loaded if "diagnosis" in name or "._job" in name]
