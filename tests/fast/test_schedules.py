"""Seeded jobs with faults, on a fake torch and an in-memory store.

Replay one with `pytest tests/fast/test_schedules.py --first-seed SEED --jobs 1`.
"""

import collections
import logging
import random

import pytest

from nccl_teardown._base import timing
from nccl_teardown._base.arguments import Budget
from nccl_teardown._errors import PeerFailedError, TeardownError
from nccl_teardown._store.agreement import Agreement
from nccl_teardown._store.ballot import Ballot
from nccl_teardown._store.monitor import Monitor
from nccl_teardown._teardown.claiming import Teardowns
from support.fast.cluster import Cluster, later

TIMEOUT, PEER_TIMEOUT, PREEMPT, SAVE = 4, 12, 3, 0.3
GRACE = Budget.of(TIMEOUT).grace
HOOKS = timing.worst_hooks([1], [1])
HORIZON = 300
SLACK = 0.05  # For the scheduler's jitter.
OF_RANKS = ["late", "dead", "frozen", "paused", "raise", "stuck", "SIGINT", "SIGTERM", "handler"]
OF_STORE = ["slow", "slow", "cut", "partition", "store-dies", "store-freezes"]
PARTS = 4


class Injected(Exception):
    pass


def plan_for(seed):
    dice = random.Random(seed)
    size = dice.choices([dice.randint(2, 6), dice.randint(7, 24), 64], [85, 12, 3])[0]

    def fault():
        # Most races are at the start of the end, and where a deadline runs out.
        near = dice.choice([0, 0, 0, SAVE, SAVE, SAVE + 0.05, SAVE + GRACE, SAVE + PEER_TIMEOUT])
        when = near + dice.random() * dice.choice([0.003, 0.01, 0.1, 1])
        length = dice.choice([GRACE, PEER_TIMEOUT]) + dice.uniform(-0.01, 0.01)
        length = dice.choice([length, length, length - dice.random() / 2, dice.uniform(0, 20)])
        kind = dice.choice(OF_RANKS + OF_STORE)
        return {"kind": kind, "rank": dice.randrange(size), "when": when, "length": length}

    return {
        "size": size,
        "way": dice.choice(["explicit", "patient", "report", "exit", "runner", "nested"]),
        "pairs_first": dice.random() < 0.4,
        "per_host": dice.choice([1, 2, 8]),
        "rank_0_hosts_store": dice.random() < 0.4,
        "faults": [fault() for _ in range(dice.choice([0, 1, 1, 1, 2, 2, 3]))],
        "last_step": dice.choice([0, 0, dice.random() * SAVE, dice.random() * GRACE / 2]),
    }


def strike(rank, kind, when, length):
    """Call at the end of training. The fault comes `when` seconds later."""
    server, dice = rank.cluster.server, rank.cluster.scheduler.dice

    def interrupt():
        raise KeyboardInterrupt

    def tear_down_too():
        rank.destroy_process_group(
            timeout=TIMEOUT, hooks=HOOKS, mode=dice.choice(["auto", "abort"])
        )

    def freeze_store():
        server.frozen_until = server.scheduler.now + dice.choice([length, 1e5])

    if kind == "late":
        rank.sleep(length)
    elif kind == "raise":
        raise Injected
    elif kind == "stuck":
        dice.choice(rank.torch.groups()).stall()
    elif kind in ("SIGINT", "handler"):
        handler = interrupt if kind == "SIGINT" else tear_down_too
        if dice.random() < 0.5:
            rank.clock.signal_after(dice.randint(1, 70), handler)
        else:
            later(rank, when, rank.clock.signal, handler)
    else:
        actions = {
            "dead": (rank.end, -9),
            "frozen": (rank.freeze, 1e5),
            "paused": (rank.freeze, length, rank.size % 3 == 1),
            "SIGTERM": (rank.sigterm, dice.choice([PREEMPT, 0])),
            "slow": (setattr, rank.link, "latency", dice.choice([0.02, 0.1])),
            "cut": (rank.link.cut,),
            "partition": (rank.link.cut, length),
            "store-dies": (server.kill,),
            "store-freezes": (freeze_store,),
        }
        later(rank, when, *actions[kind])


def program(plan, rank):
    limits = {"teardown_timeout": TIMEOUT, "peer_timeout": PEER_TIMEOUT, "preempt_timeout": PREEMPT}
    patience = PEER_TIMEOUT if plan["way"] != "explicit" else None

    def train():
        rank.init()
        first = rank.index - rank.index % 2
        pair = rank.new_group("pair", range(first, min(first + 2, rank.size)))
        rank.before_teardown("save", SAVE, timeout=1, always=True, is_in_flight=True)
        rank.before_teardown("publish", timeout=1)
        rank.sleep(1)
        if plan["last_step"]:
            rank.torch.device.kernel(plan["last_step"])
            pair.all_reduce()
        for fault in plan["faults"]:
            if fault["rank"] == rank.index:
                strike(rank, fault["kind"], fault["when"], fault["length"])
        if plan["pairs_first"]:
            rank.destroy_process_group(pair, timeout=TIMEOUT, peer_timeout=patience)

    def guarded(action):
        with rank.guard(HOOKS, on_peer_failure=action, **limits):
            train()

    if plan["way"] in ("explicit", "patient"):
        try:
            train()
            rank.destroy_process_group(timeout=TIMEOUT, peer_timeout=patience, hooks=HOOKS)
        finally:
            rank.destroy_process_group(timeout=TIMEOUT, hooks=HOOKS)
    elif plan["way"] == "runner":
        rank.runner(train, **limits)
    elif plan["way"] == "nested":
        rank.runner(lambda: guarded("report"), **limits)
    else:
        guarded(plan["way"])


def check_agreement(plan, ranks):
    kinds = {fault["kind"] for fault in plan["faults"]}
    host_may_leave = plan["rank_0_hosts_store"] and kinds
    store_may_seem_lost = kinds & {*OF_STORE, "paused"} or host_may_leave
    frees = collections.defaultdict(dict)
    for rank in ranks:
        world = rank.world
        reasons = {r.name: r.reason for r in world.teardowns.report().results} if world else {}
        for group in rank.torch.made:
            if reasons.get(group.name) == "store_lost":
                assert store_may_seem_lost, f"rank {rank.index} blames a healthy store"
            elif group.frees and reasons.get(group.name) != "deadline":
                frees[group.name, group.members[0]][rank.index] = group.frees[0]
    for group, by_rank in frees.items():
        assert len(set(by_rank.values())) == 1, f"the members disagree on {group}: {by_rank}"


def check_rank(plan, rank):
    faults = {fault["kind"] for fault in plan["faults"] if fault["rank"] == rank.index}
    for group in rank.torch.made:
        assert len(group.frees) <= 1, f"freed twice: {group.frees}"
        assert not (group.work and group.frees == ["destroy"]), "stuck work was destroyed"
    frees = {group.name: group.frees for group in rank.torch.made}
    for result in (result for report in rank.reports for result in report.results):
        done = {"destroyed": ["destroy"], "aborted": ["abort"]}.get(result.outcome)
        assert done in (None, frees[result.name]), f"{result} is not what happened"
    assert len(rank.ran) == len(set(rank.ran)), "a hook ran twice"
    if "frozen" in faults or rank.code == -9:
        return
    assert not rank.clock.alive, f"a wait never ended: {rank.clock.running()}"
    if not faults & {"paused", "handler"}:  # Those add time of their own to a call.
        for began, ended, worst in rank.calls:
            assert ended - began <= worst + SLACK, "a wait outlasted its worst case"
    expected = Injected | KeyboardInterrupt | PeerFailedError | TeardownError | None
    if not isinstance(rank.error, expected):
        raise rank.error
    assert rank.code != 0 or rank.ran == ["save", "publish"], "a hook was lost, and it exited 0"
    assert rank.code != 0 or "raise" not in faults, "a failure exited 0"


def run(seed, **changes):
    """Returns the plan, and how rank 0's world ended."""
    plan, cluster = plan_for(seed) | changes, Cluster(seed)
    placement = {name: plan[name] for name in ("per_host", "rank_0_hosts_store")}
    ranks = cluster.start(lambda rank: program(plan, rank), plan["size"], **placement)
    try:
        cluster.run(0.5)
        for rank in ranks:
            rank.world = rank.process.world()
        cluster.run(HORIZON)
        for rank in ranks:
            check_rank(plan, rank)
        check_agreement(plan, ranks)
        if not plan["faults"]:
            assert all(r.code == 0 and all(report.clean for report in r.reports) for r in ranks)
        return plan, (ranks[0].torch.made[0].frees or ["not freed"])[0]
    except Exception as error:
        raise AssertionError(f"seed {seed}: {error!r}\n{plan}") from error
    finally:
        cluster.scheduler.close()


@pytest.fixture(autouse=True)
def no_log():
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("part", range(PARTS))
def test_members_agree_nothing_is_freed_twice_and_every_wait_ends(pytestconfig, part):
    first, count = map(pytestconfig.getoption, ("first_seed", "jobs"))
    tally = collections.Counter()
    for seed in range(first + part, first + count, PARTS):
        plan, ending = run(seed)
        tally.update([ending, *(fault["kind"] for fault in plan["faults"])])
        tally["of 64 ranks"] += plan["size"] == 64
    print(dict(tally))


def test_a_subgroups_member_that_loses_the_store_after_its_vote_says_so():
    plan, _ = run(
        8911, last_step=0
    )  # A third rank fails, and the store dies while the pair has its verdict.
    assert plan["pairs_first"] and {f["kind"] for f in plan["faults"]} == {"SIGINT", "store-dies"}


def follow_own_proposal(ballot, proposal, decide=Ballot.decide):
    decide(ballot, proposal)
    return proposal


def claim_again(world, request):
    targets = [world._torch.target_of(group, "abort") for group in world._asked_for(request)]
    return [], [target.name for target in targets], targets


def wait_for_ever(agreement, objections, slack):
    agreement._clock.never().wait(agreement.verdicts)
    return agreement.verdicts.value


@pytest.mark.parametrize(
    ("owner", "name", "bug", "finding"),
    [
        (Ballot, "decide", follow_own_proposal, "the members disagree"),
        (Teardowns, "_divide", claim_again, "freed twice"),
        (
            Teardowns,
            "_wait_for",
            lambda w, t, _: w.clock.never().wait(t.finished) and t.report(),
            "a wait",
        ),
    ],
    ids=["ignores-the-verdict", "claims-twice", "has-no-deadline"],
)
def test_a_planted_bug_is_caught(monkeypatch, owner, name, bug, finding):
    monkeypatch.setattr(owner, name, bug)
    if finding == "a wait":  # One deadline backs up the other, so this takes both away.
        monkeypatch.setattr(Agreement, "_force", wait_for_ever)
    if name == "decide":  # The verdict also comes as news, so this takes that away too.
        monkeypatch.setattr(Agreement, "_hear_verdict", lambda agreement: None)
        monkeypatch.setattr(Monitor, "can_hear_verdict", False)
    with pytest.raises(AssertionError, match=finding):
        for seed in range(2000):
            plan = plan_for(seed)
            if name == "decide":  # It shows only if the last vote comes just as grace runs out.
                dice = random.Random(seed)
                when, length = SAVE + dice.random() / 100, GRACE + dice.uniform(-0.005, 0.005)
                starved = {"kind": "paused", "rank": 3, "when": when, "length": length}
                plan |= {"size": 5, "way": "patient", "pairs_first": False, "faults": [starved]}
            if plan["size"] < 7:
                run(seed, **plan | {"last_step": 0})
