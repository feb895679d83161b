"""Seeded faults under the runner, with the real NCCL on the simulated device.

Replay one run with `pytest tests/campaign --first-seed SEED --faults 1`.
"""

import json
import os
import random
import signal
import threading
import time

import pytest
import torch.distributed as dist

import nccl_teardown as nt
from nccl_teardown._cli.simulate import RANKS_PER_HOST
from support import rank
from support.launcher import NCCL_LOG, QUIET_WATCHDOG

FAULTS = ["kill", "freeze", "late", "raise", "store-dies", "store-freezes", "SIGTERM", "SIGINT"]
PHASES = ["training", "hooks", "peers", "drain", "agree", "free", "clear"]
TIMEOUT, PEER_TIMEOUT = 7, 6
SLACK = 2


def pytest_generate_tests(metafunc):
    first, count = map(metafunc.config.getoption, ("first_seed", "faults"))
    metafunc.parametrize("seed", range(first, first + count))


def plan_for(seed):
    """Any 56 seeds in a row cover each fault at each phase."""
    dice = random.Random(seed)
    size = dice.randint(2, 4)
    return {
        "fault": FAULTS[seed % len(FAULTS)],
        "phase": PHASES[seed % len(PHASES)],
        "world": size,
        "victim": dice.randrange(size),
        "stuck": dice.randrange(size) if dice.random() < 0.25 else None,
        "backend": dice.choice(["nccl", "cpu:gloo,cuda:nccl"]),
        "delay": dice.random() * 0.02,
        "wake": dice.random() < 0.5,
        "pipeline": dice.random() < 0.5,
        "per_host": dice.choice([size, 2, 1]),
    }


def main(fault, phase, world, victim, stuck, backend, delay, wake, pipeline, per_host):
    import concurrent.futures

    from nccl_teardown._world.teardown import GroupTeardown
    from nccl_teardown._world.world import World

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
        time.sleep(0.05)

    def entering(self, name, original=GroupTeardown._phase):
        strike(name)
        return original(self, name)

    def timed(*arguments, original=World.tear_down):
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

    def fail(*_):  # As a signal handler, so that it is raised on the main thread at any phase.
        raise RuntimeError("injected")

    calls, saving = [], concurrent.futures.Future()
    GroupTeardown._phase, World.tear_down = entering, timed
    signal.signal(signal.SIGUSR1, fail)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    rank.size = world
    store = dist.TCPStore(*address) if fault.startswith("store") else None
    groups = rank.init(backend, 1, store=store, rank=rank.index, world_size=world)
    if pipeline:
        rank.pass_along(groups[1])
    if rank.index == stuck and pipeline:  # Its neighbour never sends.
        neighbour = rank.index - 1 if rank.index else 1
        dist.batch_isend_irecv([dist.P2POp(dist.irecv, rank.tensor(), neighbour, groups[1])])
    elif rank.index == stuck:
        rank.stall(groups[1])
    nt.before_teardown(lambda: strike("hooks"))
    nt.track(saving)
    threading.Thread(target=save, daemon=True).start()
    rank.note(ending=time.time())
    strike("training")


def check_report(process, report, plan):
    """Against NCCL's own log, which also shows a double free, and against the rank's clock."""
    frees, outcomes = process.frees, [result.outcome for result in report.results]
    assert len(outcomes) == 2 and "failed" not in outcomes
    abandoned = outcomes.count("abandoned")  # Those may yet have been freed, after the deadline.
    assert 2 - abandoned <= len(frees) <= 2
    assert outcomes.count("destroyed") <= frees.count("Destroy")
    # After a verdict to destroy, a fault can still abort the Gloo half of a group.
    aborts = [result.reason for result in report.results if result.outcome == "aborted"]
    if "gloo" in plan["backend"] and plan["phase"] in PHASES[4:] and "store" not in plan["fault"]:
        gloo_alone = ("interrupted", "error", "peer_aborted", "grace_expired")
        aborts = [reason for reason in aborts if reason not in gloo_alone]
    assert len(aborts) <= frees.count("Abort")
    assert plan["stuck"] is None or frees.count("Destroy") < 2, "stuck work was destroyed"
    if any(result.reason == "deadline" for result in report.results):
        # Only a rank that is lost after its vote to destroy can hold a free.
        assert plan["phase"] in PHASES[4:] and plan["fault"] in ("kill", "freeze", "SIGTERM")
    if any(result.reason != "process_exit" for result in report.results):
        own_wait = min(report.phases.get("peers", 0), PEER_TIMEOUT)
        assert process.notes["longest_call"] < own_wait + TIMEOUT + SLACK


@pytest.mark.timeout(600)
def test_the_promise_holds(ranks, seed):
    plan = plan_for(seed)
    fault, world, victim = plan["fault"], plan["world"], plan["victim"]
    flags = [f"--teardown-timeout={TIMEOUT}", f"--peer-timeout={PEER_TIMEOUT}", "--report-dir=."]
    flags += ["--wake-proxies"] * plan["wake"]
    size = world + fault.startswith("store")
    variables = NCCL_LOG | {RANKS_PER_HOST: str(plan["per_host"])}
    variables |= QUIET_WATCHDOG if plan["per_host"] < world else {}
    job = ranks(main, size=size, runner=flags, env=variables, **plan)
    living = [index for index in range(world) if (fault, index) != ("freeze", victim)]
    job.wait(150, ranks=living)
    job.wait_for_note("struck", victim)
    print(plan, job)

    for process in (job[index] for index in living):
        if (fault, process.index) == ("kill", victim):
            continue
        by_signal = {"SIGINT": (130, -signal.SIGINT), "SIGTERM": (143,)}.get(fault, ())
        assert process.code in (0, 1, *by_signal), "it crashed"
        assert process.ended_at - process.notes["ending"] < PEER_TIMEOUT + TIMEOUT + 20
        assert process.index not in job.leftovers()
        data = json.loads((job.folder / f"rank-{process.index}.json").read_text())
        check_report(process, nt.Report.from_dict(data), plan)
        assert (job.folder / f"saved-{process.index}").exists(), "a save was lost"
        assert process.code != 0 or data["error"] is None, "a failure exited 0"
        if fault == "late":
            assert process.code == 0
            assert data["clean"] or plan["stuck"] is not None or plan["phase"] in PHASES[2:]
        elif fault != "freeze" and "store" not in fault and plan["phase"] in PHASES[:2]:
            if (fault, victim) == ("kill", 0):  # The store went with it, so nobody can be told.
                assert "store_lost" in [result["reason"] for result in data["results"]]
            elif fault == "kill":  # Like os._exit(0), so it fails no rank that has finished.
                assert not data["clean"]
            else:
                assert process.code != 0, "a peer's failure exited 0"
    if fault.startswith("SIG") or fault == "raise":
        assert job[victim].code != 0, "a failure exited 0"
