"""Times the teardown of a layout of your own, with the public API alone.

torchrun --nproc-per-node 2 examples/time_teardown.py [--trials 5] [--mode abort] [--plain]

Put your own groups into `make_groups`. With no GPU, put `nccl-teardown simulate` before the
command. `--plain` times torch's own destroy. That takes a run of its own, since install() makes
torch's call ours.
"""

import argparse
import os
import random
import statistics
import time
from collections import defaultdict

import torch
import torch.distributed as dist

import nccl_teardown as nt


def make_groups() -> list[dist.ProcessGroup]:
    """Pairs of neighbours, and one group of all ranks."""
    pair, _ = dist.new_subgroups(2, backend="nccl")
    return [pair, dist.new_group(backend="nccl")]


parser = argparse.ArgumentParser()
parser.add_argument("--trials", type=int, default=5)
parser.add_argument("--mode", choices=["destroy", "abort"], default="destroy")
parser.add_argument("--plain", action="store_true")
options = parser.parse_args()

if not options.plain:
    nt.install()  # Before the groups are made, or the first teardown can wait out a poll of NCCL's.
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("gloo")  # This outlives the trials, and carries their results.

samples = defaultdict(list)
for trial in range(options.trials):
    groups = make_groups()
    for group in groups:  # On some backends, only this makes the communicator.
        dist.all_reduce(torch.ones(8, device="cuda"), group=group)
    torch.cuda.synchronize()
    # NCCL's threads sleep in a 500 ms poll. Start at another point of it each time, and together.
    time.sleep(random.Random(trial).uniform(0, 0.5))
    dist.barrier()

    if options.plain:
        began = time.perf_counter()
        for group in groups:
            dist.destroy_process_group(group)
        samples["torch"].append(time.perf_counter() - began)
        continue
    report = nt.teardown(groups, mode=options.mode)
    report.raise_for_status()
    samples["teardown"].append(report.seconds)
    for group in groups:
        for call, seconds in report[group].phases.items():
            samples[call].append(seconds)

everyones = [None] * dist.get_world_size()
dist.all_gather_object(everyones, samples)
if dist.get_rank() == 0:
    for name in samples:
        ms = [1000 * seconds for own in everyones for seconds in own[name]]
        print(
            f"{name}: max {max(ms):.1f} ms, mean {statistics.fmean(ms):.1f} ms, "
            f"deviation {statistics.pstdev(ms):.1f} ms, {len(ms)} samples"
            + (" (simulated device)" if nt.Report().simulated else "")
        )
dist.destroy_process_group()
