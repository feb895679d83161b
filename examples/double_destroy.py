"""A test and its harness both destroy the group.

torchrun --nproc-per-node 2 double_destroy.py           # the harness's call raises
torchrun --nproc-per-node 2 double_destroy.py --fixed
"""

import os
import sys

import torch
import torch.distributed as dist

import nccl_teardown as nt

destroy = nt.destroy_process_group if "--fixed" in sys.argv else dist.destroy_process_group


def test_all_reduce() -> None:
    dist.all_reduce(torch.empty(8, device="cuda"))
    destroy()


torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
try:
    test_all_reduce()
finally:
    destroy()
