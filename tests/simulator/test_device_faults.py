"""The faults of the simulated device, and what a teardown makes of them."""

import threading
import time

import pytest
import torch
import torch.distributed as dist

import nccl_teardown as nt
from support import rank
from support.launcher import QUIET_WATCHDOG


def test_a_sticky_error_ends_the_devices_work_and_stays(ranks):
    def main():
        import pytest

        me = rank.raw()
        comm = me.connect("a")
        if rank.index == 1:
            rank.idle()
        tensor = rank.tensor()
        me.all_reduce(comm)
        threading.Timer(0.3, rank.device.simulatedStickyError).start()
        for call in (torch.cuda.synchronize, tensor.tolist, torch.cuda.Event().record):
            with pytest.raises(RuntimeError, match="illegal memory access"):
                call()
        assert me.cuda.cuCtxSynchronize() == 700
        assert rank.device.cudaSetDevice(3) == 0 and me.cuda.cuCtxSynchronize() == 0

    job = ranks(main).wait(ranks=[0])
    assert job[0].code == 0, job


def test_a_call_blocks_until_the_test_lets_it_go(raw_ranks):
    def main():
        assert rank.device.simulatedBlockCall(b"cudaNoSuchCall") == 1
        assert rank.device.simulatedBlockCall(b"cuCtxSynchronize") == 0
        caller = threading.Thread(target=rank.device.cuCtxSynchronize)
        caller.start()
        rank.until(rank.device.simulatedBlockedCalls)
        assert rank.device.cudaDeviceSynchronize() == 0 and caller.is_alive()
        rank.device.simulatedBlockCall(None)
        caller.join(30)
        assert not caller.is_alive()

    raw_ranks(main, size=1).succeed()


def test_a_synchronize_during_a_capture_fails_and_spoils_the_capture(raw_ranks):
    def main():
        from ctypes import byref, c_void_p

        cuda, stream, graph = rank.device, c_void_p(), c_void_p()
        cuda.cudaStreamCreate(byref(stream))
        for call in (
            cuda.cudaDeviceSynchronize,
            cuda.cudaStreamSynchronize,
            cuda.cudaStreamQuery,
            None,
        ):
            assert cuda.cudaStreamBeginCapture(stream, 0) == 0
            assert call is None or call(stream) == 900
            assert cuda.cudaStreamEndCapture(stream, byref(graph)) == (901 if call else 0)
            assert cuda.cudaDeviceSynchronize() == 0

    raw_ranks(main, size=1).succeed()


def test_a_raw_teardown_keeps_its_deadline_while_a_driver_call_blocks(raw_ranks):
    def main():
        comm = rank.raw().connect("a")
        rank.device.simulatedBlockCall(b"cudaFree")
        result = comm.destroy(timeout=2)
        assert result.outcome == "abandoned" and result.seconds < 4, result
        rank.device.simulatedBlockCall(None)
        assert comm.destroy().released

    raw_ranks(main, size=1).succeed()


def test_a_teardown_returns_after_a_sticky_error(ranks):
    def main():
        rank.init("nccl")
        rank.device.simulatedStickyError()
        report = nt.destroy_process_group(timeout=5)
        rank.note(clean=report.clean, left=dist.is_initialized())

    job = ranks(main, size=1, env=QUIET_WATCHDOG).wait()
    assert job[0].notes == {"clean": False, "left": False}, job


@pytest.mark.xfail(raises=AssertionError, reason="NCCL hides the frees that fail on a dead context")
def test_a_communicator_that_leaks_on_a_dead_context_is_not_called_released(raw_ranks):
    def main():
        comm = rank.raw().connect("a")
        before = rank.live_blocks()
        rank.device.simulatedStickyError()
        rank.note(released=comm.abort(timeout=5).released, freed=rank.live_blocks() < before)

    notes = raw_ranks(main, size=1).wait()[0].notes
    assert notes["released"] == notes["freed"]


@pytest.mark.xfail(raises=AssertionError, reason="the device is looked up on the caller's thread")
def test_the_deadline_holds_while_the_driver_blocks(ranks):
    def main():
        rank.init("nccl")
        rank.device.simulatedBlockCall(b"cudaGetDevice")
        rank.note(calling=True)
        rank.note(report=nt.destroy_process_group(timeout=1))

    job = ranks(main, size=1)
    job.wait_for_note("calling")
    assert job.until(lambda: "report" in job[0].notes, 4)


@pytest.mark.xfail(raises=AssertionError, reason="the drain synchronizes the device even to abort")
def test_aborting_a_subgroup_spares_a_capture_on_another_stream(ranks):
    def main():
        from ctypes import byref, c_void_p

        _, group = rank.init("nccl", 1)
        stream = c_void_p(torch.cuda.Stream().cuda_stream)
        rank.device.cudaStreamBeginCapture(stream, 2)
        nt.destroy_process_group(group, mode="abort")
        time.sleep(0.1)
        rank.note(error=rank.device.cudaStreamEndCapture(stream, byref(c_void_p())))

    assert ranks(main, size=1).wait()[0].notes["error"] == 0
