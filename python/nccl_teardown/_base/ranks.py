"""Sets of ranks as text: short for people, and exact for files."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Sequence

MAX_RANKS = 1 << 20
_LONGEST_LIST = 8
_RUN = re.compile(r"(\d{1,7})(?:-(\d{1,7})(?:/([1-9]\d{0,6}))?)?", re.ASCII)


def as_ranges(ranks: Sequence[int]) -> str:
    """As in "1, 4-7". `ranks` is sorted."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    texts = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    return ", ".join(texts[:_LONGEST_LIST]) + (" and more" if len(texts) > _LONGEST_LIST else "")


def named(ranks: Iterable[int]) -> str:
    """As in "rank 3" or "ranks 1, 4-7"."""
    listed = sorted(ranks)
    return f"rank{'s' * (len(listed) != 1)} {as_ranges(listed)}"


def pack(ranks: Sequence[int]) -> str:
    """All of sorted `ranks`, where "0-24/8" stands for every eighth one."""
    texts, index = [], 0
    while index < len(ranks):
        end = index + 1
        step = ranks[end] - ranks[index] if end < len(ranks) else 1
        while end < len(ranks) and ranks[end] - ranks[end - 1] == step:
            end += 1
        if end - index < (2 if step == 1 else 4):
            texts.append(str(ranks[index]))
            index += 1
        else:
            texts.append(f"{ranks[index]}-{ranks[end - 1]}" + f"/{step}" * (step != 1))
            index = end
    return ", ".join(texts)


@functools.lru_cache(maxsize=4096)
def unpack(text: str) -> frozenset[int]:
    """Raises ValueError for anything that `pack` would not have written."""
    runs = []
    for part in text.split(", "):
        if not (run := _RUN.fullmatch(part)):
            raise ValueError("not a list of ranks")
        runs.append(range(int(run[1]), int(run[2] or run[1]) + 1, int(run[3] or 1)))
    if sum(map(len, runs)) > MAX_RANKS:
        raise ValueError("too many ranks")
    return frozenset().union(*runs)
