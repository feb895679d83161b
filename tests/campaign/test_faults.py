"""Seeded faults under the runner, with the real NCCL on the simulated device.

Replay one run with `pytest tests/campaign --first-seed SEED --faults 1`.
"""

import json
import os
import random
import signal
import time

import pytest
import torch.distributed as dist

import nccl_teardown as nt
from support import rank
from support.launcher import NCCL_LOG

FAULTS = ["kill", "freeze", "late", "raise", "store-dies", "store-freezes", "SIGTERM", "SIGINT"]
PHASES = ["training", "hooks", "peers", "drain", "agree", "free", "clear"]
TIMEOUT, PEER_TIMEOUT = 5, 6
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
    }


def main(fault, phase, world, victim, stuck, backend, delay, wake):
    import concurrent.futures

    from nccl_teardown._groups.teardown import GroupTeardown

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
        if fault == "raise":
            raise RuntimeError("injected")
        if fault == "late":
            time.sleep(1.5)
        elif not fault.startswith("store"):
            name = {"kill": "SIGKILL", "freeze": "SIGSTOP"}.get(fault, fault)
            os.kill(os.getpid(), getattr(signal, name))
        time.sleep(0.05)

    def entering(self, name, original=GroupTeardown._phase):
        strike(name)
        return original(self, name)

    def save():
        time.sleep(0.2)
        open(f"saved-{rank.index}", "w").close()

    GroupTeardown._phase = entering
    signal.signal(signal.SIGINT, signal.default_int_handler)
    rank.size = world
    store = dist.TCPStore(*address) if fault.startswith("store") else None
    groups = rank.init(backend, 1, store=store, rank=rank.index, world_size=world)
    if rank.index == stuck:
        rank.stall(groups[1])
    nt.track(concurrent.futures.ThreadPoolExecutor().submit(save))
    nt.before_teardown(lambda: strike("hooks"))
    rank.note(ending=time.time())
    strike("training")


def check_report(process, report):
    """Against NCCL's own log, which also shows a double free."""
    frees, outcomes = process.frees, [result.outcome for result in report.results]
    released = sum(result.released for result in report.results)
    assert len(report.results) == 2 and released <= len(frees) <= 2
    assert frees.count("Destroy") >= outcomes.count("destroyed")
    own_wait = report.phases.get("peers", 0)
    assert own_wait < PEER_TIMEOUT + SLACK and report.seconds - own_wait < TIMEOUT + SLACK


@pytest.mark.timeout(600)
def test_the_promise_holds(ranks, seed):
    plan = plan_for(seed)
    fault, world, victim = plan["fault"], plan["world"], plan["victim"]
    flags = [f"--teardown-timeout={TIMEOUT}", f"--peer-timeout={PEER_TIMEOUT}", "--report-dir=."]
    flags += ["--wake-proxies"] * plan["wake"]
    size = world + fault.startswith("store")
    job = ranks(main, size=size, runner=flags, env=NCCL_LOG, **plan)
    living = [index for index in range(world) if (fault, index) != ("freeze", victim)]
    job.wait(150, ranks=living)
    job.wait_for_note("struck", victim)
    job.kill()
    print(plan, job)

    for process in (job[index] for index in living):
        if (fault, process.index) == ("kill", victim):
            continue
        assert process.code in (0, 1, 143, -signal.SIGINT), "it crashed"
        assert process.ended_at - process.notes["ending"] < PEER_TIMEOUT + TIMEOUT + 20
        data = json.loads((job.folder / f"rank-{process.index}.json").read_text())
        check_report(process, nt.Report.from_dict(data))
        assert (job.folder / f"saved-{process.index}").exists(), "a save was lost"
        assert process.code != 0 or data["error"] is None, "a failure exited 0"
        if fault == "late":
            assert process.code == 0
            assert data["clean"] or plan["stuck"] is not None or plan["phase"] in PHASES[2:]
    if fault.startswith("SIG") or (fault == "raise" and plan["phase"] in PHASES[:2]):
        assert job[victim].code != 0, "a failure exited 0"
    assert job.leftovers() == []
