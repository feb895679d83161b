"""The faults of the simulated device, and what a teardown makes of them."""

import threading
import time

import pytest
import torch
import torch.distributed as dist

import nccl_teardown as nt
from support import rank
from support.launcher import QUIET_WATCHDOG, RECORDER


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


def test_a_communicator_that_leaks_on_a_dead_context_is_not_called_released(raw_ranks):
    def main():
        comm = rank.raw().connect("a")
        before = rank.live_blocks()
        rank.device.simulatedStickyError()
        rank.note(released=comm.abort(timeout=5).released, freed=rank.live_blocks() < before)

    notes = raw_ranks(main, size=1).wait()[0].notes
    assert notes["released"] == notes["freed"]


def test_the_deadline_holds_while_the_driver_blocks(ranks):
    def main():
        rank.init("nccl")
        rank.device.simulatedBlockCall(b"cudaGetDevice")
        rank.note(calling=True)
        rank.note(report=nt.destroy_process_group(timeout=1))

    job = ranks(main, size=1)
    job.wait_for_note("calling")
    assert job.until(lambda: "report" in job[0].notes, 4)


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


def test_groups_on_a_dead_context_are_neither_released_nor_restartable(ranks, nccl_backend):
    def main(backend):
        nt.install()
        rank.init(backend, 1)
        rank.device.simulatedStickyError()
        first, second = nt.destroy_process_group(timeout=5), nt.destroy_process_group()
        assert not (first.released or first.restartable or second.restartable), first
        assert all("context is dead" in result.detail for result in first.results), first

    job = ranks(main, size=1, backend=nccl_backend).succeed()
    assert not any("aborted" in message for message in job[0].messages), job


@pytest.mark.parametrize(
    "call", ["cudaEventQuery", "cudaSetDevice", "cuCtxGetDevice", "cuDevicePrimaryCtxGetState"]
)
@pytest.mark.slow
def test_the_deadline_holds_with_work_pending_whichever_call_blocks(ranks, nccl_backend, call):
    def main(backend, call):
        rank.init(backend)
        if rank.index == 1:
            rank.idle()
        rank.stall()
        assert rank.device.simulatedBlockCall(call.encode()) == 0
        rank.note(calling=True)
        rank.note(report=nt.destroy_process_group(timeout=2))

    job = ranks(main, backend=nccl_backend, call=call, env=RECORDER)
    job.wait_for_note("calling")
    assert job.until(lambda: "report" in job[0].notes, 6), job


@pytest.mark.slow
def test_a_thread_that_stays_in_its_first_recv_is_reported(ranks):
    def main():
        def tear_down():
            time.sleep(1)
            report = nt.destroy_process_group(mode="abort", timeout=5)
            rank.note(report=report)

        torch.cuda.set_device(rank.index)
        dist.init_process_group("nccl")
        if rank.index == 1:
            rank.idle()
        threading.Thread(target=tear_down).start()
        dist.recv(rank.tensor(), 1)

    job = ranks(main)
    report = job.wait_for_note("report")
    assert not (report["released"] or report["restartable"]), report
    (result,) = report["results"]
    assert result["outcome"] == "abandoned" and result["detail"] in job[0].err, job


def test_a_free_that_ends_after_the_deadline_is_not_logged_as_if_it_had_been_in_time(ranks):
    def main():
        from nccl_teardown._torch.seam import Torch

        rank.init("nccl")
        Torch.nccl_library = lambda torch, real=Torch.nccl_library: (time.sleep(2), real())[1]
        assert rank.outcomes(nt.destroy_process_group(timeout=1)) == [("abandoned", "deadline")]
        rank.until(lambda: not dist.is_initialized())
        time.sleep(1.5)

    messages = ranks(main, size=1).succeed()[0].messages
    first, *later = (line for line in messages if "diagnosis: " not in line)
    assert "abandoned" in first and later and all("after the deadline" in line for line in later)


@pytest.mark.slow
def test_finished_batches_and_past_worlds_are_not_blamed(ranks, nccl_backend):
    def main(backend):
        from nccl_teardown._job.current import current

        rank.init(backend)
        if rank.index == 0:
            rank.stall()
        nt.destroy_process_group(mode="abort")
        _, pipeline, stuck = rank.init(backend, 2)
        for group in (pipeline, stuck):
            rank.pass_along(group)
        if rank.index == 0:
            dist.batch_isend_irecv([dist.P2POp(dist.irecv, rank.tensor(), 1, stuck)])
            rank.until(lambda: current().torch.pending_work().keys() == {stuck.group_name}, 10)
        rank.meet()
        nt.destroy_process_group(mode="abort")

    if nccl_backend == "nccl2":
        pytest.skip("where this is not the default backend, it has no flight recorder")
    ranks(main, backend=nccl_backend, env=RECORDER).succeed()


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.16", reason="it has no reconfigurable NCCL groups")
def test_an_abort_frees_a_reconfigurable_group_that_torch_would_only_revoke(ranks):
    def main():
        torch.cuda.set_device(rank.index)
        tensor, before = rank.tensor(), rank.live_blocks()
        dist.init_process_group("nccl", enable_reconfigure=True)
        store = dist.distributed_c10d._get_default_store()
        store.set(str(rank.index), dist._get_reconfigure_handle())
        dist._reconfigure(uuid=1, handles=[store.get(str(r)).decode() for r in range(2)]).wait()
        dist.all_reduce(tensor)
        torch.cuda.synchronize()
        assert rank.live_blocks() > before
        assert nt.destroy_process_group(mode="abort").released and rank.live_blocks() == before

    ranks(main).succeed()


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "order"), [("destroy", "pool"), ("abort", "free")])
def test_nvshmems_pool_is_released_in_torchs_order(ranks, mode, order):
    """With a stand-in for NVSHMEM."""

    def main(mode):
        from nccl_teardown._teardown.free import BackendFrees

        def free(*arguments, real=BackendFrees._free):
            seen.append("free")
            return real(*arguments)

        seen, BackendFrees._free = [], free
        torch._C._distributed_c10d._release_nvshmem_team_pool = lambda name: seen.append("pool")
        rank.init("nccl")
        nt.destroy_process_group(mode=mode)
        rank.until(lambda: "pool" in seen)
        rank.note(first=seen[0])

    assert ranks(main, size=1, mode=mode).succeed()[0].notes["first"] == order


def test_a_torchcomms_communicator_is_finalized_and_leaves_its_registry(ranks):
    """With a stand-in for torchcomms."""

    def main():
        from types import SimpleNamespace

        world = dist.distributed_c10d._world
        comm = SimpleNamespace(finalize=lambda: rank.note(finalized=True))
        wrapper = type("Wrapper", (), {"get_comm": lambda _: comm, "shutdown": lambda _: None})()
        from nccl_teardown._torch import registries

        rank.init("gloo")
        registries.backends_of = lambda group: [wrapper]
        type(world).comms = [comm]
        assert nt.destroy_process_group().clean and world.comms == []

    assert ranks(main, size=1).succeed()[0].notes == {"finalized": True}
