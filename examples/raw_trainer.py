"""A trainer on nccl4py's communicators, with tensor and data parallelism and no process group.

    pip install nccl4py
    torchrun --nproc-per-node 4 examples/raw_trainer.py [--fault stall | --fault kill]

nccl4py runs the collectives, `nt.status` watches them, and one `nt.teardown` frees both
communicators however training ends. Ranks 0 and 1 each hold half of the model, and ranks 2 and 3
are a replica of them. With --fault, the last rank stalls or is killed in step 3.
"""

import argparse
import os
import signal
import sys
import time
from datetime import timedelta

import nccl.core as nccl
import torch
import torch.distributed as dist

import nccl_teardown as nt

TP_SIZE = 2
STEPS = 5
FAULTY_STEP = 3
START_TIMEOUT = 60  # For joining, and for the first step, in which NCCL connects its peers.


def join(store: dist.Store, name: str, members: range, rank: int) -> nccl.Communicator:
    """Returns before the peers have joined. It is non-blocking, so that no call on it can hang."""
    key = f"{name}/{members[0]}"
    if rank == members[0]:
        store.set(key, bytes(nccl.get_unique_id()))
    unique_id = nccl.UniqueId.from_bytes(store.get(key))
    config = nccl.NCCLConfig(blocking=False)
    comm = nccl.Communicator.init(len(members), members.index(rank), unique_id, config)
    nt.Communicator.adopt(comm, name=name)  # Optional: it gives the report a name to use.
    return comm


def wait(comm: nccl.Communicator, what: str, timeout: float) -> None:
    """The polling loop. Unlike a synchronize, it ends if a peer never comes."""
    while True:
        status = nt.status(comm, torch.cuda.current_stream())
        if status.error.is_error or status.busy_for is None:
            raise RuntimeError(f"{what} failed: {status.message or status}")
        if status.busy_for == 0:
            return
        if status.busy_for > timeout:
            raise TimeoutError(f"{what} is unfinished after {timeout:g} s")
        time.sleep(0.001)


def all_reduce(comm: nccl.Communicator, tensor: torch.Tensor, what: str, timeout: float) -> None:
    """Sums in place. Waiting each time costs overlap, but no unfinished sum is ever used."""
    comm.allreduce(tensor, tensor, nccl.SUM, stream=torch.cuda.current_stream().cuda_stream)
    wait(comm, f"the all-reduce of {what}", timeout)


def train(
    tp: nccl.Communicator, dp: nccl.Communicator, fault: str | None, step_timeout: float
) -> None:
    # Each tensor-parallel rank has its own share of an MLP's hidden units.
    torch.manual_seed(tp.rank)
    shard = torch.nn.Sequential(
        torch.nn.Linear(16, 64 // TP_SIZE, device="cuda"),
        torch.nn.ReLU(),
        torch.nn.Linear(64 // TP_SIZE, 1, bias=False, device="cuda"),
    )
    torch.manual_seed(TP_SIZE + dp.rank)  # Each replica has its own data.

    for step in range(STEPS):
        if step == FAULTY_STEP and fault == "stall":
            time.sleep(10 * step_timeout)
        if step == FAULTY_STEP and fault == "kill":
            signal.raise_signal(signal.SIGKILL)
        timeout = START_TIMEOUT if step == 0 else step_timeout

        batch = torch.randn(8, 16, device="cuda")
        partial_output = shard(batch)
        output = partial_output.detach().clone()
        all_reduce(tp, output, f"step {step}'s outputs", timeout)

        residual = output - batch.sum(1, keepdim=True)
        partial_output.backward(2 * residual / len(batch))  # The mean squared error's gradient.
        for weight in shard.parameters():
            all_reduce(dp, weight.grad, f"step {step}'s gradients", timeout)
            weight.detach().sub_(weight.grad, alpha=0.01 / dp.nranks)
        shard.zero_grad()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--fault", choices=["stall", "kill"])
    parser.add_argument("--timeout", type=float, default=10, help="seconds for one collective")
    options = parser.parse_args()

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=START_TIMEOUT)))
    if size % TP_SIZE:
        parser.error(f"the number of ranks must be a multiple of {TP_SIZE}, not {size}")
    fault = options.fault if rank == size - 1 else None
    tp_rank = rank % TP_SIZE
    groups = {
        "tp": range(rank - tp_rank, rank - tp_rank + TP_SIZE),
        "dp": range(tp_rank, size, TP_SIZE),
    }

    # When a rank fails, torchrun sends the others SIGTERM, which would skip the `finally`.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    comms = {}
    failure = None
    try:
        for name, members in groups.items():
            comms[name] = join(store, name, members, rank)
            wait(comms[name], f"joining {name}", START_TIMEOUT)
        train(comms["tp"], comms["dp"], fault, options.timeout)
        print(f"rank {rank} trained for {STEPS} steps")
    except BaseException as error:
        failure = error
        raise
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The teardown has a deadline of its own.
        # In one call, since a free waits for all work on its device. After a failure it aborts.
        report = nt.teardown(list(comms.values()), timeout=20, error=failure)
        for result in report.results:
            print(f"rank {rank}: {result}", flush=True)
    report.raise_for_status()


if __name__ == "__main__":
    main()
