"""Offloading the optimizer's state fills the host's memory, and the kernel kills two of the ranks
without a message. After deepspeedai/DeepSpeed#4239."""

import os
import signal
import time
from datetime import timedelta

import torch
import torch.distributed as dist

RANKS = 4
LAUNCHER = "direct"
CULPRITS = [1, 3]
ALSO_RIGHT = []


def offload(state, chosen_by_kernel):
    if chosen_by_kernel:
        os.kill(os.getpid(), signal.SIGKILL)
    return state.cpu()


def main():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl", timeout=timedelta(seconds=10))
    rank = dist.get_rank()
    gradients = torch.ones(1024, device="cuda")
    offloaded = []
    for step in range(8):
        dist.all_reduce(gradients)
        torch.cuda.synchronize()
        time.sleep(0.2)
        offloaded.append(offload(gradients, step == 3 and rank in (1, 3)))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
