"""Real devices, with the most informative checks first. Run them with `python -m scripts.gpu`.

One GPU is enough: two ranks then share it, as if they were on two hosts. Whatever a rank notes
goes into the report as a measurement.
"""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import nccl_teardown as nt
from nccl_teardown import _core
from nccl_teardown._bench import stall
from nccl_teardown._cli import launch
from nccl_teardown._cli.simulate import pace
from support import rank
from support.comparison import WAYS, compare
from support.launcher import QUIET_WATCHDOG, RECORDER

pytestmark = pytest.mark.gpu
both_modes = pytest.mark.parametrize("blocking", [False, True], ids=["nonblocking", "blocking"])


@pytest.fixture
def gpu_ranks(launcher_with, record_property):
    # Under `nccl-teardown simulate` this checks the tests themselves, and nothing about a GPU.
    assert _core.simulated() or launch.gpu_count() > 0, "tests/gpu needs a GPU"
    launcher, jobs = launcher_with("torch", "torch.distributed", simulated=False), []
    hosts = {"NCCL_HOSTID": "host-{rank}"} if launch.gpu_count() < 2 else {}

    def start(main, watchdog=QUIET_WATCHDOG, env=None, **options):
        variables = hosts | watchdog | {"NCCL_DEBUG": "WARN"} | (env or {})
        jobs.append(launcher(main, env=variables, **options))
        return jobs[-1]

    yield start
    for job in jobs:
        for name, value in job[0].notes.items():
            record_property(name, value)


def test_one_rank_destroys_and_aborts_in_both_modes(gpu_ranks):
    def main():
        me = rank.raw()
        for blocking in (False, True):
            for mode, outcome in (("destroy", "destroyed"), ("abort", "aborted")):
                report = nt.teardown([me.connect("a", blocking=blocking)], mode=mode)
                assert rank.outcomes(report) == [(outcome, "requested")], report
                rank.note(**{f"{mode} seconds, blocking={blocking}": report.seconds})

    gpu_ranks(main, size=1).succeed()


@both_modes
def test_two_ranks_destroy_abort_and_release_stuck_work(gpu_ranks, blocking):
    def main(blocking):
        me = rank.raw()
        for case in ("destroy", "abort", "stuck"):
            comms = [me.connect(name, blocking=blocking) for name in "ab"]
            if case == "stuck" and rank.index == 0:
                for comm in comms:
                    me.all_reduce(comm)
            me.meet()
            options = {"grace": 2} if case == "stuck" else {"mode": case}
            report = nt.teardown(comms, timeout=15, **options)
            rank.note(**{f"{case} seconds": report.seconds})
            assert report.released and all(map(me.is_idle, comms)), report
            assert rank.index != 0 or report.clean == (case != "stuck"), report

    gpu_ranks(main, blocking=blocking).succeed()


def test_the_early_wake_leaves_a_live_communicator_right(gpu_ranks):
    def main():
        from support import wake_rounds

        wake_rounds.run(frees=16)

    gpu_ranks(main).succeed(80)


def test_process_groups_healthy_stuck_and_healthy_again(gpu_ranks, nccl_backend):
    def main(backend):
        for case in ("healthy", "stuck", "again"):
            _, group = rank.init(backend, 1)
            total = torch.ones(1024, device="cuda")
            dist.all_reduce(total)
            assert total.tolist() == [2] * 1024
            if case == "stuck" and rank.index == 0:
                rank.stall(group)
            report = nt.destroy_process_group(timeout=15, grace=2 if case == "stuck" else None)
            rank.note(**{f"{case} seconds": report.seconds})
            assert report.released and report.clean == (case != "stuck"), report

    gpu_ranks(main, backend=nccl_backend).succeed()


def test_a_failed_rank_ends_its_blocked_peer(gpu_ranks):
    def main():
        rank.init("nccl")
        rank.block() if rank.index == 0 else os.stat("absent")

    job = gpu_ranks(main, runner=[]).wait()
    assert job.codes == [1, 1] and "rank 1 failed: FileNotFoundError" in job[0].err, job
    assert "went_on" not in job[0].notes


@pytest.fixture
def compiler(tmp_path_factory):
    """All ranks share one cache, so that a kernel is compiled once."""
    cache = tmp_path_factory.mktemp("compiled")
    return rank.COMPILER | {"TORCHINDUCTOR_CACHE_DIR": str(cache), "TRITON_CACHE_DIR": str(cache)}


def test_a_healthy_gpu_bound_job_ends_as_it_does_plainly(gpu_ranks, compiler):
    def main():
        rank.init("nccl")
        compiled, tensor = torch.compile(lambda x: x.sin() + 1), rank.tensor()
        compiled(tensor)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            tensor.add_(1)
            time.sleep(2)
        rank.meet()
        rank.busy(6)
        longest = 0
        for _ in range(3000):  # More than a driver's launch queue holds.
            began = time.monotonic()
            compiled(tensor)
            longest = max(longest, time.monotonic() - began)
        rank.note(**{"longest launch, seconds": longest})
        graph.replay()
        dist.all_reduce(total := torch.ones(1, device="cuda"))
        rank.save("result", (total.item(), "a launch blocked" if longest > 1 else "none blocked"))
        rank.busy(2)
        dist.all_reduce(total)
        dist.destroy_process_group()

    torchruns_default = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    env = compiler | torchruns_default | pace(launch_queue=1024) | {"NCCL_DEBUG": ""}
    plain = compare(gpu_ranks, main, ways={"runner": WAYS["runner"]}, env=env)
    assert plain is not None and plain.codes == [0, 0], plain
    assert set(plain.files.values()) == {"(2.0, 'a launch blocked')\n"}


def test_a_victim_that_is_blocked_in_a_compiled_kernels_launch_is_ended(gpu_ranks, compiler):
    def main():
        rank.init("nccl")
        compiled, tensor = torch.compile(lambda x: x.sin() + 1), rank.tensor()
        compiled(tensor)
        rank.meet()
        if rank.index == 1:
            time.sleep(3)
            os.stat("absent")
        dist.all_reduce(tensor)
        for _ in range(100_000):
            compiled(tensor)
        rank.note(went_on=True)

    env = compiler | pace(launch_queue=1024) | {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    job = gpu_ranks(main, runner=["--preempt-timeout=3"], env=env).wait(80, ranks=[1])
    os.kill(job[0].pid, signal.SIGTERM) if job[0].code is None else None  # As a launcher would.
    assert job.wait(10).codes in ([1, 1], [-signal.SIGTERM, 1]) and "went_on" not in job[0].notes, (
        job
    )


def test_abort_after_wakes_a_blocked_thread_through_revoke(gpu_ranks):
    def main():
        from nccl_teardown._base import library

        assert library.load().can_revoke, "this NCCL is too old for it"
        _, link = rank.init("nccl", 1, eager=True)
        if rank.index == 0:
            began = time.monotonic()
            try:
                with nt.abort_after(2, link):
                    dist.all_reduce(rank.tensor(), group=link)
                    torch.cuda.synchronize()
            except nt.AbortedError as error:
                rank.note(released=error.report.released, phases=error.report.phases)
            rank.note(seconds=time.monotonic() - began)
        rank.meet()
        nt.destroy_process_group(link, mode="abort")
        dist.all_reduce(total := torch.ones(1, device="cuda"))
        assert total.item() == 2

    notes = gpu_ranks(main, runner=[], env=RECORDER).succeed()[0].notes
    assert notes["released"] and notes["phases"]["revoke"] > 0, notes


def test_a_collective_that_times_out_ends_the_job_after_its_save(gpu_ranks):
    def main():
        from datetime import timedelta

        rank.init("nccl", timeout=timedelta(seconds=10))
        rank.slow_save(16)
        rank.idle() if rank.index else rank.block()

    job = gpu_ranks(main, {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}, runner=["--preempt-timeout=2"])
    assert job.wait().codes == [1, 1] and job[0].notes.keys() == {"blocked", "saved"}, job


def test_a_short_benchmark_against_torch(record_property):
    from nccl_teardown._bench import cases, latency, processes

    processes.preload()
    medians = {}
    for contender in ("ours", "torch destroy"):
        row = latency.measure(
            cases.Case("nccl", "healthy", 8, contender), repeats=3, allowance=0, remake=False
        )
        print(row)  # The report keeps this, even if the next contender is cut off.
        assert row["status"] == "ok", row
        medians[contender] = row["median"]
        record_property(f"{contender}, seconds for 8 groups", [t["seconds"] for t in row["trials"]])
    record_property("times faster than torch", medians["torch destroy"] / medians["ours"])


def test_the_two_phase_abort_releases_a_blocked_finalize(gpu_ranks):
    def main():
        me = rank.raw()
        comm = me.connect("a", blocking=True)
        if rank.index == 1:
            rank.idle()
        assert comm._library.aborts_in_two_phases, "this NCCL is too old for it"
        me.all_reduce(comm)
        pending = nt.start_teardown([comm], timeout=15, grace=2)
        time.sleep(1)
        assert not pending.done()
        rank.note(result=str(pending.wait().results[0]))
        assert rank.outcomes(pending.wait()) == [("aborted", "grace_expired")] and me.is_idle(comm)

    job = gpu_ranks(main).wait(ranks=[0])
    assert job[0].code == 0, job


def test_send_and_receive_healthy_and_stuck(gpu_ranks, nccl_backend):
    def main(backend):
        for case in ("healthy", "stuck"):
            rank.init(backend)
            tensor = torch.tensor([rank.index + 1.0], device="cuda")
            dist.send(tensor, 0) if rank.index == 1 else dist.recv(tensor, 1)
            assert tensor.item() == 2
            rank.pass_along()
            if case == "stuck" and rank.index == 0:
                dist.irecv(tensor, 1)
            report = nt.destroy_process_group(timeout=15, grace=2 if case == "stuck" else None)
            rank.note(**{f"{case} seconds": report.seconds})
            assert report.released and report.clean == (case == "healthy"), report

    gpu_ranks(main, backend=nccl_backend).succeed()


def test_the_device_memory_comes_back(gpu_ranks):
    def main():
        def free_bytes():
            me.meet()
            free = torch.cuda.mem_get_info(me.device)[0]
            me.meet()
            return free

        me = rank.raw()
        me.connect("loads NCCL's kernels, which stay").destroy()
        for mode in ("destroy", "abort"):
            before = free_bytes()
            comms = [me.connect(name) for name in "abcd"]
            taken = before - free_bytes()
            assert nt.teardown(comms, mode=mode).clean
            kept = before - free_bytes()
            rank.note(**{f"bytes taken, {mode}": taken, f"bytes kept, {mode}": kept})
            assert kept < taken / 10

    gpu_ranks(main).succeed()


def test_a_release_gives_the_memory_back_and_a_rebuild_works(gpu_ranks):
    def main():
        def free_bytes():
            rank.meet()
            free = torch.cuda.mem_get_info()[0]
            rank.meet()
            return free

        groups = rank.init("nccl", 3)
        nt.release().raise_for_status()  # NCCL's kernels stay loaded.
        before, began = free_bytes(), time.monotonic()
        nt.rebuild(timeout=60)
        rank.note(rebuild_seconds=time.monotonic() - began)
        for group in groups:
            dist.all_reduce(values := torch.ones(8, device="cuda"), group=group)
            assert values.tolist() == [2] * 8
        taken, report = before - free_bytes(), nt.release()
        kept = before - free_bytes()
        rank.note(seconds=report.seconds, taken=taken, kept=kept, reported=report.freed_bytes)
        assert report.clean and kept < taken / 10

    gpu_ranks(main, runner=[]).succeed()


def test_a_live_graph_named_and_found(gpu_ranks):
    def main():
        for how in ("named", "found"):
            rank.init("nccl")
            tensor, graph = rank.tensor(), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                dist.all_reduce(tensor)
            graph.replay()
            torch.cuda.synchronize()
            report = nt.destroy_process_group(timeout=15, graphs=[graph] * (how == "named"))
            rank.note(**{f"{how} seconds": report.seconds, f"{how} notes": report.notes})
            assert report.clean, report
            del graph

    gpu_ranks(main).succeed()


@pytest.mark.skipif(not stall.available(), reason="the kernel that stalls a stream needs nvcc")
def test_a_stalled_stream_cannot_hold_the_call_and_the_teardown_ends_after_it(gpu_ranks):
    def main():
        from nccl_teardown._bench import stall

        me = rank.raw()
        comm = me.connect("a")
        release = stall.stall(me.streams[comm], me.folder)
        # Asked first, since a free that waits in the driver can block every other call into it.
        assert not me.is_idle(comm)
        result = comm.destroy(timeout=3)
        rank.note(result=str(result))
        assert result.seconds < 5
        # A free may or may not wait for work that is not NCCL's. The result must say which.
        assert result.released == (comm.status().phase == "closed")
        release()
        assert comm.destroy().released

    gpu_ranks(main, size=1).succeed()


def test_a_sticky_error_cannot_hold_the_call(gpu_ranks):
    def main():
        import pytest

        comm = rank.raw().connect("a")
        rank.init("nccl")
        with pytest.raises(RuntimeError, match="CUDA error"):
            if nt.Report().simulated:
                rank.device.simulatedStickyError()
            rank.tensor()[torch.tensor([99], device="cuda")]  # An assertion fails on the device.
            torch.cuda.synchronize()
        groups, raw = nt.destroy_process_group(timeout=5), comm.destroy(timeout=5)
        rank.note(groups=str(groups), raw=str(raw), seconds=max(groups.seconds, raw.seconds))
        rank.note(released=groups.released or raw.released)

    (process,) = gpu_ranks(main, size=1).wait()
    assert process.notes.get("released") is False and process.notes["seconds"] < 7, process


def test_a_registered_pool_destroyed_and_aborted(gpu_ranks):
    def main():
        for mode in ("destroy", "abort"):
            (world,) = rank.init("nccl", eager=True)
            device = torch.device("cuda", torch.cuda.current_device())
            backend = world._get_backend(device)
            # torch offers NCCL's allocator only on a device with multicast.
            allocators = [backend.mem_allocator] if backend.supports_tensor_alloc(device) else []
            pool = torch.cuda.MemPool(*allocators)
            with torch.cuda.use_mem_pool(pool):
                tensor = torch.empty(1024, device=device)
            backend.register_mem_pool(pool)
            dist.all_reduce(tensor)
            torch.cuda.synchronize()
            rank.meet()
            report = nt.destroy_process_group(timeout=15, mode=mode)
            rank.note(**{f"{mode} seconds": report.seconds, "NCCL's allocator": bool(allocators)})
            assert report.clean, report
            # The classic backend crashes if a pool that is still registered dies after its group,
            # also when that was destroyed by torch itself.
            nt._core.leak((tensor, pool))

    gpu_ranks(main).succeed()


def test_the_cpu_that_waiting_takes(gpu_ranks):
    def main():
        def cores(call):
            cpu, wall = time.process_time(), time.monotonic()
            return call(), (time.process_time() - cpu) / (time.monotonic() - wall)

        rank.init("nccl")
        if rank.index == 1:
            rank.idle()
        rank.stall()
        _, alone = cores(lambda: time.sleep(2))
        report, waiting = cores(lambda: nt.destroy_process_group(timeout=15, grace=3))
        rank.note(**{"cores, stuck work alone": alone, "cores, with the teardown": waiting})
        assert report.released and report.seconds > 2, report

    job = gpu_ranks(main).wait(ranks=[0])
    assert job[0].code == 0, job
