"""What a custom trainer uses, with the real NCCL on the simulated device."""

import os
import time

import pytest

import nccl_teardown as nt
from support import rank


def test_create_takes_the_current_device_or_one_as_torch_names_it(ranks):
    def main():
        import torch

        me = rank.raw()
        torch.cuda.set_device(2 + rank.index)
        given = [None, "cuda", torch.device("cuda", 4 + rank.index), f" CUDA:{rank.index} "]
        for device, expected in zip(given, (2, 2, 4, 0), strict=True):
            identity = me.meet(nt.unique_id() if rank.index == 0 else b"")
            with nt.Communicator.create(identity, rank.index, 2, device=device) as comm:
                assert (comm.rank, comm.size, comm.device) == (rank.index, 2, expected + rank.index)
                comm.wait_ready()
            assert comm.destroy().outcome == "destroyed" and comm.size == 2
        assert torch.cuda.current_device() == 2 + rank.index

    ranks(main).succeed()


def test_an_adopted_handle_tells_its_rank_size_and_device(raw_ranks):
    def main():
        import ctypes

        me, handles = rank.raw(), (ctypes.c_void_p * 2)()
        assert me.nccl.ncclCommInitAll(handles, 2, (ctypes.c_int * 2)(5, 3)) == 0
        both = [nt.Communicator.adopt(handle) for handle in handles]
        assert [(c.rank, c.size, c.device) for c in both] == [(0, 2, 5), (1, 2, 3)]
        assert nt.teardown(both, mode="abort").clean

    raw_ranks(main, size=1).succeed()


def test_a_handle_that_is_adopted_while_it_connects_tells_them_later(raw_ranks):
    def main():
        import ctypes

        import pytest

        class Id(ctypes.Structure):
            _fields_ = (("bytes", ctypes.c_ubyte * 128),)

        me, handle = rank.raw(), ctypes.c_void_p()
        identity = Id.from_buffer_copy(me.meet(nt.unique_id() if rank.index == 0 else b""))
        me.meet() if rank.index else None
        assert me.nccl.ncclCommInitRank(ctypes.byref(handle), 2, identity, rank.index) in (0, 7)
        comm = nt.Communicator.adopt(handle)
        if rank.index == 0:
            with pytest.raises(RuntimeError, match="wait_ready"):
                _ = comm.size
            me.meet()
        comm.wait_ready()
        assert (comm.rank, comm.size) == (rank.index, 2)
        me.meet()
        comm.abort()

    raw_ranks(main, env={"NCCL_COMM_BLOCKING": "0"}).succeed()


@pytest.mark.parametrize(
    ("fault", "advice"), [("one device", "set_device"), ("sizes differ", "same unique_id and size")]
)
def test_a_failed_create_says_what_to_change(raw_ranks, fault, advice):
    def main(fault):
        identity = rank.raw().meet(nt.unique_id() if rank.index == 0 else b"")
        size, device = (2, 0) if fault == "one device" else (2 + rank.index, rank.index)
        with nt.Communicator.create(identity, rank.index, size, device=device) as comm:
            comm.wait_ready(3 if fault == "sizes differ" else 30)

    for process in raw_ranks(main, fault=fault).wait():
        assert process.code == 1 and advice in process.err.splitlines()[-1], process


def test_polling_tells_stuck_work_from_an_idle_communicator(raw_ranks):
    def main():
        from concurrent.futures import ThreadPoolExecutor

        me = rank.raw()
        stuck, idle = me.connect("stuck"), me.connect("idle")

        def ages():
            return [comm.busy_for(me.streams[comm]) for comm in (stuck, idle)]

        contexts = rank.contexts()  # NCCL 2.18 itself makes one on device 0.
        assert ages() == [0, 0]
        me.meet()
        if rank.index == 1:
            me.all_reduce(stuck)
            assert ages()[0] > 0
            time.sleep(0.5)
            waited, other = ThreadPoolExecutor().submit(ages).result(10)
            assert waited >= 0.5 and other == 0 and stuck.status() == idle.status()
            assert rank.contexts() == contexts
        me.meet()
        if rank.index == 0:
            me.all_reduce(stuck)
        rank.until(lambda: ages() == [0, 0])
        assert nt.teardown([stuck, idle]).clean

    raw_ranks(main).succeed()


def test_polling_never_takes_aborted_work_for_finished(raw_ranks):
    def main():
        import threading

        import pytest

        me = rank.raw()
        comm = me.connect("a")
        rank.idle() if rank.index else me.all_reduce(comm)
        with pytest.raises(ValueError, match="address of one, not 300"):
            comm.busy_for(300)
        threading.Timer(0.2, comm.abort).start()
        with pytest.raises(RuntimeError, match="a was aborted"):
            rank.until(lambda: not comm.busy_for(me.streams[comm]))
        rank.until(lambda: comm.status().phase == "closed")
        with pytest.raises(RuntimeError, match="a was aborted"):
            comm.busy_for(me.streams[comm])

    job = raw_ranks(main).wait(20, ranks=[0])
    assert job[0].code == 0, job


def test_a_stream_that_is_always_busy_is_not_stuck(ranks):
    def main():
        import pytest
        import torch

        stream, ages = torch.cuda.Stream(), []
        with nt.Communicator.create(nt.unique_id(), 0, 1) as comm, torch.cuda.stream(stream):
            rank.busy(0.3)
            for _ in range(10):
                previous = stream.record_event()
                rank.busy(0.3)
                previous.synchronize()
                ages.append(comm.busy_for(stream))
            with pytest.raises(ValueError, match="stream is on device 1"):
                comm.busy_for(torch.cuda.Stream(1))
        assert sum(age > 0 for age in ages) > 5 and max(ages) < 1.5, ages

    ranks(main, size=1).succeed()


def test_polling_spoils_no_capture_keeps_the_device_and_names_errors(ranks):
    def main():
        import pytest
        import torch

        comm = nt.Communicator.create(nt.unique_id(), 0, 1, device=1)
        comm.wait_ready()
        torch.cuda.set_device(2)
        assert comm.busy_for(0) == 0 and torch.cuda.current_device() == 2
        with pytest.raises(TypeError, match="stream must be"):
            comm.busy_for(None)
        torch.cuda.set_device(1)
        graph, values = torch.cuda.CUDAGraph(), rank.tensor()
        with torch.cuda.graph(graph):
            values += 1
            assert comm.busy_for(torch.cuda.current_stream()) == 0
        graph.reset()
        del values
        rank.device.simulatedStickyError()
        with pytest.raises(RuntimeError, match="CUDA error 700"):
            comm.busy_for(0)
        os._exit(0)

    ranks(main, size=1).succeed()
