"""A data-parallel trainer on raw NCCL communicators, with no process group.

torchrun --nproc-per-node 2 examples/raw_trainer.py [--stuck metrics | --stuck gradients]

With --stuck, the last rank leaves out one all-reduce. Training goes on without its metrics, but
fails without its gradients.
"""

import argparse
import ctypes
import os
import time
from datetime import timedelta

import torch
import torch.distributed as dist

import nccl_teardown as nt

STEPS, STUCK_SECONDS = 5, 5  # A real job needs a limit that is longer than its slowest step.
FLOAT32, SUM = 7, 0

parser = argparse.ArgumentParser()
parser.add_argument("--stuck", choices=["metrics", "gradients"])
stuck = parser.parse_args().stuck

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=60)))
nccl = ctypes.CDLL("libnccl.so.2")  # The copy that torch has loaded.


def create(name: str) -> nt.Communicator:
    if rank == 0:
        store.set(name, nt.unique_id())
    return nt.Communicator.create(store.get(name), rank, size, name=name)


def all_reduce(comm: nt.Communicator, tensor: torch.Tensor, step: int) -> None:
    if comm.name == stuck and comm.rank == comm.size - 1 and step == STEPS - 1:
        return
    streams[comm].wait_stream(torch.cuda.current_stream())
    tensor.record_stream(streams[comm])
    data, handle, stream = map(
        ctypes.c_void_p, (tensor.data_ptr(), comm.handle, streams[comm].cuda_stream)
    )
    count = ctypes.c_size_t(tensor.numel())
    result = nt.NcclResult(nccl.ncclAllReduce(data, data, count, FLOAT32, SUM, handle, stream))
    if result.is_error:
        raise nt.NcclError("ncclAllReduce failed", result)
    comm.wait_ready(timeout=60)  # A non-blocking call has enqueued its work only after this.


def wait(comm: nt.Communicator) -> bool:
    """The polling loop. False if the work is stuck, or NCCL has an error."""
    while not comm.status().error.is_error:
        seconds = comm.busy_for(streams[comm])
        if seconds == 0 or seconds > STUCK_SECONDS:
            return seconds == 0
        time.sleep(0.001)
    return False


def train() -> None:
    torch.manual_seed(0)  # The same weights on every rank, and then different data.
    model = torch.nn.Linear(16, 1, bias=False, device="cuda")
    torch.manual_seed(1 + rank)
    for step in range(STEPS):
        batch = torch.randn(8, 16, device="cuda")
        loss = (model(batch) - batch.sum(1, keepdim=True)).square().mean()
        (gradient,) = torch.autograd.grad(loss, model.weight)
        all_reduce(gradients, gradient, step)
        if not wait(gradients):
            raise RuntimeError(f"the gradients of step {step} did not arrive")
        with torch.no_grad():
            model.weight -= 0.1 / size * gradient
        all_reduce(metrics, loss.detach(), step)
    print(f"rank {rank} trained for {STEPS} steps")


gradients, metrics = create("gradients"), create("metrics")
streams = {gradients: torch.cuda.Stream(), metrics: torch.cuda.Stream()}
failure, modes = None, {}
try:
    for comm in streams:
        comm.wait_ready(timeout=60)
    train()
    # Nothing depends on the last metrics, so each rank may discard them, and need not fail.
    wait(metrics)
    modes = {gradients: "destroy", metrics: "abort"}
except BaseException as error:
    failure = error  # With that, the default mode aborts both.
    raise
finally:
    # In one call, since a free waits for all the work on its device.
    report = nt.teardown([gradients, metrics], timeout=30, mode=modes, error=failure)
    print(*report.results, sep="\n")
report.raise_for_status()
