"""What counts as a wait, and what a teardown does about slow and stuck work. NCCL is real."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import nccl_teardown as nt
from support import rank
from support.comparison import WAYS
from support.launcher import RECORDER

SHORT = ["--teardown-timeout=3"]


@pytest.mark.slow
def test_a_wait_is_told_from_work_without_touching_the_device(ranks):
    def main():
        import concurrent.futures
        import ctypes
        import subprocess

        from nccl_teardown._context import current_context
        from nccl_teardown._world.progress import ProgressMeter

        def look_at(name, action):
            def look(thread):
                meter, seen = ProgressMeter(current_context()), []
                while not done.wait(0.1):
                    seen.append(meter.look(thread))
                still = [progress.activity.name for progress in seen if progress.still_for > 0.5]
                rank.note(**{name: still[len(still) // 2] if still else "moving"})

            done = threading.Event()
            watcher = threading.Thread(target=look, args=[threading.current_thread()], daemon=True)
            watcher.start()
            action()
            done.set()
            watcher.join()

        def on_thread(action):
            with concurrent.futures.ThreadPoolExecutor() as pool:
                pool.submit(action).result()

        def loop():
            for _ in range(20):
                rank.busy(0.1)
                tensor.cpu()

        def copy():
            rank.busy(2)
            tensor.cpu()

        class Slow(torch.autograd.Function):
            forward = staticmethod(lambda context, value: value.clone())
            backward = staticmethod(lambda context, gradient: copy() or gradient)

        rank.init("nccl")
        tensor, on_cpu = rank.tensor(), rank.gloo_group()
        if rank.index == 1:
            rank.meet()
            time.sleep(2)
            dist.barrier(on_cpu)
            return
        look_at("a copy", copy)
        look_at("a loop of copies", loop)
        look_at("another thread's copy", lambda: on_thread(copy))
        on_thread(lambda: look_at("a loop on a thread", loop))
        on_thread(lambda: look_at("a copy on a thread", copy))
        look_at("a backward pass", Slow.apply(rank.tensor().requires_grad_()).sum().backward)
        rank.busy(4)
        look_at("a sleep", lambda: rank.note(slept=ctypes.CDLL(None).usleep(2_000_000) == 0))
        look_at("a child", lambda: subprocess.run(["sleep", "2"], env={"PATH": os.defpath}))
        rank.meet()
        look_at("gloo", dist.barrier(on_cpu, async_op=True).wait)

    assert ranks(main).succeed(100)[0].notes == {
        **dict.fromkeys(["a copy", "another thread's copy", "a copy on a thread"], "DEVICE"),
        **dict.fromkeys(["a loop of copies", "a loop on a thread"], "moving"),
        "a backward pass": "DEVICE",
        "a sleep": "WORKING",
        "a child": "WORKING",
        "slept": True,
        "gloo": "GLOO",
    }


@pytest.mark.slow
@pytest.mark.parametrize("how", ["world", "subgroup", "except", "thread", "explicit"])
def test_slow_work_outlasts_the_teardowns_timeout(ranks, how):
    def main(how):
        _, group = rank.init("nccl", 1)
        total = torch.ones(1, device="cuda")
        rank.busy(6 * rank.index)
        dist.all_reduce(total, group=group)
        nt.before_teardown(lambda: rank.note(published=True))
        if how == "except":
            try:
                raise FileNotFoundError
            except FileNotFoundError:
                dist.destroy_process_group()
        elif how == "thread":
            (thread := threading.Thread(target=dist.destroy_process_group)).start()
            thread.join()
        elif how == "explicit":
            assert nt.destroy_process_group(timeout=3, peer_timeout=60).clean
        else:
            dist.destroy_process_group(group if how == "subgroup" else None)
        rank.note(total=total.item())

    for process in ranks(main, runner=SHORT, env=RECORDER, how=how).succeed():
        assert process.notes == {"total": 2, "published": True}, process
        assert "must not be used" not in process.err


@pytest.mark.slow
@pytest.mark.parametrize("work", ["skipped", "cycle", "receive", "subgroup", "except"])
def test_stuck_work_is_proven_long_before_any_deadline(ranks, work):
    def main(work):
        groups = rank.init("nccl", 1)
        rank.pass_along()
        if work == "receive" and rank.index == 0:
            dist.batch_isend_irecv([dist.P2POp(dist.irecv, rank.tensor(), 1)])
        elif work == "cycle" or (rank.index == 0 and work != "receive"):
            rank.stall(groups[1 - rank.index])
        try:
            assert work != "except" or rank.index
        except AssertionError:
            dist.destroy_process_group()
        else:
            dist.destroy_process_group(groups[1] if work == "subgroup" else None)

    job = ranks(main, around="nt.install(teardown_timeout=300)\n{}", env=RECORDER, work=work)
    assert job.wait(40).codes == [1, int(work == "cycle")], job
    assert "never finished, so this process will not exit 0" in job[0].err


@pytest.mark.slow
@pytest.mark.parametrize("work", ["skipped", "crossed", "subgroup", "beside slow work"])
def test_an_explicit_call_needs_no_grace_for_what_a_member_never_joined(ranks, work):
    def main(work):
        world, group = rank.init("nccl", 1)
        total = torch.ones(1, device="cuda")
        if work == "beside slow work":
            rank.busy(3 * rank.index)
            dist.all_reduce(total, async_op=True)
        if rank.index == 0 or work == "crossed":
            rank.stall([group, world][rank.index])
        report = nt.destroy_process_group(group if work == "subgroup" else None, timeout=300)
        aborted = [result.name for result in report.results if result.outcome == "aborted"]
        rank.note(aborted=aborted, total=total.item(), diagnosis=report.diagnosis.culprits)

    for process in ranks(main, env=RECORDER, work=work).succeed(40):
        assert sorted(process.notes["aborted"]) == (["0", "1"] if work == "crossed" else ["1"])
        assert process.notes["total"] == 1 + (work == "beside slow work")
        assert work == "crossed" or process.notes["diagnosis"] == [1]


def test_nor_under_a_guard_for_a_receive(ranks):
    def main():
        rank.init("nccl")
        rank.pass_along()
        rank.index or dist.batch_isend_irecv([dist.P2POp(dist.irecv, rank.tensor(), 1)])
        rank.note(culprits=nt.destroy_process_group(timeout=300).diagnosis.culprits)

    job = ranks(main, env=RECORDER, **WAYS["install"]).succeed(40)
    assert [process.notes for process in job] == [{"culprits": [1]}] * 2


def test_but_a_member_that_has_not_come_yet_may_still_join(ranks):
    def main():
        rank.init("nccl")
        time.sleep(3 * rank.index)
        dist.all_reduce(rank.tensor(), async_op=True)
        assert nt.destroy_process_group().clean

    ranks(main, env=RECORDER).succeed()


@pytest.mark.slow
def test_a_peers_hook_waits_to_hear_whether_an_exception_is_caught(ranks):
    def main(is_caught):
        rank.init("gloo")
        nt.before_teardown(lambda: rank.note(published=True))
        try:
            assert rank.index == 0
            time.sleep(1)
        except AssertionError:
            dist.destroy_process_group()
            time.sleep(5)
            if not is_caught:
                raise

    jobs = [ranks(main, is_caught=is_caught, **WAYS["runner"]) for is_caught in (True, False)]
    assert [process.notes for process in jobs[0].succeed()] == [{"published": True}] * 2
    assert jobs[1].wait().codes == [1, 1] and not any(process.notes for process in jobs[1])


@pytest.mark.slow
def test_a_caught_exception_does_not_hide_a_later_one(ranks):
    def main():
        rank.init("gloo")
        try:
            raise FileNotFoundError("no checkpoint")
        except FileNotFoundError:
            dist.destroy_process_group()
        rank.meet()
        time.sleep(5) if rank.index == 0 else int("the real error")

    job = ranks(main, runner=[]).wait()
    assert "rank 1 failed: ValueError" in job[0].err, job


@pytest.mark.parametrize(
    "holder", ["", "signal.signal(15, lambda *_: 0)", "atexit.register(total)"]
)
@pytest.mark.slow
def test_finalizers_and_generators_at_the_exit_can_use_the_world(ranks, tmp_path, holder):
    script = tmp_path / "script.py"
    script.write_text(f"""
import atexit, signal, torch, torch.distributed as dist
from support import rank

def total():
    dist.all_reduce(value := torch.ones(1, device="cuda"))
    return value.item()

def batches():
    try:
        yield
    finally:
        rank.note(generator=total())

class Writer:
    def __del__(self):
        rank.note(finalizer=total())

{holder}
rank.init("nccl")
writer, loader = Writer(), batches()
next(loader)
""")
    for process in ranks(script, runner=[]).succeed():
        assert process.notes == {"generator": 2, "finalizer": 2} and process.err == "", process


@pytest.mark.slow
def test_no_deadline_runs_while_the_process_is_stopped(ranks):
    def main():
        (world,) = rank.init("nccl")
        with nt.abort_after(5, world):
            rank.note(inside=True)
            for _ in range(15):
                rank.busy(0.1)
            dist.all_reduce(rank.tensor())

    job = ranks(main)
    job.wait_for_note("inside")
    for number in (signal.SIGSTOP, signal.SIGCONT):
        time.sleep(6 * (number == signal.SIGCONT))
        for process in job:
            os.kill(process.pid, number)
    job.succeed()


def test_a_collective_that_has_failed_on_gloo_is_not_waited_for(ranks):
    def main():
        from datetime import timedelta

        rank.init("gloo")
        group = dist.new_group(timeout=timedelta(seconds=3))
        if rank.index == 0:
            with pytest.raises(RuntimeError, match="Timed out"):
                dist.barrier(group)
        rank.meet()
        dist.destroy_process_group()

    ranks(main, around="import pytest\nnt.install()\n{}").succeed(40)


@pytest.mark.slow
def test_but_one_that_is_slow_is(ranks):
    def main():
        rank.init("gloo")
        time.sleep(5 * rank.index)
        dist.all_reduce(total := torch.ones(1), async_op=True)
        dist.destroy_process_group()
        assert total == 2

    ranks(main, around="nt.install(teardown_timeout=1)\n{}").succeed(40)


def test_a_send_on_gloo_waits_for_a_late_receiver(ranks):
    def main():
        rank.init("gloo")
        tensor = torch.full((1 << 22,), float(rank.index))
        if rank.index == 0:
            time.sleep(2)
            dist.recv(tensor, 1)
            assert tensor[-1] == 1
        else:
            work = dist.isend(tensor, 0)
            dist.destroy_process_group()
            work.wait()

    ranks(main, runner=[]).succeed()


def test_groups_that_two_threads_make_at_once_keep_our_watchdog(ranks):
    def main():
        import ctypes

        from nccl_teardown._context import current_context

        def setting():
            getenv = ctypes.CDLL(None).getenv
            getenv.restype = ctypes.c_char_p
            return getenv(b"TORCH_NCCL_ASYNC_ERROR_HANDLING")

        def make_slowly():
            inside.set()
            first_is_made.wait(10)
            rank.note(quiet=setting() == b"0")

        make, inside, first_is_made = (
            current_context().torch.watchdogs.make_quietly,
            threading.Event(),
            threading.Event(),
        )
        second = threading.Thread(target=make, args=[make_slowly])
        make(lambda: (second.start(), inside.wait(10)))
        first_is_made.set()
        second.join()
        assert setting() == b"1"

    job = ranks(main, size=1, env={"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}).succeed()
    assert job[0].notes == {"quiet": True}
