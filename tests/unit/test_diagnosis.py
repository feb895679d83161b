"""The analysis, on evidence that is made up."""

import ctypes
import json
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nccl_teardown as nt
from nccl_teardown._base import ranks
from nccl_teardown._diagnosis import errors
from nccl_teardown._diagnosis.analysis import analyse
from nccl_teardown._diagnosis.evidence import MAX_BYTES, Absence, Evidence, GroupState, Operation
from nccl_teardown._torch import observation
from nccl_teardown._torch.flight_recorder import Records


def group(name, members, started, *pending, age=60.0):
    """`pending` are the numbers of unfinished all-reduces, or operations."""
    operations = [Operation(p, "all_reduce", age=age) if isinstance(p, int) else p for p in pending]
    return GroupState(name, name, ranks.pack(members), started, tuple(operations))


def said(rank, size, *groups, **fields):
    return Evidence(rank, size, f"node, pid {rank}", groups=groups, is_still=True, **fields)


def found(*evidence, **absence):
    diagnosis = analyse(evidence, Absence(**absence)).diagnosis
    return str(diagnosis.kind), diagnosis.culprits


def test_the_summary_names_the_rank_the_collective_the_group_and_both_places():
    waiter = said(
        1,
        4,
        group("dp", [1, 3], 12, 12),
        where="main (train.py:88)",
        call="all_reduce",
        call_group="dp",
    )
    hung = said(3, 4, group("dp", [1, 3], 11), where="next_batch (data.py:41)")
    assert analyse([waiter, hung], Absence(among=[1, 3])).diagnosis.summary == (
        'rank 3 (node, pid 3) never joined all_reduce #12 on group "dp" (ranks 1, 3), called at '
        "train.py:88. It was in next_batch (data.py:41)."
    )


def test_a_victim_in_the_middle_of_a_chain_is_not_blamed():
    assert found(
        said(0, 3, group("tp", [0, 1], 5, 5)),
        said(1, 3, group("tp", [0, 1], 4), group("dp", [1, 2], 9, 9)),
        said(2, 3, group("dp", [1, 2], 8)),
    ) == ("hung", [2])


def test_nor_is_one_whose_collective_is_queued_behind_a_peers_stuck_one():
    assert found(
        said(0, 4, group("a", [0, 1], 5, 5)),
        said(1, 4, group("a", [0, 1], 4), group("b", [1, 2], 3, 3)),
        said(2, 4, group("b", [1, 2], 3, 3), group("c", [2, 3], 7, 7, age=61)),
        said(3, 4, group("c", [2, 3], 6)),
    ) == ("hung", [3])


@pytest.mark.parametrize(("first", "stuck"), [("finished", {1, 2}), ("training", set())])
def test_a_stage_whose_receive_is_queued_is_stuck_only_behind_a_finished_one(first, stuck):
    def stage(rank, traffic, *pending, **fields):
        operations = [Operation(0, name, peer=peer, age=9.0) for name, peer in pending]
        state = group("pp", [0, 1, 2], 4, *operations)._replace(traffic=traffic)
        return said(rank, 3, state, device="busy", **fields)

    stages = [
        stage(0, ((1, 7, 7),), phase=first),
        stage(1, ((0, 9, 9), (2, 9, 9)), ("recv", 0), ("send", 2), ("recv", 2)),
        stage(2, ((1, 8, 9),), ("recv", 1)),
    ]
    assert analyse(stages, Absence()).stuck == stuck


@pytest.mark.parametrize(("age", "right"), [(3, ("signal", [])), (30, ("hung", [1]))])
def test_a_short_wait_before_sigterm_is_no_proof(age, right):
    waiter = said(0, 2, group("w", [0, 1], 5, 5, age=age), error="SIGTERM", error_is="signal")
    assert found(waiter, said(1, 2, group("w", [0, 1], 4))) == right


def test_a_cycle_of_two_equal_parties_blames_neither():
    assert found(
        said(0, 2, group("a", [0, 1], 5, 5), group("b", [0, 1], 2)),
        said(1, 2, group("a", [0, 1], 4), group("b", [0, 1], 3, 3)),
    ) == ("cycle", [])


def test_a_cycle_is_no_deadlock_while_one_of_its_ranks_also_waits_for_a_slow_one():
    evidence = [
        said(
            0,
            3,
            group("a", [0, 1], 5, 5, age=1),
            group("b", [0, 1], 2),
            group("c", [0, 2], 1, 1, age=1),
            handling="E",
            device="busy",
        ),
        said(1, 3, group("a", [0, 1], 4), group("b", [0, 1], 3, 3, age=1), device="busy"),
        said(2, 3, group("c", [0, 2], 0)),
    ]
    finding = analyse(evidence, Absence())
    assert not finding.stuck and not finding.diagnosis.culprits


@pytest.mark.parametrize(
    ("size", "absence", "right"),
    [
        (2, {"were_asked": True}, ("frozen", [1])),
        (2, {}, ("unknown", [])),
        (3, {"were_asked": True}, ("unknown", [])),
        (3, {"dead": [2]}, ("killed", [2])),
        (3, {"dead": [1, 2]}, ("killed", [])),
    ],
)
def test_silent_ranks_are_blamed_only_when_nothing_else_fits(size, absence, right):
    assert found(said(0, size, group("w", range(size), 5, 5)), **absence) == right


@pytest.mark.parametrize(
    ("hosts", "absence", "right"),
    [
        ("aaaa", {"dead": [2, 3]}, ("killed", [2, 3])),
        ("aabb", {"were_asked": True}, ("killed", [2, 3])),
        ("abbb", {"were_asked": True}, ("unknown", [])),
        ("aabb", {}, ("unknown", [])),
        ("aaaa", {"unjoined": [2, 3]}, ("hung", [2, 3])),
    ],
)
def test_a_lost_node_is_named_only_if_none_of_its_ranks_answers(hosts, absence, right):
    origins = {rank: f"{host}, pid 7" for rank, host in enumerate(hosts)}
    heard = [Evidence(r, 4, origins[r], groups=(group("w", range(4), 5, 5),)) for r in (0, 1)]
    assert found(*heard, origins=origins, **absence) == right


@pytest.mark.parametrize(
    ("others", "culprits"),
    [
        ("same same same", []),
        ("same same signal", []),
        ("same same waits", [0, 1, 2]),
        ("same signal signal", [0, 1]),
        ("other other other", [0]),
    ],
)
def test_an_error_that_all_ranks_share_has_no_culprit(others, culprits):
    def one(rank, how):
        fields = {
            "same": {"error": f"OSError: no shard-{rank}, in load (a.py:3)", "error_is": "cause"},
            "other": {"error": "OSError: no shard, in save (a.py:9)", "error_is": "cause"},
            "signal": {"error": "SIGTERM", "error_is": "signal"},
            "waits": {"call": "barrier"},
        }
        return said(rank, 4, **fields[how])

    evidence = [one(rank, how) for rank, how in enumerate(["same", *others.split()])]
    assert found(*evidence, first=0) == ("exception", culprits)


def test_a_rank_outside_a_new_group_is_not_awaited_and_such_a_wait_proves_no_deadlock():
    waiter = said(0, 3, call="new_group", call_members="0-1", waited=60.0, is_waiting=True)
    evidence = [waiter, said(1, 3), said(2, 3, phase="finished")]
    assert found(*evidence) == ("hung", [1]) and not analyse(evidence, Absence()).stuck


@pytest.mark.parametrize("earlier", ["0", "1"])
def test_operations_that_were_enqueued_microseconds_apart_keep_their_order(earlier):
    began = time.time_ns() - 60 * 10**9
    common = {"profiling_name": "nccl:all_reduce", "state": "scheduled", "is_p2p": False}
    common |= {"record_id": 0, "pg_id": 0, "p2p_seq_id": 0, "collective_seq_id": 1}
    entries = [
        common | {"process_group": [name], "time_created_ns": began + 3000 * (name != earlier)}
        for name in "01"
    ]
    configs = {name: {"ranks": "[0, 1]", "desc": name} for name in "01"}
    dump = {"entries": entries, "pg_config": configs}
    states, _ = observation.states_on_record(Records(), [dump], {}, 0)
    first, second = (state.operations[0].age for state in states)
    assert first > second if earlier == "0" else second > first


def test_the_one_rank_that_left_a_collective_out_is_named_though_all_enqueued_the_next():
    def member(rank):
        experts = group("ep", range(3), 3) if rank == 2 else group("ep", range(3), 4, 4, age=61)
        return said(rank, 3, experts, group("w", range(3), 4, 4), device="busy")

    assert found(*map(member, range(3))) == ("skipped_collective", [2])


@pytest.mark.parametrize(("timed_out", "kind"), [(True, "cycle"), (False, "unknown")])
def test_sends_that_cross_are_a_cycle_only_after_a_timeout(timed_out, kind):
    def stage(rank):
        pending = [Operation(0, n, peer=1 - rank, timed_out=timed_out) for n in ("send", "recv")]
        return said(rank, 2, group("pp", [0, 1], 0, *pending))

    assert found(stage(0), stage(1)) == (kind, [])


@pytest.mark.parametrize(
    ("other", "right"), [("[9]", ("mismatched_collective", [])), ("[8]", ("killed", [2]))]
)
def test_a_rank_that_died_in_a_gather_of_unequal_sizes_is_not_blamed(other, right):
    gathers = [Operation(5, "all_gather", sizes) for sizes in ("[8]", other)]
    assert (
        found(*(said(r, 3, group("w", range(3), 5, gathers[r])) for r in (0, 1)), dead=[2]) == right
    )


def test_a_silent_rank_whose_connection_closed_first_has_died():
    victim = said(0, 2, group("w", [0, 1], 5, 5, age=0), error="closed", error_is="symptom")
    assert (found(victim, first=0), found(victim)) == (("killed", [1]), ("unknown", []))


def test_what_was_missing_is_said():
    blind = said(0, 3, group("w", range(3), 5), has_recorder=False, device="busy", gave_up=True)
    diagnosis = analyse([blind, said(1, 3, group("w", range(3), 4))], Absence()).diagnosis
    assert diagnosis.culprits == [1]
    assert diagnosis.summary.endswith(
        "Rank 2 gave no evidence. Torch's flight recorder was off on rank 0."
    )


def test_a_network_error_with_everyone_present_blames_nobody():
    evidence = [said(r, 2, group("w", [0, 1], 5, 5), network_error="it broke") for r in (0, 1)]
    assert found(*evidence) == ("network_error", [])


@pytest.mark.slow
def test_a_chain_through_4096_ranks_ends_at_its_start():
    def stage(rank):
        receive = [Operation(0, "recv", peer=rank - 1, age=60)] * bool(rank)
        return said(rank, 4096, group("pp", range(4096), 0, *receive))

    assert found(*map(stage, range(4096))) == ("hung", [0])


def test_a_peers_text_stays_one_bounded_line():
    nasty = "\x1b[2J\nnccl-teardown: forged" * 500
    waiter = said(0, 2, group(nasty, [0, 1], 5, Operation(5, nasty, age=60)), where=nasty)
    culprit = Evidence(1, 2, nasty, where=nasty, groups=(group(nasty, [0, 1], 4),))
    summary = analyse([waiter, culprit], Absence()).diagnosis.summary
    assert summary.isprintable() and len(summary) < 2000


def test_evidence_is_bounded_and_comes_back_the_same():
    small = said(0, 2, group("w", [0, 1], 5, 5), stack=("f (a.py:1)",))
    assert Evidence.from_dict(json.loads(small.encode()) | {"later": 1}) == small
    text = said(0, 2, *(group(str(n), [0, 1], 5, 5) for n in range(5000))).encode()
    assert len(text) <= MAX_BYTES and not Evidence.from_dict(json.loads(text)).all_groups


@pytest.mark.parametrize(
    "damage",
    [
        {"rank": 9},
        {"phase": 1},
        {"stack": [1]},
        {"groups": [[1]]},
        {"groups": [["k", "l", "0-9999999", 1, [], None, False]]},
    ],
)
def test_damaged_evidence_is_refused(damage):
    with pytest.raises(ValueError, match="damaged evidence"):
        Evidence.from_dict({"rank": 0, "size": 2} | damage)


@given(st.sets(st.integers(0, 70), min_size=1))
def test_members_are_packed_exactly(members):
    assert ranks.unpack(ranks.pack(sorted(members))) == members


CLOSED = "[gloo/transport/tcp/pair.cc:561] Connection closed by peer"


def raised(text, by):
    """A RuntimeError with the traceback of one that this module, or native code, has raised."""
    native = "ctypes.pythonapi.PyErr_SetString(ctypes.py_object(RuntimeError), text.encode())"
    try:
        code = native if by == "native code" else "raise RuntimeError(text)"
        exec(code, {"__name__": by, "ctypes": ctypes, "text": text})
    except RuntimeError as error:
        return error


def wrapped(inner, outer):
    outer.__context__ = inner
    return outer


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (ValueError("bad"), "cause"),
        (ConnectionResetError("Connection reset by peer"), "cause"),
        (RuntimeError("DataLoader timed out after 5 seconds"), "cause"),
        (raised(CLOSED, by="torch.distributed.distributed_c10d"), "symptom"),
        (raised(CLOSED, by="native code"), "symptom"),
        (raised(CLOSED, by="__main__"), "cause"),
        (raised("The read operation timed out", by="native code"), "cause"),
        (wrapped(raised("NCCL operation timed out", by="native code"), SystemExit(1)), "timeout"),
        (wrapped(raised(CLOSED, by="native code"), OSError(f"step failed: {CLOSED}")), "symptom"),
        (wrapped(raised(CLOSED, by="native code"), OSError("the disk is full")), "cause"),
        (nt.PeerFailedError(1, "boom"), "symptom"),
    ],
)
def test_an_error_that_only_reports_a_peers_absence_is_a_symptom(error, kind):
    assert errors.classify(error)[0] == kind
