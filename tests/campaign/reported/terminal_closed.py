"""The terminal that started a healthy job is closed, and the hang-up signal reaches every rank at
once. After zai-org/ChatGLM2-6B#262."""

import os
import signal
import time
from datetime import timedelta

import torch
import torch.distributed as dist

RANKS = 3
LAUNCHER = "direct"
CULPRITS = []
ALSO_RIGHT = [[0, 1, 2]]


def main():
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl", timeout=timedelta(seconds=10))
    gradients = torch.ones(256, device="cuda")
    for step in range(100):
        dist.all_reduce(gradients)
        torch.cuda.synchronize()
        time.sleep(0.2)
        if step == 5:
            os.kill(os.getpid(), signal.SIGHUP)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
