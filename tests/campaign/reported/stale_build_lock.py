"""An earlier job was killed while it built an extension and left its lock file behind. Every rank
now waits for a builder that does not exist. After pytorch/pytorch#189245."""

import os
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

RANKS = 3
LAUNCHER = "torchrun"
CULPRITS = []
ALSO_RIGHT = []


def load_extension(lock):
    try:
        lock.touch(exist_ok=False)
    except FileExistsError:
        for _ in range(3000):
            if not lock.exists():
                return
            time.sleep(0.1)
        raise
    lock.unlink()


def main():
    lock = Path("fused_adam.lock")
    lock.touch()  # What the earlier job left.
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl", timeout=timedelta(seconds=10))
    gradients = torch.ones(256, device="cuda")
    dist.broadcast(gradients, src=0)
    torch.cuda.synchronize()
    load_extension(lock)
    dist.all_reduce(gradients)
    torch.cuda.synchronize()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
