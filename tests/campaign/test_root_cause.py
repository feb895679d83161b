"""Whom torchrun blames, on Gloo and on the real NCCL on the simulated device.

Replay one run with `pytest tests/campaign/test_root_cause.py -m slow --first-seed SEED --blames 1`.
"""

import concurrent.futures
import random
import sys

import pytest

from nccl_teardown._cli import launch
from support.launcher import TESTS, root_cause, run

PROGRAM = """
import os, sys, time, torch, torch.distributed as dist
import nccl_teardown as nt
from torch.distributed.elastic.multiprocessing.errors import record
from support import rank

def train():
    rank.init({backend!r})
    try:
        if rank.index == {culprit}:
            time.sleep({delay})
            if {save}:
                rank.slow_save({save})
            raise {error}
        for _ in range(3):
            dist.all_reduce(rank.tensor({backend!r}))
            if {backend!r} == "nccl":
                torch.cuda.synchronize()
    finally:
        if {destroys}:
            dist.destroy_process_group()

main = nt.guard(on_peer_failure={action!r})(train) if {guarded} else train
(record(main) if {recorded} else main)()
"""
ERRORS = [("ValueError('bad' + ' batch')", "ValueError: bad batch", 1)] * 2
ERRORS += [("SystemExit(7)", "SystemExit: 7", 7)]


def pytest_generate_tests(metafunc):
    first, count = map(metafunc.config.getoption, ("first_seed", "blames"))
    metafunc.parametrize("seed", range(first, first + count))


@pytest.mark.slow
def test_each_nodes_summary_names_the_culprit(tmp_path, seed):
    dice = random.Random(seed)
    nodes = dice.choice([[[2], [3]], [[1, 2], [2, 1], [2, 2]]][seed % 2])
    (error, words, code), culprit = dice.choice(ERRORS), dice.randrange(sum(nodes))
    plan = {
        "backend": dice.choice(["nccl", "gloo"]),
        "culprit": culprit,
        "error": error,
        "delay": dice.random(),
        "save": dice.choice([0, 0, 1.5]),
        "destroys": dice.random() < 0.4,
        "recorded": dice.random() < 0.5,
        "guarded": dice.random() < 0.3,
        # On another node, nothing but the group's timeout would end a blocked rank that reports.
        "action": "exit" if len(nodes) > 1 else dice.choice(["exit", "report"]),
    }
    (tmp_path / "train.py").write_text(PROGRAM.format(**plan))
    port, by_c10d = launch.free_port(), dice.random() < 0.4 and len(set(nodes)) == 1

    def agent(node):
        options = [f"--nproc-per-node={nodes[node]}", f"--nnodes={len(nodes)}"]
        if by_c10d:
            options += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"]
            options += ["--local-addr=127.0.0.1", f"--rdzv-conf=is_host={int(node == 0)}"]
        else:
            options += ["--master-addr=127.0.0.1", f"--master-port={port}", f"--node-rank={node}"]
        options += [] if plan["guarded"] else ["-m", "nccl_teardown", "run"]
        # Most of the time goes into imports, so only every fifth run has them on each rank.
        torchrun = [TESTS / "support" / "agent.py"] if seed % 5 else ["-m", "torch.distributed.run"]
        command = [sys.executable, *torchrun, *options, "train.py"]
        variables = {"NCCL_HOSTID": f"node-{node}", "TMPDIR": str(tmp_path)}
        return run(*command, simulated=True, limit=200, env=variables, cwd=tmp_path).stderr

    with concurrent.futures.ThreadPoolExecutor() as pool:
        logs = list(pool.map(agent, range(len(nodes))))
    print(nodes, by_c10d, plan, *logs, sep="\n")
    summaries = [root_cause(log) for log in logs]
    assert (culprit, code) in [summary[:2] for summary in summaries]
    for _, _, text in summaries:
        assert text.startswith(f"rank {culprit} failed: {words}") and "in train" in text
