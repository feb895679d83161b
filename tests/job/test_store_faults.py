"""A healthy job on a real store that is gone, frozen, full or behind a NAT."""

import os
import time

import pytest
import torch.distributed as dist

import nccl_teardown as nt
from support import rank
from support.comparison import WAYS
from support.director import StoreProxy


@pytest.fixture
def proxy():
    yield (made := StoreProxy())
    made.close()


def until_told(fails=False):
    from nccl_teardown._base import timing

    timing.KEEP_ALIVE = 2.0 if fails else timing.KEEP_ALIVE
    rank.init("gloo")
    time.sleep(1)
    rank.note(ready=True)
    rank.until(lambda: os.path.exists("go"))
    if fails:
        rank.idle() if rank.index else int("bad batch")
    dist.destroy_process_group()


def when_ready(job, act):
    for process in job:
        job.wait_for_note("ready", process.index)
    act()
    (job.folder / "go").touch()
    return job


@pytest.mark.parametrize("way", ["runner", "install"])
def test_connections_that_were_dropped_in_silence_cost_nothing(ranks, proxy, way):
    job = when_ready(ranks(until_told, env=proxy.variables, **WAYS[way]), proxy.drop_in_silence)
    assert [process.err for process in job.succeed(20)] == ["", ""]


def test_a_failure_is_heard_after_that(ranks, proxy):
    job = ranks(until_told, env=proxy.variables, runner=["--peer-timeout=1"], fails=True)
    assert when_ready(job, proxy.drop_in_silence).wait(30).codes == [1, 1]
    assert "rank 0 failed: ValueError" in job[1].err


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["close", "freeze"])
def test_a_store_that_is_gone_or_frozen_costs_one_line(ranks, proxy, fault):
    job = when_ready(ranks(until_told, env=proxy.variables, runner=[]), getattr(proxy, fault))
    for process in job.succeed(40):
        assert len(process.err.splitlines()) == 1 and "store" in process.err, process


@pytest.mark.parametrize("what", ["folder/store", "folder"])
def test_so_does_one_whose_file_is_deleted(ranks, what):
    def main(what):
        import shutil

        os.makedirs("folder", exist_ok=True)
        url = f"file://{os.getcwd()}/folder/store"
        rank.init("nccl", init_method=url, rank=rank.index, world_size=2)
        if rank.index == 0:
            (shutil.rmtree if what == "folder" else os.remove)(what)
        rank.meet()
        dist.destroy_process_group()

    for process in ranks(main, runner=[], what=what).succeed(30):
        assert len(process.err.splitlines()) == 1 and "deleted" in process.err, process


def test_a_server_with_no_room_for_us_serves_us_through_torchs_connections(ranks, proxy):
    def main():
        store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
        rank.note(ready=True)
        rank.until(lambda: os.path.exists("go"))
        rank.init("nccl", store=store, rank=rank.index, world_size=2)
        time.sleep(1 + rank.index)
        assert nt.destroy_process_group(peer_timeout=60).clean

    job = when_ready(ranks(main, env=proxy.variables, runner=[]), proxy.fill)
    assert [process.err for process in job.succeed(40)] == ["", ""]


@pytest.mark.slow
def test_once_it_has_room_a_failure_is_heard_at_once(ranks, proxy):
    def main():
        store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
        rank.note(ready=True)
        rank.until(lambda: os.path.exists("go"))
        dist.init_process_group("nccl", store=store, rank=rank.index, world_size=2)
        time.sleep(0.5)
        rank.note(was_refused=True)
        time.sleep(300 if rank.index else 3)
        int("bad batch")

    job = when_ready(ranks(main, env=proxy.variables, runner=["--peer-timeout=1"]), proxy.fill)
    job.wait_for_note("was_refused", 1)
    proxy.fill(False)
    assert job.wait(30).codes == [1, 1] and "rank 0 failed" in job[1].err, job


def test_many_silent_drops_make_the_next_no_slower_to_notice(proxy):
    from nccl_teardown._base.clock import Clock
    from nccl_teardown._store.client import StoreClient
    from nccl_teardown._torch.stores import WorldStore

    torchs = dist.TCPStore("127.0.0.1", int(proxy.variables["MASTER_PORT"]))
    ours, began = StoreClient(Clock(), WorldStore(torchs, 2)), time.monotonic()
    for count in range(1, 10):
        assert ours.add("n", 1) == count
        proxy.drop_in_silence()
        time.sleep(0.3)
    ours.close()
    assert time.monotonic() - began < 20, "the limit for an answer has kept growing"


def test_where_descriptors_are_few_we_connect_after_torch_has_on_every_rank(ranks, proxy):
    def main():
        import resource

        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
        if rank.index == 1:
            rank.note(ready=True)
            rank.until(lambda: os.path.exists("go"))
        store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
        dist.init_process_group("gloo", store=store, rank=rank.index, world_size=2)
        time.sleep(1.5)
        rank.note(ready=True)
        rank.meet()

    counts = []
    job = ranks(main, env=proxy.variables | {"TORCH_GLOO_LAZY_INIT": "1"}, runner=[])
    when_ready(job, lambda: counts.append(proxy.accepted)).succeed()
    assert (*counts, proxy.accepted) == (1, 4)


@pytest.mark.slow
def test_a_rank_keeps_one_connection_through_a_subgroups_end_and_a_late_peer(ranks, proxy):
    def main():
        _, group = rank.init("nccl", 1)
        time.sleep(2 * rank.index)
        assert nt.destroy_process_group(group, peer_timeout=60).clean
        time.sleep(2 * (1 - rank.index))

    ranks(main, env=proxy.variables, runner=[]).succeed()
    assert proxy.accepted == 4


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["auto", "abort"])
def test_worlds_that_come_and_go_leave_no_keys(ranks, pytestconfig, mode):
    def main(mode, worlds):
        import gc

        store = rank.own_store()
        nt.install()
        for world in range(worlds + 8):
            dist.init_process_group("gloo", store=store, rank=rank.index, world_size=2)
            dist.barrier()
            nt.destroy_process_group(mode=mode)
            if world in (7, worlds + 7):
                rank.meet()
                gc.collect()
                ours = [k for k in store.list_keys() if "nccl_teardown/" in k.partition("/0/")[2]]
                kinds = [str(type(one).__module__).partition(".")[0] for one in gc.get_objects()]
                rank.note(**{str(world): [len(ours), kinds.count("nccl_teardown")]})
                rank.meet()

    worlds = pytestconfig.getoption("worlds")
    for process in ranks(main, mode=mode, worlds=worlds).succeed(60 + worlds):
        (keys, objects), (later_keys, later_objects) = process.notes.values()
        print(process.notes)
        assert later_keys <= keys + 24 and later_objects <= objects + 60, process
