"""`status` of torch's groups, with the real NCCL on the simulated device."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import nccl_teardown as nt
from support import rank
from support.launcher import QUIET_WATCHDOG, RECORDER, SEPARATE_HOSTS


def stuck_then_idle_then_closed(backend):
    from concurrent.futures import ThreadPoolExecutor

    world, idle, stuck = rank.init(backend, 2)
    rank.until(lambda: nt.status(world).busy_for == 0)
    assert nt.status(idle) == (nt.Phase.READY, nt.NcclResult.SUCCESS)
    rank.meet()
    for _ in range(3):  # An idle answer is remembered, and must not outlive new work.
        if rank.index == 0:
            assert nt.status(stuck).busy_for == 0
            work = rank.stall(stuck, backend)
            assert nt.status(stuck).busy_for > 0
            time.sleep(0.3)
            assert 0.3 <= ThreadPoolExecutor().submit(nt.status, stuck).result(10).busy_for < 10
            assert nt.status(world).busy_for >= 0.3 and nt.status(idle).busy_for == 0
        rank.meet()
        if rank.index == 1:
            work = rank.stall(stuck, backend)
        work.wait()
        rank.until(lambda: nt.status(stuck).busy_for == 0, limit=10)
        rank.meet()
    assert nt.teardown([idle, stuck], mode={stuck: "abort"}).released
    for group, outcome, busy_for in ((idle, "destroyed", 0), (stuck, "aborted", None)):
        status = nt.status(group)
        assert (status.phase, status.outcome, status.busy_for) == ("closed", outcome, busy_for)
    assert nt.status(world).phase == "ready" and nt.teardown(world).clean
    assert nt.status(world).outcome == nt.status(dist.group.WORLD).outcome == "destroyed"


def test_it_tells_stuck_from_idle_from_closed(ranks, nccl_backend):
    ranks(stuck_then_idle_then_closed, env=RECORDER, backend=nccl_backend).succeed()


def test_it_does_so_for_gloo(ranks):
    if torch.__version__ < (2, 8):
        pytest.skip("torch 2.7 keeps no records of Gloo")
    ranks(stuck_then_idle_then_closed, env=RECORDER, backend="gloo").succeed()


def test_an_idle_group_is_polled_without_reading_the_records(ranks, nccl_backend):
    def main(backend):
        from nccl_teardown._torch import backlog

        (world,) = rank.init(backend)
        rank.until(lambda: nt.status(world).busy_for == 0)
        readings, read = [], backlog._Recorder._read
        backlog._Recorder._read = lambda *arguments: readings.append(1) or read(*arguments)
        began = time.monotonic()
        assert {nt.status(world).busy_for for _ in range(1000)} == {0}
        assert len(readings) <= 1 + time.monotonic() - began
        assert nt.teardown(world).clean

    ranks(main, env=RECORDER, backend=nccl_backend).succeed()


def test_it_never_says_idle_while_work_is_unfinished(ranks, nccl_backend):
    def main(backend):
        world, group = rank.init(backend, 1)
        rank.pace(collective_time=0.02)
        for step in range(40):
            if step % 2:
                work = dist.all_reduce(rank.tensor(), group=group, async_op=True)
            else:
                work = (dist.irecv if rank.index else dist.isend)(
                    rank.tensor(), 1 - rank.index, group
                )
            limit = time.monotonic() + 20
            while nt.status(world if step % 3 else group).busy_for != 0:
                assert time.monotonic() < limit
            assert work.is_completed(), step
        assert nt.teardown(world).clean

    ranks(main, env=RECORDER, backend=nccl_backend).succeed()


def test_a_thread_that_is_always_in_some_call_is_not_stuck(ranks):
    def main():
        (world,) = rank.init()
        ages, done = [], threading.Event()

        def poll():
            while not done.wait(0.3):
                ages.append(nt.status(world).busy_for)

        threading.Thread(target=poll, daemon=True).start()
        for _ in range(30):
            time.sleep(0.1 * rank.index)
            dist.barrier()
        done.set()
        assert rank.index or 0 < max(ages) < 2, ages
        assert nt.teardown(world).clean

    ranks(main, env=RECORDER).succeed()


def test_a_stuck_group_is_not_idle_once_its_entry_is_overwritten(ranks, nccl_backend):
    def main(backend):
        _, stuck, busy = rank.init(backend, 2)
        assert rank.index or rank.stall(stuck)
        values = rank.tensor()
        for _ in range(60):
            work = dist.all_reduce(values, group=busy, async_op=True)
        rank.until(work.is_completed)
        assert rank.index or nt.status(stuck).busy_for != 0
        rank.meet()
        os._exit(0)

    small = {"TORCH_NCCL_TRACE_BUFFER_SIZE": "20", "TORCH_FR_BUFFER_SIZE": "20"}
    ranks(main, env=small, backend=nccl_backend).succeed()


def test_without_a_recorder_it_does_not_guess(ranks, nccl_backend):
    def main(backend):
        (world,) = rank.init(backend)
        if rank.index == 0:
            rank.stall().wait()
            assert nt.status(world).busy_for != 0
            assert nt.status(world, torch.cuda.current_stream()).busy_for > 0
            assert nt.status(world, torch.accelerator.current_stream()).busy_for > 0
        rank.meet()
        os._exit(0)

    off = {"TORCH_NCCL_TRACE_BUFFER_SIZE": "0", "TORCH_FR_BUFFER_SIZE": "0"}
    ranks(main, env=off, backend=nccl_backend).succeed()


def test_polling_spoils_no_capture_and_a_replay_is_not_idle(ranks, nccl_backend):
    def main(backend):
        _, group = rank.init(backend, 1)
        done = threading.Event()

        def poll():
            while not done.wait(0.001):
                nt.status(group)
                nt.status(group, 0)

        poller = threading.Thread(target=poll)
        poller.start()
        graph, values = torch.cuda.CUDAGraph(), rank.tensor()
        with torch.cuda.graph(graph):
            time.sleep(0.3)
            dist.all_reduce(values, group=group)
            nt.status(group)
            time.sleep(0.3)
        done.set()
        poller.join(10)
        stream = torch.cuda.current_stream()
        if rank.index == 0:
            graph.replay()
            assert nt.status(group).busy_for is None and nt.status(group, stream).busy_for > 0
        rank.meet()
        if rank.index == 1:
            graph.replay()
        rank.until(lambda: nt.status(group, stream).busy_for == 0)
        assert nt.teardown(dist.group.WORLD, graphs=[graph]).clean

    for process in ranks(main, env=RECORDER, backend=nccl_backend).succeed():
        assert "Traceback" not in process.err


def test_it_gives_torchs_words_for_a_lost_peer(ranks, nccl_backend):
    def main(backend):
        (world,) = rank.init(backend)
        if rank.index == 1:
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGKILL)
        rank.stall()
        rank.until(lambda: nt.status(world).error.is_error, limit=30)
        rank.note(message=nt.status(world).message, busy_for=nt.status(world).busy_for)
        os._exit(0)

    if torch.cuda.nccl.version()[:2] < (2, 28):
        pytest.skip("NCCL 2.26 and 2.27 do not report a closed socket")
    variables = SEPARATE_HOSTS | QUIET_WATCHDOG | RECORDER
    process = ranks(main, env=variables, backend=nccl_backend).wait()[0]
    assert process.code == 0 and process.notes["busy_for"] != 0, process
    assert process.notes["message"].startswith("torch recorded COMM_ERROR on group")


def test_it_takes_meshes_backends_and_what_torch_has_destroyed(ranks):
    def main():
        import pytest
        from torch.distributed.device_mesh import init_device_mesh

        _, other = rank.init("nccl", 1)
        mesh = init_device_mesh("cuda", (1, 2), mesh_dim_names=("dp", "tp"))
        backend = mesh.get_group("tp")._get_backend(torch.device("cuda"))
        dist.all_reduce(rank.tensor(), group=mesh.get_group("tp"))
        rank.until(lambda: nt.status(mesh).busy_for == 0)
        if rank.index == 0:
            rank.stall(mesh.get_group("tp"))
            assert nt.status(mesh).busy_for and nt.status(backend).busy_for
            assert nt.status(mesh["dp"]).busy_for == 0
        rank.meet()
        if rank.index == 1:
            rank.stall(mesh.get_group("tp"))
        rank.until(lambda: nt.status(mesh).busy_for == 0)
        dist.destroy_process_group(other)
        assert nt.status(other).phase == "closed"
        with pytest.raises(TypeError, match="not 'world'"):
            nt.status("world")
        unnamed = mesh["tp"]
        report = nt.teardown(mesh)
        assert report[unnamed] is report["world"]
        assert report[mesh].clean and nt.status(mesh).outcome == "destroyed"
        assert nt.teardown(dist.group.WORLD).clean

    ranks(main, env=RECORDER).succeed()


@pytest.mark.parametrize("mode", ["destroy", "abort"])
def test_a_thread_may_poll_throughout_a_teardown(ranks, nccl_backend, mode):
    def main(backend, mode):
        groups = rank.init(backend, 2)
        seen = {group: [] for group in groups}

        def poll():
            while any(phases[-1:] != ["closed"] for phases in seen.values()):
                for group, phases in seen.items():
                    phases.append(nt.status(group).phase)
                time.sleep(0.0005)

        poller = threading.Thread(target=poll, daemon=True)
        poller.start()
        rank.until(lambda: all(seen.values()))
        assert nt.teardown(groups[0], mode=mode).released
        poller.join(10)
        assert not poller.is_alive()
        for phases in seen.values():
            assert phases == sorted(phases, key=list(nt.Phase).index) and phases[0] == "ready"

    for process in ranks(main, env=RECORDER, backend=nccl_backend, mode=mode).succeed():
        assert "Traceback" not in process.err
