"""The ranks reduce their statistics in the order of a Python set, which differs in each process, so
unrelated tensors meet. After logix-project/logix#68."""

from datetime import timedelta

import torch
import torch.distributed as dist

RANKS = 3
LAUNCHER = "torchrun"
CULPRITS = []
ALSO_RIGHT = []


def in_set_order(names, rank):
    # A fixed stand-in for each process's own seed for string hashes.
    names = sorted(names)
    return names[rank:] + names[:rank]


def main():
    dist.init_process_group("gloo", timeout=timedelta(seconds=10))
    rank = dist.get_rank()
    statistics = {"count": torch.ones(8), "mean": torch.ones(64), "moments": torch.ones(64, 64)}
    for _ in range(4):
        dist.all_reduce(torch.ones(256))
    for name in in_set_order(set(statistics), rank):
        dist.all_reduce(statistics[name])
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
