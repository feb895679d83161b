"""A trainer's `cleanup` must destroy the groups, on success and on error.

torchrun --nproc-per-node 2 trainer_cleanup.py [--fail]           # leaks them
torchrun --nproc-per-node 2 trainer_cleanup.py [--fail] --fixed
"""

import os
import sys

import torch
import torch.distributed as dist

import nccl_teardown as nt


class Trainer:
    def train(self) -> None:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
        dist.all_reduce(torch.empty(8, device="cuda"))
        torch.cuda.synchronize()
        if "--fail" in sys.argv:
            raise RuntimeError("loss is NaN")

    def cleanup(self, on_error: bool) -> None:
        if "--fixed" in sys.argv:
            print(nt.destroy_process_group(mode="abort" if on_error else "auto"))
        print("groups left:", dist.is_initialized())


trainer = Trainer()
try:
    trainer.train()
except BaseException:
    trainer.cleanup(on_error=True)
    raise
trainer.cleanup(on_error=False)
