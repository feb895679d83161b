"""Process groups on torch's real backends, on the simulated device."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import nccl_teardown as nt
from support import rank

DESTROYED, ABORTED = ["destroyed", "requested"], ["aborted", "requested"]
STUCK, FOLLOWED = ["aborted", "grace_expired"], ["aborted", "peer_aborted"]


@pytest.mark.parametrize("eager", [False, True], ids=["lazy", "eager"])
@pytest.mark.parametrize("mode", ["auto", "abort"])
def test_a_healthy_world_is_freed_without_a_word(ranks, nccl_backend, eager, mode):
    def main(backend, eager, mode):
        groups = rank.init(backend, 2, eager=eager)
        dist.new_group()  # Never used.
        before = rank.live_blocks()
        report = nt.destroy_process_group(mode=mode)
        assert report.clean and report.restartable and not dist.is_initialized()
        assert rank.live_blocks() < before / 3 and rank.contexts() == [rank.index]
        assert [result.name for result in report.results[:3]] == [g.group_name for g in groups]
        rank.note(outcomes=rank.outcomes(report))

    for process in ranks(main, backend=nccl_backend, eager=eager, mode=mode).succeed():
        assert process.notes["outcomes"] == [DESTROYED if mode == "auto" else ABORTED] * 4
        assert process.err == ""


@pytest.mark.slow
@pytest.mark.parametrize("stock", ["destroy_process_group", "_abort_process_group"])
def test_stock_torch_hangs_on_stuck_groups(ranks, nccl_backend, stock):
    def main(backend, stock):
        groups = rank.init(backend, 2)
        if rank.index == 1:
            rank.idle()
        for group in groups[1:]:
            rank.stall(group)
        rank.note(calling=True)
        getattr(dist.distributed_c10d, stock)()

    job = ranks(main, backend=nccl_backend, stock=stock)
    job.wait_for_note("calling")
    assert not job.until(lambda: job[0].code is not None, 4), job


def test_stuck_groups_are_aborted_and_the_healthy_one_is_destroyed(ranks, nccl_backend):
    def main(backend):
        groups = rank.init(backend, 2)
        before = rank.live_blocks()
        if rank.index == 0:
            for group in groups[1:]:
                rank.stall(group)
        rank.meet()
        report = nt.destroy_process_group(timeout=20, grace=2)
        assert report.released and rank.live_blocks() < before / 3
        can_tell = torch.__version__ >= "2.16" or (backend == "nccl" and torch.__version__ >= "2.8")
        rank.note(outcomes=rank.outcomes(report), seconds=report.seconds, can_tell=can_tell)

    first, second = ranks(main, backend=nccl_backend).succeed()
    assert first.notes["outcomes"][1:] == [STUCK, STUCK]
    assert second.notes["outcomes"][1:] == [FOLLOWED, FOLLOWED]
    assert first.notes["outcomes"][0][0] == second.notes["outcomes"][0][0]
    if first.notes["can_tell"]:
        assert first.notes["outcomes"][0] == DESTROYED
    assert first.notes["seconds"] < 6 and "must not be used" in first.err
    assert "not finalized" not in first.err + second.err and "frame #" not in second.err


def test_each_group_gets_its_own_mode(ranks, nccl_backend):
    def main(backend):
        _, a, b = rank.init(backend, 2)
        report = nt.destroy_process_group(mode={a: "abort", b: "destroy"} if rank.index else "auto")
        rank.note(outcomes=rank.outcomes(report))

    first, second = ranks(main, backend=nccl_backend).succeed()
    assert first.notes["outcomes"] == [DESTROYED, FOLLOWED, DESTROYED]
    assert second.notes["outcomes"] == [DESTROYED, ABORTED, DESTROYED]


@pytest.mark.slow
def test_subgroups_go_and_the_world_stays_usable(ranks, nccl_backend):
    def main(backend):
        _, a, b, c = rank.init(backend, 3)
        pair = dist.new_group([0, 1])
        if rank.index < 2:
            dist.all_reduce(rank.tensor(), group=pair)
        ran = []
        nt.before_teardown(lambda: ran.append(1))
        try:
            raise KeyError("handled, and no reason to abort")
        except KeyError:
            assert rank.outcomes(nt.destroy_process_group(a)) == [("destroyed", "requested")]
        report = nt.destroy_process_group([b, pair, a], mode={pair: "destroy"})
        assert report.clean and len(report.results) == (2 if rank.index < 2 else 1) and not ran
        if rank.index == 0:
            rank.stall(c)
        assert nt.destroy_process_group(c, grace=1).results[0].outcome == "aborted"
        dist.all_reduce(rank.tensor())
        report = nt.destroy_process_group()
        assert report.clean and len(report.results) == 1 and ran

    ranks(main, size=3, backend=nccl_backend).succeed()


@pytest.mark.slow
def test_groups_from_split_group_and_device_mesh(ranks):
    def main():
        from torch.distributed.device_mesh import init_device_mesh

        # Older torch hangs in its own split of a Gloo backend.
        rank.init("cpu:gloo,cuda:nccl" if torch.__version__ >= "2.14" else "nccl", eager=True)
        half = dist.split_group(split_ranks=[[0, 1], [2, 3]])
        some = dist.split_group(split_ranks=[[0, 3]])
        mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))
        for group in (half, *mesh.get_all_groups()):
            dist.all_reduce(rank.tensor(), group=group)
        report = nt.destroy_process_group([half, some])
        assert report.clean and len(report.results) == (2 if rank.index in (0, 3) else 1)
        report = nt.destroy_process_group()
        assert report.clean and len(report.results) == 3

    ranks(main, size=4).succeed(120)


@pytest.mark.slow
@pytest.mark.parametrize("stuck", ["", "gloo", "nccl"])
def test_a_group_with_two_backends(ranks, stuck):
    def main(stuck):
        rank.init("cpu:gloo,cuda:nccl")
        if stuck and rank.index == 0:
            rank.stall(backend=stuck)
        # The stuck rank's grace ends first, so its peer sees it close the connections.
        grace = 1 + 0.3 * rank.index if stuck else None
        (result,) = nt.destroy_process_group(grace=grace).results
        assert result.outcome == ("aborted" if stuck else "destroyed"), result

    ranks(main, stuck=stuck).succeed()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ddp", "ours"),
    [(False, False), (False, True), (True, True)],
    ids=["stock-hangs", "ours", "ddp"],
)
def test_a_stuck_gloo_group_is_really_released(ranks, ddp, ours):
    def main(ddp, ours):
        import gc

        rank.init("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2)) if ddp else None
        if rank.index != 0:
            rank.idle()
        for _ in range(4):  # More than Gloo has threads, so some are still queued.
            rank.stall(backend="gloo")
        rank.note(calling=True)
        if ours:
            assert nt.destroy_process_group(timeout=5, grace=0.5).results[0].outcome == "aborted"
        else:
            dist.destroy_process_group()
        del model
        gc.collect()

    job = ranks(main, size=3, ddp=ddp, ours=ours)
    job.wait_for_note("calling")
    job.until(lambda: job[0].code is not None, 20 if ours else 4)
    assert job[0].code == (0 if ours else None), job


def test_gloo_work_in_flight_finishes_first(ranks):
    def main():
        rank.init("gloo")
        time.sleep(rank.index)
        tensor = torch.ones(4)
        dist.all_reduce(tensor, async_op=True)
        assert nt.destroy_process_group().clean
        assert tensor.tolist() == [2.0] * 4

    ranks(main).succeed()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["stock-hangs", "named", "found", "stuck-replay"])
def test_a_live_cuda_graph(ranks, nccl_backend, how):
    def main(backend, how):
        rank.init(backend)
        tensor, graph = rank.tensor(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            dist.all_reduce(tensor)
        graph.replay()
        torch.cuda.synchronize()
        rank.meet()
        rank.note(calling=True)
        if how == "stock-hangs":
            dist.destroy_process_group()
        if how == "stuck-replay" and rank.index == 0:
            graph.replay()
        report = nt.destroy_process_group(grace=2, graphs=[graph] if how == "named" else [])
        assert report.released and report.clean == (how != "stuck-replay"), report
        assert any("reset 1 live" in note for note in report.notes) == (how != "named")

    job = ranks(main, backend=nccl_backend, how=how)
    if how == "stock-hangs":
        job.wait_for_note("calling")
        assert not job.until(lambda: job[0].code is not None, 4), job
    else:
        job.succeed()


@pytest.mark.parametrize(
    ("behaviour", "expected"),
    [("returns", "destroyed"), ("raises", "failed"), ("hangs", "abandoned")],
)
@pytest.mark.slow
def test_an_unknown_backend_gets_a_bounded_and_true_result(ranks, behaviour, expected):
    def main(behaviour, expected):
        class Custom(dist.ProcessGroup):
            def getBackendName(self):
                return "custom"

            def shutdown(self):
                if behaviour == "raises":
                    raise OSError("no")
                if behaviour == "hangs":
                    rank.idle()

        dist.Backend.register_backend("custom", lambda _, r, n, __: Custom(r, n), devices=["cpu"])
        dist.init_process_group("custom")
        rank.meet()
        report = nt.destroy_process_group(timeout=3)
        assert report.results[0].outcome == expected and report.seconds < 5, report
        assert not dist.is_initialized()

    ranks(main, behaviour=behaviour, expected=expected).succeed()


def test_a_backend_with_no_real_peers_waits_for_nobody(ranks):
    def main():
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
        assert nt.destroy_process_group(timeout=100).clean

    ranks(main, size=1).succeed()


def test_repeated_and_needless_calls_are_harmless(ranks, nccl_backend):
    def main(backend):
        assert nt.destroy_process_group().results == []
        _, group = rank.init(backend, 1)
        assert len(nt.destroy_process_group(mode={group: "abort"}).results) == 2
        assert nt.destroy_process_group(mode={group: "abort"}).results == []
        assert nt.destroy_process_group(group).results == []
        rank.init(backend)
        dist.destroy_process_group()
        assert nt.destroy_process_group().clean

    ranks(main, backend=nccl_backend).succeed()


def test_wrong_arguments_touch_nothing(ranks):
    def main():
        import pytest

        world, group = rank.init("nccl", 1)
        ran = []
        nt.before_teardown(lambda: ran.append(1))
        for kind, text, arguments in [
            (TypeError, "'nccl'", {"group": "nccl"}),
            (TypeError, "not 3", {"group": [group, 3]}),
            (ValueError, "timeout", {"timeout": -1}),
            (ValueError, "grace", {"timeout": 1, "grace": 2}),
            (ValueError, "peer_timeout", {"peer_timeout": float("inf")}),
            (ValueError, "'now'", {"mode": "now"}),
            (ValueError, "not being torn down", {"group": group, "mode": {world: "abort"}}),
            (ValueError, "not being torn down", {"mode": {"tp": "abort"}}),
            (TypeError, "graphs", {"graphs": [1]}),
            (TypeError, "error", {"error": "boom"}),
            (TypeError, "wake_proxies", {"wake_proxies": "yes"}),
        ]:
            with pytest.raises(kind, match=text):
                nt.destroy_process_group(**arguments)
        with pytest.raises(TypeError, match="torch frees its own"):
            nt.Communicator.adopt(group)

        c10d = dist.distributed_c10d
        kept = c10d._unregister_all_process_groups
        del c10d._unregister_all_process_groups
        with pytest.raises(RuntimeError, match=r"has no .*_unregister_all_process_groups"):
            nt.destroy_process_group()
        c10d._unregister_all_process_groups = kept

        if (child := os.fork()) == 0:
            with pytest.raises(RuntimeError, match="inherited across a fork"):
                nt.destroy_process_group()
            os._exit(42)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 42
        assert not ran
        dist.all_reduce(rank.tensor(), group=group)
        assert nt.destroy_process_group().clean

    ranks(main).succeed()


def test_after_ctrl_c_the_teardown_goes_on_and_a_second_call_can_escalate_it(ranks):
    def main():
        import pytest

        rank.init("nccl")
        if rank.index == 1:
            rank.idle()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            nt.destroy_process_group(timeout=200)
        assert dist.is_initialized()
        assert rank.outcomes(nt.destroy_process_group(mode="abort")) == [("aborted", "interrupted")]
        assert not dist.is_initialized()

    job = ranks(main).wait(ranks=[0])
    assert job[0].code == 0, job


def test_an_abandoned_call_that_returns_during_exit_does_not_crash_it(ranks):
    def main():
        _, healthy, stuck = rank.init("nccl", 2)
        if rank.index == 1:
            rank.until(lambda: os.path.exists("finalizing"))
            dist.all_reduce(rank.tensor(), group=stuck)
            rank.idle()
        rank.stall(stuck)
        assert not nt.destroy_process_group(healthy, timeout=1, mode="abort").released

        class Slow:
            def __del__(self, open=open, sleep=time.sleep):
                open("finalizing", "w").close()
                sleep(2)

        time.slow = Slow()

    job = ranks(main).wait(ranks=[0])
    assert job[0].code == 0 and (job.folder / "finalizing").exists(), job


def test_a_thread_that_waits_in_a_gloo_receive_is_released(ranks):
    def main():
        import pytest

        def receive():
            with pytest.raises(RuntimeError):
                dist.recv(torch.ones(1), 1 - rank.index)

        rank.init("gloo")
        thread = threading.Thread(target=receive, daemon=True)
        thread.start()
        time.sleep(0.3)
        assert nt.destroy_process_group().released
        thread.join(20)
        assert not thread.is_alive()

    ranks(main).succeed()


def test_an_earlier_leak_means_that_the_process_cannot_restart(ranks):
    def main():
        class Stuck(dist.ProcessGroup):
            def getBackendName(self):
                return "stuck"

            def shutdown(self):
                rank.idle()

        dist.Backend.register_backend("stuck", lambda _, r, n, __: Stuck(r, n), devices=["cpu"])
        rank.init("gloo")
        assert not nt.destroy_process_group(dist.new_group(backend="stuck"), timeout=0.5).released
        report = nt.destroy_process_group()
        assert report.released and report.earlier_leaks == 1 and not report.restartable

    ranks(main, size=1).succeed()


@pytest.mark.parametrize("mode", ["auto", "abort"])
def test_helper_threads_call_into_torch_on_the_ranks_own_device(ranks, mode):
    def main(mode):
        from nccl_teardown._torch.seam import Torch

        def spy_on(name):
            def spy(*arguments):
                seen.add((name, torch.cuda.current_device()))
                return original(*arguments)

            original = getattr(Torch(), name)
            setattr(Torch, name, staticmethod(spy))

        rank.init("nccl")
        seen = set()
        spy_on("pending_work")
        spy_on("release_extras")
        if rank.index == 1:
            rank.stall()
        nt.destroy_process_group(grace=2, mode=mode)
        rank.note(seen=sorted(seen))
        rank.meet()

    seen = ranks(main, mode=mode).succeed()[1].notes["seen"]
    assert seen == [["pending_work", 1]] * (mode != "abort") + [["release_extras", 1]]


def test_an_unknown_backend_is_freed_on_the_ranks_own_device(ranks):
    def main():
        class Custom(dist.ProcessGroup):
            def getBackendName(self):
                return "custom"

            def shutdown(self):
                rank.note(device=torch.cuda.current_device())

        torch.cuda.set_device(rank.index)
        rank.tensor()
        dist.Backend.register_backend("custom", lambda _, r, n, __: Custom(r, n), devices=["cuda"])
        dist.init_process_group("custom")
        rank.meet()
        assert nt.destroy_process_group().clean

    assert [process.notes["device"] for process in ranks(main).succeed()] == [0, 1]
