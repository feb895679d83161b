"""The container's shared memory is too small, and a loader's worker on one rank dies of a bus
error. After NVIDIA/Megatron-LM#878."""

import os
import signal
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

RANKS = 3
LAUNCHER = "torchrun"
CULPRITS = [2]
ALSO_RIGHT = []


class Samples(Dataset):
    def __init__(self, room):
        self.room = room

    def __len__(self):
        return 48

    def __getitem__(self, index):
        if index >= self.room:
            os.kill(os.getpid(), signal.SIGBUS)
        return torch.ones(16)


def main():
    dist.init_process_group("gloo", timeout=timedelta(seconds=10))
    samples = Samples(room=24 if dist.get_rank() == 2 else 48)
    model = DistributedDataParallel(torch.nn.Linear(16, 2))
    for batch in DataLoader(samples, batch_size=4, num_workers=1, multiprocessing_context="fork"):
        model.zero_grad()
        model(batch).sum().backward()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
