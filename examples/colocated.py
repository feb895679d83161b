"""A trainer and an inference engine take turns on the same GPUs, as in reinforcement learning.

torchrun --nproc-per-node 2 -m nccl_teardown run colocated.py

Each releases its communicators while the other runs. DDP and the engine keep their groups.
"""

import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import nccl_teardown as nt

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
trainers = [dist.group.WORLD]
engines = [dist.new_group(group_desc="engine")]
model = DistributedDataParallel(torch.nn.Linear(16, 16).cuda())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)


def generate() -> torch.Tensor:
    """Stands for a tensor-parallel engine."""
    samples = torch.ones(4, 16, device="cuda")
    dist.all_reduce(samples, group=engines[0])
    return samples


def train(samples: torch.Tensor) -> None:
    model(samples).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def hand_over(idle: list[dist.ProcessGroup], busy: list[dist.ProcessGroup]) -> None:
    report = nt.release(idle)
    report.raise_for_status()
    print(f"rank {dist.get_rank()} got {report.freed_bytes} bytes back")
    nt.rebuild(busy)  # This does nothing for a group that was never released.


for _ in range(2):
    hand_over(trainers, engines)
    samples = generate()
    hand_over(engines, trainers)
    train(samples)
