"""A device setting left over from debugging puts every rank on the same GPU, and NCCL refuses to
build the communicator. After Peterande/D-FINE#289."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

RANKS = 3
LAUNCHER = "torchrun"
CULPRITS = []
ALSO_RIGHT = [[1, 2]]


def build_weights(device="cuda:0"):
    torch.cuda.set_device(device)
    return torch.ones(256, device=device)


def main():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl", timeout=timedelta(seconds=10))
    weights = build_weights()
    dist.broadcast(weights, src=0)
    for _ in range(5):
        dist.all_reduce(weights)
        torch.cuda.synchronize()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
