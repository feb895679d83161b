"""The first two pipeline stages have no expert layers and so no auxiliary loss to log. They leave
out a reduction over the whole pipeline. After NVIDIA/Megatron-LM#1444."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

RANKS = 4
LAUNCHER = "direct"
CULPRITS = [0, 1]
ALSO_RIGHT = []


def log_auxiliary_losses(losses, pipeline):
    for value in losses.values():
        dist.all_reduce(value, group=pipeline)
        value.cpu()


def main():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl", timeout=timedelta(seconds=10))
    pipeline = dist.new_group(timeout=timedelta(seconds=10))
    layer_kind = ["dense", "dense", "experts", "experts"][dist.get_rank()]
    norm = torch.ones(1, device="cuda")
    for step in range(1, 7):
        losses = {}
        if layer_kind == "experts":
            losses["balance"] = torch.ones(4, device="cuda")
        dist.all_reduce(norm, group=pipeline)
        if step % 3 == 0:
            log_auxiliary_losses(losses, pipeline)
        dist.barrier()
        torch.cuda.synchronize()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
