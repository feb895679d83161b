"""Rank 1 hangs in its data loading, and rank 0 waits for it in an all-reduce."""

import os
import time

import torch
import torch.distributed as dist


def next_batch(step: int) -> torch.Tensor:
    if dist.get_rank() == 1 and step == 1:
        time.sleep(3600)  # A file system that has stopped answering.
    return torch.ones(8, device="cuda")


torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
for step in range(3):
    dist.all_reduce(next_batch(step))
    torch.cuda.synchronize()
dist.destroy_process_group()
