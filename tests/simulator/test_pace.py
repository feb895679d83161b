"""The switches that make the simulated device take time. Each test checks a least duration."""

import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import nccl_teardown as nt
from nccl_teardown._cli.simulate import pace
from support import rank
from support.launcher import run


def test_with_no_switch_a_kernel_has_ended_when_its_launch_returns(ranks):
    def main():
        tensor = rank.tensor()
        for _ in range(100):
            tensor.add_(1)
            assert torch.cuda.current_stream().query()

    ranks(main, size=1).succeed()


@pytest.mark.slow
@pytest.mark.parametrize("work", ["kernel", "matmul", "graph"])
def test_the_host_runs_ahead_of_timed_work(ranks, work):
    def main(work):
        square, graph = torch.empty(4, 4, device="cuda"), torch.cuda.CUDAGraph()
        square @ square
        with torch.cuda.graph(graph):
            square.add_(1)
        launch = {"kernel": square.neg_, "matmul": lambda: square @ square, "graph": graph.replay}
        began = time.monotonic()
        for _ in range(5):
            launch[work]()
        assert not torch.cuda.current_stream().query()
        torch.cuda.synchronize()
        assert time.monotonic() - began >= 1

    ranks(main, size=1, env=pace(kernel_time=0.2), work=work).succeed()


def test_a_collective_takes_its_time_after_its_last_rank_has_come(ranks):
    def main():
        rank.init("nccl")
        total = torch.ones(2, device="cuda")
        time.sleep(rank.index)
        rank.note(came=time.time())
        dist.all_reduce(total)
        assert total.tolist() == [2, 2]
        rank.note(ended=time.time())

    early, late = ranks(main, env=pace(collective_time=0.5)).succeed()
    assert early.notes["ended"] - late.notes["came"] >= 0.5


def test_an_abort_ends_a_timed_collective(ranks):
    def main():
        rank.init("nccl")
        rank.pace(collective_time=200)
        dist.all_reduce(rank.tensor())
        assert nt.destroy_process_group(mode="abort").released
        torch.cuda.synchronize()

    ranks(main).succeed()


@pytest.mark.slow
@pytest.mark.parametrize("gil", ["held", "released"])
def test_a_launch_blocks_while_the_queue_is_full(ranks, gil):
    def main(gil):
        import ctypes

        launch = (ctypes.PyDLL if gil == "held" else ctypes.CDLL)(None).simulatedKernel
        launch.argtypes, ticks = [ctypes.c_void_p, ctypes.c_double], []

        def tick():
            while True:
                ticks.append(time.monotonic())
                time.sleep(0.01)

        threading.Thread(target=tick, daemon=True).start()
        began = time.monotonic()
        for seconds in (3, 0, 0, 0):
            assert launch(None, seconds) == 0
        assert time.monotonic() - began >= 3
        assert any(began + 1.5 < moment < began + 2.9 for moment in ticks) == (gil == "released")

    ranks(main, size=1, env=pace(launch_queue=3), gil=gil).succeed()


@pytest.mark.slow
def test_a_compiled_kernel_takes_time_and_its_launch_blocks(ranks, tmp_path):
    def main():
        compiled, tensor = torch.compile(lambda x: x.sin() + 1), rank.tensor()
        compiled(tensor)
        rank.pace(kernel_time=0.2, launch_queue=2)
        began = time.monotonic()
        for _ in range(7):
            compiled(tensor)
        assert time.monotonic() - began >= 1

    (process,) = ranks(main, size=1, env=rank.COMPILER).succeed(200)
    assert "not modelled" not in process.err


def test_a_time_that_makes_no_sense_is_refused(raw_ranks):
    def main():
        import ctypes

        for seconds in map(ctypes.c_double, (-1, float("nan"), 1e9)):
            assert rank.device.simulatedKernel(None, seconds) == 1
            assert rank.device.simulatedPace(seconds, ctypes.c_double(0), 0) == 1
        assert rank.device.simulatedPace(ctypes.c_double(0), ctypes.c_double(0), -1) == 1

    raw_ranks(main, size=1).succeed()


def test_the_commands_switches_reach_the_device():
    program = (
        "import ctypes, time; cuda = ctypes.CDLL(None); began = time.monotonic()\n"
        "for _ in range(3): cuda.cuLaunchKernel(*[None] * 11)\n"
        "assert time.monotonic() - began >= 0.6"
    )
    switches = ["--kernel-time", "300ms", "--launch-queue", "1"]
    result = run(
        sys.executable, "-m", "nccl_teardown", "simulate", *switches, sys.executable, "-c", program
    )
    assert result.returncode == 0, result.stderr
