"""Each example fails without us and works with us. Real NCCL on the simulated device."""

import signal
import time

import pytest

from support.launcher import NCCL_LOG, ROOT

EXAMPLES = ROOT / "examples"


def leak_warning(text):
    return "was not called before program exit" in text or "not finalized before" in text


def torn_down(job):
    """Without a teardown, older torch warns and aborts in a destructor, and newer torch leaks."""
    return any(p.frees for p in job) and not any(leak_warning(p.err) for p in job)


def crashed_in_its_watchdog(process):
    """If it is left running, torch 2.7's watchdog can call CUDA while that is being unloaded."""
    return process.code == -signal.SIGABRT and "watchdog thread terminated" in process.err


def started_to_fail(job):
    assert job.until(lambda: "step 2 fails" in job[1].out, 60), job
    return (job.folder / "1.out").stat().st_mtime


@pytest.mark.slow
def test_destroy_in_a_finally_deadlocks_and_hides_the_error(ranks):
    job = ranks(EXAMPLES / "failed_rank.py")
    started_to_fail(job)
    time.sleep(5)
    assert not job.until(lambda: job.codes != [None, None], 0.1)
    assert "bad batch" not in job[1].err


def test_under_the_runner_every_rank_names_the_error_and_exits(ranks):
    job = ranks(EXAMPLES / "failed_rank.py", size=3, runner=[])
    failed_at = started_to_fail(job)
    assert job.wait().codes == [1, 1, 1], job
    assert job[1].err.count('raise RuntimeError("bad batch")') == 1
    assert job[1].ended_at - failed_at < 5
    for peer in (job[0], job[2]):
        assert "rank 1 failed: RuntimeError: bad batch" in peer.err
        assert peer.ended_at - failed_at < 8


@pytest.mark.parametrize("runner", [None, []], ids=["stock", "ours"])
def test_leak_warnings_do_not_bury_the_error(ranks, runner):
    job = ranks(EXAMPLES / "buried_error.py", runner=runner, env=NCCL_LOG).wait()
    assert all(p.code == 1 or (runner is None and crashed_in_its_watchdog(p)) for p in job), job
    # A rank that hears of its peer's failure first leaves without a teardown of its own.
    assert torn_down(job) == (runner is not None), job
    assert all("KeyError: 'warmup_steps'" in process.err for process in job)
    assert runner is None or all(process.err.count("\n") < 15 for process in job), job


@pytest.mark.slow
@pytest.mark.parametrize("runner", [None, ["--teardown-timeout=3"]], ids=["stock", "ours"])
def test_the_last_rank_finishes_although_it_is_later_than_the_timeout(ranks, runner):
    job = ranks(EXAMPLES / "late_rank.py", runner=runner).wait()
    assert (job.folder / "loss-1.txt").exists() == (runner is not None)
    assert job.codes == ([0, 1] if runner is None else [0, 0]), job
    assert runner is None or job[0].err == job[1].err == ""


@pytest.mark.slow
@pytest.mark.parametrize("fail", [[], ["--fail"]], ids=["success", "error"])
@pytest.mark.parametrize("fixed", [[], ["--fixed"]], ids=["stock", "ours"])
def test_a_trainers_cleanup_destroys_the_groups(ranks, fail, fixed):
    job = ranks(EXAMPLES / "trainer_cleanup.py", args=fail + fixed, env=NCCL_LOG).wait()
    assert torn_down(job) == bool(fixed), job
    for process in job:
        assert process.code == len(fail) or (not fixed and crashed_in_its_watchdog(process)), job
        assert f"groups left: {not fixed}" in process.out
        assert not fixed or process.frees == ["Abort" if fail else "Destroy"], process
        assert not fixed or ("1 aborted" if fail else "1 destroyed") in process.out


@pytest.mark.parametrize("fixed", [[], ["--fixed"]], ids=["stock", "ours"])
def test_a_test_and_its_harness_both_destroy_the_group(ranks, fixed):
    for process in ranks(EXAMPLES / "double_destroy.py", args=fixed).wait():
        assert process.code == (0 if fixed else 1), process
        assert ("AssertionError" in process.err) == (not fixed)
