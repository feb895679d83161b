"""A large job's ending against a real TCPStore, with threads of several processes for its ranks.

One process serves the store, and its CPU time is sampled. The others hold their ranks at a gate
until all are ready, so that only the ending is measured.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import logging
import math
import os
import resource
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from nccl_teardown._base import timing
from nccl_teardown._base.background_call import BackgroundCall
from nccl_teardown._base.clock import Clock
from nccl_teardown._base.stop import Cause
from nccl_teardown._bench import processes
from nccl_teardown._report import Reason
from nccl_teardown._store.messages import Action

from . import replay
from .stand_ins import StandIn

_RANKS_PER_PROCESS = 128
_LIMIT = processes.SETUP_LIMIT
TOO_LARGE = "too large for this machine"
_SAMPLE = 0.005
# "guard" and "runner" are healthy endings. A bare barrier is the server's own, in one request.
_REPLAYED = "replayed-"
_BY_THREADS = ("barrier", "counter", "guard", "runner", "failure", "missing")
ENDINGS = (*_BY_THREADS, *(_REPLAYED + ending for ending in replay.ENDINGS))


def _serve(pipe: Connection) -> None:
    import torch.distributed as dist

    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # It logs each connection that is killed.
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    pipe.send(store.port)
    pipe.poll(10 * _LIMIT)


def _all(calls: list[BackgroundCall[Any]]) -> list[Any]:
    deadline = Clock().after(_LIMIT)
    for call in calls:
        if not deadline.wait(call.ended) or call.error is not None:
            raise RuntimeError("a rank did not get through") from call.error
    return [call.value for call in calls]


def _bare(pipe: Connection, shared: Any, ranks: range, size: int, ending: str) -> dict[str, Any]:
    gate, limit = threading.Event(), timedelta(seconds=_LIMIT)

    def meet(store: Any) -> float:
        gate.wait(_LIMIT)
        if ending == "barrier" and hasattr(store, "barrier"):
            store.barrier("all", size, limit)
        elif store.add("count", 1) < size:  # As torch's own barrier at init does.
            store.wait(["last"], limit)
        else:
            store.set("last", "")
        return time.monotonic()

    stores = [shared.clone() for _ in ranks]
    calls = [BackgroundCall(Clock(), "rank", functools.partial(meet, store)) for store in stores]
    _when_told(pipe)
    gate.set()
    told = max(_all(calls))
    return {"told": told, "requests": [], "connections": 0, "keep": stores}


def _when_told(pipe: Connection) -> None:
    pipe.send("ready")
    processes.receive(pipe, _LIMIT)


def _until_all_wait(clock: Clock, crew: list[StandIn], calls: list[BackgroundCall[None]]) -> None:
    def early() -> list[StandIn]:
        return [rank for rank, call in zip(crew, calls, strict=True) if call.ended.is_set]

    clock.after(_LIMIT).poll(lambda: bool(early()) or all("append" in r.calls for r in crew))
    if gone := early():
        raise RuntimeError(f"rank {gone[0].rank} stopped waiting: {gone[0].job.report}")


def _guarded(pipe: Connection, shared: Any, ranks: range, size: int, ending: str) -> dict[str, Any]:
    clock, gate = Clock(), list[Callable[[], object]]()
    opened, odd = threading.Event(), size // 2
    crew: list[StandIn] = []
    if ending != "missing":  # Nor may the turns that they take at voting make them late.
        timing.LATE = timing.COUNTS_DELAY = _LIMIT
    for index in ranks:
        crew.append(StandIn(shared, index, size, gate, exits=ending != "guard"))
        if not clock.after(_LIMIT).poll(crew[-1].is_ready):
            raise RuntimeError("a rank could not join")
    seen = [len(rank.calls) for rank in crew]
    _when_told(pipe)
    training = sum(len(rank.calls) for rank in crew) - sum(seen)
    awaited = [rank for rank in crew if (ending, rank.rank) != ("missing", odd)]
    calls: list[BackgroundCall[None]] = []
    if ending != "failure":
        # Real ranks do their own steps at the same time. Here they take turns on a few cores, which
        # would make them late, so their first requests are held back.
        held = threading.Semaphore(0)
        gate.extend([held.release, lambda: opened.wait(_LIMIT)])
        for rank in awaited:
            calls.append(BackgroundCall(clock, "rank", rank.finish))
            held.acquire(timeout=_LIMIT)
    if ending == "missing":
        gate.clear()
        opened.set()
        _until_all_wait(clock, awaited, calls)
    _when_told(pipe)
    gate.clear()
    opened.set()
    for rank in crew:
        if (ending, rank.rank) == ("failure", odd):
            rank.process.fail(RuntimeError("bad batch"))
        elif ending == "missing" and rank.rank == odd - 1:
            # As its monitor does when it finds that process gone.
            cause = Cause(Reason.PEER_MISSING, f"rank {odd}'s process is gone", odd)
            rank.peers.monitor.end_waits(Action.ABORT, cause)
    if not clock.after(_LIMIT).poll(lambda: all(rank.told.at for rank in awaited)):
        raise RuntimeError("a rank never had the verdict")
    for rank in awaited:
        verdict, failure = rank.peers.member.verdict, rank.world.stop.failure.value
        blamed = (
            failure.rank if failure else verdict and not verdict.everyone_voted and verdict.rank
        )
        if blamed != (odd if ending in ("failure", "missing") else False):
            raise RuntimeError(f"rank {rank.rank} has a wrong verdict: {failure or verdict}")
    if ending in ("guard", "runner"):
        _all(calls)
    made = [rank.calls[first:] for rank, first in zip(crew, seen, strict=True)]
    return {
        "told": max(rank.told.at or 0 for rank in awaited),
        "requests": [len(names) - names.count("connect") for names in made],
        "connections": max(names.count("connect") for names in made),
        "training": training,
        "keep": crew,
    }


def _replayed(pipe: Connection, store: Any, size: int, ending: str) -> dict[str, Any]:
    import torch.distributed as dist

    sys.setswitchinterval(_SAMPLE)
    play = replay.prepare(lambda name: dist.PrefixStore(name, store), store.port, size, ending)
    _when_told(pipe)
    _when_told(pipe)
    return {"requests": [play()], "told": time.monotonic(), "connections": 0, "keep": play}


def _play(pipe: Connection, port: int, ranks: range, size: int, ending: str) -> None:
    import torch.distributed as dist

    logging.getLogger("nccl_teardown").setLevel(logging.CRITICAL)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    os.nice(19)  # A real server does not share its core with the ranks.
    sys.setswitchinterval(_LIMIT)  # Or each thread that waits for the GIL wakes 200 times a second.
    try:
        shared = dist.PrefixStore("0/", dist.TCPStore("127.0.0.1", port))
        if ending.startswith(_REPLAYED):
            found = _replayed(pipe, shared.underlying_store, size, ending.removeprefix(_REPLAYED))
        elif ending in ("barrier", "counter"):
            _when_told(pipe)
            found = _bare(pipe, shared, ranks, size, ending)
        else:
            found = _guarded(pipe, shared, ranks, size, ending)
        pipe.send({name: value for name, value in found.items() if name != "keep"})
    except BaseException:
        pipe.send(RuntimeError(traceback.format_exc()))
    time.sleep(_LIMIT)


@contextlib.contextmanager
def _started(main: Callable[..., None], *arguments: Any) -> Iterator[tuple[Connection, int]]:
    ours, theirs = processes.context.Pipe()
    process = processes.context.Process(
        target=_with_files, args=(main, theirs, *arguments), daemon=True
    )
    process.start()
    theirs.close()
    try:
        yield ours, process.pid or 0
    finally:
        process.kill()
        process.join(60)


def _with_files(main: Callable[..., None], *arguments: Any) -> None:
    processes.end_with_parent()
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    main(*arguments)


def _cpu_seconds(pid: int) -> float:
    return time.clock_gettime(~pid << 3 | 2)  # The id of that process's CPU clock.


def _measure(size: int, ending: str) -> dict[str, Any]:
    count = 1 if ending.startswith(_REPLAYED) else max(2, math.ceil(size / _RANKS_PER_PROCESS))
    with contextlib.ExitStack() as stack:
        server, pid = stack.enter_context(_started(_serve))
        port = processes.receive(server)
        shares = (range(n * size // count, (n + 1) * size // count) for n in range(count))
        pipes = [stack.enter_context(_started(_play, port, s, size, ending))[0] for s in shares]
        for pause in (
            2 * timing.HEARTBEAT,
            timing.LATE,
        ):  # The ranks train, and then stand at the gate.
            for pipe in pipes:
                processes.receive(pipe)
            time.sleep(pause)
            samples = [(time.monotonic(), _cpu_seconds(pid))]
            for pipe in pipes:
                pipe.send(None)
        answers, waiting = [], list(pipes)
        while waiting and samples[-1][0] < samples[0][0] + 2 * _LIMIT:
            for pipe in wait(waiting, _SAMPLE):  # type: ignore[assignment]
                waiting.remove(pipe)
                answers.append(processes.receive(pipe))
            samples.append((time.monotonic(), _cpu_seconds(pid)))
        if waiting:
            raise TimeoutError(f"{size} ranks did not get through")
    (began, before), told = samples[0], max(answer["told"] for answer in answers)
    # A healthy ending counts to its last request, and any other until every rank has the verdict.
    last = len(samples) - 1 if ending in ("guard", "runner") else bisect.bisect(samples, (told, 0))
    requests = [n for answer in answers for n in answer["requests"]] or [0]
    return {
        "seconds": told - began,
        "server_cpu_seconds": samples[min(last, len(samples) - 1)][1] - before,
        "requests_mean": sum(requests) / len(requests),
        "requests_max": max(requests),
        "connections_max": max(answer["connections"] for answer in answers),
        "training_requests": sum(answer.get("training", 0) for answer in answers),
    }


def measure(size: int, endings: tuple[str, ...] = ENDINGS) -> dict[str, Any]:
    """The fields outside `endings` are those of the guard's. An ending that this machine has too
    few threads or descriptors for has an `error`."""
    found: dict[str, Any] = {}
    for ending in endings:
        try:
            _check_limits(size, ending)
            found[ending] = _measure(size, ending)
        except (RuntimeError, TimeoutError) as error:
            found[ending] = {"error": str(error)[-4000:]}
    return {"ranks": size, **found.get("guard", {}), "endings": found}


def _check_limits(size: int, ending: str) -> None:
    threads = {"barrier": 1, "counter": 1, "missing": 8}.get(ending, 6)
    threads *= not ending.startswith(_REPLAYED)
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    limits = ("/proc/sys/kernel/pid_max", "/proc/sys/kernel/threads-max")
    most = min(int(Path(name).read_text()) for name in limits)
    if size > 0.95 * files or threads * size > 0.95 * most:
        raise RuntimeError(
            f"{TOO_LARGE}: it needs {size} descriptors in one process and "
            f"{threads * size} threads, and the limits are {files} and {most}"
        )


def failed(row: dict[str, Any]) -> bool:
    return any(
        not one.get("error", TOO_LARGE).startswith(TOO_LARGE) for one in row["endings"].values()
    )
