"""A new world after the last one ended without our teardown, on the simulated device."""

import os
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

from nccl_teardown._cli.launch import free_port
from support import rank
from support.launcher import run


@pytest.mark.slow
@pytest.mark.parametrize("under_torchrun", [True, False])
def test_after_torchs_own_abort_and_with_fewer_ranks(ranks, under_torchrun):
    def main():
        for attempt, size in enumerate([3, 3, 3, 2]):
            if rank.index < size:
                time.sleep(0.7 * (rank.index == attempt % 2))
                torch.cuda.set_device(rank.index)
                dist.init_process_group("nccl", rank=rank.index, world_size=size)
                dist.all_reduce(values := torch.ones(1, device="cuda"))
                assert values.item() == size
                try:
                    raise KeyError
                except KeyError:
                    if attempt == 0:
                        dist.distributed_c10d._abort_process_group()
                if attempt > 0:
                    dist.distributed_c10d._abort_process_group()

    (
        ranks.on_nodes(main, [3], runner=[]) if under_torchrun else ranks(main, size=3, runner=[])
    ).succeed(90)


@pytest.mark.slow
def test_a_restart_on_two_nodes_reads_nothing_of_the_last_attempt(ranks):
    """As under torchrun, whose store stays and whose nodes count restarts differently."""

    def main(late, dies):
        time.sleep(1.5 * (rank.index == late))
        if rank.index == dies:
            os._exit(3)
        if dies is not None:
            threading.Timer(2, os._exit, [4]).start()
        rank.init("cpu:gloo,cuda:nccl")
        dist.all_reduce(values := torch.ones(1))
        assert values.item() == rank.size
        if late is None:
            os._exit(5)

    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    env = {
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_MAX_RESTARTS": "9",
        "TORCHELASTIC_RESTART_COUNT": "{rank}",
        "LOCAL_WORLD_SIZE": "1",
    }
    for size, late, dies in [
        (3, None, None),
        (3, None, 0),
        (3, 0, None),
        (3, None, 2),
        (2, 1, None),
    ]:
        job = ranks(main, size=size, env=env, runner=[], late=late, dies=dies)
        job.wait() if late is None else job.succeed()


@pytest.mark.slow
def test_two_real_agents_restart(tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, time\nfrom support import rank\n"
        "first = not os.path.exists(f'ran-{rank.index}')\n"
        "open(f'ran-{rank.index}', 'w'), os.makedirs(str(first), exist_ok=True)\n"
        "os.chdir(str(first))\n"
        "time.sleep(2 * (not first and rank.index == 0))\n"
        "rank.init('gloo')\n"
        "assert not (first and rank.index == 1)\n"
        "rank.stall(backend='gloo').wait()\n"
    )
    agent = (
        f"{sys.executable} -m torch.distributed.run --nnodes=2 --max-restarts=1 "
        f"--master-addr=127.0.0.1 --master-port={free_port()} --node-rank=%d "
        "-m nccl_teardown run train.py"
    )
    both = f"{agent % 0} & {agent % 1} && wait $!"
    result = run("sh", "-c", both, simulated=True, limit=200, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert len(list(tmp_path.glob("False/met-*"))) == 2
