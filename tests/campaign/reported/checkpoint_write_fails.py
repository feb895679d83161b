"""The shared file system refuses one write of rank 0's checkpoint. Rank 0 dies, and takes the store
with it, while the others wait at a barrier. After rwth-i6/returnn#1829."""

import errno
import io
import os
from datetime import timedelta

import torch
import torch.distributed as dist

RANKS = 3
LAUNCHER = "direct"
CULPRITS = [0]
ALSO_RIGHT = []


class OverQuota(io.FileIO):
    def write(self, data):
        if len(data) > 8192:
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT), self.name)
        return super().write(data)


def main():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl", timeout=timedelta(seconds=10))
    weights = torch.ones(8192, device="cuda")
    for step in range(1, 9):
        dist.all_reduce(weights)
        torch.cuda.synchronize()
        if step % 4 == 0:
            if dist.get_rank() == 0:
                with OverQuota("model.tmp", "w") as file:
                    torch.save({"weights": weights.cpu()}, file)
                os.replace("model.tmp", "model.pt")
            dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
