"""A rank whose training thread waits may be at work on another one, or only on its device."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import nccl_teardown as nt
from support import rank


@pytest.mark.slow
@pytest.mark.parametrize("daemon", [False, True])
def test_a_thread_that_has_yet_to_join_is_no_cycle(ranks, daemon):
    def main(daemon):
        def save():
            time.sleep(8 * rank.index)
            dist.barrier(group)

        _, group = rank.init("gloo", 1)
        try:
            raise FileNotFoundError
        except FileNotFoundError:
            threading.Thread(target=save, daemon=daemon).start() if rank.index else save()
            dist.barrier()

    ranks(main, runner=[], daemon=daemon).succeed()


@pytest.mark.slow
@pytest.mark.parametrize("work", ["thread", "device"])
def test_work_beside_a_peers_failure_is_not_cut_off(ranks, work):
    def main(work):
        rank.init("nccl")
        if rank.index == 1:
            raise ValueError("bad batch")
        if work == "thread":
            threading.Thread(target=lambda: (time.sleep(6), rank.note(saved=True))).start()
            rank.block()
        rank.busy(6)
        torch.cuda.synchronize()
        rank.note(saved=True)

    job = ranks(main, runner=[], work=work).wait()
    assert job.codes == [1, 1] and job[0].notes["saved"] and "went_on" not in job[0].notes, job


def test_no_thread_starts_a_save_after_a_fatal_signal(ranks):
    def main():
        class Interrupts:
            def __reduce__(self):
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(0.5)
                return int, (7,)

        def save():
            torch.save(Interrupts(), "first.pt")
            torch.save(1, "second.pt")

        threading.Thread(target=save).start()
        rank.idle()

    job = ranks(main, size=1, runner=[]).wait()
    assert job.codes == [-15] and [path.name for path in job.folder.glob("*.pt")] == ["first.pt"]
    assert torch.load(job.folder / "first.pt", weights_only=False) == 7


def test_but_one_that_works_for_a_save_in_flight_does(ranks):
    def main():
        with nt.saving():
            os.kill(os.getpid(), signal.SIGTERM)
            (helper := threading.Thread(target=torch.save, args=[7, "part.pt"])).start()
            helper.join()

    job = ranks(main, size=1, runner=[]).wait()
    assert job.codes == [-15] and torch.load(job.folder / "part.pt") == 7, job


def test_a_queue_is_still_flushed_at_the_exit(ranks, tmp_path):
    (script := tmp_path / "script.py").write_text("""
import multiprocessing, time
from support import rank

class Record(bytes):
    pass

def write(records):
    rank.note(written=len([time.sleep(0.1) for _ in iter(records.get, None)]))

context = multiprocessing.get_context("fork")
context.Process(target=write, args=[records := context.Queue()]).start()
rank.init("gloo")
for record in [*(Record(100_000) for _ in range(12)), None]:
    records.put(record)
""")
    assert ranks(script, size=1, runner=[]).succeed()[0].notes == {"written": 12}
