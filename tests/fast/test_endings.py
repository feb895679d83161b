"""Teardowns, hooks and exit codes, on a fake torch and a clock that the test sets."""

import contextlib
import itertools
import sys

import pytest

from nccl_teardown import TeardownError
from nccl_teardown._base import timing
from nccl_teardown._job.exit import Facts, exit_code_for
from support.fast.cluster import Cluster, later
from support.rank import outcomes


def statuses(report):
    return {hook.name: hook.status for hook in report.hooks}


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.slow
@pytest.mark.parametrize("handler", ["raises", "tears down"])
def test_a_signal_at_any_line_of_a_teardown_frees_and_runs_everything_once(handler):
    def program(rank):
        lines = itertools.count()

        def trace(frame, event, _):
            if "nccl_teardown" not in frame.f_code.co_filename or not rank.clock.is_on_main():
                return None
            if event == "line" and next(lines) == line:
                rank.struck = True
                interrupt() if handler == "raises" else rank.destroy_process_group()
            return trace

        rank.init()
        rank.new_group("other", range(1))
        rank.before_teardown("save", 0.1)
        rank.struck, before = False, sys.gettrace()
        try:
            with contextlib.suppress(KeyboardInterrupt):
                sys.settrace(trace)
                rank.destroy_process_group()
        finally:
            sys.settrace(before)
        assert rank.destroy_process_group().released and rank.torch.world() is None

    for line in itertools.count():
        cluster = Cluster(line)
        (rank,) = cluster.finish(program, 1)
        cluster.scheduler.close()
        assert [group.frees for group in rank.torch.made] == [["destroy"]] * 2, line
        assert (rank.code, rank.ran) == (0, ["save"]), (line, rank.error)
        if not rank.struck:
            break
    assert line > 200


def test_a_second_caller_with_less_time_is_told_that_the_first_is_still_waiting(cluster):
    def program(rank):
        rank.init()
        if rank.index == 1:
            rank.sleep(10)
        else:
            later(rank, 1, rank.clock.signal, interrupt)
            with pytest.raises(KeyboardInterrupt):
                rank.destroy_process_group()
            (result,) = rank.destroy_process_group(timeout=1).results
            assert result.detail == "its teardown is still under way, in step agree"
        assert rank.destroy_process_group().clean

    cluster.finish(program)


def test_with_no_thread_to_be_had_nothing_is_touched_and_the_report_says_so(cluster):
    def program(rank):
        rank.init()
        rank.clock.can_start_threads = False
        (result,) = rank.destroy_process_group().results
        assert result.outcome == "failed" and "cannot start a thread" in result.detail
        rank.clock.can_start_threads = True
        assert outcomes(rank.destroy_process_group()) == [("destroyed", "requested")]

    cluster.finish(program, 1)


def test_a_jobs_report_keeps_an_earlier_worlds_leak_and_forgets_its_abort(cluster):
    def program(rank):
        with rank.guard():
            rank.init()
            rank.destroy_process_group(error=OSError())
            rank.init().abort = lambda: rank.sleep(1000)
            rank.destroy_process_group(mode="abort", timeout=1)
            rank.init()

    (rank,) = cluster.finish(program, 1)
    assert outcomes(rank.reports[-1]) == [("abandoned", "deadline"), ("destroyed", "requested")]
    assert not rank.reports[-1].released


def test_a_guard_inside_the_runner_has_its_own_options_world_and_report(cluster):
    def main(rank):
        with contextlib.suppress(Exception), rank.guard():  # "report", where the runner would exit.
            rank.init()
            rank.sleep(1 + 20 * rank.index)
            assert rank.index == 1
        assert rank.torch.world() is None
        rank.sleep(30 - cluster.scheduler.now)
        with rank.guard(peer_timeout=1, teardown_timeout=2):
            rank.init()
            rank.sleep(1 + 20 * rank.index)

    first, second = cluster.finish(lambda rank: rank.runner(lambda: main(rank)))
    assert (first.code, second.code) == (0, 0)
    late = [("aborted", "peer_missing")]
    assert [outcomes(report) for report in second.reports] == [
        [("aborted", "peer_failed")],
        late,
        late,
    ]


class TestAHookThatIsRunningWhenAPeerFails:
    def end(self, cluster, seconds, stalls=False, **kind):
        def program(rank):
            with rank.guard():
                world = rank.init()
                if rank.index == 1:
                    rank.sleep(5)
                    raise OSError
                if stalls:
                    world.stall()
                rank.before_teardown("save", seconds, then=rank.torch.synchronize, **kind)
                rank.before_teardown("publish")

        return cluster.finish(program)[0]

    def test_may_finish_its_own_work_and_no_later_one_runs(self, cluster):
        rank = self.end(cluster, 20)
        assert statuses(rank.reports[0]) == {"save": "finished", "publish": "skipped"}

    @pytest.mark.parametrize("always", [False, True])
    def test_gets_its_own_timeout_while_it_works(self, cluster, always):
        assert self.end(cluster, 500, always=always).ran == ["save"]

    def test_is_given_up_in_a_collective_and_never_woken(self, cluster):
        rank = self.end(cluster, 0, stalls=True)
        assert (rank.code, rank.ran, rank.torch.made[0].frees) == (1, [], [])
        assert rank.ended_at < 7 + timing.STANDSTILL
        assert "save is still running" in rank.reports[0].results[0].detail


def test_an_abort_that_the_program_asks_for_is_not_held_back_for_a_hook(cluster):
    def program(rank):
        rank.init().stall()
        rank.before_teardown("save", timeout=1, then=rank.torch.synchronize)
        assert outcomes(rank.destroy_process_group(mode="abort")) == [("aborted", "requested")]

    assert cluster.finish(program, 1)[0].code == 1


@pytest.mark.parametrize(("is_fatal", "status"), [(True, "overran"), (False, "finished")])
def test_only_a_signal_with_no_handler_ends_the_wait_for_a_hook(cluster, is_fatal, status):
    def main(rank):
        rank.init()
        rank.before_teardown("upload", 500, always=True)
        later(rank, 3, rank.sigterm, 20, is_fatal)

    (rank,) = cluster.finish(lambda rank: rank.runner(lambda: main(rank)), 1)
    assert statuses(rank.reports[0]) == {"upload": status}
    assert (rank.code, 20 < rank.ended_at < 23) == ((-15, True) if is_fatal else (0, False))


def test_saves_that_are_stuck_together_cost_one_timeout(cluster):
    def program(rank):
        for number in range(50):
            rank.before_teardown(f"save {number}", 1e5, timeout=10, always=True, is_in_flight=True)
        report = rank.destroy_process_group()
        assert set(statuses(report).values()) == {"overran"}
        assert 10 <= report.seconds <= timing.worst_hooks([], [10] * 50) + 0.1

    cluster.finish(program, 1)


def test_hooks_that_keep_adding_hooks_come_to_an_end(cluster):
    def program(rank):
        def add():
            rank.before_teardown("again", 1, then=add)

        with pytest.raises(TeardownError, match="kept adding"), rank.guard():
            add()
        assert len(rank.ran) == timing.HOOK_ROUNDS

    cluster.finish(program, 1)


@pytest.mark.parametrize("runner", [False, True], ids=["plain", "runner"])
@pytest.mark.parametrize(
    ("then", "ran", "code"),
    [("retries", True, 0), ("gives up", False, 1), ("removes it", False, 0), ("is told", False, 0)],
)
def test_a_hook_that_a_failed_attempt_skipped(cluster, runner, then, ran, code):
    def main(rank):
        hook = rank.before_teardown("publish")
        rank.init()
        report = rank.destroy_process_group(error=MemoryError())
        assert statuses(report) == {"publish": "skipped"}
        if then == "retries":
            rank.init()
        elif then == "removes it":
            hook.remove()
        elif then == "is told":
            with contextlib.suppress(TeardownError):
                report.raise_for_status()

    (rank,) = cluster.finish(lambda r: r.runner(lambda: main(r)) if runner else main(r), 1)
    assert (rank.ran == ["publish"], rank.code) == (ran, code)
    if runner:
        assert statuses(rank.reports[-1]).get("publish") == {
            "retries": "finished",
            "removes it": None,
        }.get(then, "skipped")


def test_a_second_teardown_after_an_abort_is_no_retry(cluster):
    def program(rank):
        rank.before_teardown("publish")
        with contextlib.suppress(OSError), rank.guard():
            rank.init()
            raise OSError
        assert statuses(rank.destroy_process_group()) == {"publish": "skipped"}

    (rank,) = cluster.finish(program, 1)
    assert (rank.ran, rank.code) == ([], 1)


def test_with_no_world_and_no_guard_a_later_call_is_the_retry(cluster):
    def program(rank):
        rank.before_teardown("publish")
        rank.destroy_process_group(error=OSError())
        assert rank.destroy_process_group().clean

    assert cluster.finish(program, 1)[0].ran == ["publish"]


@pytest.mark.parametrize("installed", [False, True])
@pytest.mark.parametrize(("start", "status"), [(1, "finished"), (9, "skipped")])
def test_hooks_hear_of_a_peer_that_aborts_over_an_exception(cluster, installed, start, status):
    def program(rank):
        if installed:
            rank.install()
        rank.init()
        rank.sleep(5 if rank.index else start)
        if rank.index == 0:
            rank.before_teardown("gather", 20)
        rank.destroy_process_group(error=OSError() if rank.index else None)

    rank = cluster.finish(program)[0]
    assert statuses(rank.reports[0]) == {"gather": status} and rank.ended_at < 40
    assert outcomes(rank.reports[0]) == [("aborted", "peer_failed")]
    assert rank.code == (status == "skipped")


ALL_FACTS = [
    Facts(*values)
    for values in itertools.product([None, 0, 7], [0, 130], [False, True], [0, 15], [0, 75])
]


@pytest.mark.parametrize(
    ("facts", "code"),
    [
        (Facts(program=0), 0),
        (Facts(program=0, signal=15), -15),
        (Facts(program=0, leaked=75), 75),
        (Facts(program=0, unsaved=True, leaked=75), 1),
        (Facts(program=None, unsaved=True, signal=1), -1),
        (Facts(program=0, ending=130, unsaved=True), 130),
        (Facts(program=None), 1),
    ],
)
def test_the_exit_code_for(facts, code):
    assert exit_code_for(facts) == code


def test_the_programs_own_failure_keeps_its_code():
    assert {exit_code_for(facts) for facts in ALL_FACTS if facts.program == 7} == {7}


def test_only_finished_work_with_nothing_lost_exits_0():
    zero = [facts for facts in ALL_FACTS if exit_code_for(facts) == 0]
    assert zero == [Facts(program=0)]
