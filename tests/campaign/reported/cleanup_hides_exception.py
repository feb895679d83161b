"""One rank raises, and its finally block destroys the process group while the others are in a
collective. The traceback is held back until that returns. After pytorch/torchtitan#1342."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

RANKS = 3
LAUNCHER = "torchrun"
CULPRITS = [1]
ALSO_RIGHT = []


def train(rank):
    records = [{"text": "a b c", "weight": 1.0} for _ in range(8)]
    if rank == 1:
        del records[4]["weight"]
    for record in records:
        gradients = torch.full((256,), record["weight"], device="cuda")
        dist.all_reduce(gradients)
        torch.cuda.synchronize()


def main():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl", timeout=timedelta(seconds=10))
    try:
        train(dist.get_rank())
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
