"""Rank 0 hosts the store and exits normally when its own work is done, while the other ranks still
need the store. After pytorch/pytorch#67204."""

import time
from datetime import timedelta

import torch
import torch.distributed as dist

RANKS = 3
LAUNCHER = "direct"
CULPRITS = [0]
ALSO_RIGHT = []


def main():
    dist.init_process_group("gloo", timeout=timedelta(seconds=10))
    store = dist.distributed_c10d._get_default_store()
    weights = torch.ones(16, 16)
    for _ in range(4):
        dist.all_reduce(weights)
    files = 2 if dist.get_rank() == 0 else 1000
    for _ in range(files):
        torch.randn(8, 16).matmul(weights)
        time.sleep(0.2)
        store.add("files_scored", 1)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
