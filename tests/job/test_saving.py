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
    unhandled = -signal.SIGTERM if runner is None else 143
    assert job[0].notes == {"saved": True} and job.codes == [9 if handler else unhandled], job


@pytest.mark.parametrize("save", ["block", "tracked"])
def test_a_signal_that_also_kills_a_loaders_workers_cuts_no_save_short(ranks, save):
    def main(save):
        import concurrent.futures

        from torch.utils.data import DataLoader

        def write():
            time.sleep(2)
            rank.note(saved=True)

        def preempt():
            for pid in (os.getpid(), *(worker.pid for worker in batches._workers)):
                os.kill(pid, signal.SIGUSR1)

        rank.init("gloo")
        batches = iter(DataLoader(range(100), num_workers=1))
        next(batches)
        if save == "block":
            with nt.saving():
                preempt()
                write()
        else:
            nt.track(concurrent.futures.ThreadPoolExecutor().submit(write))
            threading.Thread(target=preempt).start()
        rank.idle()

    (process,) = ranks(main, size=1, runner=["--preempt-signals=USR1"], save=save).wait(30)
    assert process.notes == {"saved": True} and process.code == 128 + signal.SIGUSR1, process
    assert "aborted" in process.err and "DataLoader" not in process.err, process


def test_a_loaders_worker_that_dies_later_is_still_reported_at_once(ranks):
    def main():
        import pytest
        from torch.utils.data import DataLoader

        signal.signal(signal.SIGHUP, lambda *_: None)
        batches = iter(DataLoader(range(100), num_workers=1))
        next(batches)
        os.kill(os.getpid(), signal.SIGHUP)
        time.sleep(3)
        with pytest.raises(RuntimeError, match="DataLoader worker"):
            os.kill(batches._workers[0].pid, signal.SIGKILL)
            time.sleep(10)

    ranks(main, size=1, runner=SHORT).succeed(30)


def test_a_loader_whose_worker_the_signal_killed_raises_at_its_next_batch(ranks):
    def main():
        import pytest
        from torch.utils.data import DataLoader

        batches = iter(DataLoader(range(100), num_workers=1))
        next(batches)
        with nt.saving():
            for pid in (os.getpid(), batches._workers[0].pid):
                os.kill(pid, signal.SIGUSR1)
            time.sleep(1)
            with pytest.raises(RuntimeError, match="exited unexpectedly"):
                list(batches)
            rank.note(raised=True)

    (process,) = ranks(main, size=1, runner=["--preempt-signals=USR1"]).wait(40)
    assert process.notes == {"raised": True} and process.code == 128 + signal.SIGUSR1, process


def test_the_guards_end_gives_the_loader_its_check_back(ranks):
    def main():
        from torch.utils.data._utils import signal_handling

        signal.signal(signal.SIGHUP, lambda *_: None)
        stock = signal_handling._error_if_any_worker_fails
        with nt.guard():
            os.kill(os.getpid(), signal.SIGHUP)
            rank.until(lambda: signal_handling._error_if_any_worker_fails is not stock)
        assert signal_handling._error_if_any_worker_fails is stock

    ranks(main, size=1).succeed()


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

    assert raw_ranks(main, size=1, runner=SHORT).wait(20).codes == [143]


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


@pytest.mark.parametrize("marked", [False, True], ids=["own work", "saving"])
def test_work_that_outlasts_preempt_timeout_after_a_peers_failure(ranks, marked):
    def main(marked):
        import atexit
        import contextlib

        rank.init("nccl")
        assert rank.index == 0
        atexit.register(rank.note, atexit=True)
        try:
            with nt.saving() if marked else contextlib.nullcontext():
                time.sleep(5)
                rank.note(saved=True)
            rank.idle()
        finally:
            rank.note(unwound=True)

    job = ranks(main, runner=SHORT, marked=marked).wait(30)
    assert job.codes == [1, 1], job
    assert set(job[0].notes) == {"unwound", "atexit", *["saved"] * marked}, job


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
