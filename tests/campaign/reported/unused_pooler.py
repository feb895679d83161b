"""The model carries a pooling layer that the loss never uses, so DDP raises on every rank in the
second step. After allenai/allennlp#5682."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

RANKS = 2
LAUNCHER = "torchrun"
CULPRITS = []
ALSO_RIGHT = [[0, 1]]


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = torch.nn.Linear(16, 16)
        self.pooler = torch.nn.Linear(16, 16)
        self.head = torch.nn.Linear(16, 2)

    def forward(self, batch):
        return self.head(self.encoder(batch))


def main():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl", timeout=timedelta(seconds=10))
    model = DistributedDataParallel(Classifier().cuda())
    for _ in range(5):
        model.zero_grad()
        model(torch.ones(8, 16, device="cuda")).sum().backward()
        torch.cuda.synchronize()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
