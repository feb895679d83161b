"""Rank 0 validates alone through the DDP wrapper, whose forward pass broadcasts buffers, while the
others wait at a barrier. After pytorch/pytorch#54059."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

RANKS = 3
LAUNCHER = "direct"
CULPRITS = [0]
ALSO_RIGHT = []


def main():
    dist.init_process_group("gloo", timeout=timedelta(seconds=10))
    layers = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.BatchNorm1d(16))
    model = DistributedDataParallel(layers)
    for _ in range(3):
        model.train()
        for _ in range(4):
            model.zero_grad()
            model(torch.randn(8, 16)).square().mean().backward()
        if dist.get_rank() == 0:
            model.eval()
            with torch.no_grad():
                print("validation loss", model(torch.randn(8, 16)).square().mean().item())
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
