"""A trainer sends its weights to an engine in another process. They lose their link, and rebuild
it.

python weight_sync.py --steps 20    # needs two GPUs, or `nccl-teardown simulate` in front

To show the recovery, either side is sometimes too slow, and the engine is sometimes killed.
"""

import argparse
import multiprocessing
import os
import random
import signal
import time
from datetime import timedelta
from multiprocessing.connection import Connection

# torch's watchdog would end this process over an error on the link. abort_after does its job.
os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"

import torch
import torch.distributed as dist

import nccl_teardown as nt

LIMIT = 0.5  # Seconds for one transfer.
CONNECT_LIMIT = timedelta(seconds=60)


def connect(store: dist.Store, rank: int) -> dist.ProcessGroup:
    """A group outside torch's registry, as vLLM makes them. Neither process has a world."""
    link, kind = dist.ProcessGroup(store, rank, 2), dist.ProcessGroup.BackendType.NCCL
    backend = dist.ProcessGroupNCCL(store, rank, 2, dist.ProcessGroupNCCL.Options())
    link._set_default_backend(kind)
    link._register_backend(torch.device("cuda"), kind, backend)
    # The first collective can make the communicator, which no abort interrupts.
    link.allreduce([torch.zeros(1, device="cuda")]).wait()
    torch.cuda.synchronize()
    return link


def run_engine(orders: Connection) -> None:
    torch.cuda.set_device(1)
    weights, received = torch.zeros(1024, device="cuda"), torch.zeros(1024, device="cuda")
    link = None
    for step, port, fault in iter(orders.recv, None):
        if port is not None:
            if link is not None:
                nt.destroy_process_group(link, mode="abort")
            link = connect(dist.TCPStore("127.0.0.1", port, timeout=CONNECT_LIMIT), 1)
        if fault == "engine dies":
            os.kill(os.getpid(), signal.SIGKILL)
        if link is None:
            continue  # The trainer's transfer will overrun, and then it offers a new link.
        try:
            with nt.abort_after(LIMIT, [link]):
                time.sleep(2 * LIMIT * (fault == "engine is slow"))
                link.broadcast(received, 0).wait()
        except nt.AbortedError:
            link = None  # `received` is garbage, and the engine goes on with its old weights.
        else:
            weights.copy_(received)
            if not (weights.cpu() == step).all():
                raise RuntimeError(f"the engine has wrong weights at step {step}")
    nt.destroy_process_group([link], mode="abort")


class Trainer:
    def __init__(self) -> None:
        torch.cuda.set_device(0)
        self.processes = multiprocessing.get_context("forkserver")
        self.processes.set_forkserver_preload(["torch"])
        self.engine = self.orders = self.link = None

    def start_engine(self) -> None:
        if self.engine is not None:
            self.engine.join(30)
            if self.engine.exitcode != -signal.SIGKILL:
                raise RuntimeError(f"the engine has failed, with code {self.engine.exitcode}")
        theirs, self.orders = self.processes.Pipe(duplex=False)
        self.engine = self.processes.Process(target=run_engine, args=(theirs,))
        self.engine.start()

    def send(self, step: int, fault: str | None) -> bool:
        """Returns whether the weights went out."""
        weights = torch.full((1024,), float(step), device="cuda")
        if self.engine is None or not self.engine.is_alive():
            self.start_engine()
        if self.link is None:  # Each link gets a new store, which holds no stale address.
            store = dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=CONNECT_LIMIT)
            self.orders.send((step, store.port, fault))
            self.link = connect(store, 0)
        else:
            self.orders.send((step, None, fault))
        try:
            with nt.abort_after(LIMIT, [self.link]):
                time.sleep(2 * LIMIT * (fault == "trainer is slow"))
                self.link.broadcast(weights, 0).wait()
        except nt.AbortedError as error:
            if not error.report.restartable:
                raise
            self.link = None
        if fault == "engine dies":
            self.engine.join(30)  # A real trainer would hear of this from its scheduler.
        return self.link is not None

    def close(self) -> None:
        nt.destroy_process_group([self.link], mode="abort")
        if not self.engine.is_alive():
            self.start_engine()
        self.orders.send(None)
        self.engine.join(60)
        if self.engine.exitcode != 0:
            raise RuntimeError(f"the engine has failed, with code {self.engine.exitcode}")


def pick_fault(dice: random.Random) -> str | None:
    faults = [None, "engine is slow", "trainer is slow", "engine dies"]
    return dice.choices(faults, [70, 13, 13, 4])[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    dice, trainer = random.Random(0), Trainer()
    for step in range(1, parser.parse_args().steps + 1):
        fault = pick_fault(dice)
        print(f"step {step}: {'sent' if trainer.send(step, fault) else f'lost ({fault})'}")
    trainer.close()
