"""SIGTERM, with real ranks on the simulated device."""

import os
import re
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import nccl_teardown as nt
from support import rank
from support.comparison import WAYS
from support.launcher import RECORDER, ROOT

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


def test_it_works_while_native_code_holds_the_gil(raw_ranks):
    def main():
        import ctypes

        with nt.guard(preempt_timeout=1):
            libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
            libc.pthread_mutex_lock(mutex)
            rank.note(blocked=True)
            libc.pthread_mutex_lock(mutex)

    job = raw_ranks(main, size=1)
    assert terminate(job, "blocked") < 5 and job.codes == [-15]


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
    assert terminate(job, "waiting") < 7 and job[0].code == -15, job


@pytest.mark.slow
@guard_and_runner
def test_a_save_that_does_not_fit_is_cut_off_and_named(raw_ranks, runner):
    def main():
        with nt.guard(preempt_timeout=6):
            nt.before_teardown(rank.idle, when="always")
            rank.note(training=True)
            rank.idle()

    job = raw_ranks(main, size=1, runner=runner)
    assert terminate(job, "training") < 7 and job.codes == [-15]
    assert "idle: overran" in job[0].err


def test_it_does_not_hide_an_exception_that_is_still_unwinding(raw_ranks):
    def main():
        try:
            raise RuntimeError("the real error")
        finally:
            rank.note(unwinding=True)
            rank.idle()

    job = raw_ranks(main, size=1, runner=[])
    terminate(job, "unwinding")
    assert job.codes == [-15] and "RuntimeError: the real error" in job[0].err


@pytest.mark.parametrize(
    ("handler", "code"),
    [("signal.SIG_DFL", -1), ("signal.SIG_IGN", 0), ("lambda *_: sys.exit(5)", 5)],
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
    assert job.wait(ranks=[0]).codes[0] == -1 and "saved" in job[0].notes, job
    assert "rank 0 failed: it got SIGHUP" in job[1].err


@guard_and_runner
def test_it_ends_a_rank_that_is_blocked_in_a_collective_after_its_hooks(ranks, runner):
    def main():
        with nt.guard(preempt_timeout=6):
            rank.init("nccl")
            nt.before_teardown(lambda: rank.note(hook=rank.tensor().device.index), when="always")
            torch.empty(1, device="cuda:0")  # A stray context.
            rank.block() if rank.index == 1 else rank.idle()

    job = ranks(main, runner=runner)
    assert terminate(job, "blocked", 1) < 7
    assert job[1].code == -15 and job[1].notes["hook"] == 1 and "went_on" not in job[1].notes, job
    assert job.until(lambda: "rank 1 failed: it got SIGTERM" in job[0].err, 5), job


@pytest.mark.parametrize("way", list(WAYS))
def test_with_no_handler_the_program_stops_where_it_is(raw_ranks, way):
    def main():
        import atexit

        atexit.register(rank.note, at_exit=True)
        rank.slow_save(1)
        nt.before_teardown(lambda: rank.note(published=True))
        upload = threading.Timer  # Made in the hook, and so on a thread of ours.
        nt.before_teardown(lambda: upload(1.5, rank.note, (), {"sent": 1}).start(), when="always")
        try:
            os.kill(os.getpid(), signal.SIGTERM)
            rank.note(went_on=True)
        except BaseException:
            rank.note(caught=True)
        finally:
            rank.note(unwound=True)

    (process,) = raw_ranks(main, size=1, **WAYS[way]).wait(20)
    assert (process.code, set(process.notes)) == (-15, {"saved", "sent"}), process


def test_a_signal_inside_logging_keeps_no_lock_from_the_hooks(raw_ranks):
    def main():
        import logging

        class Interrupted(logging.Handler):
            def emit(self, record):
                if record.msg == "step":
                    os.kill(os.getpid(), signal.SIGTERM)
                rank.note(**{record.msg: True})

        logger = logging.Logger("train")
        logger.addHandler(Interrupted())
        nt.before_teardown(lambda: logger.error("flushed"), when="always")
        logger.error("step")
        rank.idle()

    (process,) = raw_ranks(main, size=1, runner=[]).wait(15)
    assert (process.code, set(process.notes)) == (-15, {"step", "flushed"}), process


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["flag", "variable", "guard"])
def test_a_handler_that_returns_is_never_overruled(raw_ranks, limit):
    def main():
        signal.signal(signal.SIGTERM, lambda *_: None)
        rank.slow_save(3)
        nt.before_teardown(lambda: (time.sleep(1), rank.note(published=True)))
        os.kill(os.getpid(), signal.SIGTERM)

    how = {
        "flag": {"runner": ["--preempt-timeout=1"]},
        "variable": {"runner": [], "env": {"NCCL_TEARDOWN_PREEMPT_TIMEOUT": "1"}},
        "guard": {"around": "with nt.guard(preempt_timeout=1):\n    {}"},
    }
    (process,) = raw_ranks(main, size=1, **how[limit]).succeed()
    assert set(process.notes) == {"saved", "published"} and process.err == ""


@pytest.mark.slow
def test_a_handler_waits_for_a_main_thread_that_waits_for_a_slow_peer(ranks):
    def main():
        signal.signal(signal.SIGTERM, lambda *_: rank.note(on=threading.current_thread().name))
        rank.init("nccl")
        time.sleep(6) if rank.index else threading.Timer(0.5, os.kill, [os.getpid(), 15]).start()
        dist.all_reduce(rank.tensor())
        torch.cuda.synchronize()

    job = ranks(main, runner=["--preempt-timeout=2"]).succeed()
    assert job[0].notes == {"on": "MainThread"} and not job[0].messages, job


def test_a_handler_that_passes_the_signal_on_to_its_default_ends_the_process(raw_ranks):
    def main():
        def once(number, frame):
            signal.signal(number, signal.SIG_DFL)
            rank.note(handled=True)

        signal.signal(signal.SIGTERM, once)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(1)
        rank.slow_save(1)
        os.kill(os.getpid(), signal.SIGTERM)
        rank.idle()

    (process,) = raw_ranks(main, size=1, runner=[]).wait(20)
    assert (process.code, set(process.notes)) == (-15, {"handled", "saved"}), process


def test_the_upgrade_steps_handler_unwinds(ranks):
    def main(handler):
        import atexit

        exec(handler)
        rank.init("nccl")
        if rank.index == 1:
            raise ValueError("bad batch")
        atexit.register(lambda: rank.note(at_exit=dist.get_rank()))
        rank.slow_save(0.5)
        try:
            rank.idle()
        finally:
            rank.note(unwound=True)

    (handler,) = re.findall(r"`(signal.signal\(.*?)`", (ROOT / "CHANGELOG.md").read_text())
    job = ranks(main, runner=[], handler=handler).wait(ranks=[1])
    os.kill(job[0].pid, signal.SIGTERM)
    assert job.wait().codes == [143, 1] and {"saved", "unwound", "at_exit"} <= job[0].notes.keys()


def test_ranks_that_a_handler_has_put_into_a_cycle_are_ended(ranks):
    def main():
        signal.signal(signal.SIGTERM, lambda *_: None)
        groups = rank.init("nccl", 1)
        os.kill(os.getpid(), signal.SIGTERM)
        dist.all_reduce(rank.tensor(), group=groups[rank.index])
        torch.cuda.synchronize()

    job = ranks(main, runner=[], env=RECORDER).wait(25)
    assert job.codes == [1, 1] and "in a deadlock after a signal" in job[0].err + job[1].err, job


def test_a_signals_number_may_be_anything_that_python_takes_for_one(ranks):
    def main():
        class Number:
            def __index__(self):
                return int(signal.SIGTERM)

        assert signal.getsignal(Number()) == signal.SIG_DFL
        assert signal.signal(Number(), print) == signal.SIG_DFL
        assert signal.getsignal(signal.SIGTERM) is print

    ranks(main, size=1, runner=[]).succeed()


def test_the_supervisor_does_not_spin_after_a_signal(raw_ranks):
    def main():
        from nccl_teardown._job.supervisor import Supervisor

        looks, look = [], Supervisor._look_safely
        Supervisor._look_safely = lambda self: looks.append(1) or look(self)
        nt.before_teardown(lambda: time.sleep(0.5) or rank.note(looks=len(looks)), when="always")
        os.kill(os.getpid(), signal.SIGTERM)
        rank.idle()

    (process,) = raw_ranks(main, size=1, runner=[]).wait()
    assert process.code == -15 and 0 < process.notes["looks"] < 50, process
