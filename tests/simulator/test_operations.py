"""What NCCL's operations do on the simulated device, on one host and between hosts."""

import os
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist

import nccl_teardown as nt
from support import rank
from support.launcher import QUIET_WATCHDOG, SEPARATE_HOSTS, run

placements = pytest.mark.parametrize(
    "env", [{}, SEPARATE_HOSTS | QUIET_WATCHDOG], ids=["one-host", "hosts"]
)


@pytest.mark.slow
@pytest.mark.parametrize("per_host", ["3", "2", "1"])
def test_small_operations_move_their_values(ranks, per_host):
    def main():
        def cuda(*values):
            return torch.tensor(values, device="cuda")

        def after(call, output, *arguments, **options):
            call(output, *arguments, **options)
            return output.tolist()

        rank.init("nccl")
        me = rank.index
        for _ in range(3):  # More steps than a connection has.
            assert after(dist.all_reduce, cuda(me + 0.5, 1.0)) == [4.5, 3]
            assert after(dist.all_reduce, cuda(me, -me), dist.ReduceOp.MAX) == [2, 0]
            assert after(dist.broadcast, cuda(me), 1) == [1]
            assert after(dist.reduce, cuda(me + 1), 2) == [6 if me == 2 else me + 1]
            assert after(dist.all_gather_into_tensor, cuda(9, 9, 9), cuda(me)) == [0, 1, 2]
            assert after(dist.reduce_scatter_tensor, cuda(9), cuda(1, 2, me)) == [[3, 6, 3][me]]
        assert after(dist.all_reduce, torch.ones(2, device="cuda")) == [3, 3]
        shares = cuda(*(10 * me + peer for peer in range(3)))
        assert after(dist.all_to_all_single, cuda(9, 9, 9), shares) == [me, 10 + me, 20 + me]
        parts = [cuda(7), cuda(8), cuda(9)]
        assert after(dist.scatter, cuda(0), parts if me == 1 else None, 1) == [7 + me]
        dist.gather(cuda(me), parts if me == 2 else None, 2)
        assert [part.item() for part in parts] == ([0, 1, 2] if me == 2 else [7, 8, 9])
        assert nt.destroy_process_group().clean

    variables = {"SIMULATED_RANKS_PER_HOST": per_host, "NCCL_DEBUG": "INFO"}
    job = ranks(main, size=3, env=variables).succeed()
    output = "".join(process.out + process.err for process in job)
    assert ("via NET/Socket" in output) == (per_host != "3")
    assert ("via SHM" in output) == (per_host != "1")
    assert "not modelled" not in output


@pytest.mark.slow
def test_events_time_the_wait_for_a_peer(ranks):
    def main():
        rank.init("nccl")
        dist.all_reduce(rank.tensor())
        torch.cuda.synchronize()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        rank.meet()
        time.sleep(0.3 * rank.index)
        dist.all_reduce(rank.tensor())
        end.record()
        end.synchronize()
        assert start.elapsed_time(end) >= 300
        assert nt.destroy_process_group().clean

    ranks(main).succeed()


@pytest.mark.slow
@placements
def test_a_send_or_receive_waits_for_its_own_peer_and_no_other(ranks, nccl_backend, env):
    def main(backend):
        def is_waiting(work):
            time.sleep(0.3)
            return not work.is_completed()

        def batch(*operations):
            return dist.batch_isend_irecv([dist.P2POp(*operation) for operation in operations])

        rank.init(backend)
        if rank.index == 2:
            rank.until(lambda: os.path.exists("done"))
            return nt.destroy_process_group().raise_for_status()
        peer, mine = 1 - rank.index, torch.tensor([rank.index + 1.0], device="cuda")
        theirs = torch.tensor([0.0], device="cuda")
        rank.size = 2
        for first in (None, 0, 1):  # The first round only connects the two.
            if first == peer:
                rank.meet()
            work = dist.isend(mine, 1) if rank.index == 0 else dist.irecv(theirs, 0)
            if first == rank.index:
                assert is_waiting(work)
                rank.meet()
            work.wait()
            torch.cuda.synchronize()
        for work in batch((dist.irecv, theirs, peer), (dist.isend, mine, peer)):
            work.wait()
        assert theirs.item() == peer + 1
        # One side groups what the other does in turn.
        operations = [(dist.isend, mine, peer), (dist.irecv, theirs, peer)]
        for group in [operations] if rank.index else [[one] for one in operations]:
            for work in batch(*group):
                work.wait()
            torch.cuda.synchronize()
        open("done", "w").close()
        nt.destroy_process_group().raise_for_status()

    ranks(main, size=3, env=env, backend=nccl_backend).succeed()


@pytest.mark.slow
@placements
def test_two_ranks_that_both_send_first_wait_until_the_abort(ranks, env):
    def main():
        rank.init("nccl")
        dist.send(rank.tensor(), 1) if rank.index == 0 else dist.recv(rank.tensor(), 0)
        torch.cuda.synchronize()
        dist.isend(rank.tensor(), 1 - rank.index)
        (result,) = nt.destroy_process_group(grace=1).results
        assert result.outcome == "aborted", result
        torch.cuda.synchronize()

    ranks(main, env=env).succeed()


@pytest.mark.slow
@pytest.mark.parametrize("operation", ["all_reduce", "irecv"])
def test_a_peer_that_dies_on_another_host_gives_a_network_error(ranks, operation):
    def main(operation):
        rank.init("nccl")
        dist.send(rank.tensor(), 0) if rank.index == 1 else dist.recv(rank.tensor(), 1)
        torch.cuda.synchronize()
        rank.meet()
        if rank.index == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        rank.stall() if operation == "all_reduce" else dist.irecv(rank.tensor(), 1)
        backend = dist.group.WORLD._get_backend(torch.device("cuda"))
        rank.until(lambda: backend.get_error().name == "COMM_ERROR", 30)
        assert rank.outcomes(nt.destroy_process_group(grace=2)) == [("aborted", "nccl_error")]

    if torch.cuda.nccl.version()[:2] < (2, 28):
        pytest.skip("NCCL 2.26 and 2.27 do not report a closed socket")
    job = ranks(main, env=SEPARATE_HOSTS | QUIET_WATCHDOG, operation=operation).wait()
    assert job.codes == [0, -9], job


@pytest.mark.slow
def test_the_exit_waits_for_a_watchdog_that_is_still_logging_the_error(ranks):
    def main():
        class SlowImport:  # The classic watchdog imports this to print a collective's stack.
            def find_spec(self, name, *_):
                time.sleep(2 * (name == "torch._inductor"))

        def has_failed():
            return dist.group.WORLD._get_backend(torch.device("cuda")).get_error().name != "SUCCESS"

        rank.init("nccl")
        if rank.index == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        sys.meta_path.insert(0, SlowImport())
        rank.stall()
        rank.until(has_failed, 30)
        assert nt.destroy_process_group(grace=2).released

    if torch.cuda.nccl.version()[:2] < (2, 28):
        pytest.skip("NCCL 2.26 and 2.27 do not report a closed socket")
    job = ranks(main, env=SEPARATE_HOSTS | QUIET_WATCHDOG).wait()
    assert job.codes == [0, -9], job[0].err[-1500:]


def test_the_option_places_ranks_by_their_rank_or_else_by_their_device():
    code = """
import ctypes, os
process = ctypes.CDLL(None)
process.getenv.restype = ctypes.c_char_p
process.cudaSetDevice(5)
print(process.getenv(b"NCCL_HOSTID").decode())
os.environ["RANK"] = "3"
print(process.getenv(b"NCCL_HOSTID").decode())
"""
    simulate = [sys.executable, "-m", "nccl_teardown", "simulate", "--ranks-per-host"]
    result = run(*simulate, "2", sys.executable, "-c", code, env={"NCCL_HOSTID": "inherited"})
    assert result.stdout.split() == ["simulated-host-2", "simulated-host-1"], result.stderr
    refused = run(*simulate, "0", "true")
    assert refused.returncode == 2 and "--ranks-per-host: must be" in refused.stderr


@pytest.mark.slow
def test_what_is_not_modelled_is_named_once_and_crashes_nothing(ranks):
    def main():
        import ctypes

        import pytest

        rank.init("nccl")
        for _ in range(2):
            dist.all_reduce(torch.empty(1 << 20, device="cuda"))
        dist.all_reduce(rank.tensor().half())
        dist.all_reduce(torch.empty(1 + rank.index, device="cuda"))
        torch.cuda.synchronize()
        square = torch.empty(4, 4, device="cuda")
        with pytest.raises(RuntimeError):
            torch.fft.fft(square)
        with pytest.raises(RuntimeError):
            torch.linalg.svd(square)
        with torch.profiler.profile():
            square.prod()  # torch compiles this kernel now.
        assert ctypes.CDLL(None).cudaIpcGetMemHandle(None, None) == 801
        assert nt.destroy_process_group().clean

    said = ranks(main).succeed()[0].err
    for name in (
        "64 KiB",
        "16-bit",
        "that differ",
        "cuFFT",
        "cuSOLVER",
        "CUPTI",
        "IpcGetMemHandle",
    ):
        assert sum("not modelled" in line and name in line for line in said.splitlines()) == 1, said
