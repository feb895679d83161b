"""examples/raw_trainer.py on four ranks, with the real NCCL on the simulated device.

The device does no arithmetic, so these tests check how each rank ends, and not what it learns.
"""

import re
import signal

import pytest

from support.launcher import NCCL_LOG, ROOT, SEPARATE_HOSTS, root_cause, torchrun

pytestmark = [pytest.mark.framework("nccl.core"), pytest.mark.xdist_group("raw-trainer")]

SCRIPT = ROOT / "examples" / "raw_trainer.py"
DESTROYED = [("tp", "destroyed"), ("dp", "destroyed")]
ABORTED = [("tp", "aborted"), ("dp", "aborted")]


@pytest.fixture
def trainer(launcher_with):
    launcher = launcher_with("torch", "torch.distributed", "nccl.core")

    def start(*arguments, env=None):
        return launcher(SCRIPT, size=4, args=arguments, env=NCCL_LOG | (env or {}))

    return start


def outcomes(output, rank):
    return re.findall(rf"rank {rank}: (\w+): (\w+) in", output)


def check_survivors(job):
    """Rank 2 misses rank 3's outputs. Rank 1 misses its gradients, and rank 0 those of rank 2."""
    for process, missed in zip(job[:3], ["gradients", "gradients", "outputs"], strict=True):
        assert f"Error: the all-reduce of step 3's {missed}" in process.err, job
        assert "trained" not in process.out, job
        assert outcomes(process.out, process.index) == ABORTED, job
        assert process.frees == ["Abort", "Abort"], job
        assert process.code == 1, job


def test_a_healthy_run_destroys_both_communicators(trainer):
    for process in trainer().succeed(90):
        assert "trained for 5 steps" in process.out, process
        assert outcomes(process.out, process.index) == DESTROYED, process
        assert process.frees == ["Destroy", "Destroy"], process
        assert process.messages == [], process


def test_the_others_abort_and_fail_while_a_peer_is_stalled(trainer):
    job = trainer("--fault", "stall", "--timeout", "2").wait(90, ranks=[0, 1, 2])
    check_survivors(job)
    assert job[3].code is None, job


@pytest.mark.parametrize(
    "env",
    [{}, pytest.param(SEPARATE_HOSTS, marks=pytest.mark.slow)],
    ids=["one-host", "four-hosts"],
)
def test_the_others_abort_and_fail_when_a_peer_is_killed(trainer, env):
    job = trainer("--fault", "kill", "--timeout", "2", env=env).wait(90)
    check_survivors(job)
    assert job[3].code == -signal.SIGKILL, job


@pytest.mark.slow
def test_under_torchrun_the_stalled_rank_tears_down_too():
    result = torchrun("--nproc-per-node=4", SCRIPT, "--fault", "stall", "--timeout", "2")
    assert [outcomes(result.stdout, rank) for rank in range(4)] == [ABORTED] * 4, result
    assert result.returncode == 1


@pytest.mark.slow
def test_under_torchrun_the_killed_rank_is_the_root_cause():
    result = torchrun("--nproc-per-node=4", SCRIPT, "--fault", "kill")
    assert [outcomes(result.stdout, rank) for rank in range(3)] == [ABORTED] * 3, result
    assert root_cause(result.stderr)[:2] == (3, -signal.SIGKILL)
