"""One way in, one owner, and hooks that run or are missed aloud. Real torch, simulated device."""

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


def test_guards_under_the_runner_tear_down_and_report_their_own_worlds(ranks):
    def main():
        for mode in ("abort", None):
            with nt.guard() as job:
                rank.init("gloo")
                with nt.guard() as inner:
                    pass
                assert inner.report is None and dist.is_initialized()
                if mode:
                    nt.destroy_process_group(mode=mode)
            assert rank.outcomes(job.report) == [("aborted" if mode else "destroyed", "requested")]
            assert not dist.is_initialized()
            if rank.index == 0 and mode:  # A world of its own must not put it out of step.
                dist.init_process_group("gloo", rank=0, world_size=1)
                dist.destroy_process_group()

    job = ranks(main, runner=["--report-dir=."]).succeed()
    assert (
        json.loads((job.folder / "rank-1.json").read_text())["results"][0]["outcome"] == "destroyed"
    )


@pytest.mark.parametrize("fails", [False, True])
def test_the_runner_leaves_the_hooks_to_a_guard_on_another_thread(raw_ranks, fails):
    def main(fails):
        def train():
            with nt.guard():
                nt.before_teardown(lambda: rank.note(published=True))
                entered.set()
                time.sleep(0.5)
                rank.note(trained=True)
                assert not fails

        entered = threading.Event()
        threading.Thread(target=train).start()
        entered.wait(30)

    (process,) = raw_ranks(main, size=1, runner=[], fails=fails).wait()
    assert (process.code, list(process.notes)) == (fails, ["trained", "published"][: 2 - fails])


def test_a_handlers_exit_during_a_failed_attempt_comes_before_the_next(raw_ranks):
    def main():
        import contextlib

        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        for attempt in range(2):
            with contextlib.suppress(OSError), nt.guard():
                rank.note(attempt=attempt)
                nt.before_teardown(lambda: os.kill(os.getpid(), signal.SIGTERM), when="always")
                nt.before_teardown(lambda: time.sleep(0.3), when="always")
                raise OSError

    assert raw_ranks(main, size=1).succeed()[0].notes == {"attempt": 0}


def test_a_hook_that_overran_does_not_cut_an_atexit_handler_off(raw_ranks):
    def main():
        import atexit
        import contextlib

        from nccl_teardown._base import timing

        timing.FINALIZE_LIMIT = 1
        atexit.register(lambda: (time.sleep(2), rank.note(uploaded=True)))
        with contextlib.suppress(nt.TeardownError), nt.guard():
            nt.before_teardown(rank.idle, timeout=0.1)

    assert raw_ranks(main, size=1).wait()[0].notes == {"uploaded": True}


def test_a_guards_preempt_timeout_counts_under_the_runner(raw_ranks):
    def main():
        with nt.guard(preempt_timeout=2):
            nt.before_teardown(rank.idle, when="always")
            os.kill(os.getpid(), signal.SIGTERM)
            rank.idle()

    job = raw_ranks(main, size=1, runner=["--preempt-timeout=200"]).wait(30)
    assert job.codes == [-15] and "idle: overran" in job[0].err, job


@pytest.mark.parametrize("runner", [None, []], ids=["guard", "runner"])
def test_a_handlers_exit_while_a_guard_finishes_comes_after_the_saves(raw_ranks, runner):
    def main():
        def save():
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.5)
            rank.note(saved=True)

        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        with nt.guard():
            nt.before_teardown(save)
        rank.note(went_on=True)

    assert raw_ranks(main, size=1, runner=runner).succeed()[0].notes == {"saved": True}


@pytest.mark.slow
@pytest.mark.parametrize("peer", ["fails", "idles"])
def test_no_abort_wakes_a_hook_that_was_given_up_in_a_collective(ranks, nccl_backend, peer):
    def main(backend, peer):
        with nt.guard():
            rank.init(backend)
            if rank.index == 1:
                time.sleep(0.5 if peer == "fails" else 300)
                raise RuntimeError("boom")
            nt.before_teardown(rank.block, timeout=600 if peer == "fails" else 1)
            if peer == "fails":
                nt.before_teardown(lambda: rank.note(published=True))

    job = ranks(main, backend=nccl_backend, peer=peer).wait(ranks=[0])
    assert job[0].code == 1 and set(job[0].notes) == {"blocked"}, job


def test_every_kind_of_function_runs_as_a_hook_and_can_be_guarded(raw_ranks):
    def main():
        import asyncio

        ran = []

        async def coroutine():
            await asyncio.sleep(0)
            ran.append("coroutine")

        def generator():
            yield
            ran.append("generator")

        async def async_generator():
            yield
            ran.append("async generator")

        for hook in (coroutine, generator, async_generator):
            nt.before_teardown(hook)
        assert nt.destroy_process_group().clean
        assert ran == ["coroutine", "generator", "async generator"]

        guard = nt.guard()

        @guard
        async def train():
            await asyncio.sleep(0)
            nt.before_teardown(print)
            return "model"

        @guard
        def steps():
            nt.before_teardown(print)
            yield from range(3)

        @guard
        async def async_steps():
            nt.before_teardown(print)
            yield 1

        async def collect():
            return [step async for step in async_steps()]

        for call, value in [
            (lambda: asyncio.run(train()), "model"),
            (lambda: list(steps()), [0, 1, 2]),
            (lambda: asyncio.run(collect()), [1]),
        ]:
            assert call() == value and [hook.status for hook in guard.report.hooks] == ["finished"]

    raw_ranks(main, size=1).succeed()


@pytest.mark.parametrize(
    ("ending", "published", "code"),
    [
        ("pass", True, 0),
        ("threading.Timer(0.3, rank.note, kwargs={'trained': True}).start()", True, 0),
        (
            "import concurrent.futures as c; pool = threading.pool = c.ThreadPoolExecutor(); "
            "pool.submit(threading.Timer(0.3, rank.note, kwargs={'trained': True}).run)",
            True,
            0,
        ),
        ("1 / 0", False, 1),
        ("sys.exit(3)", False, 3),
        ("sys.exit(0)", False, 1),
        ("import atexit; atexit.register(nt.destroy_process_group); sys.exit(0)", True, 0),
    ],
    ids=["returns", "thread", "executor", "raises", "exit-3", "exit-0", "destroy-in-atexit"],
)
def test_hooks_with_no_destroy_call_run_at_exit_or_fail_it(raw_ranks, ending, published, code):
    def main(ending):
        nt.before_teardown(lambda: rank.note(published=True))
        nt.before_teardown(lambda: rank.note(flushed=True), when="always")
        exec(ending, {"threading": threading, "rank": rank, "sys": sys, "nt": nt})

    (process,) = raw_ranks(main, size=1, ending=ending).wait()
    assert (process.code, "published" in process.notes) == (code, published), process
    assert "flushed" in process.notes
    assert "Timer" not in ending or next(iter(process.notes)) == "trained"
    assert ending != "sys.exit(0)" or "does not reveal" in process.err


def test_threads_that_share_a_guarded_function_each_end_their_own_call(raw_ranks):
    def main():
        import concurrent.futures

        guard, first_in, second_in = nt.guard(), threading.Event(), threading.Event()

        @guard
        def train(entered, leave):
            entered.set()
            assert leave.wait(30)

        def first():
            nt.before_teardown(print)
            train(first_in, second_in)
            return [hook.status for hook in guard.report.hooks]

        with concurrent.futures.ThreadPoolExecutor() as pool:
            outer, release = pool.submit(first), threading.Event()
            assert first_in.wait(30)
            pool.submit(train, second_in, release)
            try:
                assert outer.result(30) == ["finished"]
            finally:
                release.set()

    raw_ranks(main, size=1).succeed()


def test_a_child_that_is_forked_while_a_thread_holds_the_lock_can_use_the_library(raw_ranks):
    def main():
        from nccl_teardown._job.current import current

        holder = threading.Thread(target=current().lock.acquire)
        holder.start()
        holder.join()
        if (child := os.fork()) == 0:
            with nt.guard() as job:
                nt.before_teardown(print)
            os._exit(42 * job.report.clean)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 42

    raw_ranks(main, size=1).succeed()


def test_uninstall_leaves_no_patch_behind(ranks):
    def main():
        c10d = dist.distributed_c10d
        before = {name: value for name, value in vars(c10d).items() if callable(value)}
        nt.install()
        rank.init("gloo")
        dist.destroy_process_group()
        nt.uninstall()
        assert [name for name, value in before.items() if vars(c10d)[name] is not value] == []
        nt.install()
        assert c10d._new_process_group_helper is not before["_new_process_group_helper"]

    ranks(main, size=2).succeed()


@pytest.mark.parametrize("error", [None, "Too many open files"])
def test_at_the_descriptor_limit_the_groups_are_still_freed(ranks, error):
    def main(error):
        import resource

        rank.init("gloo", 1)
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        report = nt.destroy_process_group(timeout=5, error=error and OSError(24, error))
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == (3, limits[1])
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert report.released and len(report.results) == 2 and not dist.is_initialized(), report

    ranks(main, error=error).succeed()


def test_a_teardown_that_only_atexit_starts_is_protected_at_exit(ranks):
    def main():
        import atexit

        class Late(dist.ProcessGroup):
            def getBackendName(self):
                return "late"

            def shutdown(self):  # Comes back from torch while the interpreter is finalizing.
                store.wait(["finalizing"])

        class Slow:
            def __del__(self, sleep=time.sleep):
                self.store.set("finalizing", "yes")
                sleep(1)

        time.slow = Slow()
        time.slow.store = store = dist.HashStore()
        dist.Backend.register_backend("late", lambda _, r, n, __: Late(r, n), devices=["cpu"])
        dist.init_process_group("late")
        atexit.register(nt.destroy_process_group, timeout=0.3)

    assert "abandoned" in ranks(main, size=1).succeed()[0].err


@pytest.mark.slow
def test_a_slow_destructor_after_a_clean_teardown_is_not_cut_off(ranks):
    def main():
        from nccl_teardown._base import timing
        from nccl_teardown._torch.seam import Torch

        class Slow:
            def __del__(self, sleep=time.sleep, write=os.write):
                sleep(2)
                write(1, b"uploaded")

        timing.FINALIZE_LIMIT, timing.DROP_LIMIT = 0.1, 0
        Torch.release_extras = lambda *_: rank.idle()  # As dropping very many groups does.
        rank.init("gloo")
        assert nt.destroy_process_group().clean
        time.slow = Slow()

    for runner in (None, []):
        assert ranks(main, size=1, runner=runner).succeed()[0].out == "uploaded"


def test_finished_torch_futures_are_let_go_and_failed_ones_are_reported(ranks):
    def main():
        import gc
        import weakref

        import pytest

        result = torch.ones(1)
        watched = weakref.ref(result)
        nt.track(torch.futures.Future()).set_result(result)
        del result
        gc.collect()
        assert watched() is None
        nt.track(torch.futures.Future()).set_exception(OSError("upload"))
        with pytest.raises(nt.TeardownError, match="upload"):
            nt.destroy_process_group().raise_for_status()

    ranks(main, size=1).succeed()


@pytest.mark.slow
def test_on_a_real_store_the_monitor_blocks_reconnects_and_leaves_no_keys(ranks):
    def main():
        import socket

        def connections():
            found = set()
            for name in os.listdir("/proc/self/fd"):
                try:
                    with socket.fromfd(int(name), socket.AF_INET6, socket.SOCK_STREAM) as copy:
                        if copy.getpeername()[1] == store.port:
                            found.add(int(name))
                except (OSError, IndexError):
                    pass
            return found

        def threads():
            tasks = os.listdir("/proc/self/task")
            return [open(f"/proc/self/task/{task}/comm").read().strip() for task in tasks]

        store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), 2, rank.index == 0)
        options, torchs = {"store": store, "rank": rank.index, "world_size": 2}, connections()
        with nt.guard():
            rank.init("gloo", **options)
        rank.meet()
        if hasattr(store, "list_keys"):
            ours = [key for key in store.list_keys() if "/nccl_teardown/" in key]
            assert [key.rpartition("/")[2] for key in ours if "used-by" not in key] == [
                "epoch-of-2"
            ], ours
        with nt.guard(on_peer_failure="exit", peer_timeout=1):
            rank.init("gloo", **options)
            time.sleep(0.5)
            assert "nt-monitor" in threads()
            for descriptor in connections() - torchs if rank.index else ():
                with socket.fromfd(descriptor, socket.AF_INET6, socket.SOCK_STREAM) as copy:
                    copy.shutdown(socket.SHUT_RDWR)
                rank.note(cut=True)
            rank.meet()
            time.sleep(300 if rank.index else 0.5)
            raise OSError("boom")

    job = ranks(main).wait()
    assert job.codes == [1, 1] and "rank 0 failed: OSError: boom" in job[1].err, job
    assert job[1].notes == {"cut": True}
