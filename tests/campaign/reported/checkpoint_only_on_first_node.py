"""The job resumes from a checkpoint on the first node's local disk. The ranks of the second node
cannot find it. After axolotl-ai-cloud/axolotl#884."""

import os
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

RANKS = 4
LAUNCHER = "direct"
CULPRITS = [2, 3]
ALSO_RIGHT = []


def main():
    rank = int(os.environ["RANK"])
    disk = Path(f"node{rank // 2}")
    disk.mkdir(exist_ok=True)
    if rank == 0:  # What the earlier job left.
        torch.save({"step": 40, "weights": torch.ones(256)}, disk / "last.pt")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl", timeout=timedelta(seconds=10))
    dist.barrier()
    torch.cuda.synchronize()
    state = torch.load(disk / "last.pt")
    weights = state["weights"].cuda()
    for _ in range(state["step"], 45):
        dist.all_reduce(weights)
        torch.cuda.synchronize()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
