"""On one rank a loader's worker is forked while a lock is held in the parent. The child's copy is
never released, so no batch arrives. After ultralytics/ultralytics#26085."""

import ctypes
import os
import signal
import threading
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

RANKS = 3
LAUNCHER = "torchrun"
CULPRITS = [1]
ALSO_RIGHT = []


class Images(Dataset):
    decoder_lock = threading.Lock()

    def __len__(self):
        return 16

    def __getitem__(self, index):
        ctypes.CDLL(None).prctl(1, int(signal.SIGKILL))  # The worker ends with its rank.
        with self.decoder_lock:
            return torch.ones(16)


def main():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl", timeout=timedelta(seconds=10))
    dist.barrier()
    loader = DataLoader(Images(), batch_size=4, num_workers=1, multiprocessing_context="fork")
    if dist.get_rank() == 1:
        with Images.decoder_lock:
            batches = iter(loader)
    else:
        batches = iter(loader)
    for batch in batches:
        dist.all_reduce(batch.cuda())
        torch.cuda.synchronize()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
