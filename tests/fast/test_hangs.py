"""`hang_warning` and `hang_timeout` over many minutes. On a fake torch and an in-memory store."""

import re

import pytest


def run(cluster, main, size=4, **options):
    return cluster.finish(
        lambda rank: rank.runner(lambda: main(rank, rank.init()), **options), size
    )


def late_by(seconds):
    def main(rank, world):
        rank.sleep(seconds * (rank.index == 2))
        world.all_reduce()
        rank.torch.synchronize()

    return main


def warned_at(caplog):
    return [int(n) for n in re.findall(r"no progress for (\d+) s: rank 2 ", caplog.text)]


def test_one_rank_warns_at_growing_intervals_and_nothing_ends(cluster, caplog):
    assert [rank.code for rank in run(cluster, late_by(500))] == [0] * 4
    assert warned_at(caplog) == pytest.approx([60, 120, 240, 480], rel=0.05)


@pytest.mark.parametrize(("seconds", "options"), [(55, {}), (500, {"hang_warning": None})])
def test_a_shorter_wait_or_none_is_not_warned_of(cluster, caplog, seconds, options):
    run(cluster, late_by(seconds), **options)
    assert caplog.text == ""


@pytest.mark.parametrize(("seconds", "code"), [(95, 0), (10_000, 1)])
def test_hang_timeout_ends_only_a_longer_wait(cluster, seconds, code):
    ranks = run(cluster, late_by(seconds), hang_timeout=100)
    assert [rank.code for rank in ranks] == [code] * 4
    assert all(rank.ended_at < 100 + 25 + 15 for rank in ranks)
    found = ranks[0].reports[0].diagnosis
    assert (found and found.culprits) == ([2] if code else None)


@pytest.mark.parametrize(("steps", "seconds"), [(200, 1), (2, 200)])
def test_a_busy_device_is_no_hang(cluster, caplog, steps, seconds):
    def main(rank, world):
        for _ in range(steps):
            rank.torch.device.kernel(seconds)
            world.all_reduce(0.01)
        rank.torch.synchronize()

    assert [rank.code for rank in run(cluster, main, hang_timeout=70)] == [0] * 4
    assert caplog.text == ""


def test_ranks_that_all_raise_the_same_error_blame_nobody(cluster):
    def main(rank, world):
        rank.sleep(1)
        raise FileNotFoundError(f"shard-{rank.index}")

    assert [rank.reports[0].diagnosis.culprits for rank in run(cluster, main)] == [[]] * 4
