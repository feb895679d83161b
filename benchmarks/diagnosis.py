"""python -m benchmarks.diagnosis: the time that one reader takes to parse and analyse evidence."""

from __future__ import annotations

import argparse
import json
import time

from nccl_teardown._base import ranks
from nccl_teardown._diagnosis.analysis import analyse
from nccl_teardown._diagnosis.evidence import Absence, Evidence, GroupState, Operation, read_lines

_TENSOR, _GROUPS, _RECENT_GROUPS = 8, 24, 4


def evidence_of(rank: int, size: int, hung: int) -> str:
    """The hung rank holds up its tensor-parallel group, which holds up every data-parallel one."""
    first = rank - rank % _TENSOR
    layouts = [range(first, first + _TENSOR), range(rank % _TENSOR, size, _TENSOR), range(size)]
    waits_in = -1 if rank == hung else 0 if hung in layouts[0] else 1
    groups = []
    for index in range(_GROUPS):
        members = layouts[index % len(layouts)]
        done = [Operation(n, "all_reduce", "[4096, 4096]", done=True) for n in (97, 98, 99)]
        done *= index < _RECENT_GROUPS
        pending = [Operation(100, "all_reduce", "[4096, 4096]", age=600)] * (index == waits_in)
        state = (ranks.pack(members), 99 + len(pending), (*done, *pending), ())
        groups.append(GroupState(f"{index}-{members[0]:016}", f"group {index}", *state))
    stack = tuple(f"step_{depth} (train.py:{depth})" for depth in range(12))
    origin = f"node-{rank // _TENSOR}, pid {rank}"
    return Evidence(rank, size, origin, stack=stack, where=stack[-1], groups=tuple(groups)).encode()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4096, help="a multiple of 8")
    size = parser.parse_args().ranks
    lines = [evidence_of(rank, size, size // 3).encode() for rank in range(size)]
    began = time.perf_counter()
    parsed = [json.loads(line) for line in lines]
    bare = time.perf_counter() - began
    del parsed
    began = time.perf_counter()
    found = analyse(read_lines(lines), Absence())
    seconds = time.perf_counter() - began
    print(found.diagnosis)
    print(
        f"{size} made-up ranks, {sum(map(len, lines)) / 2**20:.0f} MiB: {seconds:.2f} s,", end=" "
    )
    print(f"{seconds / bare:.1f} times the parsing of the JSON alone")


if __name__ == "__main__":
    main()
