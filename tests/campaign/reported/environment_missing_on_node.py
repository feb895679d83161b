"""The virtual environment is not active on the second node. Its ranks fail at an import, and the
first node waits for them in the rendezvous. After deepspeedai/DeepSpeed#3489."""

import importlib
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

RANKS = 4
LAUNCHER = "direct"
CULPRITS = [2, 3]
ALSO_RIGHT = []


def activate_environment(rank):
    packages = Path(f"venv{rank}").resolve()
    packages.mkdir(exist_ok=True)
    (packages / "corpus_settings.py").write_text("WIDTH = 256\n")
    sys.path.insert(0, str(packages))


def main():
    rank = int(os.environ["RANK"])
    if rank // 2 == 0:
        activate_environment(rank)
    settings = importlib.import_module("corpus_settings")
    dist.init_process_group("gloo", timeout=timedelta(seconds=10))
    for _ in range(5):
        dist.all_reduce(torch.ones(settings.WIDTH))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
