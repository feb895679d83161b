import pytest

from support.fast.cluster import Cluster


@pytest.fixture
def cluster():
    made = Cluster()
    yield made
    made.scheduler.close()
