"""nt.saving(), and a rank's own work after a peer's failure. NCCL is on the simulated device."""

import os
import signal
import sys
import threading
import time

import pytest
import torch.distributed as dist

import nccl_teardown as nt
from support import rank

SHORT = ["--preempt-timeout=1.5"]


@pytest.mark.slow
@pytest.mark.parametrize("runner", [None, SHORT], ids=["alone", "runner"])
@pytest.mark.parametrize("handler", [False, True], ids=["no handler", "handler"])
def test_sigterm_waits_for_the_save_and_then_comes(raw_ranks, runner, handler):
    def main(handler):
        if handler:
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(9))
        with nt.saving():
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(3)
            rank.note(saved=True)
        rank.idle()

    job = raw_ranks(main, size=1, runner=runner, handler=handler).wait(20)
    assert job[0].notes == {"saved": True} and job.codes == [9 if handler else -15], job


def test_a_loaders_worker_that_dies_later_is_still_reported_at_once(ranks):
    def main():
        import pytest
        from torch.utils.data import DataLoader

        signal.signal(signal.SIGHUP, lambda *_: None)
        batches = iter(DataLoader(range(100), num_workers=1, multiprocessing_context="fork"))
        next(batches)
        os.kill(os.getpid(), signal.SIGHUP)
        time.sleep(3)
        with pytest.raises(RuntimeError, match="DataLoader worker"):
            os.kill(batches._workers[0].pid, signal.SIGKILL)
            time.sleep(10)

    ranks(main, size=1, runner=SHORT).succeed(30)


def test_a_save_that_the_handler_makes_may_outlast_preempt_timeout(raw_ranks):
    def main():
        def save_and_exit(*_):
            with nt.saving():
                time.sleep(3)
            rank.note(saved=True)
            sys.exit(0)

        signal.signal(signal.SIGTERM, save_and_exit)
        os.kill(os.getpid(), signal.SIGTERM)
        rank.idle()

    assert raw_ranks(main, size=1, runner=SHORT).succeed(20)[0].notes == {"saved": True}


def test_sigterm_waits_no_longer_than_the_saves_timeout(raw_ranks):
    def main():
        with nt.saving(timeout=1):
            os.kill(os.getpid(), signal.SIGTERM)
            rank.idle()

    assert raw_ranks(main, size=1, runner=SHORT).wait(20).codes == [-15]


def test_it_leaves_nothing_behind_and_passes_errors_on(raw_ranks):
    def main():
        import pytest

        with pytest.raises(OSError, match="disk full"), nt.saving(), nt.saving():
            raise OSError("disk full")
        for wrong in (-1, "soon", float("nan")):
            with pytest.raises((TypeError, ValueError), match="timeout"):
                nt.saving(timeout=wrong)
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL

    assert raw_ranks(main, size=1).succeed()[0].err == ""


def test_a_teardown_waits_for_a_save_on_another_thread(raw_ranks):
    def main():
        def save():
            with nt.saving():
                began.set()
                time.sleep(1)
                rank.note(saved=True)

        began = threading.Event()
        threading.Thread(target=save, daemon=True).start()
        began.wait(10)
        with nt.saving():  # It does not wait for this one, which is its caller's.
            assert nt.destroy_process_group().clean
        os._exit(0)

    assert raw_ranks(main, size=1).succeed()[0].notes == {"saved": True}


def test_a_save_that_is_blocked_on_the_failed_peer_is_not_waited_for(ranks):
    def main():
        rank.init("nccl")
        assert rank.index == 0
        with nt.saving():
            rank.block()

    job = ranks(main, runner=[]).wait(20)
    assert job.codes == [1, 1] and "went_on" not in job[0].notes, job
    assert "waiting for a rank that has failed" in job[0].err


def test_a_collective_that_a_finished_rank_never_joins_ends_the_job(ranks):
    def main():
        rank.init("nccl")
        if rank.index == 1:
            rank.block()
        dist.destroy_process_group()

    job = ranks(main, runner=[]).wait(30)
    assert job[1].code == 1 and "went_on" not in job[1].notes, job
    assert "rank 0 finished without joining collective 2" in job[1].err


@pytest.mark.slow
@pytest.mark.parametrize("marked", [False, True], ids=["own work", "saving"])
def test_after_a_peers_failure_work_gets_peer_timeout_and_a_save_its_own(ranks, marked):
    def main(marked):
        import contextlib

        rank.init("nccl")
        assert rank.index == 0
        try:
            rank.stall()  # A busy device does not make a write a wait.
            time.sleep(3)
            rank.note(outlived_preempt_timeout=True)
            with nt.saving() if marked else contextlib.nullcontext():
                time.sleep(5)
                rank.note(saved=True)
            rank.idle()
        finally:
            rank.note(unwound=True)

    job = ranks(main, runner=[*SHORT, "--peer-timeout=5"], marked=marked).wait(30)
    assert job.codes == [1, 1], job
    assert set(job[0].notes) == {"outlived_preempt_timeout", *["saved"] * marked}, job


@pytest.mark.parametrize("runner", [None, []], ids=["explicit", "runner"])
def test_a_save_that_raises_while_the_end_waits_for_it_is_lost(raw_ranks, runner):
    def main():
        def save():
            with nt.saving():
                began.set()
                time.sleep(1)
                raise OSError("disk full")

        began = threading.Event()
        threading.Thread(target=save).start()
        began.wait(10)
        nt.destroy_process_group()

    (process,) = raw_ranks(main, size=1, runner=runner).wait()
    assert process.code == 1 and "saving: failed (OSError: disk full)" in process.err, process


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.parametrize("handler", [True, False], ids=["handler", "no handler"])
def test_a_loaders_workers_live_as_long_as_their_rank(ranks, method, handler):
    def main(method, handler):
        from torch.utils.data import DataLoader

        if __name__ != "__main__":
            return
        if handler:
            signal.signal(signal.SIGTERM, lambda *_: None)
        batches = iter(DataLoader(range(20), num_workers=1, multiprocessing_context=method))
        next(batches)
        rank.slow_save(1)
        rank.note(loading=True)
        rank.until(lambda: os.path.exists("signalled"))
        rank.note(batches=len(list(batches)))

    job = ranks(main, size=1, runner=[], method=method, handler=handler)
    job.wait_for_note("loading")
    os.killpg(job[0].pid, signal.SIGTERM)
    time.sleep(0.3)
    (job.folder / "signalled").touch()
    (process,) = job.wait()
    assert (process.code, process.notes.get("batches")) == ((0, 19) if handler else (-15, None)), (
        job
    )
    assert "saved" in process.notes and "DataLoader" not in process.err, job
    assert job.until(lambda: not job.leftovers(), 10)


def test_a_fork_servers_other_children_take_signals_as_usual(ranks):
    def main():
        import multiprocessing

        for _ in range(5):
            child = multiprocessing.get_context("forkserver").Process(
                target=time.sleep, args=(60,), daemon=True
            )
            child.start()
            child.terminate()
            child.join(30)
            assert child.exitcode == -signal.SIGTERM

    job = ranks(main, size=1, runner=[], around='if __name__ == "__main__": {}').succeed()
    assert job.until(lambda: not job.leftovers(), 10)
