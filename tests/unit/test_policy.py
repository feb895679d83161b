"""The policy as a table: for each rule that acts, its case and its near misses."""

import dataclasses
import math

import pytest

from nccl_teardown._job.options import Options
from nccl_teardown._job.policy import Situation, State, Step, decide
from nccl_teardown._torch.calls import Activity
from nccl_teardown._world.progress import Progress

BLOCKED, BUSY = Progress(Activity.DEVICE, 3), Progress(Activity.DEVICE, 1)
WRITING, ON_GLOO = Progress(Activity.WORKING, 1000), Progress(Activity.GLOO, 1000)
BASE = Situation(options=Options(on_peer_failure="exit", peer_timeout=600, preempt_timeout=25))
REPORTS = {"options": Options(on_peer_failure="report")}
HANGS = {"options": Options(on_peer_failure="report", hang_timeout=90)}
ENDING, STOPPING = {"state": State.ENDING}, {"state": State.STOPPING}

# The step, what leads to it, and the changes of which each must keep it from being taken.
RULES = {
    "a signal with no handler": (
        Step.EXIT_BY_SIGNAL,
        {"has_fatal_signal": True},
        [{"has_fatal_signal": False, "has_handled_signal": True, "progress": BLOCKED}, STOPPING],
    ),
    "blocked after a peer's failure": (
        Step.EXIT_AFTER_PEER,
        {"peer_failed_for": 3, "progress": BLOCKED},
        [
            *({"progress": progress} for progress in (BUSY, WRITING, ON_GLOO)),
            *({"peer_failed_for": None}, {"has_job": False}, REPORTS, ENDING),
            *({"others_work": True}, {"may_only_compute": True}),
        ],
    ),
    "behind a kernel for preempt_timeout after it": (
        Step.EXIT_AFTER_PEER,
        {
            "peer_failed_for": 25,
            "progress": Progress(Activity.DEVICE, 25),
            "may_only_compute": True,
        },
        [{"progress": Progress(Activity.DEVICE, 24)}],
    ),
    "working for peer_timeout after it": (
        Step.EXIT_AFTER_PEER,
        {"peer_failed_for": 600, "progress": WRITING},
        [{"peer_failed_for": 599}, REPORTS],
    ),
    "awaited past a group's timeout": (
        Step.EXIT_AFTER_PEER,
        {"peer_failed_for": 25, "is_overdue": True},
        [{"peer_failed_for": 24}, {"is_overdue": False}],
    ),
    "awaited by the launcher": (
        Step.EXIT_AFTER_PEER,
        {"peer_failed_for": 0, "launcher_is_due": True},
        [{"launcher_is_due": False}, {"peer_failed_for": None}],
    ),
    "blocked after an NCCL error": (
        Step.EXIT_AFTER_ERROR,
        {"broken_for": 3, "progress": BLOCKED},
        [{"progress": WRITING, "broken_for": 599}, {"has_job": False}, ENDING],
    ),
    "the same with no job, after the time to recover": (
        Step.EXIT_AFTER_ERROR,
        {"broken_for": 10, "progress": BLOCKED, "has_job": False},
        [{"broken_for": 9}],
    ),
    "working after its operation has timed out": (
        Step.EXIT_AFTER_ERROR,
        {"broken_for": 25, "timed_out": True},
        [{"broken_for": 24}, {"timed_out": False}],
    ),
    "blocked on a peer that has left": (
        Step.EXIT_WITHOUT_PEER,
        {"needs_departed_peer": True, "progress": BLOCKED},
        [{"needs_departed_peer": False}, {"progress": WRITING}, {"in_abort_after": True}, REPORTS],
    ),
    "in a cycle with an exception in hand": (
        Step.EXIT_IN_CYCLE,
        {"is_stuck": True, "handles_exception": True, "progress": BLOCKED},
        [{"is_stuck": False}, {"progress": BUSY}, {"has_job": False}, {"in_abort_after": True}],
    ),
    "in a cycle after a signal": (
        Step.EXIT_IN_CYCLE,
        {"is_stuck": True, "has_handled_signal": True, "progress": ON_GLOO},
        [{"is_stuck": False}, {"has_handled_signal": False}, {"others_work": True}],
    ),
    "awaited a rank for hang_timeout": (
        Step.EXIT_AFTER_HANG,
        {"awaited_for": 90, "stalled_for": 90, **HANGS},
        [{"awaited_for": 89}, {"awaited_for": 0, "stalled_for": 9000}, REPORTS, ENDING],
    ),
    "still connecting at its group's timeout": (
        Step.EXIT_AFTER_HANG,
        {"awaited_for": 600, "group_timeout": 600},
        [{"awaited_for": 599}, {"group_timeout": math.inf}],
    ),
    "stalled for hang_timeout after a peer's failure": (
        Step.EXIT_AFTER_HANG,
        {"stalled_for": 90, "peer_failed_for": 1, **HANGS},
        [{"stalled_for": 89}, {"peer_failed_for": None}],
    ),
    "the rank over which a peer's hang_timeout ran out": (
        Step.EXIT_AFTER_PEER,
        {"peer_failed_for": 25, "is_overdue": True, "peer_timed_out": True, **HANGS},
        [{"peer_timed_out": False}, REPORTS],
    ),
    "unable to exit for hang_timeout": (
        Step.EXIT_AFTER_HANG,
        {"exiting_for": 90, "has_job": False, **HANGS},
        [{"exiting_for": 89}, REPORTS, ENDING],
    ),
    "a stall that has lasted for a limit": (
        Step.LOOK_FOR_HANG,
        {"stalled_for": 60, "next_question": 60},
        [{"stalled_for": 59}, {"peer_failed_for": 1}],
    ),
    "a teardown whose work is in a cycle": (
        Step.ABORT_WORK,
        {"state": State.DRAINING, "is_stuck": True, "progress": BLOCKED},
        [{"is_stuck": False, "progress": Progress(Activity.DEVICE, 599)}],
    ),
    "no rank works, and some have finished": (
        Step.LET_PEERS_GO,
        {"has_waiting_peer": True, "nobody_works": True, "progress": BLOCKED},
        [{"nobody_works": False}, {"has_waiting_peer": False}, {"progress": BUSY}],
    ),
    "an exception behind a long wait": (
        Step.SHOW_EXCEPTION,
        {"handles_exception": True, "progress": ON_GLOO},
        [{"progress": BLOCKED}, {"progress": WRITING}, {"exception_is_shown": True}],
    ),
    "a teardown that keeps an exception waiting": (
        Step.ASK_PEERS,
        {"state": State.DRAINING, "handles_exception": True, "progress": BUSY},
        [{"handles_exception": False}, {"state": State.RUNNING}],
    ),
    "a wait that may be a cycle": (
        Step.ASK_PEERS,
        {"handles_exception": True, "progress": BLOCKED},
        [{"handles_exception": False}, {"progress": BUSY}, {"progress": WRITING}],
    ),
}
HARMLESS = (Step.GO_ON, Step.ASK_PEERS, Step.SHOW_EXCEPTION)


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_acts_and_stays_quiet_on_each_near_miss(rule):
    step, facts, near_misses = RULES[rule]
    situation = dataclasses.replace(BASE, **facts)
    assert decide(situation) is step
    for change in near_misses:
        taken = decide(dataclasses.replace(situation, **change))
        assert taken is not step and taken in HARMLESS, change


def test_every_step_has_a_rule():
    assert {step for step, _, _ in RULES.values()} == set(Step) - {Step.GO_ON}


@pytest.mark.parametrize("state", State)
@pytest.mark.parametrize("progress", [BLOCKED, WRITING, ON_GLOO])
def test_all_suspicions_together_end_nothing(state, progress):
    suspicions = dict.fromkeys(
        ["has_handled_signal", "handles_exception", "has_waiting_peer"], True
    )
    assert (
        decide(dataclasses.replace(BASE, state=state, progress=progress, **suspicions)) in HARMLESS
    )
