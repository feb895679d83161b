"""Incidents whose cause is known, under the runner, on Gloo and on the real NCCL on the timed
device. `explain` must name the culprit, and nobody else.

Replay one with `pytest tests/campaign/test_incidents.py -m slow --first-seed SEED --incidents 1`.
"""

import os
import random
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist

import nccl_teardown as nt
from nccl_teardown._cli import report_diagnosis, report_folder
from nccl_teardown._cli.simulate import RANKS_PER_HOST
from support import rank

# Each incident: the kinds that are right for it, and words that the summary must have.
INCIDENTS = {
    "raises": ("exception", "bad batch"),
    "hangs": ("hung", "next_batch"),
    "killed": ("killed", "killed"),
    "skips-last": ("skipped_collective uneven_batches", '"odd"|"even"'),
    "healthy": ("healthy", "ended well"),
    "out-of-batches": ("uneven_batches", "all_reduce"),
    "hangs-in-chain": ("hung", "next_batch"),
    "frozen": ("frozen", "stopped"),
    "blocked-finally": ("exception", "bad batch"),
    "mismatches": ("mismatched_collective", "broadcast"),
    "hangs-in-pipeline": ("hung", "recv"),
    "slow": ("healthy", "ended well"),
    "exits": ("exception", "exited with 7"),
    "skips-midway": ("skipped_collective", "never joined"),
    "ring": ("cycle", "wait for each other"),
    "slow-save": ("save", "write_shard"),
    "failed-save": ("save", "disk full"),
    "preempted": ("signal", "SIGTERM"),
    "extra-batch": ("uneven_batches", "no other member"),
    "store-lost": ("store_lost", "store"),
    "device-error": ("device_error", "CUDA"),
    "kernel": ("kernel", "NCCL"),
    "graph": ("cuda_graph", "CUDA graph"),
}
NEED_A_DEVICE = ("device-error", "kernel", "graph")
BLAMELESS = ("healthy", "slow", "preempted", "store-lost")


def pytest_generate_tests(metafunc):
    first, count = map(metafunc.config.getoption, ("first_seed", "incidents"))
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(first, first + count))


def plan_for(seed):
    dice, incident = random.Random(seed), list(INCIDENTS)[seed % len(INCIDENTS)]
    size = dice.choice(
        [4, 4, 5, 6, 8] if "chain" in incident or "last" in incident else [3, 3, 4, 5, 8]
    )
    return {
        "incident": incident,
        "world": size,
        "culprit": dice.randrange(size),
        "backend": "nccl" if incident in NEED_A_DEVICE else dice.choice(["nccl", "nccl", "gloo"]),
        "steps": dice.randint(1, 3),
        "per_host": dice.choice([size, size, 2]),
        "holds_gil": dice.random() < 0.75,  # Of those on NCCL, and so half of all.
    }


def main(incident, world, culprit, backend, steps, per_host, holds_gil):
    import ctypes
    from datetime import timedelta

    def wait():
        if backend == "nccl" and holds_gil and rank.index != culprit:
            ctypes.PyDLL(None).cudaDeviceSynchronize()
        elif backend == "nccl":
            torch.cuda.synchronize()

    def reduce(group=None):
        backend == "nccl" and x.add_(1)
        dist.all_reduce(x, group=group)
        wait()

    def next_batch():
        time.sleep(300)

    def write_shard():
        time.sleep(300)

    def flush():
        raise OSError("disk full")

    if rank.index == world:  # Stands for a store of the program's own.
        address = ("127.0.0.1", int(os.environ["MASTER_PORT"]))
        store = dist.TCPStore(*address, is_master=True, wait_for_workers=False)
        rank.until(lambda: os.path.exists("ready"), 300)
        os._exit(0)
    rank.size, me, is_culprit = world, rank.index, rank.index == culprit
    store = (
        dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"])) if "store" in incident else None
    )
    (everyone,) = rank.init(backend, store=store, rank=me, world_size=world)
    holds_gil and rank.until_signed_in()
    x, groups = rank.tensor(backend), [everyone]
    if incident in ("skips-last", "hangs-in-chain"):
        halves = [
            dist.new_group(range(i, world, 2), group_desc=n) for i, n in enumerate(["even", "odd"])
        ]
        groups.append(halves[me % 2])
    elif incident in ("skips-midway", "blocked-finally", "graph"):
        groups.append(dist.new_group(group_desc="metrics"))
    for _ in range(steps):
        for group in groups[::-1]:
            reduce(group)
    if incident in ("hangs-in-pipeline", "ring"):  # The first use of a peer makes its connection.
        # Gloo's receives keep the timeout with which their group was made.
        stages = dist.new_group(timeout=timedelta(seconds=6)) if backend == "gloo" else None
        for sender in range(world):
            if me in (sender, (sender + 1) % world):
                dist.send(x, (me + 1) % world) if me == sender else dist.recv(x, sender)
                wait()
    if incident == "kernel":  # A communicator that nobody owns stands for any other kernel.
        raw = rank.raw()
        other = raw.connect("other", blocking=True)
    rank.meet()
    open("ready", "w").close()
    if incident.startswith("hangs") or incident in (
        "frozen",
        "killed",
        "skips-midway",
        "ring",
        "slow-save",
    ):
        for group in groups:
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=4), group)

    if incident == "hangs-in-pipeline":
        next_batch() if is_culprit else dist.recv(x, (me - 1) % world, stages)
        wait()
    elif incident == "ring":
        dist.recv(x, (me - 1) % world, stages)
        wait()
    elif incident == "blocked-finally":
        try:
            if is_culprit:
                raise ValueError("bad" + " batch")
            reduce(groups[1])
        finally:
            reduce()
    elif incident == "skips-last":
        is_culprit or dist.all_reduce(x, group=groups[1], async_op=backend == "nccl")
    elif incident == "skips-midway":
        is_culprit or reduce(groups[1])
        reduce()
    elif incident == "mismatches":
        dist.broadcast(x, 0, async_op=True) if is_culprit else dist.all_reduce(x, async_op=True)
        is_culprit or dist.all_reduce(x, async_op=True)
    elif incident in ("out-of-batches", "extra-batch"):
        if is_culprit == (incident == "extra-batch"):
            reduce()
    elif incident == "preempted":
        time.sleep(1 + 2 * is_culprit)
        dist.all_reduce(x, async_op=True)
        time.sleep(1.5 - 1.5 * is_culprit)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(30)
    elif incident == "store-lost":
        time.sleep(1)
    elif incident == "graph":
        import inspect

        class Unseen(torch.cuda.CUDAGraph):  # A graph whose capture was seen would just be reset.
            capture_begin = inspect.unwrap(torch.cuda.CUDAGraph.capture_begin)

        graph = rank.kept = Unseen()
        with torch.cuda.graph(graph):
            dist.all_reduce(x, group=groups[1])
        is_culprit or graph.reset()
        nt.destroy_process_group(groups[1], timeout=5, peer_timeout=60)
        rank.meet()
    elif incident == "kernel":
        if is_culprit:
            raw.all_reduce(other)
        other._raw._context.communicators.discard(other._raw)
        other._native.disown()
    elif incident == "failed-save":
        is_culprit and nt.before_teardown(flush)
    else:
        if is_culprit:
            if incident == "raises":
                raise ValueError("bad" + " batch")
            if incident == "slow-save":
                with nt.saving(timeout=1):
                    write_shard()
            {
                "exits": lambda: sys.exit(7),
                "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
                "frozen": lambda: os.kill(os.getpid(), signal.SIGSTOP),
                "slow": lambda: time.sleep(12),
                "healthy": lambda: None,
                "device-error": lambda: rank.device.simulatedStickyError(),
            }.get(incident, next_batch)()
        for group in groups[::-1]:
            reduce(group)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_explain_names_the_culprit(ranks, seed):
    plan = plan_for(seed)
    incident, size, culprit = plan["incident"], plan["world"], plan["culprit"]
    if incident in ("killed", "frozen"):  # Rank 0 runs the store, whose loss is another incident.
        culprit = plan["culprit"] = max(culprit, 1)
    flags = ["--report-dir=reports", "--preempt-timeout=6", "--teardown-timeout=10"]
    flags.append("--peer-timeout=20")  # For work that may only be slow, and ranks that still work.
    variables = {RANKS_PER_HOST: str(plan["per_host"]), "TORCH_NCCL_DUMP_ON_TIMEOUT": "0"}
    variables |= {
        "SIMULATED_KERNEL_MICROSECONDS": "50000",
        "SIMULATED_COLLECTIVE_MICROSECONDS": "20000",
    }
    job = ranks(main, size=size + (incident == "store-lost"), runner=flags, env=variables, **plan)
    job.wait(120, ranks=[r for r in range(size) if (incident, r) != ("frozen", culprit)])
    if incident == "store-lost":
        (job.folder / "reports" / f"rank-{size}.json").unlink()
    found = report_diagnosis.diagnose(report_folder.read(job.folder / "reports"))
    print(plan, found, job, sep="\n")

    right = [] if incident in BLAMELESS else list(range(size)) if incident == "ring" else [culprit]
    assert found.culprits in ([], right), f"wrong culprit: {incident}: {found!r}"
    assert found.culprits == right, f"no culprit: {incident}: {found!r}"
    kinds, words = INCIDENTS[incident]
    assert found.kind in kinds.split(), f"wrong kind: {incident}: {found!r}"
    assert any(word in found.summary for word in words.split("|")), f"{incident}: {found!r}"


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("incident", ["kernel", "graph"])
def test_what_holds_a_device_is_named(ranks, incident):
    test_explain_names_the_culprit(ranks, list(INCIDENTS).index(incident))
