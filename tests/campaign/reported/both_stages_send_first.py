"""After the warm-up, two pipeline stages each send before they receive, so neither send can finish.
After NVIDIA/nccl#479."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

RANKS = 2
LAUNCHER = "torchrun"
CULPRITS = []
ALSO_RIGHT = [[0, 1]]


def main():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl", timeout=timedelta(seconds=10))
    rank = dist.get_rank()
    peer = 1 - rank
    outgoing = torch.ones(1 << 20, device="cuda")
    incoming = torch.empty_like(outgoing)
    dist.barrier()
    for step in range(6):
        warming_up = step < 2
        if warming_up and rank == 1:
            dist.recv(incoming, peer)
            dist.send(outgoing, peer)
        else:
            dist.send(outgoing, peer)
            dist.recv(incoming, peer)
        torch.cuda.synchronize()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
