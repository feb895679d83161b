"""Real devices. Run with `pytest -m gpu tests/gpu`; one GPU is enough.

With one GPU, two ranks share it as if they were on two hosts.
"""

import os

import pytest
import torch
import torch.distributed as dist

import nccl_teardown as nt
from benchmarks import stall
from nccl_teardown import _core
from nccl_teardown._cli import launch
from support import rank
from support.launcher import ROOT

pytestmark = pytest.mark.gpu


@pytest.fixture
def gpu_ranks(launcher_with):
    # Under `nccl-teardown simulate` this checks the tests themselves, and nothing about a GPU.
    assert _core.simulated() or launch.gpu_count() > 0, "tests/gpu needs a GPU"
    launcher = launcher_with("torch", "torch.distributed", simulated=False)
    hosts = {"NCCL_HOSTID": "host-{rank}"} if launch.gpu_count() == 1 else {}
    return lambda main, **options: launcher(main, env=hosts, **options)


@pytest.mark.parametrize("blocking", [False, True], ids=["nonblocking", "blocking"])
@pytest.mark.parametrize(("size", "stuck"), [(1, False), (2, False), (2, True)])
@pytest.mark.parametrize("wake", [False, True], ids=["default", "wake"])
def test_communicators(gpu_ranks, blocking, size, stuck, wake):
    def main(blocking, stuck, wake):
        me = rank.raw()
        comms = [me.connect(name, blocking=blocking) for name in "ab"]
        if stuck and rank.index == 0:
            for comm in comms:
                me.all_reduce(comm)
        me.meet()
        report = nt.teardown(comms, timeout=30, grace=2 if stuck else 20, wake_proxies=wake)
        assert report.released and all(map(me.is_idle, comms)), report
        assert rank.index != 0 or report.clean == (not stuck), report

    gpu_ranks(main, size=size, blocking=blocking, stuck=stuck, wake=wake).succeed(180)


@pytest.mark.skipif(not stall.available(), reason="the kernel that stalls a stream needs nvcc")
def test_a_stalled_stream_cannot_hold_the_call_and_the_teardown_ends_after_it(gpu_ranks):
    def main(root):
        import sys

        sys.path.append(root)
        from benchmarks import stall

        me = rank.raw()
        comm = me.connect("a")
        release = stall.stall(me.streams[comm], me.folder)
        result = comm.destroy(timeout=3)
        assert result.seconds < 5 and not me.is_idle(comm)
        # A free may or may not wait for work that is not NCCL's. The result must say which.
        assert result.released == (comm.status().phase == "closed")
        print(result)
        release()
        assert comm.destroy().released

    print(gpu_ranks(main, size=1, root=str(ROOT)).succeed(300)[0].out)


@pytest.mark.parametrize("stuck", [False, True], ids=["healthy", "stuck"])
def test_process_groups_twice(gpu_ranks, nccl_backend, stuck):
    def main(backend, stuck):
        for _ in range(2):
            _, group = rank.init(backend, 1)
            total = torch.ones(1024, device="cuda")
            dist.all_reduce(total)
            if stuck and rank.index == 0:
                rank.stall(group)
            report = nt.destroy_process_group(grace=3 if stuck else None)
            assert report.released and report.clean == (not stuck), report
            assert report.simulated or total.eq(2).all()

    gpu_ranks(main, backend=nccl_backend, stuck=stuck).succeed(180)


def test_a_failed_rank_ends_its_blocked_peer(gpu_ranks):
    def main():
        rank.init("nccl")
        rank.block() if rank.index == 0 else os.stat("absent")

    job = gpu_ranks(main, runner=[]).wait(180)
    assert job.codes == [1, 1] and "rank 1 failed: FileNotFoundError" in job[0].err, job
    assert "went_on" not in job[0].notes
