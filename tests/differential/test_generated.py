"""Seeded programs, run plainly and under each way in. NCCL is real, on the simulated device.

To replay one, run this file with `-m slow --first-seed SEED --programs 1`.
"""

import os
import random
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

from support import rank
from support.comparison import compare

pytestmark = pytest.mark.slow

# How often each kind of step is chosen.
STEPS = {"group": 3, "reduce": 2, "destroy": 3} | dict.fromkeys(
    ["async", "send", "late", "fork", "pool", "thread", "caught", "again"], 1
)


def pytest_generate_tests(metafunc):
    first, count = map(metafunc.config.getoption, ("first_seed", "programs"))
    metafunc.parametrize("seed", range(first, first + count))


def program_for(seed):
    dice = random.Random(seed)
    backend, size = "nccl" if seed % 3 == 2 else "gloo", dice.choice([2, 2, 3])
    everyone = list(range(size))
    steps, groups, made = [], {0: (everyone, backend)}, 0

    def some(ranks, least=1):
        return sorted(dice.sample(ranks, dice.randint(least, len(ranks))))

    for _ in range(dice.randint(2, 9)):
        kind = dice.choices(list(STEPS), list(STEPS.values()))[0]
        name, who = dice.choice(list(groups)), dice.choice(everyone)
        members, its_backend = groups[name]
        if kind == "group":
            made += 1
            groups[made] = (some(everyone), dice.choice([backend, "gloo"]))
            steps.append(("group", everyone, made, *groups[made]))
            steps.append(("reduce", groups[made][0], made))
        elif kind in ("reduce", "async"):
            steps.append((kind, members, name))
        elif kind == "send":
            pair = dice.sample(everyone, 2)
            steps.append((kind, pair, *pair))
        elif kind == "destroy" and len(groups) > 1:
            name = dice.choice([key for key in groups if key])
            members, its_backend = groups.pop(name)
            # From NCCL 2.32, torch's own destroy hangs unless every member calls it.
            callers = members if its_backend == "nccl" and dice.random() < 0.9 else some(members)
            steps.append(("destroy", callers, name, dice.random() < 0.5, dice.random() < 0.2))
        elif kind == "again":
            groups = {0: (everyone, backend)}
            steps.append((kind, everyone))
        elif kind != "destroy":
            steps.append((kind, [who], round(dice.uniform(0.1, 1.2), 2)))

    endings = [dice.choice(["destroy", "return", "exit 0", "finally"])] * size
    odd = ["raise", "exit 7", "exit 256", "os._exit", "exec", "return"]
    odd += ["one more batch", "lonely async"] if backend == "gloo" else []
    if dice.random() < 0.7:
        endings[dice.choice(everyone)] = dice.choice(odd)
    if backend == "nccl" and len(set(endings)) > 1 and dice.random() < 0.8:
        endings = [{"destroy": "return", "finally": "return"}.get(e, e) for e in endings]
    last_work = [dice.choice([0, 0, 0.3, 1.5]) for _ in everyone]
    return {"size": size, "backend": backend, "steps": steps, "endings": endings, "work": last_work}


def main(backend, steps, endings, work):
    import multiprocessing
    from pathlib import Path

    groups, kept = {}, []

    def init():
        groups[0] = (rank.init(backend)[0], backend)

    def tensor(name):
        return torch.full(
            (4,), rank.index + 1.0, device="cuda" if groups[name][1] == "nccl" else "cpu"
        )

    def settle():
        dist.all_reduce(tensor(0))
        if backend == "nccl":
            torch.cuda.synchronize()
        rank.meet()

    def step(kind, *arguments):
        if kind == "group":
            name, members, its_backend = arguments
            groups[name] = (dist.new_group(members, backend=its_backend), its_backend)
        elif kind in ("reduce", "async"):
            values = tensor(arguments[0])
            dist.all_reduce(values, group=groups[arguments[0]][0], async_op=kind == "async")
            rank.save("sums", values.tolist() if kind == "reduce" else "")
        elif kind == "send":
            values, (source, target) = tensor(0), arguments
            dist.send(values, target) if rank.index == source else dist.recv(values, source)
            rank.save("sent", values.tolist())
        elif kind == "destroy":
            name, keep, in_except = arguments
            kept.extend([groups[name]] * keep)
            try:
                assert not in_except
            except AssertionError:
                dist.destroy_process_group(groups.pop(name)[0])
            else:
                dist.destroy_process_group(groups.pop(name)[0])
        elif kind == "again":
            settle()
            groups.clear(), kept.clear()
            dist.destroy_process_group()
            rank.meet()
            os.environ["MASTER_PORT"] = Path("port").read_text()  # torch may keep the old server.
            init()
            choose_next_port()
        elif kind == "late":
            time.sleep(*arguments)
        elif kind == "fork":
            child = multiprocessing.get_context("fork").Process(target=sys.exit, args=[3])
            child.start(), child.join()
            rank.save("child", child.exitcode)
        elif kind == "pool":
            with multiprocessing.get_context("fork").Pool(2) as pool:
                rank.save("pool", pool.map(abs, [-1, 2]))
        elif kind == "thread":
            threading.Timer(*arguments, rank.save, ["thread"]).start()
        elif kind == "caught":
            try:
                dist.destroy_process_group("no group")
            except (ValueError, TypeError, AssertionError) as error:
                print(type(error).__name__)

    def choose_next_port():
        from nccl_teardown._cli.launch import free_port

        if rank.index == 0:
            Path("port").write_text(str(free_port()))

    init()
    choose_next_port()
    for kind, who, *arguments in steps:
        if rank.index in who:
            step(kind, *arguments)
    settle()
    ending = endings[rank.index]
    if ending in ("os._exit", "exec"):  # They would cut their own threads short, at random.
        [thread.join() for thread in threading.enumerate() if isinstance(thread, threading.Timer)]
    try:
        time.sleep(work[rank.index])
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
            dist.all_reduce(tensor(0), async_op=ending == "lonely async")
        if ending in ("destroy", "lonely async"):
            dist.destroy_process_group()
    finally:
        rank.save("finally")
        if ending == "finally":
            dist.destroy_process_group()
    rank.save("after")
    print("done")


def test_it_ends_as_it_does_without_us(ranks, seed):
    program = program_for(seed)
    print(program)
    plain = compare(ranks, main, plain_limit=25, **program)
    if plain is None:
        pytest.skip("it hangs under plain torch, so there is nothing to compare")
    print("plain:", program["backend"], "fails" if any(plain.codes) else "finishes")
