"""The last rank is still drawing plots when the others leave, and the store leaves with rank 0.

Start the ranks with any launcher that lets rank 0 host the store, such as srun or mpirun:

python late_rank.py             # the last rank fails
nccl-teardown run late_rank.py  # the others wait for it
"""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), size, rank == 0)
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl", store=store, rank=rank, world_size=size)
dist.all_reduce(torch.empty(8, device="cuda"))
torch.cuda.synchronize()

if rank == size - 1:
    time.sleep(6)  # Drawing.
    Path(f"loss-{store.add('plots', 1)}.txt").write_text("the plot")
