"""A streaming dataset gives one rank fewer batches. It waits at the end of the epoch while the
others wait for its gradients. After Lightning-AI/litData#233."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

RANKS = 3
LAUNCHER = "torchrun"
CULPRITS = [2]
ALSO_RIGHT = []


def main():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl", timeout=timedelta(seconds=10))
    rank = dist.get_rank()
    control = dist.new_group(backend="gloo", timeout=timedelta(seconds=10))
    model = DistributedDataParallel(torch.nn.Linear(16, 16).cuda())
    chunks = [torch.ones(rows, 16) for rows in (12, 12, 12, 12, 12, 4)]
    samples = torch.cat(chunks[rank::RANKS])
    for batch in samples.split(4):
        model.zero_grad()
        model(batch.cuda()).sum().backward()
        torch.cuda.synchronize()
    counts = [None] * RANKS
    dist.all_gather_object(counts, len(samples), group=control)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
