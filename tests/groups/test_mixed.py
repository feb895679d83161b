"""Groups and raw communicators in one call, with no job layer. With the real NCCL on the simulated
device."""

import os
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import nccl_teardown as nt
from support import rank
from support.launcher import NCCL_LOG, RECORDER, SEPARATE_HOSTS


def test_each_target_gets_its_own_mode_and_its_own_result(ranks, nccl_backend):
    def main(backend):
        import pytest

        me = rank.raw()
        world, first, second = rank.init(backend, 2)
        a, b = me.connect("a"), me.connect("b")
        with pytest.raises(TypeError, match="not 7"):
            nt.teardown([a, first, 7])
        with pytest.raises(ValueError, match="not being torn down"):
            nt.teardown([a, first], mode={second: "abort"})
        assert nt.status(a).phase == nt.status(first).phase == "ready"

        targets = [a, first, b, second]
        report = nt.teardown(targets, mode={first: "abort", b: "abort"})
        assert report.results == [report[target] for target in targets]
        outcomes = [result.outcome for result in report.results]
        assert outcomes == ["destroyed", "aborted", "aborted", "destroyed"]
        assert outcomes == [nt.status(target).outcome for target in targets]
        assert list(report[first].phases) == ["abort"] and "shutdown" in report[second].phases
        assert a in report and world not in report
        with pytest.raises(KeyError):
            report[world]
        again = nt.teardown(targets)
        assert [again[target].outcome for target in targets] == outcomes
        dist.all_reduce(rank.tensor())
        assert nt.teardown(world).clean

    for process in ranks(main, env=NCCL_LOG, backend=nccl_backend).succeed():
        assert len(process.frees) == 5


@pytest.mark.parametrize("call", ["teardown", "abort_after"])
def test_a_stuck_one_of_each_kind_is_freed(ranks, nccl_backend, call):
    def main(backend, call):
        import pytest

        me = rank.raw()
        _, group = rank.init(backend, 1)
        comm = me.connect("raw")
        rank.idle() if rank.index else None
        if call == "teardown":
            me.all_reduce(comm)
            rank.stall(group)
            report = nt.teardown([group, comm], timeout=15, grace=0.5)
            assert report.released and not report.clean, report
        else:
            with pytest.raises(nt.AbortedError), nt.abort_after(1, [group, comm]):
                me.all_reduce(comm)
                rank.stall(group)
        assert nt.status(group).outcome == nt.status(comm).outcome == "aborted"
        os._exit(0)

    process = ranks(main, env=RECORDER, backend=nccl_backend, call=call).wait(ranks=[0])[0]
    assert process.code == 0, process


def test_a_group_that_a_raw_communicator_holds_up_says_which(ranks):
    def main():
        me = rank.raw()
        _, group = rank.init("nccl", 1)
        comm = me.connect("weights")
        rank.idle() if rank.index else me.all_reduce(comm)
        assert nt.status(comm, me.streams[comm]).busy_for
        rank.note(report=str(nt.teardown(group, timeout=3, mode="abort")))
        os._exit(0)

    report = ranks(main).wait(ranks=[0])[0].notes["report"]
    assert "abandoned" in report and "unfinished work of 'weights'" in report


def test_groups_are_torn_down_while_the_program_goes_on(ranks, nccl_backend):
    def main(backend):
        import asyncio

        import pytest

        me = rank.raw()
        world, _ = rank.init(backend, 1)
        comm = me.connect("raw")
        nt.before_teardown(lambda: rank.note(hook_saw=nt.status(comm).phase))
        if rank.index == 1:
            rank.meet()
        pending = nt.start_teardown([world, comm])
        assert nt.status(world).phase != "ready"
        if rank.index == 0:
            with pytest.raises(TimeoutError):
                pending.wait(0.3)
            rank.meet()

        async def wait():
            return await pending

        report = asyncio.run(wait())
        assert report.clean and len(report.results) == 3 and len(report.hooks) == 1
        assert not dist.is_initialized()

    for process in ranks(main, backend=nccl_backend).succeed():
        assert process.notes == {"hook_saw": "ready"}


def test_an_exception_in_hand_takes_peer_timeout_from_both_kinds(ranks):
    def main():
        me = rank.raw()
        (world,) = rank.init()
        comm = me.connect("dp")
        rank.idle() if rank.index else None
        try:
            raise ValueError("bad batch")
        except ValueError:
            assert nt.teardown([world, comm], grace=1, peer_timeout=600).released

    assert ranks(main).wait(30, ranks=[0])[0].code == 0


def test_the_exit_waits_for_a_teardown_that_is_under_way(ranks):
    def main():
        (world,) = rank.init()
        time.sleep(rank.index)
        nt.start_teardown(world)

    for process in ranks(main, env=NCCL_LOG).succeed():
        assert len(process.frees) == 1 and process.messages == [], process


def test_the_call_returns_before_torchs_watchdog_kills_the_process(ranks, nccl_backend):
    def main(backend):
        rank.init(backend)
        if rank.index == 1:
            time.sleep(1)
            os.kill(os.getpid(), signal.SIGKILL)
        rank.stall()
        report = nt.destroy_process_group()
        rank.note(doomed=report.doomed, clean=report.clean, text=str(report))
        os._exit(0)

    if torch.cuda.nccl.version()[:2] < (2, 28):
        pytest.skip("NCCL 2.26 and 2.27 do not report a closed socket")
    process = ranks(main, env=SEPARATE_HOSTS, backend=nccl_backend).wait()[0]
    assert process.code == 0 and process.notes["doomed"] and not process.notes["clean"], process
    assert "will end this process" in process.notes["text"]
    assert "guarded" not in process.notes["text"]


def test_explicit_calls_load_no_job_layer_and_patch_nothing(ranks):
    def main():
        def state():
            owners = (dist, dist.distributed_c10d, signal, torch.cuda.CUDAGraph, threading)
            functions = [{k: v for k, v in vars(o).items() if callable(v)} for o in owners]
            return functions, signal.getsignal(signal.SIGTERM), sys.excepthook, list(sys.meta_path)

        _, first, second = rank.init("nccl", 2)
        before = state()
        nt.status(first)
        with nt.abort_after(20, [first]):
            dist.all_reduce(rank.tensor(), group=first)
        assert nt.destroy_process_group(first).clean and nt.start_teardown(second).wait().clean
        assert state() == before and threading.active_count() == 1
        assert nt.destroy_process_group().clean
        assert not [name for name in sys.modules if name.startswith("nccl_teardown._job")]

    ranks(main).succeed()
