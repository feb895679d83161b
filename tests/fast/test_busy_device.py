"""Healthy jobs on a busy device, at the default limits. On a fake torch and an in-memory store."""

import pytest

from support.fast.cluster import later


def ends_well(cluster, main, size=3):
    ranks = cluster.finish(lambda rank: rank.runner(lambda: main(rank, rank.init())), size)
    assert [(rank.code, rank.error) for rank in ranks] == [(0, None)] * size
    assert not any(rank.torch.device.discarded for rank in ranks)
    assert all(rank.reports[0].clean for rank in ranks)
    return ranks


def enqueue(rank, group, steps, seconds):
    for _ in range(steps):
        rank.torch.device.kernel(seconds)
        group.all_reduce(0.01)


def test_the_end_waits_for_the_last_step(cluster):
    ranks = ends_well(cluster, lambda rank, world: enqueue(rank, world, 10, 1))
    assert all(10 < rank.ended_at < 13 for rank in ranks)


@pytest.mark.parametrize(("steps", "seconds"), [(100, 1), (1, 100)])
def test_a_last_step_that_outlasts_the_teardowns_timeout(cluster, steps, seconds):
    ends_well(cluster, lambda rank, world: enqueue(rank, world, steps, seconds))


def test_a_job_that_is_suspended_in_its_last_step(cluster):
    def main(rank, world):
        enqueue(rank, world, 10, 1)
        later(rank, 3, rank.freeze, 1000)

    ends_well(cluster, main)


def test_a_capture_inside_an_except(cluster):
    def main(rank, world):
        try:
            raise ImportError
        except ImportError:
            rank.torch.device.capture(60)

    ends_well(cluster, main)


def test_late_ranks_whose_devices_are_busy(cluster):
    def main(rank, world):
        if rank.index > 0:
            enqueue(rank, rank.new_group("pair", [1, 2]), 60, 1)
            rank.torch.synchronize()

    ends_well(cluster, main)
