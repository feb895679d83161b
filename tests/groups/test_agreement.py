"""Agreement through real stores, and life after a teardown. Real NCCL on the simulated device."""

import os
import signal
import time

import pytest
import torch.distributed as dist

import nccl_teardown as nt
from support import rank
from support.launcher import torchrun


def test_a_missing_peer_means_abort_and_the_peer_follows_when_it_comes(ranks, nccl_backend):
    def main(backend):
        rank.init(backend, 1)
        if rank.index == 1:
            rank.until(lambda: os.path.exists("gone"))
        report = nt.destroy_process_group(
            timeout=10 if rank.index == 0 else 200, grace=None if rank.index else 1
        )
        assert rank.outcomes(report) == [("aborted", "peer_missing")] * 2 and report.seconds < 6
        open("gone", "w").close()
        rank.meet()

    ranks(main, backend=nccl_backend).succeed()


@pytest.mark.slow
def test_peer_timeout_waits_for_a_late_peer_whose_collective_we_need(ranks):
    def main():
        rank.init("nccl")
        time.sleep(5 * rank.index)
        dist.all_reduce(rank.tensor())
        assert nt.destroy_process_group(timeout=4, peer_timeout=60).clean

    ranks(main).succeed()


@pytest.mark.parametrize("given", [False, True], ids=["being-handled", "given"])
@pytest.mark.slow
def test_a_rank_with_an_error_waits_for_nobody_and_its_peers_hear_why(ranks, given):
    def main(given):
        rank.init("nccl", 1)
        if rank.index == 1:
            rank.stall()
            report = nt.destroy_process_group(timeout=200)
        elif given:
            report = nt.destroy_process_group(timeout=200, error=KeyError("bad\n\x1b[2Jkey"))
        else:
            try:
                raise KeyError("bad\n\x1b[2Jkey")
            except KeyError:
                report = nt.destroy_process_group(timeout=200)
        rank.note(outcomes=rank.outcomes(report))
        rank.meet()

    first, second = ranks(main, given=given).succeed()
    assert first.notes["outcomes"] == [["aborted", "error"]] * 2
    assert second.notes["outcomes"] == [["aborted", "peer_failed"]] * 2
    assert "rank 0: KeyError" in second.err and "\x1b" not in second.err


@pytest.mark.parametrize("fault", ["SIGKILL", "SIGSTOP"], ids=["dead", "frozen"])
@pytest.mark.slow
def test_a_lost_store_means_abort_within_the_deadline(ranks, fault):
    def main(fault):
        address = ("127.0.0.1", int(os.environ["MASTER_PORT"]))
        store = dist.TCPStore(*address, is_master=rank.index == 2, wait_for_workers=False)
        if rank.index == 2:
            store.wait(["0", "1"])
            os.kill(os.getpid(), getattr(signal, fault))
        rank.size = 2
        rank.init("nccl", store=store, rank=rank.index, world_size=2)
        store.set(str(rank.index), "ready")
        time.sleep(0.5)
        report = nt.destroy_process_group(timeout=6, grace=1)
        assert rank.outcomes(report) == [("aborted", "store_lost")] and report.seconds < 6.5, report

    job = ranks(main, size=3, fault=fault).wait(ranks=[0, 1])
    assert job.codes[:2] == [0, 0], job


@pytest.mark.parametrize("key", ["epoch-of-2", "0/world/verdict", "0/world/arrived"])
@pytest.mark.slow
def test_a_malformed_value_is_survived_and_never_unpickled(ranks, key):
    def main(key):
        import pickle

        class Bomb:
            def __reduce__(self):
                return os.mkdir, ("unpickled",)

        (world,) = rank.init(
            "gloo", init_method=f"file://{os.getcwd()}/store", rank=rank.index, world_size=2
        )
        store = dist.distributed_c10d._get_default_store()
        store.compare_set("nccl_teardown/epoch-of-2", "", "0")
        store.set(f"nccl_teardown/{key}", pickle.dumps(Bomb()))
        rank.meet()
        assert rank.outcomes(nt.destroy_process_group(world, grace=3)) == [
            ("aborted", "store_lost")
        ]
        assert not os.path.exists("unpickled")

    ranks(main, key=key).succeed()


@pytest.mark.parametrize("stock_rank", [0, 1])
@pytest.mark.slow
def test_a_job_that_mixes_stock_destroy_and_ours_ends_well(ranks, nccl_backend, stock_rank):
    def main(backend, stock_rank):
        rank.init(backend, 2)
        rank.gloo_group()
        if rank.index == stock_rank:
            dist.destroy_process_group()
        else:
            assert nt.destroy_process_group(timeout=20, grace=4).released

    ranks(main, backend=nccl_backend, stock_rank=stock_rank).succeed()


def test_a_peer_that_is_connecting_a_collective_is_not_taken_for_a_stock_destroy(ranks):
    def main():
        import torch

        torch.cuda.set_device(rank.index)
        dist.init_process_group("nccl", device_id=torch.device("cuda", rank.index))
        rank.meet()
        if rank.index == 1:
            rank.block()
        assert rank.outcomes(nt.destroy_process_group(grace=3)) == [("aborted", "peer_missing")]

    job = ranks(main).wait(ranks=[0])
    assert job[0].code == 0, job


@pytest.mark.slow
@pytest.mark.parametrize("store", ["env", "own", "file"])
def test_init_works_again_on_the_same_store_with_ranks_seconds_apart(ranks, store):
    def main(store):
        options = {"rank": rank.index, "world_size": 2}
        if store == "own":
            port = int(os.environ["MASTER_PORT"])
            options["store"] = dist.TCPStore("127.0.0.1", port, 2, rank.index == 0)
        if store == "file":
            options["init_method"] = f"file://{os.getcwd()}/store"
        for late, mode in [(None, "auto"), (0, "abort"), (1, "auto"), (0, "auto")]:
            time.sleep(2 * (rank.index == late))
            rank.init("cpu:gloo,cuda:nccl", 1, **options)
            assert dist.group.WORLD.group_name == "0"
            assert nt.destroy_process_group(mode=mode).clean

    for process in ranks(main, store=store).succeed(100):
        assert "frame #" not in process.err


@pytest.mark.slow
def test_the_next_init_does_not_open_a_store_file_that_a_peer_is_about_to_delete(ranks):
    def main():
        url = f"file://{os.getcwd()}/store"
        for cycle in range(80):
            rank.init("gloo", rank=rank.index, world_size=2, init_method=url)
            assert nt.destroy_process_group(mode="abort" if cycle % 4 == 1 else "auto").clean

    ranks(main).succeed(100)


@pytest.mark.slow
def test_twenty_cycles_leak_no_threads_descriptors_or_memory(ranks, nccl_backend):
    def main(backend):
        import ctypes
        import gc

        def usage():
            gc.collect()
            time.sleep(0.5)
            ctypes.CDLL(None).malloc_trim(0)
            with open("/proc/self/statm") as statm:
                megabytes = int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
            counts = [len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")]
            return [*counts, rank.live_blocks(), megabytes]

        # M_ARENA_MAX. malloc would keep freed megabytes in the arena of each thread that it saw.
        assert ctypes.CDLL(None).mallopt(-8, 1)
        for cycle in range(24):
            if cycle == 4:
                rank.note(before=usage())
            rank.init(backend, 1)
            rank.gloo_group()
            if cycle % 2 and rank.index == 0:
                rank.stall()
            mode = "abort" if cycle % 2 else "auto"
            assert nt.destroy_process_group(mode=mode, wake_proxies=True).clean
        rank.note(after=usage())

    for process in ranks(main, backend=nccl_backend).succeed(240):
        (*counts, megabytes), (*later_counts, later_megabytes) = process.notes.values()
        assert all(map(int.__le__, later_counts, counts)), (counts, later_counts)
        assert later_megabytes < megabytes + 20


@pytest.mark.slow
def test_torchruns_agent_store(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import nccl_teardown as nt\nfrom support import rank\n"
        "for _ in range(2):\n"
        "    rank.init('nccl', 1)\n"
        "    nt.destroy_process_group().raise_for_status()\n"
    )
    result = torchrun(script, cwd=tmp_path)
    assert result.returncode == 0, result.stderr


def test_a_restart_on_the_same_store_never_reads_the_last_attempts_verdict(ranks):
    def main(port, attempt):
        class Silent(dist.ProcessGroup):  # Unlike torch's backends, it leaves no keys of its own.
            def getBackendName(self):
                return "silent"

            def shutdown(self):
                pass

            abort = shutdown

        dist.Backend.register_backend("silent", lambda _, r, n, __: Silent(r, n), devices=["cpu"])
        store = dist.TCPStore("127.0.0.1", port)
        dist.init_process_group("silent", store=store, rank=rank.index, world_size=2)
        if attempt == 0:
            if rank.index == 0:  # Its peer leaves no trace.
                nt.destroy_process_group(error=RuntimeError("the first attempt"))
            return
        time.sleep(1 - rank.index)
        assert nt.destroy_process_group().clean

    agent = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    for attempt in range(3):
        ranks(main, port=agent.port, attempt=attempt).succeed()


@pytest.mark.slow
def test_a_subgroup_stops_waiting_when_a_peer_aborts_the_world(ranks):
    def main():
        _, group = rank.init("gloo", 1)
        if rank.index == 1:
            time.sleep(0.5)
            nt.destroy_process_group(error=KeyError())
        else:
            report = nt.destroy_process_group(group, timeout=200)
            assert rank.outcomes(report) == [("aborted", "peer_failed")]

    ranks(main).succeed()


def test_a_group_is_not_aborted_for_its_namesake(ranks):
    def main():
        rank.init("nccl")
        nt.destroy_process_group(
            dist.new_group([0, 1], use_local_synchronization=True), mode="abort"
        )
        dist.new_group([0, 1], use_local_synchronization=True)
        assert nt.destroy_process_group().clean

    ranks(main).succeed()


@pytest.mark.parametrize(
    ("step", "outcome"),
    [("_agree", "aborted"), ("wait_for", "destroyed"), ("_leave_store", "destroyed")],
)
@pytest.mark.slow
def test_an_error_inside_the_teardown_leaves_nothing_behind_and_a_true_report(ranks, step, outcome):
    def main(step, outcome):
        from nccl_teardown._teardown.obstacles import Obstacles
        from nccl_teardown._teardown.teardown import GroupTeardown

        rank.init("nccl")
        if rank.index == 1:
            setattr(GroupTeardown if step.startswith("_") else Obstacles, step, lambda *_: 1 / 0)
        report = nt.destroy_process_group()
        assert report.results[0].outcome == outcome and not dist.is_initialized()
        assert "ZeroDivisionError" in str(report) or rank.index == 0

    ranks(main, step=step, outcome=outcome).succeed()


@pytest.mark.parametrize("source", ["caller", "teardown"])
def test_the_first_error_is_posted_before_the_abort_that_fails_a_peer(ranks, source):
    def main(source):
        from nccl_teardown._base import timing
        from nccl_teardown._store import ballot
        from nccl_teardown._teardown import teardown

        rank.init("gloo")
        if rank.index == 0:
            assert "ZeroDivisionError" in str(nt.destroy_process_group())
        elif rank.index == 1:
            decide = ballot.Ballot.decide
            ballot.Ballot.decide = lambda *arguments: time.sleep(1) or decide(*arguments)
            timing.STORE_PATIENCE = 3  # The slow request stays within it on a busy host.
            if source == "teardown":
                teardown.GroupTeardown._agree = lambda *_: 1 / 0
            nt.destroy_process_group(error=ZeroDivisionError() if source == "caller" else None)
        else:
            try:
                dist.recv(rank.tensor("gloo"), src=1)
            except RuntimeError as error:
                nt.destroy_process_group(error=error)

    ranks(main, size=3, source=source).succeed()
