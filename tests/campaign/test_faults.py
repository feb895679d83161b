"""Seeded faults under the runner, with and without torchrun, with the real NCCL on the simulated
device.

Replay one run with `pytest tests/campaign/test_faults.py -m slow --first-seed SEED --faults 1`.
"""

import json
import os
import random
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import nccl_teardown as nt
from nccl_teardown._cli.simulate import RANKS_PER_HOST
from support import rank
from support.launcher import NCCL_LOG

FAULTS = ["kill", "freeze", "late", "raise", "store-dies", "store-freezes", "SIGTERM", "SIGINT"]
PHASES = ["training", "hooks", "peers", "drain", "agree", "free", "clear"]
TIMEOUT, PEER_TIMEOUT, HOOK_TIMEOUT = 7, 6, 12
SLACK = 2


def pytest_generate_tests(metafunc):
    first, count = map(metafunc.config.getoption, ("first_seed", "faults"))
    metafunc.parametrize("seed", range(first, first + count))


def plan_for(seed):
    """Any 56 seeds in a row cover each fault at each phase."""
    dice = random.Random(seed)
    fault, size = FAULTS[seed % len(FAULTS)], dice.choice([2, 2, 3, 3, 4, 4, 4, 8])
    stuck = dice.randrange(size) if dice.random() < 0.25 else None
    # A frozen agent could not say how its ranks ended, and a dead one takes its ranks along.
    agents = {"store-freezes": [0], "store-dies": [0, 2]}.get(fault, [0, 1, 2, 2])
    nodes = [[], [size], [size // 2, size - size // 2]][dice.choice(agents)]
    return {
        "fault": fault,
        "phase": PHASES[seed % len(PHASES)],
        "world": size,
        "victim": dice.randrange(size),
        "stuck": stuck,
        "backend": dice.choice(["nccl", "cpu:gloo,cuda:nccl"]),
        "delay": dice.random() * 0.02,
        "wake": dice.random() < 0.5,
        "pipeline": dice.random() < 0.5,
        "per_host": dice.choice([size, 2, 1]),
        "agents": nodes,
        "hook_reduces": stuck is None and dice.random() < 0.4,
    }


def main(
    fault, phase, world, victim, stuck, backend, delay, pipeline, agents, hook_reduces, **rest
):
    import concurrent.futures

    from nccl_teardown._teardown import ending
    from nccl_teardown._teardown.teardown import GroupTeardown

    address = ("127.0.0.1", int(os.environ["MASTER_PORT"]))
    if rank.index == world:  # Stands for torchrun's agent.
        store = dist.TCPStore(*address, is_master=True, wait_for_workers=False)
        rank.until(lambda: os.path.exists("fault") and fault.startswith("store"), 300)
        os.kill(os.getpid(), signal.SIGKILL if fault == "store-dies" else signal.SIGSTOP)

    def strike(now):
        if now != phase or rank.index != victim or os.path.exists("fault"):
            return
        time.sleep(delay)
        rank.note(struck=time.time())
        open("fault", "w").close()
        if fault == "late":  # Past grace, where peer_timeout covers that.
            time.sleep(5 if now in ("training", "hooks") else 1.5)
        elif not fault.startswith("store"):
            name = {"kill": "SIGKILL", "freeze": "SIGSTOP", "raise": "SIGUSR1"}.get(fault, fault)
            os.kill(os.getpid(), getattr(signal, name))
        # The vote follows a drain at once, and the main thread may need a while to see a signal.
        time.sleep(0.5 if now in ("drain", "peers") and fault != "late" else 0.05)

    def entering(self, name, original=GroupTeardown._phase):
        if name == "agree":  # A rank whose work is done meets its peers by voting.
            strike("peers")
        strike(name)
        return original(self, name)

    def timed(*arguments, original=ending.tear_down):
        began = time.monotonic()
        try:
            return original(*arguments)
        finally:
            calls.append(time.monotonic() - began)
            rank.note(longest_call=max(calls))

    def save():  # On a daemon thread, so only the teardown can wait for it.
        time.sleep(1.2)
        open(f"saved-{rank.index}", "w").close()
        saving.set_result(None)

    def hook():
        strike("hooks")
        if hook_reduces:
            open(f"joined-{rank.index}", "w").close()
            dist.all_reduce(rank.tensor())
            torch.cuda.synchronize()
            rank.note(garbage=not all(os.path.exists(f"joined-{peer}") for peer in range(world)))

    def fail(*_):  # As a signal handler, so that it is raised on the main thread at any phase.
        raise RuntimeError("injected")

    calls, saving = [], concurrent.futures.Future()
    GroupTeardown._phase, ending.tear_down = entering, timed
    signal.signal(signal.SIGUSR1, fail)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    rank.size = world
    store = dist.TCPStore(*address) if fault.startswith("store") and not agents else None
    groups = rank.init(backend, 1, store=store, rank=rank.index, world_size=world)
    if pipeline:
        rank.pass_along(groups[1])
    if rank.index == stuck and pipeline:  # Its neighbour never sends.
        neighbour = rank.index - 1 if rank.index else 1
        dist.batch_isend_irecv([dist.P2POp(dist.irecv, rank.tensor(), neighbour, groups[1])])
    elif rank.index == stuck:
        rank.stall(groups[1])
    nt.before_teardown(hook, timeout=rest["hook_timeout"])
    nt.track(saving)
    threading.Thread(target=save, daemon=True).start()
    rank.note(ending=time.time())
    strike("training")


def lost_ranks(plan):
    return ["kill", "freeze", "SIGTERM", *["store-dies"] * bool(plan["agents"])]


def missed_the_verdict(process, plan):
    """The store went while the ranks were reading it, and this one followed its peers' destroy."""
    return "store" in plan["fault"] and "a peer used torch's own destroy" in process.err


def check_report(process, report, plan, is_split):
    """Against NCCL's own log, which also shows a double free, and against the rank's clock."""
    frees, outcomes = process.frees, [result.outcome for result in report.results]
    assert len(outcomes) == 2 and "failed" not in outcomes
    abandoned = outcomes.count("abandoned")  # Those may yet have been freed, after the deadline.
    assert 2 - abandoned <= len(frees) <= 2
    assert outcomes.count("destroyed") <= frees.count("Destroy")
    # After a verdict to destroy, a fault can still abort the Gloo half of a group.
    aborts = [result.reason for result in report.results if result.outcome == "aborted"]
    missed = missed_the_verdict(process, plan)
    # Stuck work uses up grace, and the moment that Gloo then gets can be short on a busy machine.
    disturbs_gloo = is_split or plan["stuck"] is not None or "store" not in plan["fault"]
    if "gloo" in plan["backend"] and plan["phase"] in PHASES[4:] and disturbs_gloo:
        gloo_alone = ["interrupted", "error", "peer_aborted", "grace_expired"]
        gloo_alone += ["peer_missing"] * missed
        aborts = [reason for reason in aborts if reason not in gloo_alone]
    assert len(aborts) <= frees.count("Abort")
    assert plan["stuck"] is None or frees.count("Destroy") < 2, "stuck work was destroyed"
    for result in (result for result in report.results if result.reason == "deadline"):
        if "would go on with garbage" in result.detail:
            assert plan["hook_reduces"] and any(hook.status == "overran" for hook in report.hooks)
        # torch's abort joins the thread that saves its flight recorder. Otherwise only a rank that
        # is lost after its vote to destroy can hold a free.
        elif not (
            "dumping trace on collective failure" in process.err and "abort()" in result.detail
        ):
            assert plan["phase"] in PHASES[4:] and (missed or plan["fault"] in lost_ranks(plan))
    # A signal stops the main thread inside that call.
    if process.code >= 0 and any(result.reason != "process_exit" for result in report.results):
        own_wait = min(sum(report.phases.get(wait, 0) for wait in ("peers", "drain")), PEER_TIMEOUT)
        assert process.notes["longest_call"] < own_wait + TIMEOUT + SLACK


def start(ranks, plan):
    flags = [f"--teardown-timeout={TIMEOUT}", f"--peer-timeout={PEER_TIMEOUT}", "--report-dir=."]
    flags.append("--wake-proxies" if plan["wake"] else "--no-wake-proxies")
    options = {"runner": flags, "hook_timeout": HOOK_TIMEOUT}
    if plan["agents"]:
        return ranks.on_nodes(main, plan["agents"], env=NCCL_LOG, **options, **plan)
    variables = NCCL_LOG | {RANKS_PER_HOST: str(plan["per_host"])}
    size = plan["world"] + plan["fault"].startswith("store")
    return ranks(main, size=size, env=variables, **options, **plan)


def check_exit_code(process, data, plan):
    fault, early = plan["fault"], plan["phase"] in PHASES[:2]
    assert process.code != 0 or data["error"] is None, "a failure exited 0"
    assert process.code != 0 or process.index != plan["stuck"], "discarded work exited 0"
    if fault == "late" and plan["stuck"] is None:
        assert process.code == 0
        assert data["clean"] or not early
    elif early and fault in ("raise", "SIGTERM", "SIGINT"):
        assert process.code != 0, "the job's failure exited 0"
    elif early and fault == "kill":  # Like os._exit(0), so it fails no rank that has finished.
        assert not data["clean"]
    if process.index == plan["victim"] and fault in ("raise", "SIGTERM", "SIGINT"):
        assert process.code != 0, "a failure exited 0"


def check_root_cause(job, plan):
    """With a second fault, in the form of stuck work, either rank is a right answer."""
    fault, victim = plan["fault"], plan["victim"]
    if fault not in ("raise", "kill", "SIGTERM", "SIGINT") or plan["stuck"] is not None:
        return
    job.wait(60, ranks=[job.node_of[victim]])
    blamed, code, text = job.root_cause(job.node_of[victim])
    assert (blamed, code) == (victim, job.ranks[victim].code), "torchrun blames another rank"
    assert fault != "raise" or 'raise RuntimeError("injected")' in text
    for node in {job.node_of[p.index] for p in job.ranks if p.code} - {job.node_of[victim]}:
        text = job.wait(60, ranks=[node]).root_cause(node)[2]
        # The first node's agent takes the store along, and no rank is left there to say why.
        is_untold = (fault, victim, plan["agents"][0]) == ("kill", 0, 1)
        assert f"rank {victim} failed" in text or (is_untold and "the store is dead" in text)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_promise_holds(ranks, seed):
    plan = plan_for(seed)
    fault, victim, job = plan["fault"], plan["victim"], start(ranks, plan)
    living = [index for index in range(plan["world"]) if (fault, index) != ("freeze", victim)]

    def processes():
        return [(job.ranks if plan["agents"] else job)[index] for index in living]

    if plan["agents"] and fault == "store-dies":
        job.until((job.folder / "fault").exists, 150)
        os.kill(job[0].pid, signal.SIGKILL)
        living = [index for index in living if job.node_of[index]]
    ended = job.until(lambda: all(process.code is not None for process in processes()), 150)
    print(plan, job)
    assert ended and (job.folder / "fault").exists()

    is_split = any(missed_the_verdict(process, plan) for process in processes())
    for process in processes():
        if (fault, process.index) == ("kill", victim):
            continue
        by_signal = {"SIGINT": (130, -signal.SIGINT), "SIGTERM": (-signal.SIGTERM,)}.get(fault, ())
        by_agent = (-signal.SIGTERM,) if plan["agents"] else ()
        assert process.code in (0, 1, *by_signal, *by_agent), "it crashed"
        limit = PEER_TIMEOUT + TIMEOUT + HOOK_TIMEOUT * plan["hook_reduces"] + 20
        assert process.ended_at - process.notes["ending"] < limit
        with pytest.raises(ProcessLookupError):
            os.killpg(process.pid, 0)
        data = json.loads((job.folder / f"rank-{process.index}.json").read_text())
        check_report(process, nt.Report.from_dict(data), plan, is_split)
        assert (job.folder / f"saved-{process.index}").exists(), "a save was lost"
        assert not process.notes.get("garbage"), "a hook went on after an abort"
        check_exit_code(process, data, plan)
    if plan["agents"]:
        check_root_cause(job, plan)
