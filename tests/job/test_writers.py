"""Checkpoint writer processes, when their rank's whole process group gets a signal."""

import os
import select
import signal

import pytest

from support import rank


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP], ids=["SIGTERM", "SIGHUP"])
@pytest.mark.slow
def test_dcps_writer_outlives_a_signal_to_the_process_group(ranks, tmp_path, number):
    script = tmp_path / "train.py"
    script.write_text("""
import os, time, torch, torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict_saver
from support import rank
if __name__ == "__main__":
    rank.init("gloo")
    kind = state_dict_saver.AsyncCheckpointerType.PROCESS
    dcp.async_save({"w": torch.ones(4)}, checkpoint_id="saved", async_checkpointer_type=kind)
    import multiprocessing
    rank.until(multiprocessing.active_children)
    rank.note(writer=multiprocessing.active_children()[0].pid)
    rank.idle()
""")
    job = ranks(script, size=1, runner=["--preempt-timeout=90"])
    writer = os.pidfd_open(job.wait_for_note("writer"))
    os.killpg(job[0].pid, number)  # The writer is still importing torch.
    assert job.wait(100).codes == [-number], job
    assert (job.folder / "saved" / ".metadata").exists()
    assert job.until(lambda: has_ended(writer), 10)


def has_ended(pidfd):
    return bool(select.select([pidfd], [], [], 0)[0])


@pytest.mark.framework("megatron.core")
@pytest.mark.parametrize("end", ["SIGTERM", "SIGKILL"])
@pytest.mark.slow
def test_megatrons_writer_outlives_sigterm_and_dies_with_its_rank(ranks, end):
    def main():
        try:
            from megatron.core.dist_checkpointing.strategies import async_utils as saves
        except ImportError:
            from nvidia_resiliency_ext.checkpointing.async_ckpt import core as saves

        def write():
            rank.note(writer=os.getpid())
            rank.until(lambda: os.path.exists("signalled"), 300)
            rank.note(written=True)

        signal.signal(signal.SIGTERM, lambda *_: open("signalled", "w").close())
        rank.init("nccl")
        queue = saves.AsyncCallsQueue(persistent=False)
        queue.schedule_async_request(saves.AsyncRequest(write, (), []))
        queue.maybe_finalize_async_calls(blocking=True)

    job = ranks(main, size=1, runner=[])
    job.until(lambda: job[0].notes or job[0].code is not None, 200)
    writer = os.pidfd_open(job.wait_for_note("writer"))
    os.killpg(job[0].pid, getattr(signal, end))
    assert job.wait().until(lambda: has_ended(writer), 10)
    assert ("written" in job[0].notes) == (end == "SIGTERM"), job
