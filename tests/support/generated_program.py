"""Runs a plan from `generator`, as one rank. Only a framework's integration is ours here."""

import contextlib
import functools
import multiprocessing
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

from nccl_teardown._cli.launch import free_port

from . import rank

LONG_SAVE = 8  # Seconds: over twice the generator's short preempt_timeout.


def run_in(place, work):
    """Calls `work()` there. Its exception comes out, also where Python would swallow it."""
    raised, device = [], torch.cuda.current_device() if torch.cuda.is_initialized() else None

    def guarded(*_):
        try:
            if device is not None:
                torch.cuda.set_device(device)
            work()
        except BaseException as error:
            raised.append(error)

    def generator():
        try:
            yield work() if place == "generator" else None
        finally:
            work() if place == "closing generator" else None

    if place == "except":
        try:
            Path("no checkpoint").read_bytes()
        except FileNotFoundError:
            work()
    elif place == "finally":
        with contextlib.suppress(LookupError):
            try:
                raise LookupError("no such shard")
            finally:
                work()
    elif place.endswith("generator"):
        items = generator()
        next(items)
        items.close()
    elif place == "finalizer":
        type("Resource", (), {"__del__": guarded})()
    elif place == "thread":
        thread = threading.Thread(target=guarded)
        thread.start()
        thread.join()
    else:
        work()
    if raised:
        raise raised.pop()


def write_checkpoint(step, seconds=0, *, in_place=True, begun=lambda: None):
    """It does not tell us of the save. A whole file ends with the line "end"."""
    name = f"model-{rank.index}.ckpt"
    with open(name if in_place else f"{name}.part", "w", buffering=1) as file:
        file.write(f"{step}\n")
        begun()
        for _ in range(20):
            time.sleep(seconds / 20)
            file.write("weights\n")
        file.write("end\n")
    if not in_place:
        os.replace(f"{name}.part", name)


def cue():
    """Tells the director that this rank is ready for what is to happen to it."""
    Path(f"cue-{rank.index}").touch()


def wait_for_director():
    rank.until(Path("acted").exists)


class Writer:
    def __del__(self, get_rank=dist.get_rank, write=os.write):
        write(1, b"closed on %d\n" % get_rank())


class Program:
    def __init__(self, plan):
        self.plan, self.backend = plan, plan["backend"]
        self.groups, self.kept, self.preempted = {}, [], False

    def init(self):
        rank.init(self.backend)
        self.adopt_world()

    def adopt_world(self):
        self.groups[0] = (dist.group.WORLD, self.backend)
        if rank.index == 0:
            Path("port").write_text(str(free_port()))

    def tensor(self, name=0):
        device = "cuda" if self.groups[name][1] == "nccl" else "cpu"
        return torch.full((4,), rank.index + 1.0, device=device)

    def settle(self):
        dist.all_reduce(self.tensor())
        if self.backend == "nccl":
            torch.cuda.synchronize()
        rank.meet()

    def enqueue_training(self, seconds, group=None):
        tensor = self.tensor()
        for _ in range(int(seconds * 10)):
            rank.busy(0.1) if self.backend == "nccl" else time.sleep(0.1)
            dist.all_reduce(tensor, group=group)

    def train(self):
        plan = self.plan
        for kind, who, place, *arguments in plan["steps"]:
            if rank.index in who:
                run_in(place, functools.partial(getattr(self, f"step_{kind}"), *arguments))
        self.settle()
        if plan["episode"]:
            episode = getattr(self, plan["episode"].replace(" ", "_").replace("-", "_"))
            if plan["details"].get("handler"):
                signal.signal(signal.SIGTERM, self.on_sigterm)
            run_in(plan["episode_place"], functools.partial(episode, **plan["details"]))

    # Steps.

    def step_group(self, name, members, backend):
        self.groups[name] = (dist.new_group(members, backend=backend), backend)

    def step_reduce(self, name):
        dist.all_reduce(values := self.tensor(name), group=self.groups[name][0])
        rank.save("sums", values.tolist())

    def step_async(self, name):
        dist.all_reduce(self.tensor(name), group=self.groups[name][0], async_op=True)

    def step_send(self, source, target):
        values = self.tensor()
        dist.send(values, target) if rank.index == source else dist.recv(values, source)
        rank.save("sent", values.tolist())

    def step_destroy(self, name, keep):
        self.kept.extend([self.groups[name]] * keep)
        dist.destroy_process_group(self.groups.pop(name)[0])

    def step_again(self):
        self.settle()
        self.groups.clear()
        self.kept.clear()
        os.environ["MASTER_PORT"] = Path("port").read_text()  # torch may keep the old server.
        dist.destroy_process_group()
        rank.meet()
        self.init()

    def step_late(self, seconds):
        time.sleep(seconds)

    def step_fork(self, _):
        child = multiprocessing.get_context("fork").Process(target=sys.exit, args=[3])
        child.start()
        child.join()
        rank.save("child", child.exitcode)

    def step_pool(self, _):
        with multiprocessing.get_context("fork").Pool(2) as pool:
            rank.save("pool", pool.map(abs, [-1, 2]))

    def step_thread(self, seconds):
        threading.Timer(seconds, rank.save, ["thread"]).start()

    def step_caught(self, _):
        try:
            dist.destroy_process_group("no group")
        except (ValueError, TypeError, AssertionError) as error:
            print(type(error).__name__)

    def step_kernels(self, seconds):
        rank.busy(seconds)

    def step_graph(self, seconds):
        tensor, graph = self.tensor(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            tensor.add_(1)
            time.sleep(seconds)  # A kernel is compiled.
        graph.replay()
        rank.save("captured")

    # Episodes.

    def gpu_bound(self):
        self.enqueue_training(13)
        torch.cuda.synchronize()
        rank.save("trained")

    def capture(self):
        on_cpu = rank.gloo_group()
        if rank.index == 1:
            self.step_graph(9)
        dist.barrier(on_cpu)

    def long_last_step(self):
        rank.busy(8)
        dist.all_reduce(self.tensor())

    def late_ranks_are_busy(self):
        pair = dist.new_group([1, 2])
        if rank.index > 0:
            self.enqueue_training(10, pair)
            torch.cuda.synchronize()
            rank.save("evaluated")

    def save(self, in_place, peer_fails, work_pending):
        write_checkpoint(1)
        rank.meet()
        if rank.index == 1 and peer_fails:
            time.sleep(0.5)
            raise ValueError("bad batch")
        if work_pending:
            dist.all_reduce(self.tensor(), async_op=True)
        if rank.index == 0:
            write_checkpoint(2, LONG_SAVE, in_place=in_place)
        if work_pending and peer_fails:
            os._exit(1)  # torch's own exit would wait for that work.

    def on_sigterm(self, *_):
        if self.plan["details"]["handler"] == "exits":
            sys.exit(3)
        self.preempted = True

    def sigterm(self, handler, during_save, saves_in_finally):
        write_checkpoint(1)
        try:
            write_checkpoint(2, LONG_SAVE, begun=cue) if during_save else cue()
            wait_for_director()
            time.sleep(1)
            rank.save("preempted", self.preempted)
        finally:
            if saves_in_finally:
                write_checkpoint(3, LONG_SAVE)

    def suspend(self, at_the_end):
        if at_the_end:
            rank.pace(kernel_time=0.1)
            self.enqueue_training(2.5)
        cue()
        if not at_the_end:
            wait_for_director()
            self.settle()

    def store_blinks(self):
        time.sleep(1)
        cue()
        wait_for_director()
        self.enqueue_training(4)
        self.settle()
        rank.save("trained")

    connections_dropped = store_blinks

    def finalizer_at_exit(self):
        sys.modules[__name__].writer = Writer()

    # The end.

    def end(self):
        plan, ending = self.plan, self.plan["endings"][rank.index]
        destroy = functools.partial(run_in, plan["destroy_place"], dist.destroy_process_group)
        if ending in ("os._exit", "exec"):  # They would cut their own threads short, at random.
            for thread in threading.enumerate():
                thread.join() if isinstance(thread, threading.Timer) else None
        try:
            time.sleep(0 if plan["episode"] else plan["last_work"][rank.index])
            rank.save("checkpoint")
            if ending == "raise":
                raise ValueError("bad batch")
            if ending.startswith("exit"):
                sys.exit(int(ending[5:]))
            if ending == "os._exit":
                os._exit(0)
            if ending == "exec":
                os.execve("/bin/sleep", ["sleep", "2"], {})
            if ending in ("one more batch", "lonely async"):
                dist.all_reduce(self.tensor(), async_op=ending == "lonely async")
            if ending in ("destroy", "lonely async"):
                destroy()
        finally:
            rank.save("finally")
            if ending == "finally":
                destroy()
        rank.save("after")
        print("done")


def _under_lightning(program, options):
    """The program's steps are the trainer's one training step."""
    import lightning.pytorch as pl

    from nccl_teardown.integrations.lightning import TeardownCallback

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            if program.backend == "nccl":
                torch.cuda.set_device(rank.index)
            program.adopt_world()
            program.settle()
            program.train()
            if program.plan["trainer_raises"]:
                raise MemoryError("the batch is too large")
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    backend = "cpu:gloo,cuda:nccl" if program.backend == "nccl" else "gloo"
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=rank.size,
        strategy=pl.strategies.DDPStrategy(process_group_backend=backend),
        max_steps=1,
        barebones=True,
        callbacks=[] if options is None else [TeardownCallback(**options)],
    )
    try:
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(8, 2)))
    except MemoryError:
        rank.save("gave up on that batch size")


def _under_megatron(program, options):
    from megatron.core import parallel_state

    from nccl_teardown.integrations import megatron

    if options is not None:
        megatron.install(**options)
    program.init()
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=rank.size)
    program.groups["tp"] = (parallel_state.get_tensor_model_parallel_group(), program.backend)
    program.step_reduce("tp")
    program.train()
    del program.groups["tp"]
    run_in(program.plan["destroy_place"], parallel_state.destroy_model_parallel)


def run(plan, integration):
    """`integration` has the options of the framework's integration, or is None to leave it out."""
    program = Program(plan)
    if plan["framework"] == "lightning":
        _under_lightning(program, integration)
    elif plan["framework"] == "megatron":
        _under_megatron(program, integration)
    else:
        program.init()
        program.train()
    program.end()
