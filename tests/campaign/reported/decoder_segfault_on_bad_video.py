"""A native video decoder crashes on a damaged file in one rank's shard, so that rank dies of a
segmentation fault. After NVIDIA/DALI#5489."""

import ctypes
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

RANKS = 4
LAUNCHER = "direct"
CULPRITS = [3]
ALSO_RIGHT = []


def decode(clip):
    if not clip.startswith(b"HEAD"):
        ctypes.string_at(0)  # The decoder follows a null pointer to the missing header.
    return torch.ones(8, 16)


def main():
    dist.init_process_group("gloo", timeout=timedelta(seconds=10))
    model = DistributedDataParallel(torch.nn.Linear(16, 2))
    clips = [b"HEAD and frames"] * 32
    clips[19] = b"only frames"
    for clip in clips[dist.get_rank() :: RANKS]:
        model.zero_grad()
        model(decode(clip)).sum().backward()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
