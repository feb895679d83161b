"""One rank's expert gets no tokens and is bypassed, so its backward pass lacks a collective that
the other ranks run. After NVIDIA/Megatron-LM#4851."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

RANKS = 4
LAUNCHER = "torchrun"
CULPRITS = [3]
ALSO_RIGHT = []


def main():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl", timeout=timedelta(seconds=10))
    rank = dist.get_rank()
    experts = dist.new_group(timeout=timedelta(seconds=10))
    shared = torch.nn.Linear(16, 16).cuda()
    expert = torch.nn.Linear(16, 16).cuda()

    def combine(gradient):
        gradient = gradient.contiguous().clone()
        dist.all_reduce(gradient, group=experts)
        return gradient

    for step in range(6):
        routed = 0 if (rank, step) == (3, 3) else 4
        hidden = shared(torch.ones(8, 16, device="cuda"))
        loss = hidden.sum()
        if routed:
            dispatched = hidden.clone()
            dispatched.register_hook(combine)
            loss = loss + expert(dispatched[:routed]).sum()
        loss.backward()
        dist.all_reduce(shared.weight.grad)
        torch.cuda.synchronize()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
