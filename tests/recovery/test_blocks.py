"""abort_after on process groups, with the real NCCL on the simulated device, and with Gloo."""

import pickle
import threading
import time

import pytest
import torch
import torch.distributed as dist

import nccl_teardown as nt
from support import rank
from support.launcher import NCCL_LOG, RECORDER, SEPARATE_HOSTS


@pytest.mark.slow
@pytest.mark.parametrize("where", ["end", "synchronize", "sleep"])
def test_an_overrun_aborts_the_link_and_the_job_goes_on(ranks, nccl_backend, where):
    def main(backend, where):
        world, link = rank.init(backend, 1)
        if rank.index == 0:
            began = time.monotonic()
            try:
                with nt.abort_after(1, [link, None]):
                    dist.broadcast(rank.tensor(), 0, group=link)
                    if where != "end":
                        torch.cuda.synchronize()
                    if where == "sleep":
                        time.sleep(3)
                        with open("0.nccl") as log:
                            rank.note(freed_early="Abort COMPLETE" in log.read())
            except nt.AbortedError as error:
                rank.note(report=error.report, text=str(error), seconds=time.monotonic() - began)
        rank.meet()
        nt.destroy_process_group(link, mode="abort")
        link = dist.new_group()
        with nt.abort_after(60, (link, world)):
            dist.all_reduce(values := torch.ones(8, device="cuda"), group=link)
            dist.all_reduce(values)
        assert values.tolist() == [4] * 8

    job = ranks(main, runner=[], env=NCCL_LOG | RECORDER, backend=nccl_backend, where=where)
    notes = job.succeed()[0].notes
    (result,) = notes["report"]["results"]
    assert (result["outcome"], result["reason"]) == ("aborted", "grace_expired")
    assert notes["report"]["restartable"]
    assert "within 1 s" in notes["text"] and notes["seconds"] < 15
    assert len(job[0].messages) == 1 and not job[1].messages
    if where == "sleep":
        assert notes["freed_early"] is not can_revoke()


def can_revoke():
    return torch.cuda.nccl.version() >= (2, 28, 7)


@pytest.mark.skipif(not can_revoke(), reason="this NCCL has no ncclCommRevoke")
@pytest.mark.slow
def test_a_thread_inside_its_first_receive_is_woken_where_nccl_allows(ranks):
    def main():
        _, link = rank.init("nccl", 1, eager=True)
        if rank.index == 0:
            try:
                with nt.abort_after(1, link):
                    dist.recv(rank.tensor(), 1, group=link)
            except nt.AbortedError as error:
                rank.note(released=error.report.released)
        rank.meet()
        nt.destroy_process_group(link, mode="abort")

    assert ranks(main, runner=[], env=RECORDER).succeed()[0].notes == {"released": True}


@pytest.mark.slow
@pytest.mark.skipif(not can_revoke(), reason="NCCL before 2.28 hides a closed socket")
def test_an_error_ends_the_block_early_and_fails_no_job(ranks, nccl_backend):
    def main(backend):
        _, link = rank.init(backend, 1)
        if rank.index == 0:
            try:
                with nt.abort_after(200, [link]):
                    rank.stall(link)
                    rank.meet()
            except nt.AbortedError as error:
                rank.note(outcomes=rank.outcomes(error.report), ok=error.report.restartable)
        else:
            rank.meet()
            nt.destroy_process_group(link, mode="abort")
        time.sleep(8)  # Our watchdog, or torch's heartbeat monitor, would have acted by now.
        dist.all_reduce(rank.tensor())

    env = SEPARATE_HOSTS | {"TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": "3"}
    job = ranks(main, runner=[], env=env, backend=nccl_backend).succeed()
    assert job[0].notes == {"outcomes": [["aborted", "nccl_error"]], "ok": True}


@pytest.mark.slow
def test_a_peer_that_has_finished_is_no_failure_while_a_block_waits_for_it(ranks):
    def main():
        _, link = rank.init("nccl", 1)
        if rank.index == 0:
            try:
                with nt.abort_after(8, [link]):
                    rank.stall(link).wait()
                    torch.cuda.synchronize()
            except nt.AbortedError:
                rank.note(gave_up=True)

    job = ranks(main, runner=[], env=RECORDER).succeed()
    assert job[0].notes == {"gave_up": True}


@pytest.mark.parametrize("waits", [True, False])
def test_gloo(ranks, waits):
    def main(waits):
        _, link = rank.init("gloo", 1)
        with nt.abort_after(60, [link]):
            time.sleep(0.5 * rank.index)
            work = rank.stall(link, "gloo")
        assert work.is_completed()
        if rank.index == 0:
            try:
                with nt.abort_after(0.5, [link]):
                    work = rank.stall(link, "gloo")
                    if waits:
                        work.wait()
            except nt.AbortedError as error:
                rank.note(outcomes=rank.outcomes(error.report))
        rank.meet()
        dist.barrier()

    job = ranks(main, env=RECORDER, waits=waits).succeed()
    assert job[0].notes == {"outcomes": [["aborted", "grace_expired"]]}


@pytest.mark.slow
def test_nested_blocks_and_threads(ranks, nccl_backend):
    def main(backend):
        import pytest

        _, *groups = rank.init(backend, 7)
        a, b, c, d, e, f, g = groups
        if rank.index == 0:
            # The outer one shares nothing with the inner one.
            with nt.abort_after(60, [a]), pytest.raises(nt.AbortedError), nt.abort_after(0.3, [b]):
                rank.stall(b)

            with pytest.raises(nt.AbortedError), nt.abort_after(60, [a, c]):
                with pytest.raises(nt.AbortedError) as inner, nt.abort_after(0.3, [c]):
                    rank.stall(a), rank.stall(c)
                assert rank.outcomes(inner.value.report) == [("aborted", "grace_expired")] * 2

            # The outer deadline holds for the inner block too.
            with pytest.raises(nt.AbortedError), nt.abort_after(0.3, [d]), nt.abort_after(200, [e]):
                rank.stall(e)

            def other():
                with pytest.raises(nt.AbortedError) as raised, nt.abort_after(200, [f, g]):
                    torch.cuda.set_device(0)
                    rank.stall(g)
                    entered.set()
                rank.note(other=raised.value.report.released)

            entered, thread = threading.Event(), threading.Thread(target=other)
            thread.start()
            entered.wait(30)
            with pytest.raises(nt.AbortedError), nt.abort_after(0.3, [f]):
                rank.stall(f)
            thread.join()

            with pytest.raises(nt.AbortedError, match="had been aborted"), nt.abort_after(60, [a]):
                raise AssertionError("the block ran")
        rank.meet()
        nt.destroy_process_group(groups, mode="abort")
        dist.all_reduce(rank.tensor())

    job = ranks(main, runner=[], env=NCCL_LOG, backend=nccl_backend).succeed()
    assert job[0].notes == {"other": True}
    assert sorted(job[0].frees) == ["Abort"] * 7 + ["Destroy"]


@pytest.mark.slow
def test_the_blocks_own_exception_goes_on_and_aborts_only_stuck_work(ranks):
    def main():
        import pytest

        _, link = rank.init("nccl", 1)
        with pytest.raises(KeyError), nt.abort_after(60, [link]):
            rank.busy(3)
            dist.all_reduce(rank.tensor(), group=link)
            raise KeyError
        dist.all_reduce(rank.tensor(), group=link)
        if rank.index == 0:
            with pytest.raises(KeyError), nt.abort_after(2, [link]):
                rank.stall(link)
                raise KeyError
        torch.cuda.synchronize()
        rank.meet()
        rank.note(left=rank.outcomes(nt.destroy_process_group(link, mode="abort")))

    job = ranks(main, runner=[]).succeed()
    assert [process.notes["left"] for process in job] == [[], [["aborted", "requested"]]]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["ours", "torchs", "backends"])
def test_a_block_whose_target_somebody_else_aborts_never_ends_normally(ranks, nccl_backend, how):
    def main(backend, how):
        import pytest

        _, link = rank.init(backend, 1)
        abort = {
            "ours": lambda: nt.destroy_process_group(link, mode="abort"),
            "torchs": lambda: dist.distributed_c10d._abort_process_group(link),
            "backends": link.abort,
        }[how]
        with pytest.raises(nt.AbortedError) as raised, nt.abort_after(60, [link]):
            if rank.index == 0:
                rank.stall(link)
            abort()
        assert raised.value.report.released

    for process in ranks(main, runner=[], env=NCCL_LOG, backend=nccl_backend, how=how).succeed():
        assert sorted(process.frees) == ["Abort", "Destroy"]


@pytest.mark.slow
def test_another_groups_work_and_a_capture_are_not_waited_for(ranks):
    def main():
        import pytest

        _, link, other = rank.init("nccl", 2)
        if rank.index == 0:
            rank.stall(other)
        with nt.abort_after(20, [link]):
            dist.all_reduce(rank.tensor(), group=link)
        rank.meet()
        if rank.index == 1:
            rank.stall(other)
        torch.cuda.synchronize()
        graph, values = torch.cuda.CUDAGraph(), rank.tensor()
        with torch.cuda.graph(graph), nt.abort_after(20, [link]):
            dist.all_reduce(values, group=link)
        with nt.abort_after(20, [link]):
            graph.replay()
        assert nt.destroy_process_group(link, graphs=[graph]).clean
        with pytest.raises(ValueError, match="has been destroyed"), nt.abort_after(1, [link]):
            pass

    ranks(main, runner=[], env=RECORDER).succeed()


def test_a_healthy_block_starts_no_thread(ranks):
    def main():
        from nccl_teardown import _core

        _, link = rank.init("nccl", 1)
        limit, spawn, started = nt.abort_after(60, [link]), _core.spawn, []
        _core.spawn = lambda name, function: (started.append(name), spawn(name, function))
        for step in range(50):
            with limit:
                time.sleep(0.2 * (step == rank.index))
                dist.all_reduce(rank.tensor(), group=link)
        rank.note(started=started)

    for process in ranks(main).succeed():
        assert process.notes == {"started": ["nt-deadlines"]}


def test_aborted_subgroups_leave_no_keys_and_no_growing_report(ranks):
    def main():
        from nccl_teardown._job.current import current
        from nccl_teardown._world import rank as local

        local._RESULTS_KEPT = 4
        rank.init("gloo")
        store, counts = dist.distributed_c10d._get_default_store(), []
        for _ in range(16):
            link = dist.new_group()
            before = store.num_keys()
            rank.meet()
            try:
                with nt.abort_after(0.02, [link]):
                    time.sleep(0.05)
            except nt.AbortedError:
                rank.meet()
                counts.append(store.num_keys() - before)
            rank.meet()
        world = current().world()
        assert len(world.teardowns.report().results) <= 5
        assert len(world.peers.earlier_objections([])) <= 2
        rank.note(counts=counts)

    job = ranks(main, runner=[]).succeed()
    counts = job[0].notes["counts"]
    assert len(counts) == 16 and max(counts[1:]) <= 0


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ((-1, [None]), ValueError, "seconds"),
        (("1", [None]), TypeError, "seconds"),
        ((1, []), ValueError, "empty"),
        ((1, None), TypeError, "WORLD"),
        ((1, "link"), TypeError, "'link'"),
        ((1, [0x7F0000000000]), TypeError, "adopt"),
        ((1, [None], float("nan")), ValueError, "timeout"),
    ],
)
def test_wrong_arguments(arguments, error, text):
    with pytest.raises(error, match=text):
        nt.abort_after(*arguments)


def test_the_error_crosses_processes_with_its_report():
    result = nt.Result("link", "abort", nt.Outcome.ABANDONED, nt.Reason.DEADLINE, 1, "stuck")
    error = pickle.loads(pickle.dumps(nt.AbortedError("too slow", nt.Report([result]))))
    assert error.report.results == [result]
    assert str(error) == "aborted 'link': too slow; abandoned 'link' (deadline: stuck)"
