"""Our watchdog in the place of torch's, with the real NCCL on the simulated device."""

import os
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import nccl_teardown as nt
from support import rank
from support.launcher import SEPARATE_HOSTS

AS_UNDER_TORCHRUN = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
WAYS_IN = {
    "runner": {"runner": []},
    "guard": {"around": "with nt.guard():\n    {}"},
    "install": {"around": "nt.install()\n{}"},
}
needs_network_errors = pytest.mark.skipif(
    torch.cuda.nccl.version()[:2] < (2, 28), reason="NCCL before 2.28 hides a closed socket"
)


def break_and_block(backend, fault, save=3):
    from datetime import timedelta

    rank.init(backend)
    group = dist.new_group(timeout=timedelta(seconds=2 if fault == "timeout" else 300))
    dist.all_reduce(rank.tensor(), group=group)
    torch.cuda.synchronize()
    if rank.index == 1:
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL) if fault == "network" else rank.idle()
    nt.before_teardown(lambda: (time.sleep(save), rank.note(saved=True)), when="always")
    dist.all_reduce(rank.tensor(), group=group)
    if fault == "device":
        rank.device.simulatedStickyError()
        rank.idle()
    torch.cuda.synchronize()
    rank.note(went_on=True)


@pytest.mark.parametrize(
    ("way", "fault", "words"),
    [
        ("runner", "timeout", "timed out after 2 s"),
        pytest.param("guard", "network", "network or device error", marks=needs_network_errors),
        ("runner", "device", "device error"),
        ("install", "timeout", "timed out after 2 s"),
    ],
)
@pytest.mark.slow
def test_a_broken_group_ends_the_job_through_its_saves(ranks, nccl_backend, way, fault, words):
    entry = WAYS_IN[way] | ({"runner": ["--peer-timeout=2"]} if fault == "device" else {})
    variables = AS_UNDER_TORCHRUN | SEPARATE_HOSTS
    job = ranks(break_and_block, env=variables, backend=nccl_backend, fault=fault, **entry)
    job.wait(ranks=[0])
    assert (job[0].code, job[0].notes) == (1, {"saved": True}), job
    assert any(words in message for message in job[0].messages), job


@pytest.mark.slow
def test_torchs_flight_recorder_is_still_saved(ranks, nccl_backend):
    if torch.__version__ < "2.14" or nccl_backend == "nccl2":
        pytest.skip("this backend saves no records by default")
    options = {"backend": nccl_backend, "fault": "timeout", "save": 0}
    job = ranks(break_and_block, runner=[], env=AS_UNDER_TORCHRUN, **options).wait(ranks=[0])
    assert b"all_reduce" in (job.folder / "trace_0").read_bytes(), job


@pytest.mark.slow
def test_a_hang_ends_while_the_gil_is_held_but_a_healthy_job_may_hold_it(ranks, nccl_backend):
    def main(backend):
        import ctypes
        from datetime import timedelta

        rank.init(backend, timeout=timedelta(seconds=5))
        if rank.index == 0:
            rank.stall()
        ctypes.PyDLL(None).sleep(300)

    job = ranks(main, runner=[], env=AS_UNDER_TORCHRUN, backend=nccl_backend).wait(45, ranks=[0])
    assert job.codes == [1, None] and "Python's threads cannot run" in job[0].err, job


@pytest.mark.slow
def test_a_timeout_fails_the_job_even_if_the_late_rank_joins_and_all_destroy(ranks, nccl_backend):
    def main(backend):
        from datetime import timedelta

        (world,) = rank.kept = rank.init(backend)
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1), world)
        if rank.index == 0:
            rank.stall()
            rank.until(lambda: world._get_backend(torch.device("cuda")).get_error().value)
        rank.meet()
        if rank.index == 1:
            dist.all_reduce(rank.tensor())
        torch.cuda.synchronize()
        dist.destroy_process_group()

    job = ranks(main, runner=[], env=AS_UNDER_TORCHRUN, backend=nccl_backend).wait(ranks=[0])
    assert job[0].code == 1 and "so the job has not succeeded" in job[0].err, job


@pytest.mark.slow
def test_the_duty_outlasts_uninstall(ranks):
    def main():
        from datetime import timedelta

        nt.install()
        rank.init("nccl", timeout=timedelta(seconds=5))
        nt.uninstall()
        rank.idle() if rank.index else rank.block()

    job = ranks(main, env=AS_UNDER_TORCHRUN).wait(ranks=[0])
    assert job[0].code == 1 and "went_on" not in job[0].notes, job


@pytest.mark.slow
@needs_network_errors
@pytest.mark.parametrize("caller", ["main", "side"])
def test_a_program_that_tears_the_broken_world_down_goes_on(ranks, nccl_backend, caller):
    def main(backend, caller):
        def recover():
            time.sleep(5)
            rank.note(restartable=nt.destroy_process_group(timeout=10).restartable)

        nt.install()
        rank.init(backend)
        if rank.index == 1:
            time.sleep(1)
            os._exit(9)
        rank.stall()
        recover() if caller == "main" else threading.Thread(target=recover).start()
        torch.cuda.synchronize()
        time.sleep(18)  # Longer than any watchdog would give it, with the setting below.

    variables = AS_UNDER_TORCHRUN | SEPARATE_HOSTS | {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "2000"}
    job = ranks(main, env=variables, backend=nccl_backend, caller=caller).wait()
    assert (job[0].code, job[0].notes) == (0, {"restartable": True}), job


@pytest.mark.parametrize("how", ["group.abort()", "c10d._abort_process_group(group)"])
@pytest.mark.slow
def test_an_abort_by_the_program_is_no_error(ranks, nccl_backend, how):
    def main(backend, how):
        _, group = rank.init(backend, 1)
        exec(how, {"group": group, "c10d": dist.distributed_c10d})
        time.sleep(2)
        dist.barrier()

    flags = ["--preempt-timeout=0.5", "--report-dir=."]
    job = ranks(main, runner=flags, env=AS_UNDER_TORCHRUN, backend=nccl_backend, how=how).succeed()
    assert (job.folder / "rank-0.json").read_text().count('"destroyed"') == 1


def test_only_the_groups_that_we_watch_lose_torchs_watchdog(ranks):
    def main(mode, keep):
        import subprocess

        from nccl_teardown._job.current import current

        os.environ |= mode
        stock = dist.ProcessGroup.abort, dist.distributed_c10d._new_process_group_helper
        nt.install(keep_watchdog=keep)
        rank.init("nccl")
        inherited = subprocess.run("env", capture_output=True, text=True).stdout
        assert "RETHROW" not in inherited and "ERROR_HANDLING=0" not in inherited
        rank.note(watched=[q.is_watched_natively for q, _ in current().watchdog._watched.values()])
        dist.destroy_process_group()
        nt.uninstall()
        assert stock == (dist.ProcessGroup.abort, dist.distributed_c10d._new_process_group_helper)

    cases = [
        ({}, False, [True]),
        (AS_UNDER_TORCHRUN, True, []),
        ({"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}, False, []),
        ({"TORCH_NCCL_BLOCKING_WAIT": "1"}, False, []),
    ]
    jobs = [ranks(main, size=1, mode=mode, keep=keep) for mode, keep, _ in cases]
    assert [job.succeed()[0].notes["watched"] for job in jobs] == [case[2] for case in cases]


def test_a_group_that_is_written_in_python_can_still_be_shut_down(ranks):
    def main():
        class Plain(dist.ProcessGroup):
            pass

        class Polite(dist.ProcessGroup):
            def shutdown(self):
                rank.note(called=True)
                super().shutdown()

        rank.init("nccl")
        for group in (Plain(0, 1), Polite(0, 1)):
            group.shutdown()
            group.abort()

    assert ranks(main, size=1, runner=[]).succeed()[0].notes == {"called": True}


def test_coming_too_late_is_said_once_and_a_healthy_process_stays_restartable(ranks):
    def main():
        rank.init("nccl")
        nt.install()
        with nt.guard() as job:
            pass
        assert job.report.restartable

    (message,) = ranks(main, size=1).succeed()[0].messages
    assert "before init_process_group" in message


@needs_network_errors
@pytest.mark.slow
def test_a_process_that_torchs_watchdog_will_kill_is_not_restartable(ranks, nccl_backend):
    def main(backend):
        (world,) = rank.init(backend)
        nt.install()
        if rank.index == 1:
            time.sleep(1)
            os._exit(9)
        rank.stall()
        rank.until(lambda: world._get_backend(torch.device("cuda")).get_error().value)
        report = nt.destroy_process_group(timeout=3)
        rank.note(restartable=[nt.Report.from_dict(report.to_dict()).restartable])
        sys.stdout.flush()
        os._exit(0)

    job = ranks(main, env=AS_UNDER_TORCHRUN | SEPARATE_HOSTS, backend=nccl_backend).wait()
    # torch 2.14's newer backend kills the process at once.
    assert job[0].notes == {"restartable": [False]} or job[0].code == -signal.SIGABRT, job


@pytest.mark.slow
def test_a_watchdog_that_is_stuck_in_cuda_still_ends_the_process(ranks):
    """The classic backend's heartbeat monitor would. The newer one has none, and goes on."""

    def main():
        rank.init("nccl")
        rank.note(classic=dist.ProcessGroupNCCL is not getattr(dist, "ProcessGroupNCCL2", None))
        time.sleep(5)  # An idle watchdog is not a stuck one.
        rank.note(idle=True)
        rank.device.simulatedBlockCall(b"cudaEventQuery")
        # The newer backend makes that call in the caller's thread too, with us or without.
        start = threading.Thread(target=lambda: dist.all_reduce(rank.tensor(), async_op=True))
        start.start()
        time.sleep(10)
        os._exit(0)

    env = {"TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": "3"}
    (process,) = ranks(main, size=1, runner=["--preempt-timeout=1"], env=env).wait()
    assert process.notes["idle"] and (process.code != 0) == process.notes["classic"], process
