"""Seeded jobs with faults, on a fake torch and an in-memory store.

In some, the ranks tear raw communicators down in the same call as their groups, some of those calls
go on in the background, and a thread polls the status of every target throughout.

Replay one with `pytest tests/fast/test_schedules.py --first-seed SEED --jobs 1`.
"""

import collections
import dataclasses
import logging
import random

import pytest

from nccl_teardown._base import timing
from nccl_teardown._base.arguments import Budget
from nccl_teardown._communicators import ras
from nccl_teardown._errors import NcclResult, PeerFailedError, TeardownError
from nccl_teardown._store.agreement import Agreement
from nccl_teardown._store.ballot import Ballot
from nccl_teardown._store.monitor import Monitor
from nccl_teardown._teardown import ending, status
from nccl_teardown._teardown.claiming import Teardowns
from nccl_teardown._teardown.worlds import Participant
from support.fast.cluster import Cluster, later
from support.fast.poller import Poller

TIMEOUT, PEER_TIMEOUT, PREEMPT, SAVE = 4, 12, 3, 0.3
GRACE = Budget.of(TIMEOUT).grace
HOOKS = timing.worst_hooks([1], [1])
HORIZON = 300
SLACK = 0.05  # For the scheduler's jitter.
OF_RANKS = ["late", "dead", "frozen", "paused", "raise", "stuck", "SIGINT", "SIGTERM", "handler"]
OF_STORE = ["slow", "slow", "cut", "partition", "store-dies", "store-freezes"]
OF_RAW = ["raw-stuck", "raw-stuck", "raw-error", "raw-free-hangs"]
ONLY_GROUPS = {"raw": 0, "in_background": False, "polled": []}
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

    plan = {
        "size": size,
        "way": dice.choice(["explicit", "patient", "report", "exit", "runner", "nested"]),
        "pairs_first": dice.random() < 0.4,
        "per_host": dice.choice([1, 2, 8]),
        "rank_0_hosts_store": dice.random() < 0.4,
        "faults": [fault() for _ in range(dice.choice([0, 1, 1, 1, 2, 2, 3]))],
        "last_step": dice.choice([0, 0, dice.random() * SAVE, dice.random() * GRACE / 2]),
        "raw": dice.choice([0, 0, 1, 2]),  # The first goes with the pair, if that goes first.
        "in_background": dice.random() < 0.3,
    }
    if plan["raw"] and dice.random() < 0.5:
        plan["faults"].insert(0, fault() | {"kind": dice.choice(OF_RAW)})
    struck = [fault["rank"] for fault in plan["faults"]]
    plan["polled"] = [dice.choice([*struck, dice.randrange(size)])]
    return plan


class Requests(Participant):
    """Lists the groups that each of a rank's teardowns asks for, whoever has begun it."""

    def __init__(self, rank):
        self._torch = rank.torch
        self.groups = []

    def before_teardown(self, request):
        self.groups += self._torch.made if request.whole_world else request.groups
        return request


def tear_down(rank, targets, **options):
    """One call for groups and raw communicators, which it names in any order."""
    rank.cluster.scheduler.dice.shuffle(targets)
    report = rank.teardown(targets, timeout=TIMEOUT, **options)
    # A group that another call has freed has no result in this one.
    shared = [target for target in targets if rank.requests.groups.count(target) > 1]
    rank.answers.append((targets, shared, report))
    if rank.poller:
        rank.poller.poll_all()


def strike(rank, kind, when, length):
    """Call at the end of training. The fault comes `when` seconds later."""
    server, dice = rank.cluster.server, rank.cluster.scheduler.dice

    def interrupt():
        raise KeyboardInterrupt

    def tear_down_too():
        mode = dice.choice(["auto", "abort"])
        if rank.raw:
            tear_down(rank, [rank.torch.made[0], *rank.raw], hooks=HOOKS, mode=mode)
        else:
            rank.destroy_process_group(timeout=TIMEOUT, hooks=HOOKS, mode=mode)

    def freeze_store():
        server.frozen_until = server.scheduler.now + dice.choice([length, 1e5])

    if kind == "late":
        rank.sleep(length)
    elif kind == "raise":
        raise Injected
    elif kind == "stuck":
        dice.choice(rank.torch.groups()).stall()
    elif kind == "raw-stuck":
        dice.choice(rank.torch.natives).stall()
    elif kind == "raw-error":
        later(
            rank, when, setattr, dice.choice(rank.torch.natives), "error", NcclResult.REMOTE_ERROR
        )
    elif kind == "raw-free-hangs":
        dice.choice(rank.torch.natives).free_hangs = True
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
    is_explicit = plan["way"] in ("explicit", "patient")
    options = {"peer_timeout": patience, "in_background": plan["in_background"]}

    def train():
        world = rank.init()
        world.description = "world"
        first = rank.index - rank.index % 2
        pair = rank.new_group("pair", range(first, min(first + 2, rank.size)))
        rank.raw = [rank.new_communicator(f"raw-{number}") for number in range(plan["raw"])]
        if rank.index in plan["polled"]:
            rank.poller = Poller(rank, [None, world, pair, *rank.raw])
        rank.before_teardown("save", SAVE, timeout=1, always=True, is_in_flight=True)
        rank.before_teardown("publish", timeout=1)
        rank.sleep(1)
        if plan["last_step"]:
            rank.torch.device.kernel(plan["last_step"])
            pair.all_reduce()
        for fault in plan["faults"]:
            if fault["rank"] == rank.index:
                strike(rank, fault["kind"], fault["when"], fault["length"])
        left = rank.raw
        if plan["pairs_first"]:
            tear_down(rank, [pair, *left[:1]], **options)
            left = left[1:]
        if is_explicit or left:
            tear_down(rank, [world, *left], hooks=HOOKS, **options)

    def guarded(action):
        with rank.guard(HOOKS, on_peer_failure=action, **limits):
            train()

    if is_explicit:
        try:
            train()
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


def check_results(targets, shared, report):
    names = [result.name for result in report.results]
    assert len(names) == len(set(names)), f"a target has two results: {names}"
    for target in targets:
        if target.name in names:
            assert report[target].name == target.name, "a target leads to another's result"
        else:
            assert target in shared, f"{target.name} has no result among {names}"


def check_all_are_freed_together(plan, rank):
    """A free waits for the whole device. Stuck work holds none up if one call names all of it."""
    kinds = {fault["kind"] for fault in plan["faults"]}
    if kinds <= {"stuck", "raw-stuck", "raw-error"} and not plan["pairs_first"]:
        for _, _, report in rank.answers:
            assert report.released, f"one target has held up another: {report}"


def check_rank(plan, rank):
    check_all_are_freed_together(plan, rank)
    faults = {fault["kind"] for fault in plan["faults"] if fault["rank"] == rank.index}
    everything = [*rank.torch.made, *rank.torch.natives]
    for group in everything:
        assert len(group.frees) <= 1, f"freed twice: {group.frees}"
        assert not (group.work and group.frees == ["destroy"]), "stuck work was destroyed"
    frees = {group.name: group.frees for group in everything}
    for result in (result for report in rank.reports for result in report.results):
        done = {"destroyed": ["destroy"], "aborted": ["abort"]}.get(result.outcome)
        assert done in (None, frees[result.name]), f"{result} is not what happened"
    for answer in rank.answers:
        check_results(*answer)
    if rank.poller and rank.poller.breaches:
        raise AssertionError("; ".join(dict.fromkeys(rank.poller.breaches)))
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


def counts_of(ranks):
    """How rank 0's world ended, and how much the mixed calls and the polls were tried."""
    counts = collections.Counter(ranks[0].torch.made[0].frees or ["not freed"])
    for rank in ranks:
        for targets, _, report in rank.answers:
            outcomes = [f"raw {report[target].outcome}" for target in targets if target in rank.raw]
            counts.update(outcomes)
            counts["mixed calls"] += bool(outcomes)
        if rank.poller:
            counts["polls while closing"] += rank.poller.polls_while_closing
    return counts


def run(seed, **changes):
    """Returns the plan, and counts of what happened."""
    plan, cluster = plan_for(seed) | changes, Cluster(seed)
    placement = {name: plan[name] for name in ("per_host", "rank_0_hosts_store")}
    ranks = cluster.start(lambda rank: program(plan, rank), plan["size"], **placement)
    for rank in ranks:
        rank.raw = []
        rank.answers = []
        rank.poller = None
        rank.requests = Requests(rank)
        rank.process.worlds.participants.insert(0, rank.requests)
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
        return plan, counts_of(ranks)
    except Exception as error:
        raise AssertionError(f"seed {seed}: {error!r}\n{plan}") from error
    finally:
        cluster.scheduler.close()


@pytest.fixture(autouse=True)
def no_log():
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


@pytest.fixture(autouse=True)
def no_ras(monkeypatch):
    monkeypatch.setattr(ras, "communicators", lambda known=(): None)


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("part", range(PARTS))
def test_members_agree_nothing_is_freed_twice_and_every_wait_ends(pytestconfig, part):
    first, count = map(pytestconfig.getoption, ("first_seed", "jobs"))
    tally = collections.Counter()
    for seed in range(first + part, first + count, PARTS):
        plan, counts = run(seed)
        tally.update(counts)
        tally.update(fault["kind"] for fault in plan["faults"])
        tally["with raw communicators"] += bool(plan["raw"])
        tally["in the background"] += plan["in_background"]
        tally["of 64 ranks"] += plan["size"] == 64
    print(dict(tally))


def test_a_subgroups_member_that_loses_the_store_after_its_vote_says_so():
    # A third rank fails, and the store dies while the pair has its verdict.
    faults = [fault for fault in plan_for(8911)["faults"] if fault["kind"] not in OF_RAW]
    plan, _ = run(8911, last_step=0, faults=faults, **ONLY_GROUPS)
    assert plan["pairs_first"] and {f["kind"] for f in plan["faults"]} == {"SIGINT", "store-dies"}


def follow_own_proposal(ballot, proposal, decide=Ballot.decide):
    decide(ballot, proposal)
    return proposal


def claim_again(world, request):
    targets = [world._torch.target_of(group, "abort") for group in world._asked_for(request)]
    return [], [target.name for target in targets], targets


def wait_without_deadline(teardowns, teardown, limit, device):
    teardowns.clock.never().wait(teardown.finished)
    return teardown.report()


def wait_for_ever(agreement, objections, slack):
    agreement._clock.never().wait(agreement.verdicts)
    return agreement.verdicts.value


@pytest.mark.parametrize(
    ("owner", "name", "bug", "finding"),
    [
        (Ballot, "decide", follow_own_proposal, "the members disagree"),
        (Teardowns, "_divide", claim_again, "freed twice"),
        (Teardowns, "_wait_for", wait_without_deadline, "a wait"),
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
                plan |= ONLY_GROUPS
            if plan["size"] < 7:
                run(seed, **plan | {"last_step": 0})


def run_with_one_of_each_stuck():
    faults = [{"kind": kind, "rank": 0, "when": 0, "length": 0} for kind in ("stuck", "raw-stuck")]
    for seed in range(10):
        run(seed, size=2, way="explicit", raw=2, polled=[0], faults=faults)


def test_a_stuck_group_and_a_stuck_communicator_are_freed_by_one_call():
    run_with_one_of_each_stuck()


def leave_communicators_out(context, raw, request, report):
    raw.wait_until_over()


def report_communicators_twice(context, raw, request, report, add=ending._add_communicators):
    add(context, raw, request, report)
    report.results += raw.report().results


def free_communicators_last(worlds, request, end=ending.end):
    ended = end(worlds, dataclasses.replace(request, communicators=None))
    if request.communicators is not None:
        request.communicators.begin()
        ending._add_communicators(worlds.context, request.communicators, request, ended.report)
    return ended


def ask_the_device(context, groups, stream, address, of_open_groups=status._of_open_groups):
    context.torch.synchronize()
    return of_open_groups(context, groups, stream, address)


def see_no_groups(context, groups, stream, address, of_open_groups=status._of_open_groups):
    return of_open_groups(context, [], stream, address)


def call_an_abort_idle(result):
    return status.statuses.closed(status.Outcome.DESTROYED)


def reopen_once_freed(context, group, end_of=status._end_of):
    return None if context.claims.is_done(group) else end_of(context, group)


def stay_closing(result):
    return status._CLOSING


@pytest.mark.parametrize(
    ("owner", "name", "bug", "finding"),
    [
        (ending, "_add_communicators", leave_communicators_out, "has no result"),
        (ending, "_add_communicators", report_communicators_twice, "has two results"),
        (ending, "end", free_communicators_last, "has held up another"),
        (status, "_of_open_groups", ask_the_device, "status waited"),
        (status, "_of_open_groups", see_no_groups, "idle with unfinished work"),
        (status, "_closed_by_us", call_an_abort_idle, "idle after work was discarded"),
        (status, "_end_of", reopen_once_freed, "went backwards"),
        (status, "_closed_by_us", stay_closing, "not closed as the report says"),
    ],
    ids=["omits", "repeats", "in-turn", "waits", "blind", "hides-loss", "reopens", "never-closes"],
)
def test_a_planted_bug_in_a_mixed_call_or_a_poll_is_caught(monkeypatch, owner, name, bug, finding):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(AssertionError, match=finding):
        run_with_one_of_each_stuck()
