"""The redirect of NCCL's poll, on a fake library that only polls. Nothing here times a speed."""

import functools
import signal

import pytest

import nccl_teardown as nt
from nccl_teardown._base import early_wake, spelling
from support import rank
from support.launcher import TESTS, run

PREAMBLE = """from nccl_teardown._base import early_wake
from support.polling import Copy, timers
{}"""
# Each way to build it, with the relocation and the symbol that it must then have.
BUILDS = {
    "lazy": (["-Wl,-z,lazy"], "JUMP_SLO", "poll"),
    "read-only": (["-Wl,-z,relro,-z,now"], "JUMP_SLO", "poll"),
    "no-plt": (["-fno-plt", "-Wl,-z,relro"], "GLOB_DAT", "poll"),
    "fortified": (["-D_FORTIFY_SOURCE=2", "-Wl,-z,lazy"], "JUMP_SLO", "__poll_chk"),
}
# The ranks' functions get these two from the preamble.
Copy = timers = None


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    @functools.cache
    def make(kind="lazy", name="libnccl.so.2", version=23007):
        path = tmp_path_factory.mktemp("polling") / name
        flags, relocation, symbol = BUILDS[kind]
        flags = ["-O2", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", *flags]
        source = TESTS / "fake_nccl" / "polling_nccl.cpp"
        result = run("c++", *flags, f"-DFAKE_VERSION={version}", source, "-o", path)
        assert result.returncode == 0, result.stderr
        lines = run("readelf", "--relocs", "--wide", path).stdout.splitlines()
        assert any(relocation in line and f" {symbol}@" in line for line in lines)
        return str(path)

    return make


@pytest.fixture
def in_process(launcher_with, build):
    """Runs a function in a process of its own, by default with the path of the lazy build."""
    launcher = launcher_with(simulated=False)

    def start(main, **options):
        return launcher(main, size=1, around=PREAMBLE, **{"path": build()} | options)

    return start


@pytest.mark.parametrize("kind", BUILDS)
def test_each_kind_of_import_is_redirected_and_keeps_its_protection(in_process, build, kind):
    def main(path):
        copy = Copy(path)
        before = copy.mappings()
        assert early_wake.why_not(copy.library) == ""
        early_wake.prepare(copy.library)
        assert copy.mappings() == before
        with early_wake.while_freeing(copy.library, True):
            assert copy.is_cut_short()
            assert copy.is_cut_short()  # Lazy binding has not taken the slot back.

    in_process(main, path=build(kind)).succeed()


def test_a_fortified_poll_still_catches_an_overflow(in_process, build):
    def main(path):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        copy = Copy(path)
        early_wake.prepare(copy.library)
        copy.poll(count=2)

    assert in_process(main, path=build("fortified")).wait().codes == [-signal.SIGABRT]


def test_a_sleeping_poll_is_woken_and_events_come_through(in_process):
    def main(path):
        import os

        copy = Copy(path)
        early_wake.prepare(copy.library)
        readable, writable = os.pipe()

        def is_woken():
            sleeper = copy.start_poll(readable)
            before = copy.ended_early
            with early_wake.while_freeing(copy.library, True):
                assert sleeper.result() == 0
            return copy.ended_early > before

        rank.until(is_woken, 10)  # On a busy machine the poll can run out first.
        os.write(writable, b"x")
        assert copy.poll(readable) == 11
        with early_wake.while_freeing(copy.library, True):
            assert copy.poll(readable) == 11

    in_process(main).succeed()


def test_only_nccls_500_ms_are_shortened_and_only_in_a_teardown(in_process):
    def main(path):
        import ctypes
        import time

        def lasts(seconds, poll):
            began = time.monotonic()
            return poll() == 0 and time.monotonic() - began >= seconds

        copy = Copy(path)
        with early_wake.while_freeing(copy.library, True):
            assert lasts(0.5, lambda: ctypes.CDLL(None).poll(None, 0, 500))
            assert lasts(0.2, lambda: copy.poll(timeout=200))
        assert lasts(0.5, copy.poll)
        with early_wake.while_freeing(copy.library, False), early_wake.while_freeing(None, True):
            assert copy.teardowns == 0

    in_process(main).succeed()


def test_hooks_from_before_and_after_both_stay_in_the_chain(in_process):
    def main(path):
        copy = Copy(path)
        copy.poll(timeout=0)  # Binds the slot.
        earlier = copy.hook()
        early_wake.prepare(copy.library)
        later = copy.hook()
        with early_wake.while_freeing(copy.library, True):
            copy.poll()
            copy.poll(timeout=7)
        assert later == [500, 7]
        assert earlier[0] < 500
        assert earlier[1:] == [7]

    in_process(main).succeed()


def test_a_slot_that_late_binding_overwrote_is_redirected_again(in_process):
    def main(path):
        copy = Copy(path)
        copy.poll(timeout=0)
        bound = copy.slot().value
        early_wake.prepare(copy.library)
        copy.slot().value = bound
        with early_wake.while_freeing(copy.library, True):
            assert copy.is_cut_short()

    in_process(main).succeed()


def test_the_wake_lasts_until_the_last_of_several_teardowns_ends(in_process):
    def main(path):
        import concurrent.futures

        copy = Copy(path)

        def come_and_go(_):
            with early_wake.while_freeing(copy.library, True):
                return copy.is_cut_short()

        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            assert all(pool.map(come_and_go, range(200)))
        first = early_wake.while_freeing(copy.library, True)
        first.__enter__()
        with early_wake.while_freeing(copy.library, True):
            first.__exit__(None, None, None)
            assert copy.is_cut_short()
        assert not copy.is_cut_short()
        assert len(timers()) == 1

    in_process(main).succeed()


def test_the_polls_of_a_long_teardown_grow_longer(in_process):
    def main(path):
        import time

        copy = Copy(path)
        copy.poll(timeout=0)
        timeouts = copy.hook()
        with early_wake.while_freeing(copy.library, True):
            time.sleep(1)
            copy.poll()
        assert timeouts == [50]

    in_process(main).succeed()


def test_a_teardown_in_one_copy_leaves_the_other_alone(in_process, build):
    def main(path, other):
        copies = [Copy(path), Copy(other)]
        for copy in copies:
            early_wake.prepare(copy.library)
        for freeing in copies:
            with early_wake.while_freeing(freeing.library, True):
                assert [copy.is_cut_short() for copy in copies] == [c is freeing for c in copies]

    in_process(main, other=build("read-only", "libnccl-1a2b3c4d.so.2")).succeed()


@pytest.mark.parametrize("parent_is_freeing", [False, True])
def test_a_child_neither_rings_nor_silences_its_parents_doorbell(in_process, parent_is_freeing):
    def main(path, parent_is_freeing):
        import os
        import select

        copy = Copy(path)
        early_wake.prepare(copy.library)
        (parents,) = timers()

        def rings():
            return bool(select.select([parents], [], [], 0.1)[0])

        with early_wake.while_freeing(copy.library, parent_is_freeing):
            if child := os.fork():
                assert os.waitpid(child, 0)[1] == 0
                assert rings() == parent_is_freeing
                return
            assert copy.teardowns == 0
        assert not copy.is_cut_short()
        with early_wake.while_freeing(copy.library, True):
            assert copy.is_cut_short()
            assert rings() == parent_is_freeing
        assert copy.teardowns == 0

    in_process(main, parent_is_freeing=parent_is_freeing).succeed()


@pytest.mark.parametrize("successor", ["nothing", "pipe", "eventfd", "timerfd"])
def test_a_descriptor_that_took_the_doorbells_number_is_left_alone(in_process, successor):
    def main(path, successor):
        import ctypes
        import os
        import select
        import time

        def readable_descriptor():
            if successor == "eventfd":
                return os.eventfd(1)
            if successor == "pipe":
                readable, writable = os.pipe()
                os.write(writable, (1).to_bytes(8, "little"))
                return readable
            libc = ctypes.CDLL(None)
            timer = libc.timerfd_create(time.CLOCK_MONOTONIC, 0)
            assert libc.timerfd_settime(timer, 0, (ctypes.c_long * 4)(0, 0, 0, 1), None) == 0
            return timer

        copy = Copy(path)
        copy.poll(timeout=0)
        timeouts = copy.hook()
        with early_wake.while_freeing(copy.library, True):  # It ends with the number taken.
            (number,) = timers()
            os.closerange(3, 1024)
            if successor != "nothing":
                os.dup2(readable_descriptor(), number)
        assert not copy.is_cut_short()
        assert timeouts == [500]
        with early_wake.while_freeing(copy.library, True):
            assert copy.is_cut_short()
        if successor != "nothing":
            assert select.select([number], [], [], 5)[0]
            assert os.read(number, 100) == (1).to_bytes(8, "little")

    in_process(main, successor=successor).succeed()


def test_a_doorbell_that_is_replaced_under_a_poll_does_not_end_it(in_process):
    def main(path):
        import ctypes
        import os
        import time

        from support.polling import Poll

        copy = Copy(path)
        libc = ctypes.CDLL(None)
        counts = []

        @Poll
        def replacing_poll(descriptors, count, timeout):
            counts.append(count)
            for number in timers():
                os.dup2(os.eventfd(1), number)
            return libc.poll(ctypes.c_void_p(descriptors), count, timeout)

        copy.slot().value = ctypes.cast(replacing_poll, ctypes.c_void_p).value
        early_wake.prepare(copy.library)
        began = time.monotonic()
        assert copy.poll() == 0
        assert time.monotonic() - began >= 0.499
        assert counts == [2, 1]

    in_process(main).succeed()


def test_with_no_descriptor_left_it_says_why_and_works_once_there_is_one(in_process):
    def main(path):
        import resource

        copy = Copy(path)
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        with early_wake.while_freeing(copy.library, True):
            assert "Too many open files" in early_wake.why_not(copy.library)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        with early_wake.while_freeing(copy.library, True):
            assert copy.is_cut_short()
        assert early_wake.why_not(copy.library) == ""

    in_process(main).succeed()


def test_threads_can_poll_through_the_exit_in_an_unfinished_teardown(in_process):
    def main(path):
        import threading

        def poll_for_ever():
            while True:
                copy.poll()

        copy = Copy(path)
        early_wake.prepare(copy.library)
        nt._core.leak(nt._core.EarlyWake(copy.library))
        for _ in range(8):
            threading.Thread(target=poll_for_ever, daemon=True).start()
        rank.until(lambda: copy.ended_early > 20)

    assert in_process(main).succeed()[0].err == ""


def stays_untouched(path):
    copy = Copy(path)
    before = copy.slot().value
    rank.note(why=early_wake.why_not(copy.library))
    early_wake.prepare(copy.library)
    with early_wake.while_freeing(copy.library, True):
        assert copy.teardowns == 0
    assert copy.slot().value == before
    assert timers() == []


@pytest.mark.parametrize(
    ("library", "why"),
    [
        ({"name": "libtorch_cuda.so"}, "linked statically into libtorch_cuda.so"),
        ({"name": "libnccl-net.so"}, "linked statically into libnccl-net.so"),
        ({"version": 21903}, "not passed on NCCL 2.19"),
        ({"version": 22304}, "can rely on the delay"),
        ({"version": 29900}, "not passed on NCCL 2.99"),
    ],
)
def test_another_library_or_version_is_refused_with_a_reason(in_process, build, library, why):
    assert why in in_process(stays_untouched, path=build(**library)).succeed()[0].notes["why"]


@pytest.mark.parametrize(
    ("name", "value"),
    [("NCCL_TEARDOWN_WAKE_PROXIES", "0"), ("NCCL_TEARDOWN", "observe"), ("NCCL_TEARDOWN", "off")],
)
def test_a_variable_turns_it_off(in_process, name, value):
    job = in_process(stays_untouched, env={name: value}).succeed()
    assert job[0].notes["why"] == f"{name} is {value}"


@pytest.mark.parametrize("word", [*spelling._SWITCHES, " Off "])
def test_the_variable_is_spelled_as_every_other_switch(monkeypatch, word):
    monkeypatch.delenv("NCCL_TEARDOWN", raising=False)
    monkeypatch.setenv("NCCL_TEARDOWN_WAKE_PROXIES", word)
    assert bool(early_wake.why_off()) != spelling.switch("it", word)


def test_neither_importing_nor_asking_changes_anything(in_process):
    def main(path):
        import importlib
        import sys

        copy = Copy(path)
        before = copy.slot().value
        for name in [name for name in sys.modules if name.startswith("nccl_teardown")]:
            if name != "nccl_teardown._core":
                del sys.modules[name]
        importlib.import_module("nccl_teardown")  # Again, now that NCCL is loaded.
        assert early_wake.why_not(copy.library) == ""
        assert copy.slot().value == before
        assert timers() == []

    in_process(main).succeed()


def test_a_job_loads_neither_torch_nor_nccl_for_it(in_process):
    def main(path):
        import sys
        from pathlib import Path

        nt.install()
        with nt.guard():
            assert "torch" not in sys.modules
            assert "libnccl" not in Path("/proc/self/maps").read_text()

    in_process(main).succeed()


def test_the_campaign_covers_each_version_that_has_the_wake():
    from scripts.wake_campaign import VERSIONS

    assert {int(version.split(".")[1]) for version in VERSIONS} == early_wake.PASSED
