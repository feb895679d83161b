"""Each rank tests its own validation accuracy against the target. Two ranks stop and exit normally
while the other two train on. After Lightning-AI/pytorch-lightning#379."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

RANKS = 4
LAUNCHER = "torchrun"
CULPRITS = [1, 2]
ALSO_RIGHT = []


def validate(rank, epoch):
    return 0.5 + 0.1 * epoch + [-0.03, 0.02, 0.01, -0.02][rank]


def main():
    dist.init_process_group("gloo", timeout=timedelta(seconds=10))
    rank = dist.get_rank()
    model = DistributedDataParallel(torch.nn.Linear(16, 2))
    for epoch in range(6):
        for _ in range(3):
            model.zero_grad()
            model(torch.randn(8, 16)).sum().backward()
        if validate(rank, epoch) > 0.7:
            print(f"target reached in epoch {epoch}", flush=True)
            break
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
