"""release and rebuild, with the real NCCL on the simulated device."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import nccl_teardown as nt
from support import docs, rank
from support.launcher import NCCL_LOG, QUIET_WATCHDOG, RECORDER

pytestmark = pytest.mark.skipif(torch.__version__ < "2.11", reason="release needs torch 2.11")


@pytest.mark.slow
@pytest.mark.parametrize("runner", [None, []], ids=["plain", "runner"])
def test_the_groups_live_on_and_refuse_collectives_in_between(ranks, nccl_backend, runner):
    def main(backend):
        from datetime import timedelta

        import pytest
        import torch.distributed._functional_collectives as functional

        def check(group, device="cuda"):
            dist.all_reduce(values := torch.ones(8, device=device), group=group)
            assert values.tolist() == [2] * 8

        def coalesced(collective):
            with dist._coalescing_manager(tp):
                collective()

        def backend_of(group):
            return group._get_backend(torch.device("cuda"))

        torch.cuda.set_device(rank.index)
        dist.init_process_group(f"cpu:gloo,cuda:{backend}")
        world, spare, x = dist.group.WORLD, dist.new_group(), rank.tensor()
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        tp = dist.new_group(None, timedelta(seconds=77), backend, options, group_desc="tp")
        alone, name, peer = dist.new_subgroups(1, backend=backend)[0], tp.group_name, 1 - rank.index
        for group in (world, spare, tp):
            check(group)
        before = rank.live_blocks()
        report = nt.release([world, backend_of(tp), alone])
        assert report.clean and len(report.results) == 3 and report.freed_bytes > 0, report
        assert nt.Report.from_dict(report.to_dict()) == report and rank.live_blocks() < before
        assert nt.release([tp]).results == []
        assert (tp.group_name, tp.group_desc, dist.get_rank(tp)) == (name, "tp", rank.index)
        for collective in (
            lambda: dist.all_reduce(x, group=tp),
            lambda: dist.all_gather_into_tensor(x.repeat(2), x, group=tp),
            lambda: dist.reduce_scatter_tensor(x, x.repeat(2), group=tp),
            lambda: dist.all_to_all_single(x, x.clone(), group=tp),
            lambda: dist.send(x, peer, group=tp),
            lambda: dist.batch_isend_irecv([dist.P2POp(dist.irecv, x, peer, tp)]),
            lambda: dist.barrier(tp, device_ids=[rank.index]),
            lambda: functional.all_reduce(x, "sum", tp),
            lambda: coalesced(lambda: dist.isend(x, peer, group=tp)),
            lambda: dist.all_reduce(x, group=tp),
        ):
            with pytest.raises(nt.ReleasedError, match=rf"'{name}' \[tp\]"):
                collective()
        check(world, "cpu")
        check(spare)
        check(dist.new_group())
        nt.rebuild()
        nt.rebuild([tp])
        for group in (world, tp, dist.new_group()):
            check(group)
        check(world, "cpu")
        dist.all_reduce(x, group=alone)
        rank.pass_along(tp)
        kept = backend_of(tp).options
        assert kept.is_high_priority_stream and kept._timeout == timedelta(seconds=77)
        assert (tp.group_name, tp.group_desc) == (name, "tp")
        assert nt.release([world, tp]).clean
        dist.destroy_process_group(tp)
        with pytest.raises(ValueError, match="destroyed"):
            nt.rebuild([tp])
        dist.destroy_process_group()

    for process in ranks(main, runner=runner, backend=nccl_backend).succeed():
        assert process.messages == [], process


@pytest.mark.slow
def test_a_rebuild_names_who_is_missing_and_can_be_tried_again(ranks):
    def main():
        import pytest

        from nccl_teardown._torch.blueprint import Blueprint

        rank.init("nccl")
        pairs = [dist.new_group(members) for members in ([0, 1], [1, 2])]
        assert nt.release().clean
        if rank.index < 2:
            for _ in range(2):
                with pytest.raises(nt.TeardownError, match=r"'world'.*: rank 2 did not come$"):
                    nt.rebuild(timeout=3 - rank.index)
            dist.all_reduce(rank.tensor(), group=pairs[0])
            with pytest.raises(nt.ReleasedError):
                dist.all_reduce(rank.tensor())
        rank.meet()
        connect = Blueprint.connect
        if rank.index == 1:
            Blueprint.connect = lambda *args: connect(*args) or 1 / 0
        with pytest.raises(nt.TeardownError, match="rank 1 could not connect: ZeroDivisionError"):
            nt.rebuild([dist.group.WORLD])
        Blueprint.connect = connect
        nt.rebuild()
        dist.all_reduce(values := torch.ones(8, device="cuda"))
        assert values.tolist() == [3] * 8

    ranks(main, size=3, runner=[]).succeed()


@pytest.mark.slow
def test_the_manuals_link_is_rebuilt_with_a_rank_outside_it(ranks, nccl_backend):
    def main(backend, example):
        rank.init(f"cpu:gloo,cuda:{backend}")
        link = dist.new_group([0, 2])
        if rank.index != 1:
            dist.all_reduce(rank.tensor(), group=link)
            received = torch.full([8], 1.0 - rank.index, device="cuda")
            names = {"link": link, "weights": torch.zeros(8, device="cuda"), "received": received}
            late = "time.sleep(1.5) if rank.index == 0 else dist.broadcast"
            exec(example.replace("30", "1").replace("dist.broadcast", late), globals() | names)
            assert names["weights"].tolist() == [0] * 8
            exec(example, globals() | names)
            assert names["weights"].tolist() == [1] * 8
            dist.all_reduce(values := torch.ones(8), group=link)
            assert values.tolist() == [2] * 8 and dist.get_process_group_ranks(link) == [0, 2]
        dist.all_reduce(rank.tensor(), group=dist.new_group())

    example = docs.example("Abort a link and carry on", "docs/recovery.md")
    job = ranks(main, size=3, runner=[], env=RECORDER, backend=nccl_backend, example=example)
    assert [len(process.messages) for process in job.succeed()] == [1, 0, 1], job


@pytest.mark.slow
def test_groups_outside_the_registry_and_on_gloo_come_back_too(ranks):
    def main():
        import pytest

        link, backend = rank.stateless(store := rank.own_store())
        slow, _ = rank.stateless(dist.PrefixStore("gloo", store), "gloo")
        with pytest.raises(TypeError, match="bare backend"):
            nt.release(backend)
        for _ in range(2):
            assert [result.clean for result in nt.release(link).results] == [True]
            nt.rebuild()
        with pytest.raises(nt.AbortedError), nt.abort_after(0.01, [link, slow]):
            time.sleep(0.2)
        nt.rebuild([link, slow])
        for group, device in ((link, "cuda"), (slow, "cpu")):
            group.allreduce([values := torch.ones(8, device=device)]).wait()
            assert values.tolist() == [2] * 8
        assert nt.destroy_process_group([link]).clean
        rank.meet()

    ranks(main, env=QUIET_WATCHDOG).succeed()


@pytest.mark.slow
def test_stuck_work_is_aborted_and_the_new_backend_has_our_watchdog(ranks, nccl_backend):
    def main(backend):
        from datetime import timedelta

        rank.init(backend)
        group = dist.new_group(timeout=timedelta(seconds=8), group_desc="dp")
        dist.all_reduce(rank.tensor(), group=group)
        if rank.index == 0:
            rank.stall(group)
        rank.note(report=nt.release([group]))
        nt.rebuild()
        dist.all_reduce(rank.tensor(), group=group)
        rank.stall(group).wait() if rank.index == 0 else rank.idle()
        torch.cuda.synchronize()

    env = RECORDER | {"TORCH_NCCL_DUMP_ON_TIMEOUT": "0"}
    job = ranks(main, runner=["--preempt-timeout=1"], env=env, backend=nccl_backend).wait()
    report = job[0].notes["report"]
    assert report["released"] and not report["clean"] and report["diagnosis"]["culprits"], job
    assert job.codes == [1, 1] and "[dp] timed out after 8 s" in job[0].err, job
    assert any("diagnosis: rank 1" in p.err and "idle" in p.err for p in job), job


@pytest.mark.slow
def test_what_cannot_follow_is_refused_and_nothing_is_touched(ranks):
    def main():
        import pytest
        import torch.distributed._symmetric_memory as symmetric

        from nccl_teardown._torch import slots

        def refused(text, groups=None):
            with pytest.raises(nt.TeardownError, match=text):
                nt.release(groups)

        def captured():
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="relaxed"):
                dist.all_reduce(x, group=group)
            return graph

        (_, group, other), x = rank.init("nccl", 2, eager=True), rank.tensor()
        searched, slots._SEARCHED = slots._SEARCHED, 8
        refused("unknown way")
        slots._SEARCHED = searched
        graph = captured()
        refused("may have captured")
        graph.reset()
        nt.install(keep_watchdog=True)
        graph = captured()
        refused("has captured")
        assert nt.release([other]).clean
        graph.reset()
        backend, pool = group._get_backend(torch.device("cuda")), torch.cuda.MemPool()
        backend.register_mem_pool(pool)
        refused("memory pool")
        backend.deregister_mem_pool(pool)
        with nt.abort_after(60, group):
            refused("abort_after")
        symmetric._group_name_to_store[group.group_name] = None
        refused("symmetric")
        symmetric._group_name_to_store.clear()
        dist.all_reduce(x, group=group)
        report = nt.release()
        assert report.clean and len(report.results) == 2
        dist.destroy_process_group()

    ranks(main).succeed()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "codes"), [("ends", [0, 0]), ("raises", [1, 1]), ("SIGTERM", [-15, -15])]
)
def test_a_job_can_end_while_it_is_released(ranks, how, codes):
    def main(how):
        rank.init("nccl", 1)
        nt.release()
        nt.before_teardown(lambda: rank.note(saved=True), when="always")
        rank.meet()
        if how == "SIGTERM":
            os.kill(os.getpid(), signal.SIGTERM)
            rank.idle()
        if how == "raises":
            nt.rebuild() if rank.index == 0 else 1 / 0

    job = ranks(main, runner=[], env=NCCL_LOG, how=how).wait(40)
    assert job.codes == codes and all(p.notes and p.frees == ["Destroy"] * 2 for p in job), job
    assert any("ZeroDivisionError" in line for line in job[1].messages) == (how == "raises")


def test_a_teardown_on_another_thread_waits_for_a_release_and_then_ends_the_groups(ranks):
    def main():
        rank.init("nccl", 1)
        threading.Thread(target=lambda: rank.note(released=nt.release().clean)).start()
        rank.until(lambda: "nt-teardown" in " ".join(rank.thread_names()))
        report = nt.destroy_process_group()
        assert report.clean and len(report.results) == 2 and not dist.is_initialized(), report

    for process in ranks(main, env=NCCL_LOG).succeed():
        assert process.notes == {"released": True} and process.frees == ["Destroy"] * 2


@pytest.mark.slow
def test_torchs_own_aborts_of_two_stuck_groups_follow_each_other(ranks, nccl_backend):
    def main(backend):
        world, *groups = rank.init(backend, 3)
        if rank.index == 0:
            for group in groups[1:]:
                rank.stall(group)
            for group in (*groups, groups[1]):
                group.abort()
            torch.cuda.synchronize()
        rank.meet()
        if rank.index == 1:
            groups[1].abort()
        nt.rebuild(groups[1])
        dist.all_reduce(values := torch.ones(8, device="cuda"), group=groups[1])
        assert values.tolist() == [2] * 8
        assert nt.destroy_process_group(groups, mode="abort").released
        dist.all_reduce(rank.tensor(), group=world)

    log = ranks(main, runner=[], env=NCCL_LOG, backend=nccl_backend).succeed()[0]._read("nccl")
    assert (log.count("Abort COMPLETE"), log.count("Destroy COMPLETE")) == (4, 1)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["raises", "dies"])
def test_a_lost_rank_holds_up_only_its_own_groups(ranks, how):
    def main(how):
        import pytest

        with nt.guard():
            rank.init("nccl")
            pair = dist.new_group([0, 1])
            nt.release()
            rank.meet()
            if rank.index == 2:
                os._exit(1) if how == "dies" else 1 / 0
            with pytest.raises(nt.TeardownError, match=r"for group 'world': rank 2[^;]*$"):
                nt.rebuild()
            dist.all_reduce(values := torch.ones(8, device="cuda"), group=pair)
            rank.note(sum=values.tolist()[0])

    job = ranks(main, size=3, how=how)
    assert [job.wait_for_note("sum", index) for index in (0, 1)] == [2, 2]


@pytest.mark.slow
def test_groups_with_torchs_debug_wrapper_connect_together(ranks):
    def main():
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        torch.cuda.set_device(rank.index)
        dist.init_process_group("nccl")
        groups = [dist.new_group() for _ in range(2)]
        assert nt.release().clean
        nt.rebuild(timeout=30)
        assert all(hasattr(g._get_backend(torch.device("cuda")), "wrapped_pg") for g in groups)

    ranks(main, runner=[]).succeed()
