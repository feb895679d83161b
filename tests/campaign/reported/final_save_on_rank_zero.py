"""Only rank 0 calls a save routine that ends in a barrier, so after training it is one barrier
ahead and its last one has no partner. After alan-turing-institute/autocast#386."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

RANKS = 3
LAUNCHER = "torchrun"
CULPRITS = [0]
ALSO_RIGHT = []


def save(weights):
    torch.save(weights.cpu(), "final.pt")
    dist.barrier()


def main():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl", timeout=timedelta(seconds=10))
    weights = torch.ones(256, device="cuda")
    for _ in range(5):
        dist.all_reduce(weights)
        torch.cuda.synchronize()
    if dist.get_rank() == 0:
        save(weights)
    dist.barrier()
    torch.cuda.synchronize()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
