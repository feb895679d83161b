"""What each of two ranks does in the early wake's campaign, on the simulated device or on a GPU.

A round makes one to three communicators and frees them in one of four ways, with the ranks a few
milliseconds apart. Meanwhile, and again afterwards, a communicator that stays open reduces values
that differ in every round. Both ranks draw the same choices from the round's seed.
"""

import collections
import ctypes
import functools
import os
import random
import time
from ctypes import byref, c_size_t, c_void_p

import nccl_teardown as nt
from nccl_teardown import _core

from . import rank

WAYS = ("idle destroy", "idle abort", "stuck abort", "stuck destroy")
_INT32 = 2
_SUM = 0
_TO_DEVICE = 1
_TO_HOST = 2
_Values = ctypes.c_int32 * 256


@functools.cache
def _runtime():
    """CUDA's runtime. The simulated device has no copies in its driver."""
    if _core.simulated():
        return rank.device
    import torch

    return ctypes.CDLL(f"libcudart.so.{torch.version.cuda.split('.')[0]}")


class LiveCommunicator:
    """Stays open through all rounds."""

    def __init__(self, me):
        self._me = me
        self.comm = me.connect("live", blocking=True)
        self._buffer = c_void_p()
        assert me.cuda.cuMemAlloc_v2(byref(self._buffer), c_size_t(ctypes.sizeof(_Values))) == 0

    def check(self, base):
        me = self._me
        stream = me.streams[self.comm]
        values = _Values(*(base + place + me.rank for place in range(_Values._length_)))
        size = c_size_t(ctypes.sizeof(values))
        assert _runtime().cudaMemcpyAsync(self._buffer, values, size, _TO_DEVICE, stream) == 0
        operands = (self._buffer, self._buffer, c_size_t(len(values)), _INT32, _SUM)
        assert me.nccl.ncclAllReduce(*operands, c_void_p(self.comm.handle), stream) == 0
        assert _runtime().cudaMemcpyAsync(values, self._buffer, size, _TO_HOST, stream) == 0
        assert me.cuda.cuStreamSynchronize(stream) == 0
        assert list(values) == [2 * (base + place) + 1 for place in range(len(values))]
        assert self.comm.status().error is nt.NcclResult.SUCCESS


def _one_round(me, live, seed):
    """The way, and the report."""
    dice = random.Random(seed)
    way = WAYS[seed % len(WAYS)]
    comms = [me.connect(name, blocking=dice.random() < 0.5) for name in "abc"[: dice.randint(1, 3)]]
    is_stuck = way.startswith("stuck") and dice.randrange(2) == me.rank
    depth = dice.randint(1, 4)
    delays = [dice.choice((0, 0, 0.002, 0.02)) for _ in range(2)]
    for _ in range(depth if is_stuck else 0):
        me.all_reduce(comms[0])
    me.meet()
    time.sleep(delays[me.rank])

    grace = 0.02 if way == "stuck destroy" else None
    pending = nt.start_teardown(comms, timeout=30, grace=grace, mode=way.split()[1])
    live.check(2 * seed)
    report = pending.wait()
    live.check(2 * seed + 1)

    assert report.released, (seed, report)
    assert report.clean or way == "stuck destroy", (seed, report)
    assert not is_stuck or report.results[0].outcome is nt.Outcome.ABORTED, (seed, report)
    for comm in comms:
        assert me.is_idle(comm), seed
        assert _runtime().cudaStreamDestroy(me.streams.pop(comm)) == 0
    return way, report


def _resources():
    return {
        "device allocations": rank.live_blocks() if _core.simulated() else 0,
        "descriptors": len(os.listdir("/proc/self/fd")),
    }


def run(frees, first_seed=0):
    """Goes on until this rank has freed that many communicators, and notes what it counted."""
    me = rank.raw()
    library = _core.Library.bind(me.nccl._name)
    # Past the list of versions, since this is how a version gets onto it.
    assert library.prepare_early_wake() == ""
    live = LiveCommunicator(me)
    before = _resources()
    outcomes = collections.Counter()
    seconds = collections.defaultdict(list)
    seed = first_seed
    while outcomes.total() < frees:
        way, report = _one_round(me, live, seed)
        outcomes.update(str(result.outcome) for result in report.results)
        seconds[way].append(report.seconds)
        seed += 1
    after = _resources()
    teardowns, _, ended_early = library.early_wake_counts()
    rank.note(version=library.version, outcomes=outcomes, before=before, after=after)
    rank.note(**{f"{way}, median seconds": sorted(s)[len(s) // 2] for way, s in seconds.items()})
    assert teardowns == 0
    assert ended_early >= seed - first_seed
    assert after["device allocations"] == before["device allocations"]
    me.meet()
    assert live.comm.destroy().clean
