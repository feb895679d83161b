"""The epoch, the monitor and the keys, on a fake torch and an in-memory store."""

import contextlib
import json

import pytest

from nccl_teardown import PeerFailedError
from nccl_teardown._base import timing
from support.fast.cluster import Cluster, later
from support.rank import outcomes


def guarded(train, **options):
    def program(rank):
        with rank.guard(**options):
            rank.init()
            train(rank)

    return program


def test_a_job_that_is_training_makes_less_than_a_request_a_minute(cluster):
    ranks = cluster.start(guarded(lambda rank: rank.sleep(2000)), 8)
    cluster.run(1)
    at_start = cluster.server.requests
    cluster.run(1900)
    assert 0 < (cluster.server.requests - at_start) / 8 < 1900 / 120
    assert [rank.clock.running() for rank in ranks] == [["monitor", "supervisor"]] * 8


@pytest.mark.parametrize("size", [2, 8, 64])
@pytest.mark.parametrize(("way_in", "each", "tidying"), [("runner", 3, 2), ("guard", 5, 9)])
def test_a_healthy_end_takes_a_few_requests_and_no_connection(cluster, size, way_in, each, tidying):
    def train(rank):
        rank.init()
        rank.clock.at(10).wait()

    def program(rank):
        if way_in == "runner":
            return rank.runner(lambda: train(rank))
        with rank.guard():
            train(rank)

    ranks = cluster.start(program, size)
    cluster.run(9)
    requests, connections = cluster.server.requests, cluster.server.connections
    cluster.run()
    assert [(rank.code, rank.reports[0].clean) for rank in ranks] == [(0, True)] * size
    assert cluster.server.requests - requests <= each * size + tidying
    assert cluster.server.connections == connections


def test_signs_of_life_stop_again_after_a_late_rank_has_come(cluster):
    def train(rank):
        group = rank.new_group("all", range(rank.size))
        rank.sleep(100 * (rank.index == 1))
        assert rank.destroy_process_group(group, peer_timeout=600).clean
        rank.sleep(1000)

    ranks = cluster.start(guarded(train, teardown_timeout=3), 4, per_host=1)
    cluster.run(102 + timing.WATCH_LEASE)
    after_the_wait = cluster.server.requests
    cluster.run(900)
    assert (cluster.server.requests - after_the_wait) / 4 < 900 / 120
    cluster.run()
    assert [rank.code for rank in ranks] == [0] * 4


@pytest.mark.slow
def test_requests_for_each_rank_do_not_grow_with_the_ranks_that_wait():
    def requests(size):
        cluster = Cluster()
        cluster.finish(guarded(lambda rank: rank.sleep(40 * rank.index / size)), size, per_host=2)
        cluster.scheduler.close()
        return cluster.server.requests / size

    assert requests(64) < 1.2 * requests(8)


def test_a_crowd_that_waits_for_a_late_rank_does_not_saturate_the_store(cluster, monkeypatch):
    monkeypatch.setattr(timing, "STORE_TURN", timing.STORE_TURN * 4096 / 8)
    ranks = cluster.start(guarded(lambda rank: rank.sleep(300 * (rank.index == 0))), 8, per_host=1)
    cluster.run(100)
    before = cluster.server.requests
    cluster.run(100)
    assert 0 < (cluster.server.requests - before) * timing.STORE_TURN < 100
    cluster.run()
    assert all(rank.reports[0].clean for rank in ranks)


@pytest.mark.parametrize("outage", [0, 3, 40])
def test_a_failure_is_heard_after_a_lost_connection(cluster, outage):
    def train(rank):
        if rank.index == 0:
            later(rank, 5, rank.link.cut, outage)
            rank.sleep(1000)
        rank.sleep(60)
        raise OSError("bad batch")

    peer, failed = cluster.finish(guarded(train, on_peer_failure="exit", peer_timeout=1))
    assert peer.code == failed.code == 1 and peer.ended_at < 61.3 + timing.LOOK


def test_a_late_rank_is_not_taken_for_dead_after_a_lost_connection(cluster):
    def train(rank):
        for moment in (1, 7, 20):
            later(rank, moment, rank.link.cut)
        rank.sleep(200 * rank.index)

    ranks = cluster.finish(guarded(train, teardown_timeout=3), per_host=1)
    assert [(rank.code, rank.reports[0].clean) for rank in ranks] == [(0, True)] * 2


@pytest.mark.parametrize(("per_host", "text"), [(8, "process is gone"), (1, "silent for 6 s")])
def test_a_dead_rank_is_named_to_every_peer_and_fails_none_that_has_finished(
    cluster, per_host, text
):
    def train(rank):
        rank.sleep(1)
        if rank.index == 2:
            rank.system.exit_now(-9)

    ranks = cluster.finish(guarded(train, teardown_timeout=3), 5, per_host=per_host)
    for rank in ranks[:2] + ranks[3:]:
        (result,) = rank.reports[0].results
        assert (rank.code, result.reason) == (0, "peer_missing")
        assert "rank 2" in result.detail and text in result.detail
    assert cluster.scheduler.now < 12


def test_every_rank_has_the_same_first_cause(cluster):
    def train(rank):
        rank.stop = rank.process.world().stop
        rank.sleep(1 if rank.index % 2 else 5)
        if rank.index % 2:
            raise OSError(f"of rank {rank.index}")

    ranks = cluster.finish(guarded(train), 16)
    (cause,) = {rank.stop.cause for rank in ranks}
    assert (cause.reason, cause.detail) == ("error", f"OSError: of rank {cause.rank}")


def test_a_verdict_says_which_group_and_operation_were_stuck(cluster):
    def program(rank):
        world = rank.init()
        if rank.index == 1:
            world.stall()
        rank.destroy_process_group(grace=1)

    cluster.finish(program)
    (verdict,) = (json.loads(v) for k, v in cluster.server.keys.items() if k.endswith("/verdict"))
    assert [verdict[field] for field in ("rank", "group", "operation")] == [1, "0", "all_reduce"]


@pytest.mark.parametrize("rank_0_hosts_store", [False, True])
def test_a_world_that_is_destroyed_leaves_no_keys_and_no_threads(cluster, rank_0_hosts_store):
    def program(rank):
        with rank.guard():
            rank.init()
            for mode in ("auto", "abort", "auto"):
                group = rank.new_group("again", range(rank.size))
                rank.destroy_process_group(group, mode=mode, peer_timeout=60)
            rank.new_group("again", range(rank.size))
            rank.sleep(3 * rank.index)
        rank.sleep(1)
        assert rank.reports[-1].clean and rank.clock.running() == []

    cluster.finish(program, 4, rank_0_hosts_store=rank_0_hosts_store)
    assert [key for key in cluster.key_names() if not key.startswith("used-by/")] == ["epoch-of-4"]


@pytest.mark.slow
def test_inquiries_and_subgroups_leave_no_keys_and_a_failure_is_still_heard(cluster, pytestconfig):
    counts, rounds = [], max(200, pytestconfig.getoption("worlds"))

    def train(rank):
        world = rank.process.world()
        for number in range(rounds):
            rank.clock.at(10 * number).wait()
            if number == 10 and rank.index == 2:
                rank.link.cut(1000)  # It comes back to a log that has lost its start.
            if rank.index == 0:
                world.inquiries.about_stall(rank.clock.now() - 1)
                counts.append(len(cluster.server.keys))
            if rank.index < 2:
                rank.destroy_process_group(rank.new_group(str(number + 1), range(2)))
        assert not world.peers._rounds and len(world.inquiries._by_name) <= 2
        rank.sleep(1000) if rank.index else int("bad batch")

    ranks = cluster.start(guarded(train, on_peer_failure="exit", peer_timeout=1), 3)
    cluster.run(10 * rounds + 100)
    assert max(counts[150:]) <= max(counts[:150]) + 3 < 150
    assert [rank.code for rank in ranks] == [1] * 3 and cluster.scheduler.now < 10 * rounds + 20


def test_the_monitors_end_after_an_abort_too(cluster):
    def program(rank):
        rank.install()
        rank.init()
        rank.sleep(1 + 5 * rank.index)
        rank.destroy_process_group(mode="abort")
        rank.sleep(20)
        assert rank.clock.running() == ["supervisor"]

    cluster.finish(program, 3)


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("trace", ["seat", "verdict", "failure", "destroyed"])
def test_a_restart_gets_an_epoch_of_its_own_whoever_comes_first(cluster, first, trace):
    def earlier(rank):
        if rank.index == 1 and trace != "destroyed":
            return  # It leaves no trace, so its seat is free.
        with rank.guard() if trace != "verdict" else contextlib.nullcontext():
            rank.init()
            rank.sleep(1)
            if trace == "seat":
                rank.system.exit_now(-9)
            if trace == "verdict":
                rank.destroy_process_group(mode="abort")
            assert trace != "failure"

    def restarted(rank):
        rank.sleep(1 if rank.index == first else 3)
        guarded(lambda rank: rank.sleep(10))(rank)

    cluster.start(earlier)
    cluster.run()
    assert [(r.code, r.reports[0].clean) for r in cluster.finish(restarted)] == [(0, True)] * 2


def test_ranks_of_the_last_attempt_that_still_run_do_not_unseat_their_successors(cluster):
    cluster.start(guarded(lambda rank: rank.sleep(100)), 3)
    cluster.run(5)
    ranks = cluster.start(guarded(lambda rank: rank.sleep(10)), 3)
    cluster.run(20)
    assert [(rank.code, rank.reports[0].clean) for rank in ranks] == [(0, True)] * 3


def test_installing_again_on_one_world_keeps_peer_timeout(cluster):
    def program(rank):
        rank.install()
        rank.init()
        for _ in range(2):
            rank.sleep(1)
            rank.process.uninstall()
            rank.sleep(rank.index)
            rank.install()
        rank.sleep(5 + 100 * (rank.index == 1))
        assert rank.destroy_process_group(timeout=4, peer_timeout=600).clean

    cluster.finish(program, 3, per_host=1)


def test_a_rank_that_has_uninstalled_is_neither_waited_for_nor_taken_for_dead(cluster):
    def program(rank):
        rank.install()
        rank.init()
        rank.sleep(1)
        if rank.index == 1:
            rank.process.uninstall()
            return
        report = rank.destroy_process_group(timeout=4, peer_timeout=600)
        assert outcomes(report) == [("aborted", "peer_missing")] and report.seconds < 5

    cluster.finish(program)


def test_a_failure_reaches_a_guard_that_follows_another(cluster):
    def program(rank):
        for attempt in range(3):
            with (
                pytest.raises((OSError, PeerFailedError), match=f"attempt {attempt}"),
                rank.guard(),
            ):
                rank.init()
                rank.sleep(5)
                if rank.index == attempt % 2:
                    raise OSError(f"attempt {attempt}")
            rank.sleep(5)

    assert [rank.code for rank in cluster.finish(program)] == [0, 0]


class TestThePrefixOfALaterWorld:
    @staticmethod
    def prefix(rank, size=2, fails=False):
        def build(store):
            if fails:
                raise TimeoutError
            return store

        return rank.process.handover.build_world(build, rank.link.connect(), rank.index, size)

    def agreed(self, cluster, between):
        def program(rank):
            rank.init()
            rank.destroy_process_group()
            between(rank)
            rank.prefixes = [self.prefix(rank) for _ in range(3)]

        first, second = (rank.prefixes for rank in cluster.finish(program))
        return first == second and len(set(first)) == 3

    def test_does_not_depend_on_a_world_that_one_rank_made_alone(self, cluster):
        assert self.agreed(cluster, lambda rank: rank.index or self.prefix(rank, size=1))

    def test_is_the_same_for_a_rank_that_is_several_worlds_behind(self, cluster):
        assert self.agreed(cluster, lambda rank: rank.sleep(50 * rank.index))

    def test_skips_one_that_a_peer_has_given_up(self, cluster):
        def between(rank):
            with contextlib.suppress(TimeoutError):
                rank.sleep(50) if rank.index else self.prefix(rank, fails=True)

        assert self.agreed(cluster, between)
