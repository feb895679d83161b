"""One rank catches an out-of-memory error and drops that batch. It finishes one all-reduce short,
and the others never end their last step. After pytorch/pytorch#44353."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

RANKS = 3
LAUNCHER = "direct"
CULPRITS = [1]
ALSO_RIGHT = []


def to_device(rows):
    if rows > 1000:
        raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 9.50 GiB")
    return torch.ones(rows, 16, device="cuda")


def main():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl", timeout=timedelta(seconds=10))
    model = DistributedDataParallel(torch.nn.Linear(16, 16).cuda())
    sizes = [8] * 8
    if dist.get_rank() == 1:
        sizes[4] = 50_000
    for step, rows in enumerate(sizes):
        model.zero_grad()
        try:
            model(to_device(rows)).sum().backward()
        except torch.cuda.OutOfMemoryError:
            print(f"dropping batch {step}: it does not fit", flush=True)
            continue
        torch.cuda.synchronize()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
