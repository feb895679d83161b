"""What training scripts do, run plainly and under each way in. NCCL is on the simulated device."""

import os
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

from support import rank
from support.comparison import WAYS, Ending, compare, differences

PROGRAMS = []


def program(*codes, ways=tuple(WAYS)):
    """`codes` are the plain exit codes, so that a program that is broken compares as nothing."""
    return lambda main: PROGRAMS.append(pytest.param(main, list(codes), ways, id=main.__name__))


@program(0)
def pools_that_end_their_workers():
    import concurrent.futures
    import multiprocessing

    for _ in range(10):
        with multiprocessing.get_context("fork").Pool(6) as pool:
            rank.save("pool", pool.map(abs, range(2)))
    with concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        rank.save("executor", list(pool.map(abs, range(2))))


@program(0)
def children_that_are_terminated_or_fail():
    import multiprocessing
    import pickle

    context = multiprocessing.get_context("fork")
    for _ in range(20):
        child = context.Process(target=time.sleep, args=[60])
        child.start(), child.terminate(), child.join()
        rank.save("terminated", child.exitcode)

    def work():
        names = {name: value for name, value in vars(child).items() if callable(value)}
        rank.save("pickles", len(pickle.dumps(sorted(names))))
        sys.exit(3)

    child = context.Process(target=work)
    child.start(), child.join()
    rank.save("failed", child.exitcode)


@program(0, 0)
def a_loader_a_subprocess_and_a_profiler():
    import subprocess

    rank.init("gloo")
    loader = torch.utils.data.DataLoader(range(6), num_workers=2, multiprocessing_context="fork")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        for batch in loader:
            dist.all_reduce(batch)
            rank.save("batches", batch.tolist())
    mask = subprocess.check_output(["grep", "-E", "SigBlk|SigIgn", "/proc/self/status"], env={})
    rank.save("mask", mask)
    dist.barrier()


@program(0, 0)
def asyncio_with_signal_handlers():
    import asyncio

    async def train():
        stopped = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopped.set)
        await asyncio.to_thread(rank.init, "gloo")
        os.kill(os.getpid(), signal.SIGTERM)
        await stopped.wait()
        await asyncio.to_thread(dist.barrier)
        await asyncio.to_thread(dist.destroy_process_group)

    asyncio.run(train())
    rank.save("stopped")


@program(0)
def signals_that_are_masked():
    import nccl_teardown as nt

    wanted = {signal.SIGUSR1, signal.SIGTERM}
    signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
    for number in sorted(wanted):
        os.kill(os.getpid(), number)
        time.sleep(0.3)
        rank.save("signals", signal.sigwait(wanted))
    assert nt.destroy_process_group().clean


@program(0)
def pytest_in_the_process():
    import pytest

    with open("test_mine.py", "w") as file:
        file.write(
            "import torch.distributed as dist, pytest\n"
            "@pytest.mark.parametrize('fails', [True, False])\n"
            "def test_it(fails):\n"
            "    dist.init_process_group('gloo')\n"
            "    try:\n        assert not fails\n"
            "    finally:\n        dist.destroy_process_group()\n"
        )
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    os.environ.pop("PYTEST_CURRENT_TEST", None)
    rank.save("status", int(pytest.main(["-p", "no:terminal", "-c", os.devnull, "test_mine.py"])))


@program(0, 42, ways=["runner", "install"])
def an_excepthook_that_exits():
    rank.init("gloo")
    if rank.index == 1:
        sys.excepthook = lambda kind, error, _: (rank.save("logged", error), sys.exit(42))
        raise RuntimeError("bad batch")


@program(1)
def an_excepthook_that_raises():
    sys.excepthook = lambda *_: 1 / 0
    raise RuntimeError("bad batch")


@program(0, 1)
def an_exception_that_is_false_and_cannot_be_printed():
    class Odd(Exception):
        def __len__(self):
            return 0

        def __str__(self):
            raise KeyError

    rank.init("gloo")
    if rank.index == 1:
        raise Odd


@program(0, 0, 0)
def exit_codes_that_wrap_around():
    rank.init("gloo")
    sys.exit([256, 2**40, False][rank.index])


@program(0, 0, 0)
def ranks_that_leave_without_python():
    import ctypes

    rank.init("gloo")
    time.sleep(0.3)
    if rank.index == 1:
        ctypes.CDLL(None)._exit(0)
    if rank.index == 2:
        os.execve("/bin/sleep", ["sleep", "1"], {})
    time.sleep(1)
    rank.save("checkpoint")
    dist.destroy_process_group()


@program(0, 1)
def own_work_goes_on_after_a_peers_failure():
    import atexit

    rank.init("gloo")
    if rank.index == 1:
        raise ValueError("bad batch")
    atexit.register(rank.save, "atexit")
    try:
        for chunk in range(30):
            rank.save("checkpoint", chunk)
            time.sleep(0.1)
    finally:
        rank.save("finally")


@program(0, 1)
def a_save_after_the_destroy_call_when_a_peer_has_failed():
    rank.init("gloo")
    if rank.index == 1:
        raise ValueError("bad batch")
    time.sleep(0.5)
    dist.destroy_process_group()
    rank.save("checkpoint")


@program(3, 1, ways=["runner", "install"])
def threads_and_atexit_handlers_of_a_rank_that_has_failed():
    import atexit

    rank.init("nccl")
    atexit.register(rank.save, "last")
    atexit.register(lambda: (rank.save("atexit", dist.get_rank()), rank.meet()))
    threading.Timer(1, lambda: rank.save("thread", dist.get_world_size())).start()
    if rank.index == 0:
        sys.exit(3)
    raise ValueError("bad batch")


@program(0, 0, ways=["runner", "install"])
def a_gloo_group_that_is_used_after_the_destroy_call():
    (group,) = rank.init("gloo")  # As a DDP model holds it.
    dist.destroy_process_group()
    group.allreduce([values := torch.ones(1)]).wait()
    rank.save("sum", values.item())


@program(0, 1)
def a_group_that_a_finished_rank_never_makes():
    rank.init("gloo")
    if rank.index == 1:
        time.sleep(0.5)
        dist.new_group([0, 1])


@program(1, 0)
def uneven_batches_under_ddp():
    rank.init("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    try:
        for _ in range(4 - rank.index):
            model(torch.ones(2)).sum().backward()
    finally:
        rank.save("finally")
    dist.destroy_process_group() if rank.index == 0 else None


@program(0, 1)
def a_receive_from_a_rank_that_has_finished():
    rank.init("gloo")
    if rank.index == 1:
        dist.recv(torch.ones(1), 0)


@program(0, 0)
def gloo_work_that_only_one_rank_started():
    rank.init("gloo")
    if rank.index == 0:
        dist.isend(torch.ones(1), 1)
    dist.destroy_process_group()


@program(0, 0)
def a_subgroup_that_one_rank_destroys():
    _, group = rank.init("gloo", 1)
    if rank.index == 0:
        dist.destroy_process_group(group)
    dist.barrier()
    dist.destroy_process_group()


@program(0, 0)
def a_subgroup_with_work_that_a_late_member_joins():
    _, group = rank.init("nccl", 1)
    time.sleep(1.5 * rank.index)
    values = torch.ones(2, device="cuda")
    dist.all_reduce(values, group=group, async_op=True)
    dist.destroy_process_group(group)
    rank.save("sum", values.tolist())
    dist.destroy_process_group()


@program(0, 0)
def a_destroy_in_an_except_block_with_work_in_flight():
    rank.init("nccl")
    time.sleep(0.5 * rank.index)
    values = torch.ones(2, device="cuda")
    dist.all_reduce(values)
    try:
        assert rank.index == 1
        rank.save("sum", values.tolist())
    except AssertionError:
        dist.destroy_process_group()
    else:
        dist.destroy_process_group()


@program(0, 0, 0)
def groups_on_a_store_of_their_own_that_span_two_worlds():
    c10d = dist.distributed_c10d
    options = {"rank": 0, "world_size": 1, "store": dist.HashStore()}
    rank.init("gloo", **(options if rank.index == 2 else {"rank": rank.index, "world_size": 2}))
    for name in ("weights", "kept") if rank.index != 1 else ():
        store, gloo = dist.FileStore(name, 2), dist.Backend("gloo")
        link, _ = c10d._new_process_group_helper(
            2, rank.index // 2, [], gloo, store, group_name=name, timeout=c10d.default_pg_timeout
        )
        c10d._world.pg_group_ranks[link] = {0: 0, 1: 1}
        dist.all_reduce(values := torch.ones(1), group=link)
        rank.save("sum", values.item())
        if name == "weights":
            dist.destroy_process_group(link)
    rank.meet()
    dist.destroy_process_group()


@program(0, 0, 0)
def a_world_that_is_split_and_shrunk():
    rank.init("nccl", eager=True)
    half = dist.split_group(split_ranks=[[0, 1]])
    if rank.index < 2:
        dist.all_reduce(rank.tensor(), group=half)
        dist.destroy_process_group(half)
    rank.meet()
    if rank.index < 2 and hasattr(dist, "shrink_group"):
        time.sleep(1.5)  # Plain torch can hang if the excluded rank leaves during the shrink.
        dist.shrink_group([2])
        dist.all_reduce(values := torch.ones(1, device="cuda"))
        rank.save("sum", values.item())
    dist.destroy_process_group()


@program(0, 0)
def a_second_world_that_rank_0_is_late_for():
    rank.init("gloo")
    dist.destroy_process_group()
    time.sleep(0.7 if rank.index else 4)
    rank.init("gloo")
    dist.destroy_process_group()


@program(0, ways=["runner", "install"])
def a_thread_that_outlives_the_function_of_a_forked_rank():
    import multiprocessing

    def worker(index):
        rank.index, rank.size = index, 2
        rank.init("gloo", rank=index, world_size=2)
        threading.Timer(0.5, lambda: (dist.barrier(), rank.save("thread"), rank.meet())).start()

    context = multiprocessing.get_context("fork")
    workers = [context.Process(target=worker, args=[index]) for index in range(2)]
    [child.start() for child in workers], [child.join() for child in workers]
    rank.save("codes", [child.exitcode for child in workers])


@pytest.mark.slow
@pytest.mark.parametrize(("main", "codes", "ways"), PROGRAMS)
def test_it_ends_as_it_does_without_us(ranks, main, codes, ways):
    plain = compare(ranks, main, size=len(codes), ways={way: WAYS[way] for way in ways})
    assert plain is not None and plain.codes == codes, plain


FINISHES = Ending([0, 0], {"a": "1"}, ["", ""], [None, None], {"m": 2})
FAILS = Ending(
    [1, 7], {"a": "1"}, ["", ""], ["RuntimeError: Connection closed by peer", "Mine"], {"m": 2}
)


@pytest.mark.parametrize(
    ("plain", "change"),
    [
        (FINISHES, {"codes": [0, 1]}),
        (FINISHES, {"codes": [0, None]}),
        (FINISHES, {"files": {}}),
        (FINISHES, {"output": ["more", ""]}),
        (FAILS, {"codes": [1, 1]}),
        (FAILS, {"codes": [0, 7]}),
        (FAILS, {"errors": [None, "Another"]}),
        (FAILS, {"files": {"a": ""}}),
        (FINISHES, {"checkpoints": {}}),
        (FINISHES, {"disowns_work": True}),
        (FAILS, {"checkpoints": {}}),
        (FAILS, {"checkpoints": {"m": 1}}),
    ],
)
def test_the_comparison_sees_each_kind_of_difference(plain, change):
    assert not differences(plain, plain) and differences(plain, Ending(**vars(plain) | change))
