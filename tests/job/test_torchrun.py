"""What torchrun's agents make of a failed job, with the real NCCL on the simulated device."""

import json
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import nccl_teardown as nt
from support import rank

GUARD = "with nt.guard():\n    {}"
RECORD = "from torch.distributed.elastic.multiprocessing.errors import record\n"
WAYS_IN = {
    "runner": {"runner": []},
    "runner-record": {"runner": [], "around": RECORD + "record(lambda: {})()"},
    "guard-record": {"around": RECORD + "record(nt.guard(on_peer_failure='exit')(lambda: {}))()"},
}


def fail_on(culprit, backend, how="raise", save=1.5, finally_destroy=False):
    import atexit

    rank.init(backend)
    try:
        if rank.index == culprit:
            atexit.register(lambda: (time.sleep(save), rank.note(cleaned_up=True)))
            rank.slow_save(save)
            if how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise ValueError("bad" + " batch") if how == "raise" else SystemExit(7)
        dist.all_reduce(rank.tensor(backend))
        if backend == "nccl":
            torch.cuda.synchronize()
        rank.note(went_on=True)
    finally:
        if finally_destroy:
            dist.destroy_process_group()


@pytest.mark.parametrize(
    ("way", "backend", "how", "culprit"),
    [
        ("runner", "nccl", "exit", 1),
        ("runner-record", "gloo", "raise", 3),
        ("guard-record", "gloo", "raise", 1),
        ("runner-record", "gloo", "kill", 3),
    ],
)
@pytest.mark.slow
def test_every_node_names_the_culprit(torchruns, way, backend, how, culprit):
    job = torchruns(fail_on, [2, 2], culprit=culprit, backend=backend, how=how, **WAYS_IN[way])
    node = job.wait().node_of[culprit]
    code, words = {"raise": (1, "ValueError: bad batch"), "exit": (7, "SystemExit: 7")}.get(
        how, (-9, "")
    )
    assert job.root_cause(node)[:2] == (culprit, code), job
    for text in (job.root_cause(0)[2], job.root_cause(1)[2]):
        assert words in text and (how == "kill" or "in fail_on" in text), job
    assert f"rank {culprit} failed" in job.root_cause(1 - node)[2], job
    assert how == "kill" or job.ranks[culprit].notes.keys() == {"saved", "cleaned_up"}, job
    assert not any("went_on" in process.notes for process in job.ranks), job


@pytest.mark.parametrize("host", [0, 1])
@pytest.mark.slow
def test_the_node_that_hosts_the_rendezvous_goes_last(torchruns, host):
    # On one machine every rank lets the culprit exit first, so that is on another node.
    options = {"culprit": 2, "backend": "gloo", "save": 0}
    job = torchruns(fail_on, [1, 1, 1], c10d=host, runner=[], **options).wait()
    assert job.ranks[1 - host].ended_at < job.ranks[host].ended_at, job
    assert job.root_cause(2)[:2] == (2, 1), job
    assert all("rank 2 failed" in job.root_cause(node)[2] for node in range(3)), job


@pytest.mark.parametrize("finally_destroy", [False, True])
@pytest.mark.slow
def test_with_install_alone_the_culprit_still_exits_first(torchruns, finally_destroy):
    options = {"culprit": 1, "backend": "gloo", "finally_destroy": finally_destroy}
    job = torchruns(fail_on, [2], around="nt.install()\n{}", **options).wait()
    blamed, code, text = job.root_cause(0)
    assert (blamed, code) == (1, 1) and "bad batch" in text, job
    assert job.ranks[1].notes.keys() == {"saved", "cleaned_up"}, job


@pytest.mark.parametrize("saver", [0, 2], ids=["same-node", "other-node"])
@pytest.mark.slow
def test_nobody_exits_while_a_save_is_in_flight(torchruns, saver):
    def main(saver):
        rank.init("nccl")
        if rank.index == saver:
            rank.slow_save(6)
        rank.meet()
        if rank.index == 1:
            raise RuntimeError("boom")
        rank.block()

    job = torchruns(main, [2, 1], runner=["--preempt-timeout=2"], saver=saver).wait()
    assert job.ranks[saver].notes["saved"] < min(process.ended_at for process in job.ranks), job
    assert job.root_cause(0)[:2] == (1, 1)
    assert job.ranks[2].ended_at < job[0].ended_at, "the store went before the other node's rank"


@pytest.mark.slow
def test_a_save_is_awaited_while_its_rank_holds_the_gil(torchruns):
    def main():
        import ctypes

        rank.init("gloo")
        if rank.index == 1:
            time.sleep(1)
            raise RuntimeError("boom")
        with nt.saving():
            ctypes.PyDLL(None).sleep(6)
            rank.note(saved=time.time())

    job = torchruns(main, [2], runner=[]).wait()
    assert job.ranks[0].notes["saved"] < job.ranks[1].ended_at, job


@pytest.mark.slow
def test_a_save_that_is_blocked_on_the_culprit_is_not_awaited(torchruns):
    def main():
        rank.init("nccl")
        if rank.index == 1:
            time.sleep(1)
            raise RuntimeError("boom")
        with nt.saving(timeout=3):
            pass
        with nt.saving():
            rank.block()

    job = torchruns(main, [2], around=GUARD)
    assert job.until(lambda: job.ranks[1].code == 1, 30), job


@pytest.mark.slow
def test_losing_the_first_node_fails_the_others_after_their_saves(torchruns):
    """The store goes with it, which proves nothing. NCCL's error, or the timeout, ends the job."""

    def main():
        from datetime import timedelta

        (world,) = rank.init("nccl")
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2), world)
        if rank.index == 2:
            rank.slow_save(6)
        rank.meet()
        if rank.index == 0:
            os.kill(os.getppid(), signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)
        rank.idle() if rank.index == 2 else rank.block()

    job = torchruns(main, [1, 2], runner=[]).wait()
    assert job.ranks[2].notes["saved"] < job.ranks[2].ended_at, job
    assert job.codes[1] == 1 and "the store is dead" in job.root_cause(1)[2], job


def test_an_error_that_was_survived_leaves_no_error_file(ranks):
    def main():
        import contextlib

        with contextlib.suppress(ValueError), nt.guard():
            raise ValueError("as in a helper process, which has no world")
        assert not os.path.exists("error.json")
        with contextlib.suppress(ValueError), nt.guard():
            rank.init("gloo")
            raise ValueError("\x1b[31m" + "long\n" * 100000)
        with open("error.json") as file:
            rank.note(first=json.load(file))
        with nt.guard():
            rank.init("gloo")

    options = {"env": {"TORCHELASTIC_ERROR_FILE": "error.json"}, "around": "import json\n{}"}
    job = ranks(main, size=1, **options).succeed()
    written = json.dumps(job[0].notes["first"])
    assert len(written) < 20000 and "\\u001b" not in written and "ValueError" in written
    assert not list(job.folder.glob("error.json*"))
