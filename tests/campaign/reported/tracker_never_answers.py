"""Rank 0 registers the run with an experiment tracker that never answers, and the others time out
in the first training step. After starVLA/starVLA#369."""

import os
import socket
from datetime import timedelta

import torch
import torch.distributed as dist

RANKS = 4
LAUNCHER = "torchrun"
CULPRITS = [0]
ALSO_RIGHT = []


def register_run():
    silent_tracker = socket.create_server(("127.0.0.1", 0))
    with silent_tracker, socket.create_connection(silent_tracker.getsockname(), 300) as connection:
        connection.sendall(b"new run\n")
        return connection.recv(64)


def main():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl", timeout=timedelta(seconds=10))
    weights = torch.ones(256, device="cuda")
    dist.broadcast(weights, src=0)
    torch.cuda.synchronize()
    if dist.get_rank() == 0:
        register_run()
    for _ in range(5):
        dist.all_reduce(weights)
        torch.cuda.synchronize()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
