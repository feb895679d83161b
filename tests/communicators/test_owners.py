"""Communicators that other libraries own, with the real NCCL on the simulated device."""

import threading
import time

import pytest

import nccl_teardown as nt
from support import rank
from support.launcher import NCCL_LOG

with_clients = pytest.mark.framework("nccl.core", "cupy.cuda.nccl")
on_one_worker = pytest.mark.xdist_group("other-clients")


@pytest.fixture
def clients(launcher_with):
    return launcher_with("cupy", "cupy.cuda.nccl", "cuda.core", "nccl.core")


@with_clients
@on_one_worker
@pytest.mark.parametrize("kind", ["nccl4py", "cupy"])
def test_an_owner_works_until_its_teardown_and_then_raises(clients, kind):
    def main(kind):
        import gc

        import pytest

        from support import owners

        theirs, add_up = owners.connect(kind)
        assert nt.status(theirs, 0).busy_for == 0 and nt.status(theirs).phase == "ready"
        comm = nt.Communicator.adopt(theirs)
        assert add_up(theirs) == 3
        before = rank.live_blocks()
        report = nt.teardown([theirs, comm])
        assert report.clean and report.results == [report[theirs]] == [report[comm]]
        assert nt.status(theirs).outcome == "destroyed" and rank.live_blocks() < before
        with pytest.raises(Exception, match=r"(?i)invalid|not initialized"):
            add_up(theirs)
        theirs.destroy()
        del theirs
        gc.collect()

    for process in clients(main, env=NCCL_LOG, kind=kind).succeed():
        assert process.frees == ["Destroy"]


@with_clients
@on_one_worker
@pytest.mark.parametrize("kind", ["nccl4py", "cupy"])
@pytest.mark.parametrize("method", ["destroy", "abort"])
def test_an_owners_own_free_is_the_only_one(clients, kind, method):
    def main(kind, method):
        from support import owners

        theirs, _ = owners.connect(kind)
        comm = nt.Communicator.adopt(theirs)
        getattr(theirs, method)()
        assert nt.status(comm).phase == "closed"
        assert comm.destroy().released
        # CuPy does not tell which of the two it was.
        assert kind == "cupy" or nt.status(comm).outcome.startswith(method)

    for process in clients(main, env=NCCL_LOG, kind=kind, method=method).succeed():
        assert process.frees == [method.title()]


@with_clients
@on_one_worker
@pytest.mark.parametrize("kind", ["nccl4py", "cupy"])
def test_we_keep_an_owner_alive(clients, kind):
    def main(kind):
        import gc

        from support import owners

        comm = nt.Communicator.adopt(owners.connect(kind)[0])
        before = rank.live_blocks()
        gc.collect()
        assert nt.status(comm).phase == "ready" and rank.live_blocks() == before
        assert comm.destroy().clean

    for process in clients(main, env=NCCL_LOG, kind=kind).succeed():
        assert process.frees == ["Destroy"]


@with_clients
@on_one_worker
def test_create_takes_the_id_of_nccl4py(clients):
    def main():
        import nccl.core

        with nt.Communicator.create(nccl.core.get_unique_id(), 0, 1) as comm:
            comm.wait_ready()

    clients(main, size=1).succeed()


@with_clients
@on_one_worker
def test_an_owner_that_is_initialized_again_is_its_own(clients):
    def main():
        import nccl.core

        from support import owners

        theirs, add_up = owners.connect("nccl4py")
        assert nt.teardown(theirs, mode="abort").clean
        theirs.initialize(1, 0, nccl.core.get_unique_id())
        assert add_up(theirs) == 1 and nt.status(theirs).phase == "ready"
        theirs.destroy()
        assert not theirs.is_valid

    assert clients(main, size=1, env=NCCL_LOG).succeed()[0].frees == ["Abort", "Destroy"]


@with_clients
@on_one_worker
def test_one_thread_may_destroy_several_ranks_in_turn(clients):
    def main():
        import nccl.core

        ends = nccl.core.Communicator.init_all([0, 1])
        with nt.abort_after(20, ends):
            pass
        for end in ends:
            end.destroy()
        assert [nt.status(end).outcome for end in ends] == ["destroyed"] * 2

    clients(main, size=1).succeed(20)


@with_clients
@on_one_worker
def test_a_dropped_owner_of_cupy_is_freed_after_a_block(clients):
    def main():
        from support import owners

        theirs, add_up = owners.connect("cupy")
        with nt.abort_after(20, [theirs]):
            add_up(theirs)
        before = rank.live_blocks()
        del theirs, add_up
        rank.until(lambda: rank.live_blocks() < before, limit=10)

    clients(main, size=1).succeed()


@with_clients
@on_one_worker
def test_a_thread_with_no_device_polls_and_aborts_a_busy_owner(clients):
    def main():
        from concurrent.futures import ThreadPoolExecutor

        import cupy
        import nccl.core

        cupy.cuda.Device(1).use()
        stream, config = cupy.cuda.Stream(), nccl.core.NCCLConfig(blocking=False)
        theirs = nccl.core.Communicator.init(2, 0, nccl.core.get_unique_id(), config)

        def watch():
            rank.until(lambda: nt.status(theirs, stream).busy_for > 0.2)
            return nt.teardown(theirs, mode="abort")

        assert ThreadPoolExecutor().submit(watch).result(40).released

    clients(main, size=1).succeed()


def test_a_link_never_does_nothing_and_its_children_go_with_it(raw_ranks):
    def main():
        import pytest

        from support.owners import PyNcclCommunicator

        me = rank.raw()
        link = PyNcclCommunicator(me)
        comm = nt.Communicator.adopt(link, name="weights")
        child = link._stream_comms["side"] = PyNcclCommunicator(me)
        assert link.all_reduce() and child.all_reduce()
        link.destroy()
        assert nt.status(comm).outcome == nt.status(child).outcome == "destroyed"
        for closed in (link, child):
            with pytest.raises(RuntimeError, match="its teardown has begun"):
                closed.all_reduce()

    for process in raw_ranks(main, env=NCCL_LOG).succeed():
        assert process.frees == ["Destroy"] * 2


def test_a_teardown_without_the_wake_sets_none_up(raw_ranks):
    def main():
        from pathlib import Path

        from support.owners import PyNcclCommunicator

        assert nt.teardown(PyNcclCommunicator(rank.raw()), wake_proxies=False).clean
        files = [path.resolve().name for path in Path("/proc/self/fd").iterdir()]
        assert files and not [name for name in files if "timerfd" in name]

    raw_ranks(main, size=1).succeed()


def test_a_free_waits_for_a_call_that_the_owner_is_making(raw_ranks):
    def main():
        from support.owners import PyNcclCommunicator

        link = PyNcclCommunicator(rank.raw())
        comm = nt.Communicator.adopt(link)
        inside, may_leave = threading.Event(), threading.Event()
        call = threading.Thread(target=link.pause, args=(inside.set, lambda: may_leave.wait(30)))
        call.start()
        assert inside.wait(30)
        before = rank.live_blocks()
        pending = nt.start_teardown(comm)
        time.sleep(1)
        assert not pending.done() and rank.live_blocks() == before
        may_leave.set()
        assert pending.wait().clean

    raw_ranks(main, size=1).succeed()


@pytest.mark.heavy
@pytest.mark.parametrize(
    "module",
    [
        pytest.param("vllm.distributed.device_communicators.pynccl", id="vllm"),
        pytest.param("sglang.srt.distributed.device_communicators.pynccl", id="sglang"),
    ],
)
def test_a_real_link_works_until_its_teardown_and_then_raises(ranks, module):
    def main(module):
        import importlib

        import pytest
        import torch

        (world,) = rank.init("gloo")
        owner = importlib.import_module(module).PyNcclCommunicator
        torch.cuda.set_device(rank.index)
        torch.cuda.set_stream(torch.cuda.Stream())  # Spares vLLM from detecting the platform.
        theirs = owner(world, device=rank.index)
        theirs.disabled = False  # SGLang's begins switched off.
        comm = nt.Communicator.adopt(theirs)
        weights = torch.tensor([rank.index + 1.0], device="cuda")
        theirs.broadcast(weights, 0)
        assert weights.item() == 1
        before = rank.live_blocks()
        assert comm.destroy().clean and rank.live_blocks() < before
        with pytest.raises(RuntimeError, match="its teardown has begun"):
            theirs.broadcast(weights, 0)
        getattr(theirs, "destroy", lambda: None)()
        assert nt.destroy_process_group().clean

    ranks(main, module=module).succeed(200)
