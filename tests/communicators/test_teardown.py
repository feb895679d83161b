"""Raw communicators of the real NCCL, on the simulated device."""

import os
import signal
import threading
import time

import pytest

import nccl_teardown as nt
from support import rank
from support.launcher import SEPARATE_HOSTS

both_modes = pytest.mark.parametrize("blocking", [False, True], ids=["nonblocking", "blocking"])


@both_modes
@pytest.mark.parametrize("mode", ["destroy", "abort"])
def test_healthy_communicators_are_really_freed(raw_ranks, blocking, mode):
    def main(blocking, mode):
        me = rank.raw()
        before = rank.live_blocks()
        comms = [me.connect(name, blocking=blocking) for name in "abc"]
        assert rank.live_blocks() > before
        assert comms[0].status() == ("ready", nt.NcclResult.SUCCESS)
        me.meet()
        report = nt.teardown(comms, mode=mode)
        assert report.clean and report.restartable and report.simulated
        assert rank.live_blocks() == before
        if comms[0]._library.version >= 22600 or (blocking and mode == "abort"):
            assert rank.contexts() == [rank.index]  # Older NCCL's own threads select device 0.
        assert comms[0].status().phase == "closed"
        assert rank.outcomes(nt.teardown(comms)) == rank.outcomes(report)
        rank.note(outcomes=rank.outcomes(report))

    for process in raw_ranks(main, blocking=blocking, mode=mode).succeed():
        outcome = "destroyed" if mode == "destroy" else "aborted"
        assert process.notes["outcomes"] == [[outcome, "requested"]] * 3
        assert process.err == ""


@both_modes
def test_an_idle_peer_cannot_hold_the_teardown(raw_ranks, blocking):
    def main(blocking):
        comm = rank.raw().connect("a", blocking=blocking)
        if rank.index == 1:
            rank.idle()
        result = comm.destroy(timeout=10, grace=1)
        assert result.released and result.seconds < 5, result

    job = raw_ranks(main, blocking=blocking).wait(ranks=[0])
    assert job.codes == [0, None], job


@both_modes
def test_two_stuck_communicators_and_a_healthy_one_are_all_released(raw_ranks, blocking):
    def main(blocking):
        me = rank.raw()
        before = rank.live_blocks()
        comms = [me.connect(name, blocking=blocking) for name in ("a", "b", "healthy")]
        me.meet()
        if rank.index == 0:
            me.all_reduce(comms[0])
            me.all_reduce(comms[1])
        report = nt.teardown(comms, timeout=10, grace=1)
        assert report.released and rank.live_blocks() == before, report
        can_tell = comms[0]._library.aborts_in_two_phases or not blocking
        rank.note(outcomes=rank.outcomes(report), seconds=report.seconds, can_tell=can_tell)

    first = raw_ranks(main, blocking=blocking).succeed()[0]
    stuck = ["aborted", "grace_expired"]
    healthy = ["destroyed", "requested"] if first.notes["can_tell"] else stuck
    assert first.notes["outcomes"] == [stuck, stuck, healthy]
    assert 1 <= first.notes["seconds"] < 5
    (line,) = (line for line in first.err.splitlines() if "diagnosis: " not in line)
    assert "aborted 'a', 'b'" in line


@both_modes
def test_a_killed_peer_shows_in_the_status_and_means_abort_at_once(raw_ranks, blocking):
    def main(blocking):
        import ctypes

        me = rank.raw()
        comm = me.connect("a", blocking=blocking)
        if rank.index == 0:
            me.all_reduce(comm)
        me.meet()
        if rank.index == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        if comm._library.version // 100 in (218, 226, 227):  # These drop their proxy's errors.
            assert rank.outcomes(nt.teardown([comm], grace=1)) == [("aborted", "grace_expired")]
            return
        rank.until(lambda: comm.status().error.is_error)
        assert comm.status().error == nt.async_error(ctypes.c_void_p(comm.handle))
        (result,) = nt.teardown([comm], timeout=30).results
        assert (result.outcome, result.reason) == ("aborted", "nccl_error") and result.seconds < 10
        assert result.nccl_error.name in ("REMOTE_ERROR", "SYSTEM_ERROR")

    job = raw_ranks(main, blocking=blocking, env=SEPARATE_HOSTS).wait()
    assert job.codes == [0, -9], job


@both_modes
def test_each_communicator_gets_its_own_mode(raw_ranks, blocking):
    def main(blocking):
        me = rank.raw()
        a, b, c = (me.connect(name, blocking=blocking) for name in "abc")
        me.meet()
        report = nt.teardown([a, b, c], mode={a: "destroy", b: "abort"}, error=KeyError("x"))
        assert rank.outcomes(report) == [
            ("destroyed", "requested"),
            ("aborted", "requested"),
            ("aborted", "error"),
        ]
        assert [result.requested for result in report.results] == ["destroy", "abort", "auto"]

    raw_ranks(main, blocking=blocking).succeed()


@both_modes
def test_abort_escalates_a_destroy_that_is_still_waiting(raw_ranks, blocking):
    def main(blocking):
        import pytest

        me = rank.raw()
        comm = me.connect("a", blocking=blocking)
        if rank.index == 1:
            rank.idle()
        me.all_reduce(comm)
        pending = nt.start_teardown([comm], timeout=100)
        time.sleep(0.5)
        assert comm.status().phase == "closing" and not pending.done()
        with pytest.raises(RuntimeError, match="teardown has begun"):
            _ = comm.handle
        assert comm.abort(timeout=10).clean and pending.done()
        assert rank.outcomes(pending.wait()) == [("aborted", "interrupted")]

    job = raw_ranks(main, blocking=blocking).wait(ranks=[0])
    assert job[0].code == 0, job


@pytest.mark.slow
@both_modes
def test_ctrl_c_ends_the_wait_but_not_the_teardown(raw_ranks, blocking):
    def main(blocking):
        import pytest

        me = rank.raw()
        comm = me.connect("a", blocking=blocking)
        if rank.index == 1:
            rank.idle()
        me.all_reduce(comm)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            comm.destroy(timeout=20, grace=3)
        assert comm.status().phase == "closing"
        rank.until(lambda: comm.status().phase == "closed", 15)
        assert comm.destroy().reason == "grace_expired"

    job = raw_ranks(main, blocking=blocking).wait(ranks=[0])
    assert job[0].code == 0, job


@pytest.mark.slow
@both_modes
@pytest.mark.parametrize("code", [0, 3])
def test_the_process_exits_with_its_own_code_past_an_abandoned_worker(raw_ranks, blocking, code):
    def main(blocking, code):
        me = rank.raw()
        healthy, stuck = (me.connect(name, blocking=blocking) for name in "ab")
        if rank.index == 1:
            rank.idle()
        me.all_reduce(stuck)  # Nobody aborts this, so no free on the device can end.
        report = nt.teardown([healthy], timeout=1.5)
        assert rank.outcomes(report) == [("abandoned", "deadline")] and not report.restartable
        rank.note(seconds=report.seconds)
        raise SystemExit(code)

    job = raw_ranks(main, blocking=blocking, code=code).wait(ranks=[0])
    assert job[0].code == code and job[0].notes["seconds"] < 3, job


def test_a_communicator_whose_peer_never_joins_can_be_aborted(raw_ranks):
    def main():
        import pytest

        comm = nt.Communicator.create(nt.unique_id(), 0, 2)
        with pytest.raises(TimeoutError, match="has every rank joined"):
            comm.wait_ready(0.5)
        assert comm.status() == ("initializing", nt.NcclResult.IN_PROGRESS)
        with pytest.raises(RuntimeError, match="wait_ready"):
            _ = comm.handle
        result = comm.abort(timeout=20)
        assert result.outcome == "aborted" and "NCCL leaks a few sockets" in result.detail

    raw_ranks(main, size=1).succeed()


def test_a_blocking_init_without_its_peer_is_abandoned(raw_ranks):
    def main():
        comm = nt.Communicator.create(nt.unique_id(), 0, 2, blocking=True)
        time.sleep(0.3)
        result = comm.abort(timeout=0.5)
        assert (result.outcome, result.detail) == ("abandoned", "still in ncclCommInitRankConfig")

    raw_ranks(main, size=1).succeed()
