"""Raw communicators in blocks and at a job's end, with the real NCCL on the simulated device."""

import sys
import time

import pytest
import torch

import nccl_teardown as nt
from support import rank
from support.launcher import NCCL_LOG, RECORDER


@pytest.mark.slow
@pytest.mark.parametrize("blocking", [True, False])
def test_the_work_stops_at_once_and_the_free_waits_for_the_block(raw_ranks, blocking):
    def main(blocking):
        job = rank.raw()
        before = rank.live_blocks()
        first, second = (job.connect(name, blocking=blocking) for name in "ab")
        with nt.abort_after(60, [first, second]):
            job.all_reduce(first)
        assert job.is_idle(first)
        if rank.index == 0:
            try:
                with nt.abort_after(0.3, [first, second]):
                    job.all_reduce(first), job.all_reduce(second)
                    job.cuda.cuCtxSynchronize()
                    time.sleep(1.5)
                    rank.note(held=first.status().phase == "closing")
                    rank.note(can_hold=first._library.aborts_in_two_phases)
            except nt.AbortedError as error:
                rank.note(outcomes=rank.outcomes(error.report))
        job.meet()
        assert nt.teardown([first, second], mode="abort").released
        assert job.connect("c").destroy().clean
        assert rank.live_blocks() <= before + 2 and "torch" not in sys.modules

    notes = raw_ranks(main, blocking=blocking).succeed()[0].notes
    assert notes["outcomes"] == [["aborted", "grace_expired"]] * 2
    assert notes["held"] == notes["can_hold"]


@pytest.mark.slow
def test_finishing_and_expiring_are_settled_once(raw_ranks):
    def main():
        import concurrent.futures

        def race(step):
            comm = nt.Communicator.create(nt.unique_id(), 0, 1)
            comm.wait_ready()
            rounds = 0
            try:
                while True:
                    rounds += 1
                    with nt.abort_after(0.02, [comm]):
                        time.sleep(min(0.03, 0.017 + rounds / 5000))
                    assert comm.status().phase == "ready"
            except nt.AbortedError as error:
                assert rank.outcomes(error.report) == [("aborted", "grace_expired")]
                assert comm.status().phase == "closed"

        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            rank.note(raced=len(list(pool.map(race, range(12)))))

    assert raw_ranks(main, size=1).succeed()[0].notes == {"raced": 12}


def test_a_driver_with_no_context_events_still_waits_for_the_work(raw_ranks):
    def main():
        from nccl_teardown._job.current import current

        current().torch.mark_work = lambda: None
        job = rank.raw()
        comm = job.connect("link")
        with nt.abort_after(60, comm):
            time.sleep(0.5 * rank.index)
            job.all_reduce(comm)
        assert job.is_idle(comm)
        try:
            with nt.abort_after(0.3, comm):
                job.all_reduce(comm) if rank.index == 0 else time.sleep(1)
        except nt.AbortedError as error:
            rank.note(released=error.report.released)

    assert [process.notes for process in raw_ranks(main).succeed()] == [{"released": True}] * 2


@pytest.mark.slow
def test_groups_and_communicators_are_aborted_together(ranks, nccl_backend):
    def main(backend):
        _, link = rank.init(backend, 1)
        job = rank.raw()
        comm = job.connect("raw")
        if rank.index == 0:
            try:
                with nt.abort_after(0.5, [comm, link]):
                    rank.stall(link), job.all_reduce(comm)
                    torch.cuda.synchronize()
            except nt.AbortedError as error:
                rank.note(outcomes=rank.outcomes(error.report))
        rank.meet()
        nt.destroy_process_group(link, mode="abort")

    job = ranks(main, runner=[], env=RECORDER, backend=nccl_backend).succeed()
    assert job[0].notes == {"outcomes": [["aborted", "grace_expired"]] * 2}


@pytest.mark.slow
@pytest.mark.parametrize("world", ["nccl", "gloo", None])
@pytest.mark.parametrize("ending", ["healthy", "stuck", "raises"])
def test_a_jobs_end_aborts_what_is_left_open(ranks, world, ending):
    def main(world, ending):
        def train():
            if world:
                rank.init(world)
            job = rank.raw()
            comm = job.connect("left open")
            if ending != "healthy" and rank.index == 0:
                job.all_reduce(comm)
                if ending == "raises":
                    raise KeyError

        guard, raised = nt.guard(teardown_timeout=40), None
        try:
            with guard:
                train()
        except Exception as error:
            raised = type(error).__name__
        rank.note(report=guard.report, raised=raised)
        rank.meet()

    job = ranks(main, env=NCCL_LOG | RECORDER, world=world, ending=ending).succeed(30)
    report, raised = job[0].notes["report"], job[0].notes["raised"]
    assert report["released"] and report["clean"] == (ending == "healthy")
    assert raised == {"healthy": None, "stuck": "DiscardedWorkError", "raises": "KeyError"}[ending]
    assert [r["outcome"] for r in report["results"] if r["name"] == "left open"] == ["aborted"]
    assert len(job[0].frees) == 1 + (world == "nccl")


@pytest.mark.slow
def test_a_communicator_from_before_the_guard_is_left_alone_unless_it_is_in_the_way(ranks):
    def main():
        import contextlib

        job = rank.raw()
        comm = job.connect("older")
        with nt.guard():
            rank.init("nccl")
        assert comm.status().phase == "ready"
        with contextlib.suppress(KeyError), nt.guard() as guard:
            rank.init("nccl")
            if rank.index == 0:
                job.all_reduce(comm)
            rank.meet()
            raise KeyError
        rank.note(released=guard.report.released, phase=str(comm.status().phase))
        rank.meet()
        comm.abort()

    notes = [process.notes for process in ranks(main).succeed()]
    assert notes == [{"released": True, "phase": phase} for phase in ("closed", "ready")]


def test_the_end_waits_for_a_call_that_is_still_in_progress(raw_ranks):
    def main():
        import ctypes

        job = rank.raw()
        comm = nt.Communicator.create(job.meet(nt.unique_id()), rank.index, 2, device=rank.index)
        comm.wait_ready()
        try:
            with nt.abort_after(1, [comm]):
                if (
                    rank.index == 0
                ):  # It connects to a peer that never comes, and has no kernel yet.
                    handle, count = ctypes.c_void_p(comm.handle), ctypes.c_size_t(8)
                    rank.note(code=job.nccl.ncclRecv(job._buffer, count, 7, 1, handle, None))
        except nt.AbortedError as error:
            rank.note(released=error.report.released)
        job.meet()
        comm.abort()

    notes = raw_ranks(main).succeed()[0].notes
    assert notes == {"code": nt.NcclResult.IN_PROGRESS, "released": True}


def test_a_block_that_names_its_stream_is_not_held_by_another_links_stuck_work(ranks):
    def main():
        torch.cuda.set_device(rank.index)
        job, stream = rank.raw(), torch.cuda.Stream()
        stuck, healthy = job.connect("stuck"), job.connect("healthy")
        job.streams[healthy] = type(job.streams[stuck])(stream.cuda_stream)
        if rank.index == 0:
            job.all_reduce(stuck)
        with nt.abort_after(20, [healthy, stream]):
            time.sleep(0.5 * rank.index)
            job.all_reduce(healthy)
        assert stream.query()
        rank.meet()
        assert nt.teardown([stuck, healthy], mode="abort").released

    ranks(main).succeed()


@pytest.mark.slow
def test_a_graph_on_a_communicator_does_not_cost_the_timeout(ranks):
    def main():
        torch.cuda.set_device(rank.index)
        job, graph = rank.raw(), torch.cuda.CUDAGraph()
        comm = job.connect("captured", blocking=True)
        with torch.cuda.graph(graph):
            job.streams[comm] = type(job.streams[comm])(torch.cuda.current_stream().cuda_stream)
            job.all_reduce(comm)
        try:
            with nt.abort_after(0, [comm], timeout=200):
                pass
        except nt.AbortedError as error:
            rank.note(text=str(error))
        graph.reset()
        assert comm.abort().released

    for process in ranks(main).succeed():
        assert "abandoned" in process.notes["text"] and "CUDA graph" in process.notes["text"]
