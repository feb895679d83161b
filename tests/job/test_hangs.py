"""`hang_warning`, `hang_timeout` and the deputy, with real ranks on the simulated device."""

import json
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import nccl_teardown as nt
from nccl_teardown._cli import report_diagnosis, report_folder
from support import rank
from support.launcher import RECORDER

QUIET = RECORDER | {"TORCH_NCCL_DUMP_ON_TIMEOUT": "0"}


def explained(job):
    return report_diagnosis.diagnose(report_folder.read(job.folder))


def lines_with(job, words):
    return [line for process in job for line in process.messages if words in line]


def rank_1_is_late(holds_gil, timeout=None, saves=False):
    import ctypes
    from datetime import timedelta

    def next_batch():
        while not os.path.exists("go"):
            time.sleep(0.1)

    rank.init("nccl")
    holds_gil and rank.until_signed_in()
    if timeout:
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=timeout))
    if rank.index == 1:
        saves and rank.slow_save(9)
        next_batch()
    rank.note(waits=True)
    dist.all_reduce(rank.tensor())
    ctypes.PyDLL(None).cudaDeviceSynchronize() if holds_gil else torch.cuda.synchronize()
    rank.note(went_on=True)


@pytest.mark.slow
@pytest.mark.parametrize("holds_gil", [False, True])
def test_a_warning_names_the_rank_goes_into_the_files_and_ends_nothing(ranks, holds_gil):
    flags = ["--hang-warning=3s", "--report-dir=."]
    job = ranks(rank_1_is_late, size=3, runner=flags, env=RECORDER, holds_gil=holds_gil)
    assert job.until(lambda: "last warning" in told(job), 60), job
    assert job.until(lambda: lines_with(job, "no progress for"), 10), job
    line = lines_with(job, "no progress for")[0]
    assert "rank 1 (" in line and "next_batch (main.py:" in line
    assert explained(job).culprits == [1]
    (job.folder / "go").touch()
    assert explained(job.succeed()).kind == "healthy"


def told(job):
    found = report_folder.read(job.folder)
    return report_diagnosis.diagnose(found).summary if found.reports else ""


@pytest.mark.parametrize("holds_gil", [False, True])
@pytest.mark.slow
def test_hang_timeout_ends_the_job_after_its_save(ranks, holds_gil):
    flags = [
        "--hang-timeout=3",
        "--preempt-timeout=3",
        "--on-peer-failure=report",
        "--report-dir=.",
    ]
    job = ranks(rank_1_is_late, runner=flags, env=QUIET, holds_gil=holds_gil, saves=True).wait()
    assert job.codes == [1, 1] and "went_on" not in job[0].notes, job
    assert job[1].notes["saved"] <= min(process.ended_at for process in job)
    assert (explained(job).kind, explained(job).culprits) == ("hung", [1])


@pytest.mark.slow
def test_a_victim_that_holds_the_gil_is_not_blamed(torchruns):
    flags = ["--report-dir=."]
    job = torchruns(rank_1_is_late, [3], runner=flags, env=QUIET, holds_gil=True, timeout=3).wait()
    assert job.root_cause(0)[0] == 1 and "next_batch" in job.root_cause(0)[2], job
    assert explained(job).culprits == [1]


@pytest.mark.slow
def test_a_preempted_victim_that_holds_the_gil_leaves_its_evidence(ranks):
    job = ranks(rank_1_is_late, runner=["--report-dir=."], env=QUIET, holds_gil=True)
    job.wait_for_note("waits")
    time.sleep(11)
    for process in job:
        os.kill(process.pid, signal.SIGTERM)
    assert job.wait(30).codes == [-signal.SIGTERM] * 2 and explained(job).culprits == [1], job


@pytest.mark.parametrize("holds_gil", [False, True])
@pytest.mark.slow
def test_a_busy_device_is_no_hang(ranks, holds_gil):
    def main(holds_gil):
        import ctypes

        wait = ctypes.PyDLL(None).cudaDeviceSynchronize if holds_gil else torch.cuda.synchronize
        rank.init("nccl")
        for is_lopsided in (False, True):
            if not is_lopsided or rank.index == 1:
                rank.busy(7)
            is_lopsided and wait()
            dist.all_reduce(rank.tensor())
            wait()

    flags = ["--hang-warning=2", "--hang-timeout=3"]
    job = ranks(main, runner=flags, env=RECORDER, holds_gil=holds_gil).succeed()
    assert not any(process.messages for process in job) and not job.leftovers(), job


@pytest.mark.parametrize(("blocker", "runner"), [("atexit", []), ("thread", None)])
@pytest.mark.slow
def test_a_rank_that_cannot_exit_is_named_and_ended(ranks, blocker, runner):
    def main(blocker):
        import atexit

        def flush_logs():
            threading.Event().wait()

        with nt.guard(hang_warning=2, hang_timeout=6):
            rank.init("gloo")
        if rank.index == 0:
            atexit.register(flush_logs) if blocker == "atexit" else threading.Thread(
                target=flush_logs
            ).start()

    flags = runner if runner is None else ["--hang-warning=2", "--hang-timeout=6", "--report-dir=."]
    job = ranks(main, runner=flags, blocker=blocker).wait()
    assert job.codes == [1, 0] and "flush_logs" in lines_with(job, "had not exited")[0], job
    if runner is not None:
        assert (explained(job).kind, explained(job).culprits) == ("hung", [0]), job


@pytest.mark.slow
def test_an_awaited_rank_that_is_at_work_is_no_hang(ranks):
    def main():
        rank.init("nccl")
        pair = dist.new_group([0, 1])
        rank.index < 2 and dist.all_reduce(rank.tensor(), group=pair)
        rank.meet()
        for computes in (True, False):
            for _ in range(60 * (rank.index < 2)):
                rank.busy(0.1) if computes else dist.all_reduce(rank.tensor(), group=pair)
                torch.cuda.synchronize()
                time.sleep(0 if computes else 0.1)
            dist.all_reduce(rank.tensor())
            torch.cuda.synchronize()

    flags = ["--hang-warning=4", "--hang-timeout=5"]
    job = ranks(main, size=3, runner=flags, env=RECORDER).succeed()
    assert not any(process.messages for process in job), job


@pytest.mark.slow
def test_training_on_a_thread_after_the_scripts_end_is_no_stuck_exit(ranks):
    def main():
        def train():
            for _ in range(70):
                dist.all_reduce(rank.tensor("gloo"))
                time.sleep(0.1)

        rank.init("gloo")
        threading.Thread(target=train).start()

    job = ranks(main, runner=["--hang-warning=2", "--hang-timeout=3"]).succeed()
    assert not any(process.messages for process in job), job


@pytest.mark.slow
def test_the_groups_timeout_holds_while_its_first_collective_connects(ranks, nccl_backend):
    def main(backend):
        from datetime import timedelta

        torch.cuda.set_device(rank.index)
        dist.init_process_group(backend, timeout=timedelta(seconds=4))
        rank.idle() if rank.index == 1 else dist.all_reduce(rank.tensor())

    flags = ["--report-dir=.", "--preempt-timeout=3"]
    job = ranks(main, runner=flags, env=QUIET, backend=nccl_backend).wait(ranks=[0])
    assert job[0].code == 1 and explained(job).culprits == [1], job


@pytest.mark.slow
def test_a_collective_of_another_thread_is_told_from_the_trainers(ranks):
    def main():
        def write_shard():
            rank.idle() if rank.index == 1 else dist.barrier(saving)

        def train():
            time.sleep(300)

        _, saving = rank.init("gloo", 1)
        threading.Thread(target=write_shard, name="saver", daemon=True).start()
        rank.note(ready=True)
        train()

    job = ranks(main, runner=["--report-dir=."], env=RECORDER)
    job.wait_for_note("ready")
    time.sleep(11)
    os.kill(job[0].pid, signal.SIGTERM)
    job.wait(ranks=[0])
    summary = json.loads((job.folder / "rank-0.json").read_text())["diagnosis"]["summary"]
    assert "started by the thread 'saver'" in summary and "on its thread 'saver'" in summary
