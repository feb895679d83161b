"""Routing sends so many tokens to one rank that a kernel's 32-bit offset wraps, and its device
reports an illegal memory access. After databricks/megablocks#186."""

import ctypes
import os
import time
from datetime import timedelta

import torch
import torch.distributed as dist

RANKS = 3
LAUNCHER = "direct"
CULPRITS = [1]
ALSO_RIGHT = []


def permute(hidden, tokens, width=4096):
    if tokens * width >= 2**31:
        ctypes.CDLL(None).simulatedStickyError()
    return hidden.clone()


def main():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl", timeout=timedelta(seconds=10))
    rank = dist.get_rank()
    hidden = torch.ones(8, 64, device="cuda")
    for step in range(8):
        tokens = 600_000 if (rank, step) == (1, 4) else 200_000
        hidden = permute(hidden, tokens)
        dist.all_reduce(hidden)
        torch.cuda.synchronize()
        time.sleep(0.05)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
