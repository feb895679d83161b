"""Teardown is skipped on error, and warnings about that can bury the real error.

torchrun --nproc-per-node 2 buried_error.py                        # leaks; old torch warns
torchrun --nproc-per-node 2 -m nccl_teardown run buried_error.py   # only the error
"""

import os

import torch
import torch.distributed as dist


def main() -> None:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    dist.all_reduce(torch.empty(8, device="cuda"))
    torch.cuda.synchronize()
    config = {"lr": 1e-3}
    print(config["warmup_steps"])
    dist.destroy_process_group()


main()
