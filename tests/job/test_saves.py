"""Hooks and saves: never exit 0 with a lost one. Real ranks on the simulated device."""

import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import nccl_teardown as nt
from support import rank

shares_dcp = pytest.mark.xdist_group("dcp")


def save(how, fault):
    import contextlib

    from torch.distributed.checkpoint import FileSystemWriter, async_save

    class Slow(FileSystemWriter):
        def write_data(self, plan, planner):
            time.sleep(2)
            if fault == "disk":
                raise OSError("disk full")
            return super().write_data(plan, planner)

    if how == "install":
        nt.install()
    with nt.guard() if how == "guard" else contextlib.nullcontext():
        rank.init("cpu:gloo,cuda:nccl")
        state = {f"shard{rank.index}": torch.full((4,), rank.index + 1.0)}
        future = async_save(state, storage_writer=Slow("checkpoint"))
        if fault == "raise" and rank.index == 1:
            raise RuntimeError("boom")
        if how == "track":
            assert nt.track(future) is future
            nt.destroy_process_group()
        elif how != "guard":
            dist.destroy_process_group()


def is_whole(folder):
    import torch.distributed.checkpoint as dcp

    state = {"shard0": torch.zeros(4), "shard1": torch.zeros(4)}
    if not (folder / "checkpoint" / ".metadata").exists():
        return False
    with pytest.warns(UserWarning):  # That no process group is initialized.
        dcp.load(state, checkpoint_id=folder / "checkpoint")
    return [state["shard0"][0], state["shard1"][0]] == [1, 2]


@pytest.fixture
def savers(launcher_with):
    return launcher_with("torch", "torch.distributed.checkpoint")


@pytest.mark.slow
@shares_dcp
def test_stock_torch_loses_an_async_save_and_exits_0(savers):
    job = savers(save, how="stock", fault=None).wait()
    # Now and then a rank crashes instead, as the save's thread races with the exit.
    assert not is_whole(job.folder) and 0 in job.codes and max(job.codes) == 0, job


@pytest.mark.slow
@pytest.mark.parametrize("how", ["guard", "runner", "install", "track"])
@pytest.mark.parametrize("fault", [None, "disk"])
@shares_dcp
def test_an_async_save_is_whole_or_the_exit_is_not_0(savers, how, fault):
    job = savers(save, runner=[] if how == "runner" else None, how=how, fault=fault).wait()
    assert job.codes == ([1, 1] if fault else [0, 0]), job
    assert is_whole(job.folder) == (fault is None)


@shares_dcp
def test_an_async_save_finishes_although_a_rank_then_fails(savers):
    job = savers(save, runner=[], how="runner", fault="raise").wait()
    assert job.codes == [1, 1] and is_whole(job.folder), job


@shares_dcp
def test_a_failed_save_that_the_program_has_seen_is_its_own_affair(savers):
    def main():
        from torch.distributed.checkpoint import async_save

        rank.init("gloo")
        assert async_save({"x": torch.ones(1)}, checkpoint_id="/proc/nowhere").exception()

    savers(main, size=1, runner=[]).succeed()


def test_a_hook_that_fails_or_overruns_makes_a_successful_block_raise(raw_ranks):
    def main():
        import concurrent.futures

        import pytest

        ran, release = [], threading.Event()
        with pytest.raises(nt.TeardownError, match="ZeroDivisionError"), nt.guard() as job:
            nt.before_teardown(lambda: 1 / 0)
            nt.before_teardown(release.wait, timeout=0.2)
            nt.track(failed := concurrent.futures.Future())
            failed.set_exception(OSError("upload"))
            nt.before_teardown(lambda: nt.before_teardown(lambda: ran.append(1)))
        statuses = [hook.status for hook in job.report.hooks]
        assert statuses == ["failed", "overran", "failed", "finished", "finished"] and ran == [1]
        assert not job.report.clean and not job.report.restartable
        with nt.guard() as job:
            pass
        assert job.report.hooks == []

    raw_ranks(main, size=1).succeed()  # The program was told, so the exit code is its own.


@pytest.mark.parametrize(("seen", "code"), [(False, 1), (True, 0)])
def test_a_save_lost_under_an_exception_that_is_caught_does_not_exit_0(raw_ranks, seen, code):
    def main(seen):
        import concurrent.futures
        import contextlib

        with contextlib.suppress(KeyboardInterrupt), nt.guard() as job:
            nt.track(concurrent.futures.Future()).set_exception(OSError("upload"))
            raise KeyboardInterrupt
        if seen:
            with contextlib.suppress(nt.TeardownError):
                job.report.raise_for_status()

    job = raw_ranks(main, size=1, seen=seen).wait()
    assert job.codes == [code] and "OSError: upload" in job[0].err, job


@pytest.mark.parametrize("guarded", [False, True], ids=["destroy", "guard"])
def test_ctrl_c_during_a_later_hook_does_not_hide_a_lost_save(ranks, guarded):
    def main(guarded):
        import concurrent.futures
        import contextlib
        import os
        import signal

        signal.signal(signal.SIGINT, signal.default_int_handler)
        rank.init("gloo")
        nt.track(concurrent.futures.Future()).set_exception(OSError("upload"))
        nt.before_teardown(lambda: (os.kill(os.getpid(), signal.SIGINT), time.sleep(1)))
        with contextlib.suppress(KeyboardInterrupt):
            nt.guard()(lambda: None)() if guarded else nt.destroy_process_group()

    job = ranks(main, size=1, guarded=guarded).wait()
    assert job.codes == [1] and "a save was lost" in job[0].err, job


@pytest.mark.parametrize(("retried", "code"), [(False, 1), (True, 0)])
def test_a_training_run_that_succeeds_makes_up_for_a_failed_attempt(raw_ranks, retried, code):
    def main(retried):
        import concurrent.futures
        import contextlib

        from nccl_teardown.integrations._install import guarded

        def attempt():
            nt.track(concurrent.futures.Future()).set_exception(OSError("upload"))
            raise RuntimeError("restart")

        with contextlib.suppress(RuntimeError):
            guarded(attempt)
        if retried:
            guarded(sys.exit)

    job = raw_ranks(main, size=1, retried=retried).wait()
    assert job.codes == [code], job


@pytest.mark.parametrize("failed", [False, True], ids=["success", "a caught exception"])
def test_hooks_that_a_side_threads_destroy_put_off_run_at_exit(ranks, failed):
    def main(failed):
        import asyncio

        def destroy():
            try:
                assert not failed
            finally:
                dist.destroy_process_group()

        async def aside():
            await asyncio.gather(asyncio.to_thread(destroy), return_exceptions=True)

        nt.install()
        rank.init("gloo")
        nt.before_teardown(lambda: rank.note(published=True))
        nt.before_teardown(lambda: rank.note(flushed=True), when="always")
        asyncio.run(aside())

    (process,) = ranks(main, size=1, failed=failed).wait()
    assert set(process.notes) == {"flushed", "published"} and process.code == 0, process


def test_a_torch_that_has_moved_its_savers_is_named(ranks):
    def main():
        import pytest

        from nccl_teardown._torch import attachment

        attachment._SAVERS["_moved"] = "Saver"
        nt.install()
        with pytest.raises(RuntimeError, match=r"no torch\.distributed\.checkpoint\._moved"):
            __import__("torch.distributed.checkpoint")

    ranks(main, size=1).succeed()


@pytest.mark.slow
@pytest.mark.parametrize("runner", [None, ["--exit-timeout=2"]], ids=["plain", "runner"])
@pytest.mark.parametrize("guarded", [False, True], ids=["unguarded", "guarded"])
def test_an_unfinished_save_exits_non_zero_and_in_time(raw_ranks, runner, guarded):
    def main(guarded):
        import concurrent.futures
        import contextlib

        with nt.guard() if guarded else contextlib.nullcontext():
            nt.track(concurrent.futures.ThreadPoolExecutor().submit(rank.idle), timeout=0.3)

    job = raw_ranks(main, size=1, runner=runner, guarded=guarded).wait()
    assert job.codes == [1] and "overran" in job[0].err, job


def test_a_long_job_does_not_hold_its_finished_saves():
    import concurrent.futures
    import gc
    import weakref

    future = nt.track(concurrent.futures.Future())
    watched = weakref.ref(future)
    future.set_result("checkpoint")
    del future
    gc.collect()
    assert watched() is None


@pytest.mark.parametrize(
    ("call", "kind", "text"),
    [
        (lambda: nt.before_teardown("flush"), TypeError, "function"),
        (lambda: nt.before_teardown(print, when="never"), ValueError, "when"),
        (lambda: nt.before_teardown(print, timeout=-1), ValueError, "timeout"),
        (lambda: nt.track(print), TypeError, "future"),
        (lambda: nt.guard(on_peer_failure="ignore"), ValueError, "on_peer_failure"),
        (lambda: nt.guard(preempt_timeout="25"), TypeError, "preempt_timeout"),
        (lambda: nt.install(peer_timeout=float("nan")), ValueError, "peer_timeout"),
    ],
)
def test_bad_input_is_named(call, kind, text):
    with pytest.raises(kind, match=text):
        call()


@pytest.mark.parametrize("code", [0, 3])
def test_a_forked_child_that_loses_a_save_exits_non_zero(raw_ranks, code):
    def main(code):
        import concurrent.futures
        import multiprocessing

        def lose():
            nt.track(concurrent.futures.Future()).set_exception(OSError("upload"))
            sys.exit(code)

        child = multiprocessing.get_context("fork").Process(target=lose)
        child.start()
        child.join(30)
        assert child.exitcode == (code or 1)

    raw_ranks(main, size=1, code=code).succeed()
