"""A helper passes a rank within the group where a global rank is expected. It works in the first
tensor-parallel group and raises in the second. After flashinfer-ai/flashinfer#3418."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

RANKS = 4
LAUNCHER = "direct"
CULPRITS = [2, 3]
ALSO_RIGHT = [[]]


def share_from_leader(tensor, group, leader=0):
    dist.broadcast(tensor, src=leader, group=group)


def main():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl", timeout=timedelta(seconds=10))
    pairs = [dist.new_group(pair, timeout=timedelta(seconds=10)) for pair in ([0, 1], [2, 3])]
    group = pairs[dist.get_rank() // 2]
    batch = torch.ones(256, device="cuda")
    dist.barrier()
    for _ in range(5):
        share_from_leader(batch, group)
        dist.all_reduce(batch)
        torch.cuda.synchronize()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
