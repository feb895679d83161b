"""One rank raises while its peer waits in a collective, and destroy in a `finally` deadlocks.

torchrun --nproc-per-node 2 failed_rank.py                        # hangs, and hides the error
torchrun --nproc-per-node 2 -m nccl_teardown run failed_rank.py   # every rank names it and exits
"""

import os

import torch
import torch.distributed as dist

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
try:
    shards, tensor = dist.new_group(), torch.empty(8, device="cuda")
    for step in range(3):
        if step == 2 and dist.get_rank() == 1:
            dist.all_reduce(tensor, group=shards, async_op=True)  # A prefetch is in flight.
            print("step 2 fails", flush=True)
            raise RuntimeError("bad batch")
        dist.all_reduce(tensor)
        dist.all_reduce(tensor, group=shards)
        torch.cuda.synchronize()
finally:
    dist.destroy_process_group()
