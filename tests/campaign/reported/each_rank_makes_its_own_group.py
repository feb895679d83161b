"""Every rank calls new_group once, with only the pair that it wants, instead of all ranks creating
all pairs. The groups' rendezvous get mixed up. After pytorch/pytorch#25390."""

from datetime import timedelta

import torch
import torch.distributed as dist

RANKS = 3
LAUNCHER = "direct"
CULPRITS = []
ALSO_RIGHT = [[0, 1, 2]]


def main():
    dist.init_process_group("gloo", timeout=timedelta(seconds=10))
    rank = dist.get_rank()
    weights = torch.ones(256)
    dist.broadcast(weights, src=0)
    pair = dist.new_group([rank, (rank + 1) % RANKS], timeout=timedelta(seconds=10))
    for _ in range(5):
        dist.all_reduce(weights, group=pair)
        weights /= 2
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
