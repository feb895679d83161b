"""Our connection, against both of torch's servers."""

import concurrent.futures
import time

import pytest
import torch.distributed as dist

from nccl_teardown._base.clock import Clock
from nccl_teardown._store.client import StoreClient
from nccl_teardown._torch.stores import WorldStore


@pytest.fixture(params=[True, False], ids=["libuv", "older"])
def stores(request):
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, use_libuv=request.param)
    torchs = dist.PrefixStore("0/", dist.PrefixStore("outer é", server))
    ours = StoreClient(Clock(), WorldStore(torchs, 2))
    assert not ours.has("a") and ours.store.can_wait
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        try:
            yield ours, dist.PrefixStore("nccl_teardown", torchs), pool
        finally:
            ours.close()


def test_it_reads_and_writes_the_keys_that_torchs_client_does(stores):
    ours, torchs, _ = stores
    torchs.set("theirs", "ü")
    ours.put("long", "x" * 3_000_000)
    ours.append("long", "y")
    assert (ours.add("n", 256), ours.add("n", -1), torchs.add("n", 0)) == (256, 255, 255)
    assert ours.glance("theirs") == "ü".encode() and ours.glance("absent") is None
    assert ours.get("long") == torchs.get("long") == b"x" * 3_000_000 + b"y"
    assert (ours.put_once("once", "a"), ours.put_once("once", "b")) == (b"a", b"a")
    ours.delete("once")
    assert ours.has("n", "long") and not ours.has("n", "once")
    assert ours.put_once_outside_world("label", "c") == b"c" and not ours.has("label")


@pytest.mark.parametrize("is_busy", [False, True])
def test_each_of_several_waits_ends_with_its_own_key_and_no_count_is_lost(stores, is_busy):
    ours, torchs, pool = stores
    waits = {key: pool.submit(ours.wait, list(key)) for key in ("a", "b", "c", "ad")}
    adds = [pool.submit(lambda: [ours.add("n", 1) for _ in range(500 * is_busy)]) for _ in "12"]
    for key, ended in ("b", "b"), ("a", "a"), ("d", "ad"), ("c", "c"):
        time.sleep(0.05)
        assert not any(wait.done() for wait in waits.values())
        torchs.set(key, "1")
        waits.pop(ended).result(10)
    assert sorted(n for add in adds for n in add.result(60)) == list(range(1, 1000 * is_busy + 1))


def test_a_wait_that_runs_out_leaves_the_others_and_closing_ends_them(stores):
    ours, torchs, pool = stores
    first, second = (pool.submit(ours.wait, [key]) for key in "ab")
    assert not ours.store.keys().wait_for("absent", 0.2)
    torchs.set("a", "1")
    first.result(10)
    ours.close()
    assert isinstance(second.exception(10), ConnectionError)
