"""The order of the exits after a failure. On a fake torch and an in-memory store."""

import pytest

from nccl_teardown._base import timing
from nccl_teardown._base.stop import Cause
from nccl_teardown._job.failure_files import Failure
from nccl_teardown._report import Diagnosis, Reason
from nccl_teardown._torch.store_connection import is_local
from support.fast.cluster import later


def failing(saver=None, meanwhile=lambda rank: None):
    """Rank 1 raises at second 1, and its peers are blocked. The save ends at second 100."""

    def main(rank):
        world = rank.init()
        if rank.index == saver:
            rank.before_teardown("save", 100, timeout=200, always=True, is_in_flight=True)
        meanwhile(rank)
        rank.sleep(1)
        if rank.index == 1:
            raise RuntimeError("boom")
        world.stall()
        rank.torch.synchronize()

    return lambda rank: rank.runner(lambda: main(rank))


@pytest.mark.parametrize("saver", range(4))
def test_nobody_exits_before_the_last_save_and_then_the_culprit_leads_its_node(cluster, saver):
    ranks = cluster.finish(failing(saver), 4, per_host=2)
    assert [rank.code for rank in ranks] == [1] * 4 and ranks[saver].ran == ["save"]
    assert all(100 < rank.ended_at < 110 for rank in ranks)
    assert ranks[1].ended_at < ranks[0].ended_at


def test_with_no_save_the_culprit_waits_for_nothing_but_its_abort(cluster):
    assert cluster.finish(failing(), 8, per_host=2)[1].ended_at < 1.1 + timing.NCCL_PROXY_POLL


@pytest.mark.parametrize("per_host", [1, 2])
@pytest.mark.parametrize("fate", ["killed", "frozen"])
def test_a_saver_that_is_lost_holds_nobody_for_long(cluster, fate, per_host):
    def strike(rank):
        if rank.index == 0:
            later(rank, 20, *((rank.end, -9) if fate == "killed" else (rank.freeze, 1e5)))

    ranks = cluster.start(failing(0, strike), 2, per_host=per_host)
    cluster.run()
    assert 20 < ranks[1].ended_at < 22 + timing.SAVER_SILENCE


def test_a_save_on_the_node_is_awaited_without_the_store(cluster):
    ranks = cluster.finish(failing(0, lambda rank: later(rank, 2, cluster.server.kill)), 2)
    assert ranks[0].ran == ["save"] and ranks[1].ended_at > 100


@pytest.mark.parametrize("is_torchruns", [True, False])
def test_losing_the_store_fails_no_job(cluster, is_torchruns):
    def program(rank):
        with rank.guard():
            rank.init()
            later(rank, 1, cluster.server.kill)
            rank.sleep(1 + 10 * rank.index)

    cluster.server.is_torchruns = is_torchruns
    assert [rank.code for rank in cluster.finish(program, 2)] == [0, 0]


def test_an_agent_may_leave_once_its_ranks_have_finished(cluster):
    def main(rank):
        rank.init()
        later(rank, 300, cluster.server.kill)
        rank.sleep(1000 * rank.index)

    cluster.server.is_torchruns = True
    ranks = cluster.finish(lambda r: r.runner(lambda: main(r), peer_timeout=10), 2, per_host=1)
    assert [rank.code for rank in ranks] == [0, 0]


@pytest.mark.parametrize(
    ("rank", "blamed", "summary", "at"),
    [
        (1, [], "rank 1 failed: ValueError: bad", 10),
        (0, [1], "rank 1 failed: ValueError: bad", 52),
        (1, [2], "rank 2 failed", 52),
        (2, [2], "rank 2 failed", 10),
    ],
)
def test_the_error_file_is_earliest_on_the_culprit(rank, blamed, summary, at):
    found = Diagnosis(Diagnosis.Kind.HUNG, blamed, "why")
    failure = Failure(rank, Cause(Reason.ERROR, "ValueError: bad", 1), at=10.5, diagnosis=found)
    message = failure.as_error_file(now=50)["message"]
    assert (message["message"], message["extraInfo"]["timestamp"]) == (summary, str(at))


def test_a_store_on_another_machine_is_not_taken_for_ours():
    assert is_local("10.0.0.2", "10.0.0.2") and is_local("127.0.0.1", "127.0.1.1")
    assert not is_local("10.0.0.2", "10.0.0.1")
