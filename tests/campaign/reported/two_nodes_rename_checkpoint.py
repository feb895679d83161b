"""The first rank of each node renames the finished checkpoint, although the nodes share one file
system. The slower of the two finds it gone. After allenai/OLMo#894."""

import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

RANKS = 4
LAUNCHER = "torchrun"
CULPRITS = [2]
ALSO_RIGHT = [[0, 2]]


def save(weights, rank, step):
    staging = Path(f"step{step}-tmp")
    staging.mkdir(exist_ok=True)
    torch.save(weights, staging / f"shard{rank}.pt")
    dist.barrier()
    node, place = divmod(rank, 2)
    if place == 0:
        time.sleep(node * 1.0)  # The second node's mount is slower.
        staging.replace(f"step{step}")
    dist.barrier()


def main():
    dist.init_process_group("gloo", timeout=timedelta(seconds=10))
    weights = torch.ones(256)
    for step in range(1, 9):
        dist.all_reduce(weights)
        if step % 4 == 0:
            save(weights, dist.get_rank(), step)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
