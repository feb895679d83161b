"""What a comparison of endings does not show. NCCL is real, on the simulated device."""

import os
import site
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist

import nccl_teardown as nt
from nccl_teardown._base import identity
from support import rank
from support.launcher import NCCL_LOG, RECORDER, run

NESTED = """
import multiprocessing

class Worker(multiprocessing.get_context("spawn").Process):
    def run(self):
        helper = multiprocessing.get_context("spawn").Process(target=Worker.help, args=[self.name])
        helper.start(), helper.join()
        print(sorted(name for name, value in vars(self).items() if callable(value)))

    def help(name):
        print("helping", name)

if __name__ == "__main__":
    Worker(name="worker").start()
"""


def test_a_spawned_process_is_left_as_it_was_and_can_spawn_another(tmp_path):
    (tmp_path / "nested.py").write_text(NESTED)
    ended = run(sys.executable, "-m", "nccl_teardown", "run", "nested.py", cwd=tmp_path)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "helping worker\n[]\n", "")


def test_a_rank_does_not_judge_pids_by_another_namespaces_proc(monkeypatch):
    with subprocess.Popen(["true"]) as gone:
        machine, _, *rest = identity.this_process().split()
    seat = " ".join([machine, str(gone.pid), *rest]).encode()
    assert identity.is_running(seat) is False
    monkeypatch.setattr(os, "getpid", lambda: os.getppid())  # Now /proc/self is another number.
    assert identity.is_running(seat) is None


def test_a_store_that_dies_while_a_rank_connects_is_not_retried_for_its_whole_timeout(ranks):
    def main():
        import socket

        def connect_and_lose_the_server(*arguments):
            socket.create_connection = connect
            connection = connect(*arguments)
            rank.meet()
            time.sleep(0.5)
            return connection

        rank.init("gloo")
        if rank.index == 0:
            rank.meet()
            os._exit(0)
        connect, socket.create_connection = socket.create_connection, connect_and_lose_the_server
        report = nt.destroy_process_group(peer_timeout=600)
        assert rank.outcomes(report) == [("aborted", "store_lost")]

    ranks(main).succeed(20)


def test_an_error_in_our_bookkeeping_does_not_reach_torchs_caller(ranks):
    def main():
        from nccl_teardown._job import attachment

        nt.install()
        attachment.world_changed = lambda process: 1 / 0
        rank.init("gloo")

    assert "ZeroDivisionError" in ranks(main, size=1).succeed()[0].err


def test_a_slow_free_leaves_the_programs_graphs_alone(ranks):
    def main():
        from nccl_teardown._torch.seam import Torch

        def slowly(free):
            return staticmethod(lambda *args, **kwargs: (time.sleep(3), free(*args, **kwargs))[1])

        Torch.free_classic, Torch.free_nccl2 = slowly(Torch.free_classic), slowly(Torch.free_nccl2)
        nt.install()
        rank.init("nccl")
        tensor, graph = rank.tensor(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            tensor.zero_()
        dist.destroy_process_group()
        graph.replay()

    ranks(main).succeed()


def test_the_search_for_graphs_is_left_out_if_it_would_hold_the_gil_too_long(ranks):
    def main():
        from nccl_teardown._base import graphs

        rank.tensor()
        assert graphs.live(0.001) is None and graphs.live(60) == []

    ranks(main, size=1).succeed()


@pytest.mark.slow
def test_nccl_is_found_through_a_pth_file(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True, timeout=60
    )
    (packages,) = tmp_path.glob("lib/*/site-packages")
    layers = [f"import site; site.addsitedir({folder!r})\n" for folder in site.getsitepackages()]
    (packages / "layer.pth").write_text("".join(layers))
    python = tmp_path / "bin" / "python"
    probe = "import nccl_teardown as nt; nt.unique_id()"
    ended = run(python, "-m", "nccl_teardown", "simulate", python, "-c", probe)
    assert ended.returncode == 0, ended.stderr


@pytest.mark.parametrize("where", ["host", "device"])
@pytest.mark.slow
def test_a_finished_rank_does_not_wait_for_a_receive_that_needs_it(ranks, where):
    def main(where):
        rank.init("nccl")
        if where == "device":  # Otherwise the receive blocks while it connects.
            dist.send(rank.tensor(), 1) if rank.index == 0 else dist.recv(rank.tensor(), 0)
        if rank.index == 1:
            dist.recv(values := rank.tensor(), 0)
            rank.note(went_on=values.tolist())

    job = ranks(main, runner=[], env=RECORDER, where=where).wait(40, ranks=[0])
    assert job[0].code == 0 and "waiting for a peer" in job[0].err and not job[1].notes, job


@pytest.mark.slow
def test_a_finished_rank_waits_for_a_receive_from_a_rank_that_is_working(ranks):
    def main():
        rank.init("nccl")
        rank.pass_along()
        if rank.index == 1:
            time.sleep(15)
            dist.send(rank.tensor(), 2)
        if rank.index == 2:
            dist.recv(values := rank.tensor(), 1)
            values.tolist()

    assert not any("aborted" in p.err for p in ranks(main, size=3, runner=[]).succeed())


def test_a_finished_rank_keeps_its_connections_for_a_send_that_is_pending(ranks):
    def main():
        rank.init("gloo")
        if rank.index == 0:
            work = dist.isend(torch.ones(1), 1)
            dist.destroy_process_group()
            work.wait()
        else:
            time.sleep(2)
            dist.recv(torch.ones(1), 0)

    if torch.__version__ < "2.16":
        pytest.skip("this torch does not record Gloo's sends")
    ranks(main, runner=[]).succeed()


def test_an_atexit_handler_may_destroy_the_world_that_the_runner_has_aborted(ranks, nccl_backend):
    def main(backend):
        import atexit

        rank.init(backend)
        atexit.register(lambda: rank.note(initialized=dist.is_initialized()))
        atexit.register(dist.destroy_process_group)
        sys.exit(3)

    (process,) = ranks(main, size=1, runner=[], env=NCCL_LOG, backend=nccl_backend).wait()
    assert (process.code, process.frees, process.notes) == (3, ["Abort"], {"initialized": False})
    assert "Traceback" not in process.err


@pytest.mark.parametrize("backend", ["gloo", "cpu:gloo,cuda:nccl"])
@pytest.mark.slow
def test_closing_gloo_for_a_late_rank_leaves_the_teardown_clean(ranks, backend):
    def main(backend):
        rank.init(backend, 1)
        time.sleep(2 * rank.index)

    assert not any(p.messages for p in ranks(main, runner=[], backend=backend).succeed())
