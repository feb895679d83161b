"""SIGTERM, with real ranks on the simulated device."""

import json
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

guard_and_runner = pytest.mark.parametrize(
    "runner", [None, ["--preempt-timeout=6"]], ids=["guard", "runner"]
)


def terminate(job, note, index=0):
    job.wait_for_note(note, index)
    time.sleep(0.3)
    os.kill(job[index].pid, signal.SIGTERM)
    sent = time.time()
    job.wait(ranks=[index])
    return job[index].ended_at - sent


@guard_and_runner
@pytest.mark.parametrize(("handler", "code"), [(None, 143), ("returns", 143), ("exits", 9)])
def test_it_works_while_the_main_thread_is_blocked_in_a_collective(ranks, runner, handler, code):
    def main(handler):
        def theirs(number, frame):
            rank.note(handled=number)
            if handler == "exits":
                sys.exit(9)

        with nt.guard(preempt_timeout=6):
            if handler:
                assert signal.signal(signal.SIGTERM, theirs) is signal.SIG_DFL
                assert signal.getsignal(signal.SIGTERM) is theirs
            rank.init("nccl")
            nt.before_teardown(lambda: rank.note(flushed=True), when="always")
            rank.block() if rank.index == 0 else rank.idle()

    job = ranks(main, runner=runner, handler=handler)
    if handler == "returns" and runner is None:  # The program has chosen to go on.
        job.wait_for_note("blocked")
        os.kill(job[0].pid, signal.SIGTERM)
        assert not job.until(lambda: job[0].code is not None, 7) and job[0].notes["handled"]
        return
    assert terminate(job, "blocked") < 7
    assert job[0].code == code and job[0].notes["flushed"] and "went_on" not in job[0].notes, job
    assert job[0].notes.get("handled") == (handler and signal.SIGTERM)
    assert job.until(lambda: "rank 0 failed: it got SIGTERM" in job[1].err, 5), job


@pytest.mark.parametrize("stray", [False, True], ids=["one context", "a stray one on device 0"])
def test_a_handler_and_a_hook_that_are_called_from_the_side_run_on_the_ranks_device(ranks, stray):
    def main(stray):
        def theirs(number, frame):
            rank.note(handler=rank.tensor().device.index)
            sys.exit(9)

        signal.signal(signal.SIGTERM, theirs)
        with nt.guard(preempt_timeout=6):
            rank.init("nccl")
            nt.before_teardown(lambda: rank.note(hook=rank.tensor().device.index), when="always")
            if stray:
                torch.empty(1, device="cuda:0")
            rank.block() if rank.index == 1 else rank.idle()

    job = ranks(main, stray=stray)
    terminate(job, "blocked", 1)
    assert job[1].code == 9 and job[1].notes["handler"] == job[1].notes["hook"] == 1, job


def test_it_works_while_native_code_holds_the_gil(raw_ranks):
    def main():
        import ctypes

        with nt.guard(preempt_timeout=1):
            libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
            libc.pthread_mutex_lock(mutex)
            rank.note(blocked=True)
            libc.pthread_mutex_lock(mutex)

    job = raw_ranks(main, size=1)
    assert terminate(job, "blocked") < 5 and job.codes == [143]


@guard_and_runner
def test_a_handler_that_asks_for_a_last_step_gets_it(ranks, runner):
    def main():
        asked = []
        signal.signal(signal.SIGTERM, lambda *_: asked.append(1))
        with nt.guard(preempt_timeout=6):
            rank.init("nccl")
            nt.before_teardown(lambda: rank.note(saved=len(asked)))
            rank.note(training=True)
            rank.until(lambda: asked or rank.index)

    job = ranks(main, runner=runner)
    terminate(job, "training")
    assert job.succeed()[0].notes["saved"] == 1 and job[0].err == ""


@guard_and_runner
def test_it_ends_the_wait_for_a_late_peer(ranks, runner):
    def main():
        with nt.guard(preempt_timeout=6):
            rank.init("nccl")
            rank.note(waiting=True) if rank.index == 0 else rank.idle()

    job = ranks(main, runner=runner)
    assert terminate(job, "waiting") < 7 and job[0].code == 143, job


@guard_and_runner
def test_a_save_that_does_not_fit_is_cut_off_and_named(raw_ranks, runner):
    def main():
        with nt.guard(preempt_timeout=6):
            nt.before_teardown(rank.idle, when="always")
            rank.note(training=True)
            rank.idle()

    job = raw_ranks(main, size=1, runner=runner)
    assert terminate(job, "training") < 7 and job.codes == [143]
    assert "idle: overran" in job[0].err


@pytest.mark.parametrize(("runner", "code"), [(None, 0), ([], 0), (["--preempt-timeout=1"], 143)])
def test_only_the_runners_flag_ends_a_program_whose_handler_chose_to_go_on(raw_ranks, runner, code):
    def main():
        signal.signal(signal.SIGTERM, lambda *_: None)
        with nt.guard(preempt_timeout=1):
            rank.note(training=True)
            nt.before_teardown(lambda: time.sleep(0.5))  # In no hurry by then.
            time.sleep(4)

    job = raw_ranks(main, size=1, runner=runner)
    terminate(job, "training")
    assert job.codes == [code], job


def test_it_does_not_hide_an_exception_that_is_still_unwinding(raw_ranks):
    def main():
        try:
            raise RuntimeError("the real error")
        finally:
            rank.note(unwinding=True)
            rank.idle()

    job = raw_ranks(main, size=1, runner=[])
    terminate(job, "unwinding")
    assert job.codes == [143] and "RuntimeError: the real error" in job[0].err


def test_a_handlers_exit_0_is_not_believed_if_a_save_was_skipped(ranks):
    def main():
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        with nt.guard(preempt_timeout=4):
            rank.init("nccl")
            nt.before_teardown(print)
            rank.block() if rank.index == 0 else rank.idle()

    job = ranks(main)
    terminate(job, "blocked")
    assert job[0].code == 143, job


def test_a_peer_that_fails_just_after_a_survived_signal_still_ends_a_blocked_rank(ranks):
    def main():
        signal.signal(signal.SIGTERM, lambda *_: open("handled", "w").close())
        with nt.guard(preempt_timeout=4, on_peer_failure="exit"):
            rank.init("nccl")
            if rank.index == 0:
                rank.block()
            rank.until(lambda: os.path.exists("handled"))
            raise RuntimeError("boom")

    job = ranks(main)
    terminate(job, "blocked")
    assert job[0].code == 1 and "rank 1 failed: RuntimeError: boom" in job[0].err, job


def test_a_handler_that_needs_the_main_thread_is_left_to_it(ranks):
    def main():
        def theirs(number, frame):
            assert frame.f_lineno
            signal.signal(number, signal.SIG_IGN)
            rank.note(handled=True)

        with nt.guard(preempt_timeout=2):
            signal.signal(signal.SIGTERM, theirs)
            rank.init("gloo")
            if rank.index == 0:
                time.sleep(3.5)
            else:
                threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGTERM]).start()
            dist.barrier()

    assert ranks(main).succeed()[1].notes == {"handled": True}


def test_a_handler_that_raises_ends_a_rank_that_stays_blocked(ranks):
    def main():
        with nt.guard(preempt_timeout=4):
            signal.signal(signal.SIGTERM, lambda *_: 1 / 0)
            rank.init("nccl")
            rank.block() if rank.index == 0 else rank.idle()

    job = ranks(main)
    assert terminate(job, "blocked") < 6 and job[0].code == 1, job
    assert "ZeroDivisionError" in job[0].err


@pytest.mark.slow
def test_the_default_limit_does_not_cut_the_save_of_a_program_with_its_own_handler(raw_ranks):
    def main():
        from concurrent.futures import ThreadPoolExecutor

        signal.signal(signal.SIGTERM, lambda *_: None)
        os.kill(os.getpid(), signal.SIGTERM)
        nt.track(ThreadPoolExecutor().submit(time.sleep, 27))

    assert raw_ranks(main, size=1, runner=[]).succeed()[0].err == ""


@pytest.mark.parametrize(
    ("handler", "code"),
    [("signal.SIG_DFL", 129), ("signal.SIG_IGN", 0), ("lambda *_: sys.exit(5)", 5)],
)
def test_sighup_takes_the_path_of_sigterm(raw_ranks, handler, code):
    def main(handler):
        signal.signal(signal.SIGHUP, eval(handler))
        with nt.guard():
            rank.slow_save(1)
            os.kill(os.getpid(), signal.SIGHUP)
            time.sleep(0.5)

    job = raw_ranks(main, size=1, handler=handler).wait()
    assert job.codes == [code] and "saved" in job[0].notes, job


def test_sighup_ends_a_blocked_rank_after_its_save(ranks):
    def main():
        rank.init("nccl")
        rank.slow_save(2)
        rank.idle() if rank.index else rank.block()

    job = ranks(main, runner=[])
    job.wait_for_note("blocked")
    os.kill(job[0].pid, signal.SIGHUP)
    assert job.wait(ranks=[0]).codes[0] == 129 and "saved" in job[0].notes, job
    assert "rank 0 failed: it got SIGHUP" in job[1].err


def test_a_sighup_handler_that_returns_is_never_overruled(raw_ranks):
    def main():
        signal.signal(signal.SIGHUP, lambda *_: None)
        os.kill(os.getpid(), signal.SIGHUP)
        time.sleep(2.5)

    raw_ranks(main, size=1, runner=["--preempt-timeout=1"]).succeed()


@pytest.mark.parametrize("handler", [False, True])
def test_after_a_peers_failure_the_launchers_signal_waits_for_no_free(ranks, handler):
    def main(handler):
        import atexit

        if handler:
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
        rank.init("nccl")
        if rank.index == 1:
            raise ValueError("bad batch")
        atexit.register(lambda: rank.note(at_exit=dist.get_rank()))
        rank.slow_save(0.5)
        try:
            rank.idle()
        finally:
            rank.note(unwound=True)

    job = ranks(main, runner=["--report-dir=."], handler=handler)
    job.wait(ranks=[1])
    os.kill(job[0].pid, signal.SIGTERM)
    assert job.wait().codes == [143, 1] and {"saved", "unwound", "at_exit"} <= job[0].notes.keys()
    (result,) = json.loads((job.folder / "rank-0.json").read_text())["results"]
    # With a handler of its own, plain Python would have finalized too.
    assert result["reason"] == ("peer_failed" if handler else "process_exit")
