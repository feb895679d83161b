"""`nccl-teardown status`, with real ranks on the simulated device."""

import contextlib
import json
import os
import signal
import socket
import sys
import time

import pytest
import torch
import torch.distributed as dist

import nccl_teardown as nt
from nccl_teardown._base import local_sockets, marks
from nccl_teardown._cli import main as command
from nccl_teardown._job import status_client
from support import rank
from support.launcher import RECORDER, run


@pytest.fixture
def status(capsys):
    def call(process, until=lambda found: True):
        """Asks again, since a rank that is starting or a busy machine may give no answer."""
        deadline, found = time.monotonic() + 40, None
        while time.monotonic() < deadline and not (found and until(found)):
            time.sleep(0.3)
            with contextlib.suppress(SystemExit):
                command(["status", "--json", "--pid", str(process.pid)])
                found = json.loads(capsys.readouterr().out)
        assert found and until(found), (found, capsys.readouterr().err)
        return found

    return call


def rank_1_is_late(backend="nccl", holds_gil=False, **options):
    import ctypes

    def next_batch():
        while not os.path.exists("go"):
            time.sleep(0.1)

    rank.init(backend, **options)
    holds_gil and rank.until_signed_in()
    rank.note(ready=True)
    if rank.index == 1:
        next_batch()
    dist.all_reduce(rank.tensor(backend))
    ctypes.PyDLL(None).cudaDeviceSynchronize() if holds_gil else torch.cuda.synchronize()


@pytest.mark.parametrize("how", ["nccl", "gloo", "holding the GIL", "on a FileStore"])
@pytest.mark.slow
def test_it_names_the_awaited_rank_and_the_job_goes_on(ranks, status, tmp_path, how):
    options = {
        "gloo": {"backend": "gloo"},
        "holding the GIL": {"holds_gil": True},
        "on a FileStore": {"init_method": f"file://{tmp_path}/store?rank=RANK&world_size=3"},
    }.get(how, {})
    around = "eval({0!r}.replace('RANK', str(rank.index)))"
    job = ranks(rank_1_is_late, size=3, runner=[], env=RECORDER, around=around, **options)
    job.wait_for_note("ready")
    found = status(job[2], lambda found: found["awaited"] and not found["silent"])
    assert (found["awaited"], found["culprits"], found["progress"]) == ([1], [1], False), found
    assert "all_reduce #2" in found["summary"] and "next_batch (main.py:" in found["summary"]
    assert found["hosts"] == [socket.gethostname()] and found["seconds"] >= 2
    assert [cluster["ranks"] for cluster in found["ranks"]] == ["1", "0, 2"]
    (job.folder / "go").touch()
    assert not any(process.messages for process in job.succeed())


@pytest.mark.slow
def test_ranks_that_it_cannot_see_answer_through_the_store(ranks, status, monkeypatch):
    job = ranks(rank_1_is_late, size=3, runner=[], env=RECORDER, holds_gil=True)
    job.wait_for_note("ready")
    shown = marks.shown
    own = f"/{job[1].pid}"
    monkeypatch.setattr(marks, "shown", lambda name: [n for n in shown(name) if n.endswith(own)])
    assert status(job[1], lambda found: found["awaited"] and not found["silent"])["awaited"] == [1]
    os.kill(job[2].pid, signal.SIGSTOP)
    assert status(job[1], lambda found: found["silent"])["silent"] == "2"


def test_it_imports_no_torch_lists_several_jobs_and_explain_points_to_it(ranks, status, capsys):
    def main():
        with nt.guard():
            rank.init("gloo")
            rank.note(ready=True)
            while True:
                dist.all_reduce(rank.tensor("gloo"))
                time.sleep(0.05)

    jobs = [ranks(main, runner=runner) for runner in (None, ["--report-dir=."])]
    for job in jobs:
        found = status(job[0], lambda found: found["kind"] == "healthy" and not found["silent"])
        assert found["progress"] and found["awaited"] == [] and "progress" in found["summary"]
    code = (
        "import sys; from nccl_teardown._cli import main; main(); assert 'torch' not in sys.modules"
    )
    assert run(sys.executable, "-c", code, "status", "--pid", jobs[0][1].pid).returncode == 0
    for arguments, words in (([], "several jobs"), (["--pid", "999999999"], "neither a guarded")):
        with pytest.raises(SystemExit, match="2"):
            command(["status", *arguments])
        told = capsys.readouterr().err
        assert words in told and all(f"--pid {job[0].pid} " in told for job in jobs)
    command(["explain", str(jobs[1].folder)])
    told = capsys.readouterr().out
    assert "nccl-teardown status --pid" in told and "What to try" not in told


def test_with_no_job_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr(marks, "shown", lambda name: ["garbage", f"{os.geteuid()}/x/1"])
    with pytest.raises(SystemExit, match="2"):
        command(["status"])
    assert "no guarded job of yours" in capsys.readouterr().err


def test_another_user_is_neither_answered_nor_believed(monkeypatch):
    from nccl_teardown._base.clock import Clock

    name, soon = f"test/{os.getpid()}", Clock().after(5)
    with local_sockets.listen(name) as listener:
        with pytest.raises(ConnectionRefusedError):
            local_sockets.connect(name, os.geteuid() + 1, soon)
        local_sockets.callers(listener)[0].close()
        with local_sockets.connect(name, os.geteuid(), soon) as link:
            monkeypatch.setattr(local_sockets, "_user_of", lambda _: os.geteuid() + 1)
            assert local_sockets.callers(listener) == []
            assert local_sockets.receive(link, soon) == b"" and not soon.passed()


def test_bad_requests_and_a_question_during_a_capture_do_no_harm(ranks, status):
    def main():
        rank.init("nccl")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            dist.all_reduce(rank.tensor())
            rank.note(threads=len(os.listdir("/proc/self/task")))
            rank.until(lambda: os.path.exists("go"), 120)
            rank.note(threads_after=len(os.listdir("/proc/self/task")))
        graph.replay()
        torch.cuda.synchronize()
        graph.reset()

    job = ranks(main, runner=[], env=RECORDER)
    threads = job.wait_for_note("threads")
    status(job[0], lambda found: not found["silent"])
    (found,) = (one for one in status_client.jobs() if job[0].pid in one.pids)
    address = marks.address_of(f"status/{found.user}/{found.name}/{job[0].pid}")
    with contextlib.ExitStack() as held:
        for request in [b"", b"\xff" * 100, b"J" * (1 << 22), b"J"] * 25:
            link = held.enter_context(socket.socket(socket.AF_UNIX))
            link.setblocking(False)
            with contextlib.suppress(OSError):
                link.connect(address)
                link.send(request)
            time.sleep(0.01)
        assert status(job[0], lambda found: not found["silent"])["awaited"] == []
    (job.folder / "go").touch()
    assert job.succeed()[0].notes["threads_after"] < threads + 16


@pytest.mark.slow
def test_a_rank_that_waits_for_its_loader_shows_the_worker(ranks, status):
    def main():
        class Shards(torch.utils.data.Dataset):
            def __len__(self):
                return 4

            def __getitem__(self, index):
                if rank.index == 1:
                    rank.note(worker=os.getpid())
                    rank.idle()
                return index

        rank.init("gloo")
        for _ in torch.utils.data.DataLoader(Shards(), num_workers=1):
            dist.barrier()

    job = ranks(main, runner=[])
    worker = job.wait_for_note("worker", 1)
    found = status(job[0], lambda found: "__getitem__" in str(found["ranks"]) and found["awaited"])
    assert f"DataLoader's worker, pid {worker}" in found["summary"], found


@pytest.mark.slow
def test_a_rank_that_has_not_come_to_init_is_named(torchruns, status):
    def main():
        def download():
            rank.idle()

        download() if rank.index == 1 else rank.init("gloo")

    job = torchruns(main, [3], runner=[])
    found = status(job[0], lambda found: found["awaited"] and not found["silent"])  # The agent.
    assert found["culprits"] == [1] and "before init_process_group" in found["summary"], found
