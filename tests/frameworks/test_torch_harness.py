"""torch's own MultiProcessTestCase, with real ranks on the simulated device."""

import sys

import pytest

from support import docs
from support.launcher import run

SUITE = """
import torch, torch.distributed as dist
from support import rank
from torch.testing._internal.common_distributed import MultiProcessTestCase
from torch.testing._internal.common_utils import run_tests

class Suite(MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def start(self):
        torch.cuda.set_device(self.rank)
        store = dist.FileStore(self.file_name, 2)
        dist.init_process_group("nccl", store=store, rank=self.rank, world_size=2)
        dist.all_reduce(rank.tensor())

    def test_destroys_the_group_itself(self):
        self.start()
        dist.destroy_process_group()

    def test_leaves_it_to_the_harness_with_stuck_work(self):
        self.start()
        if self.rank == 0:
            rank.stall()

    def test_fails(self):
        self.start()
        try:
            rank.stall() if self.rank == 1 else rank.idle()
            self.fail("as it should")
        finally:
            dist.destroy_process_group()

if __name__ == "__main__":
    run_tests()
"""


@pytest.mark.slow  # Seven processes import torch's test tools.
def test_a_test_that_fails_or_leaves_work_stuck_fails_its_suite_and_does_not_hang(tmp_path):
    (tmp_path / "suite.py").write_text(docs.example("MultiProcessTestCase") + SUITE)
    plain = {"CI": ""}  # With CI set, torch's run_tests() needs xmlrunner and reports through it.
    result = run(
        sys.executable, "suite.py", "-v", simulated=True, env=plain, cwd=tmp_path, limit=280
    )
    assert "Ran 3 tests" in result.stderr and "(failures=1, errors=1)" in result.stderr, (
        result.stderr
    )
    assert "FAIL: test_leaves_it" in result.stderr and "never finished" in result.stderr
    assert "ERROR: test_fails" in result.stderr and "as it should" in result.stderr
