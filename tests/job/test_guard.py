"""The guard and install(), with real ranks on the simulated device."""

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
from support.launcher import RECORDER


def test_success_is_quiet_and_guards_nest_and_repeat(ranks):
    def main():
        stock, order = dist.destroy_process_group, []
        job = nt.guard()
        for _ in range(2):
            with job:
                rank.init("nccl", 1)
                nt.before_teardown(lambda: order.append(torch.cuda.current_device()))
                nt.before_teardown(lambda: order.append("removed")).remove()
                nt.before_teardown(lambda: order.append(dist.is_initialized()), when="always")
                with nt.guard() as inner:
                    pass
                assert dist.is_initialized() and inner.report is None
            assert job.report.clean and len(job.report.results) == len(job.report.hooks) == 2
            assert set(job.report.phases) == {"peers", "drain", "agree", "free", "clear"}, (
                job.report.phases
            )
        assert order == [rank.index, True] * 2

        @nt.guard()
        def train():
            rank.init("gloo")
            return "model"

        assert train() == "model" and not dist.is_initialized()
        assert dist.destroy_process_group is stock
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL

    assert [process.err for process in ranks(main).succeed()] == ["", ""]


@pytest.mark.slow
def test_the_exception_goes_on_unchanged_and_the_host_lives_to_try_again(ranks):
    def main():
        import pytest

        error, ran = ValueError("bad step"), []
        expected = ValueError if rank.index == 1 else nt.PeerFailedError
        with pytest.raises(expected) as caught, nt.guard() as job:
            rank.init("nccl")
            nt.before_teardown(lambda: ran.append("success"))
            nt.before_teardown(lambda: ran.append("always"), when="always")
            if rank.index == 1:
                raise error
            time.sleep(3)
        if rank.index == 1:
            assert caught.value is error and error.__context__ is None
        else:
            assert (caught.value.rank, caught.value.error) == (1, "ValueError: bad step")
        assert ran == ["always"] and job.report.restartable
        rank.note(outcomes=rank.outcomes(job.report))
        with nt.guard() as job:
            rank.init("nccl")
        assert job.report.clean

    first, second = ranks(main).succeed()
    assert first.notes["outcomes"] == [["aborted", "peer_failed"]]
    assert second.notes["outcomes"] == [["aborted", "error"]]


@pytest.mark.slow
@pytest.mark.parametrize("failing", [0, 1], ids=["store-host", "other"])
@pytest.mark.parametrize("action", ["report", "exit"])
def test_the_main_thread_never_goes_on_with_an_aborted_collective(ranks, failing, action):
    def main(failing, action):
        with nt.guard(on_peer_failure=action):
            rank.init("nccl")
            nt.before_teardown(lambda: rank.note(flushed=True), when="always")
            if rank.index == failing:
                time.sleep(0.5)
                raise RuntimeError("boom")
            rank.block()

    job = ranks(main, failing=failing, action=action).wait(ranks=[failing])
    peer = job[1 - failing]
    job.until(lambda: peer.code is not None, 20 if action == "exit" else 2)
    assert job[failing].code == 1 and peer.code == (1 if action == "exit" else None), job
    assert f"rank {failing} failed: RuntimeError: boom" in peer.err
    assert "went_on" not in peer.notes and ("flushed" in peer.notes) == (action == "exit")


@pytest.mark.slow
@pytest.mark.parametrize("case", ["install", "guard", "subgroup"])
def test_a_patched_destroy_does_not_return_garbage_after_a_peer_failed(ranks, case):
    def main(case):
        import contextlib

        nt.install()
        with nt.guard() if case == "guard" else contextlib.nullcontext():
            group = rank.init("nccl", int(case == "subgroup"))[-1]
            try:
                if rank.index == 1:
                    raise RuntimeError("boom")
                rank.stall(group)
            finally:
                dist.destroy_process_group(None if rank.index else group)
            rank.note(went_on=True)

    job = ranks(main, case=case).wait()
    assert job.codes == [1, 1] and "went_on" not in job[0].notes, job
    assert "PeerFailedError: rank 1 failed: RuntimeError: boom" in job[0].err


def test_a_past_worlds_failure_is_not_the_next_guards(ranks):
    def main():
        import contextlib

        nt.install()
        with contextlib.suppress(ZeroDivisionError, nt.PeerFailedError), nt.guard():
            rank.init("gloo")
            1 / (1 - rank.index)
        with nt.guard():
            nt.before_teardown(lambda: rank.note(ran=True))

    assert all(process.notes["ran"] for process in ranks(main).succeed())


def test_hooks_run_for_the_thread_that_trains_and_not_for_a_restart(ranks):
    def main():
        ran = []

        def aside(function):
            thread = threading.Thread(target=function)
            thread.start()
            thread.join(60)
            assert not dist.is_initialized()

        nt.install()
        nt.before_teardown(lambda: ran.append(1))
        rank.init("gloo")
        aside(dist.destroy_process_group)
        assert not ran
        aside(lambda: (rank.init("gloo"), dist.destroy_process_group()))
        assert ran

    ranks(main).succeed()


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["SIGKILL", "SIGSTOP"], ids=["dead", "frozen"])
def test_a_dead_rank_is_not_waited_for_as_though_it_were_late(ranks, fault):
    def main(fault):
        with nt.guard(teardown_timeout=3, peer_timeout=600):
            rank.init("nccl")
            time.sleep(0.5)
            if rank.index == 1:
                os.kill(os.getpid(), getattr(signal, fault))

    job = ranks(main, size=3, fault=fault).wait(ranks=[0, 2])
    for peer in (job[0], job[2]):
        assert peer.code == 0 and "peer_missing: rank 1" in peer.err, job


@pytest.mark.slow
def test_a_late_rank_that_holds_the_gil_is_not_taken_for_dead(ranks):
    def main():
        import ctypes

        with nt.guard(teardown_timeout=3) as job:
            rank.init("gloo")
            time.sleep(0.5)
            if rank.index == 1:
                ctypes.PyDLL(None).sleep(8)
        assert job.report.clean

    ranks(main).succeed()


@pytest.mark.slow
@pytest.mark.parametrize("peer", ["idle", "stock", "enrolled"])
def test_a_peer_that_never_comes_costs_peer_timeout_only_if_it_enrolled(ranks, peer):
    def main(peer):
        import contextlib

        guarded = rank.index == 0 or peer == "enrolled"
        limits = {"teardown_timeout": 6, "peer_timeout": 1 if peer == "enrolled" else 600}
        with nt.guard(**limits) if guarded else contextlib.nullcontext() as job:
            rank.init("nccl")
            if rank.index == 1:
                dist.destroy_process_group() if peer == "stock" else rank.idle()
        assert not guarded or job.report.released

    job = ranks(main, peer=peer).wait(ranks=[0, 1] if peer == "stock" else [0])
    assert job.codes == [0, 0 if peer == "stock" else None], job


def test_install_keeps_torchs_contract_and_uninstall_restores_it(ranks):
    def main():
        import pytest

        stock = dist.destroy_process_group
        nt.install(teardown_timeout=60)
        nt.install(teardown_timeout=4)
        assert (
            dist.destroy_process_group is dist.distributed_c10d.destroy_process_group is not stock
        )
        with pytest.raises(AssertionError):
            dist.destroy_process_group()
        _, group = rank.init("nccl", 1)
        assert dist.destroy_process_group(dist.new_group([0])) is None
        assert dist.destroy_process_group(group=group) is None
        with pytest.raises(ValueError):
            dist.destroy_process_group(group)
        if rank.index == 0:
            rank.stall()
        assert dist.destroy_process_group() is None and not dist.is_initialized()
        nt.uninstall()
        nt.uninstall()
        assert dist.destroy_process_group is dist.distributed_c10d.destroy_process_group is stock
        rank.note(went_on=True)

    job = ranks(main).wait()
    assert job.codes == [1, 0] and all(process.notes == {"went_on": True} for process in job), job
    assert "never finished, so this process will not exit 0" in job[0].err


def test_a_patched_destroy_works_inside_atexit(ranks):
    def main():
        import atexit

        nt.install()
        rank.init("nccl")
        atexit.register(lambda: rank.note(left=dist.is_initialized()))
        atexit.register(dist.destroy_process_group)

    for process in ranks(main).succeed():
        assert process.notes == {"left": False} and process.err == ""


@pytest.mark.parametrize("runner", [None, []], ids=["guard", "runner"])
@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ("return", 0),
        (0, 0),
        (7, 7),
        ("a message", 1),
        ("raise", 1),
        ("SIGINT", -2),
        ("SIGTERM", -15),
    ],
)
def test_the_exit_code_is_true(ranks, runner, ending, code):
    def main(ending):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with nt.guard():
            rank.init("nccl")
            if rank.index == 0 or ending == "return":
                return
            if ending == "raise":
                raise RuntimeError("boom")
            if str(ending).startswith("SIG"):
                os.kill(os.getpid(), getattr(signal, ending))
                rank.idle()
            sys.exit(ending)

    job = ranks(main, runner=runner, ending=ending).wait()
    assert job.codes == [1 if code else 0, code], job
    assert not any("before program exit" in p.err or "not finalized" in p.err for p in job)


def test_the_rank_that_failed_first_is_named_although_its_abort_fails_the_others(ranks):
    def main():
        rank.init("gloo")
        try:
            if rank.index == 1:
                raise KeyError("first")
            dist.all_reduce(torch.ones(1))
        finally:
            dist.destroy_process_group()
            time.sleep(rank.index == 1)

    job = ranks(main, size=3, runner=[]).wait()
    assert job.codes == [1, 1, 1] and "Traceback" in job[1].err, job
    assert all("rank 1 failed: KeyError: 'first'" in peer.err for peer in (job[0], job[2])), job


@pytest.mark.slow
def test_a_dead_rank_ends_the_peer_that_is_blocked_on_it_and_not_one_that_has_finished(ranks):
    def main():
        rank.init("nccl")
        time.sleep(0.5)
        if rank.index == 1:
            rank.block()
        if rank.index == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    job = ranks(main, size=3, runner=[], env=RECORDER).wait()
    assert job.codes == [0, 1, -9] and all("process is gone" in p.err for p in job[:2]), job
