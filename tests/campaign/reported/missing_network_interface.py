"""One rank is told to use a network interface that its node does not have, so it cannot join the
first NCCL communicator. After NVIDIA/nccl#1837."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

RANKS = 3
LAUNCHER = "torchrun"
CULPRITS = [2]
ALSO_RIGHT = []


def main():
    if os.environ["RANK"] == "2":
        os.environ["NCCL_SOCKET_IFNAME"] = "absent0"
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl", timeout=timedelta(seconds=10))
    weights = torch.ones(256, device="cuda")
    dist.broadcast(weights, src=0)
    for _ in range(5):
        dist.all_reduce(weights)
        torch.cuda.synchronize()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
