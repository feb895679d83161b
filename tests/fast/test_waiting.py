"""Whom a rank waits for, and what a suspicion costs. On a fake torch and an in-memory store."""

import pytest

from nccl_teardown._base import timing
from nccl_teardown._base.ranks import as_ranges
from support.fast.cluster import later


@pytest.mark.parametrize("action", ["report", "exit"])
def test_a_silent_rank_still_makes_its_last_save_and_nobody_fails(cluster, action):
    def program(rank):
        with rank.guard(on_peer_failure=action):
            rank.init()
            rank.before_teardown("final save", 1)
            if rank.index == 1:
                later(rank, 1, rank.freeze, 100)
                rank.sleep(200)

    ranks = cluster.finish(program, 3, per_host=1)
    assert [(rank.code, rank.ran) for rank in ranks] == [(0, ["final save"])] * 3
    assert ranks[0].ended_at < 100


def test_suspending_the_whole_job_makes_nobody_look_silent(cluster):
    def program(rank):
        with rank.guard(teardown_timeout=3):
            rank.init()
            later(rank, 5, rank.freeze, 100 + rank.index)
            rank.sleep(150 * rank.index)

    assert all(rank.reports[0].clean for rank in cluster.finish(program, 3, per_host=1))


@pytest.mark.slow
def test_a_few_finished_ranks_say_now_and_then_whom_they_wait_for(cluster, caplog):
    def program(rank):
        with rank.guard():
            rank.init()
            rank.sleep(timing.FIRST_REMINDER + timing.REMINDER + 5 if rank.index > 29 else 0)

    assert all(rank.reports[0].clean for rank in cluster.finish(program, 32))
    assert len(caplog.messages) == 4 * 2
    assert all(message.endswith(" s for ranks 30-31") for message in caplog.messages)


def test_a_list_of_ranks_is_short():
    assert as_ranges([1, 4, 5, 6]) == "1, 4-6"
    assert as_ranges(range(0, 4096, 2)) == "0, 2, 4, 6, 8, 10, 12, 14 and more"


def test_a_finished_rank_does_not_wait_for_one_that_waits_for_it(cluster):
    def main(rank):
        world = rank.init()
        rank.sleep(1 + 100 * (rank.index == 1))
        if rank.index == 1:
            world.stall()
            rank.torch.synchronize()

    finished, blocked = cluster.finish(lambda rank: rank.runner(lambda: main(rank)))
    assert 101 < finished.ended_at < 110 and blocked.ended_at < 110 and blocked.code == 1


@pytest.mark.parametrize("trouble", ["late rank", "frozen store"])
def test_the_wait_before_the_deadline_starts_is_reported_as_a_wait_for_peers(cluster, trouble):
    def program(rank):
        with rank.guard(teardown_timeout=4, peer_timeout=50):
            rank.init()
            rank.clock.at(10).wait()
            if trouble == "frozen store":
                cluster.server.frozen_until = 1e5
            elif rank.index == 1:
                rank.sleep(20)

    report = cluster.finish(program)[0].reports[0]
    assert report.phases["peers"] == pytest.approx(20 if trouble == "late rank" else 50, abs=0.2)
    assert sum(report.phases.values()) == pytest.approx(report.seconds, abs=0.01)
    assert report.seconds - report.phases["peers"] <= 4


def test_a_rank_that_has_voted_hears_at_once_that_some_groups_are_aborted(cluster):
    def program(rank):
        rank.install()
        rank.init()
        stuck = rank.new_group("1", [0, 1])
        rank.sleep(1)
        if rank.index == 0:
            stuck.stall()
        rank.destroy_process_group()

    (report,) = cluster.finish(program)[1].reports
    assert [result.outcome for result in report.results] == ["destroyed", "aborted"]
    assert report.phases["agree"] < timing.LATE
