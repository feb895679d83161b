"""One GPU drops off its PCIe link during training, imitated by a kernel that does not end. Its
process lives on and waits like all the others. After rwth-i6/returnn#1486."""

import ctypes
import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

RANKS = 4
LAUNCHER = "direct"
CULPRITS = [2]
ALSO_RIGHT = []


def main():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl", timeout=timedelta(seconds=10))
    rank = dist.get_rank()
    model = DistributedDataParallel(torch.nn.Linear(16, 16).cuda())
    batch = torch.ones(8, 16, device="cuda")
    for step in range(8):
        model.zero_grad()
        loss = model(batch).sum()
        if (rank, step) == (2, 4):
            ctypes.CDLL(None).simulatedKernel(None, ctypes.c_double(300))
        loss.backward()
        loss.item()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
