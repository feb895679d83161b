"""Process groups as Megatron lays them out: tensor ranks are neighbours, then data, then
pipeline."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass

from .cases import Case


@dataclass(frozen=True)
class Layout:
    tensor: int
    pipeline: int
    data: int

    @classmethod
    def of(cls, size: int, tensor: int | None = None, pipeline: int | None = None) -> Layout:
        """Raises ValueError if the given sizes do not divide `size`."""
        if size % ((tensor or 1) * (pipeline or 1)):
            raise ValueError(f"--tp times --pp must divide the number of ranks, which is {size}")
        tensor = tensor or math.gcd(size // (pipeline or 1), 8 if size >= 32 else 2)
        pipeline = pipeline or math.gcd(size // tensor, 4 if size >= 128 else 2)
        return cls(tensor, pipeline, size // tensor // pipeline)

    @property
    def size(self) -> int:
        return self.tensor * self.pipeline * self.data

    def for_case(self, case: Case) -> Layout:
        """This one, unless the case has a size of its own. Every group then spans that many."""
        size = 1 if case.scenario == "stalled" else case.size
        return self if size is None else Layout(tensor=size, pipeline=1, data=1)

    def _split(self, axes: str) -> list[list[int]]:
        """The groups whose members differ only along `axes`."""
        groups: dict[tuple[int, ...], list[int]] = defaultdict(list)
        places = itertools.product(range(self.pipeline), range(self.data), range(self.tensor))
        for rank, place in enumerate(places):
            groups[
                tuple(n for axis, n in zip("pdt", place, strict=True) if axis not in axes)
            ].append(rank)
        return list(groups.values())

    def subgroups(self, count: int) -> list[list[int]]:
        """Their members, such that every rank is in `count` of them."""
        splits = [self._split(axes) for axes in ("t", "d", "p", "tp", "td")]
        useful = [split for split in splits if len(split[0]) > 1] or splits
        return [
            group for split in itertools.islice(itertools.cycle(useful), count) for group in split
        ]
