"""A pipeline-parallel training job. With --stuck, the first stage stops feeding the others.

torchrun --nproc-per-node 3 examples/pipeline.py [--stuck]
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import nccl_teardown as nt

WIDTH, MICROBATCHES, STEPS = 16, 4, 3

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl")
rank, stages = dist.get_rank(), dist.get_world_size()

layers = torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.ReLU()).to(device)
# With the shapes given, the stages need not work them out, which takes real arithmetic.
shapes = [torch.empty(2, WIDTH, device=device, requires_grad=grad) for grad in (rank > 0, True)]
stage = PipelineStage(layers, rank, stages, device, input_args=shapes[0], output_args=shapes[1])
schedule = Schedule1F1B(stage, MICROBATCHES, loss_fn=torch.nn.functional.mse_loss)
optimizer = torch.optim.SGD(layers.parameters(), lr=0.1)

for step in range(STEPS):
    if "--stuck" in sys.argv and rank == 0 and step == STEPS - 1:
        break  # Its data has run out one step early.
    batch = torch.randn(2 * MICROBATCHES, WIDTH, device=device)
    schedule.step(*([batch] if rank == 0 else []), target=batch if rank == stages - 1 else None)
    optimizer.step()
    optimizer.zero_grad()

print(nt.destroy_process_group(timeout=20, grace=3 if "--stuck" in sys.argv else None))
