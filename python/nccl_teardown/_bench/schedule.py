"""How many trials a measurement gets, and where in NCCL's poll each of them begins.

A free waits for a thread of NCCL's that sleeps in a 500 ms poll, which starts when the communicator
is made. A trial that began at a fixed time after that would always meet the same part of the poll.
So the first trial waits for a random part of it, and each later one steps on by the golden ratio.
Every delay is then uniformly random, and any number of them covers the poll evenly.
"""

from __future__ import annotations

import random
import time
from collections.abc import Iterator

from .crew import Crew

POLL = 0.5
_GOLDEN = 0.618034
_FEWEST_TRIALS = 3


def delays(crew: Crew, repeats: int, allowance: float) -> Iterator[float]:
    """The seconds to wait before each trial's start, the same in every process of the crew.

    There are `repeats` of them, but three are enough once `allowance` seconds have passed.
    """
    first = crew.from_leader(random.random)
    enough = time.monotonic() + allowance
    for number in range(repeats):
        if number >= _FEWEST_TRIALS and crew.from_leader(lambda: time.monotonic() >= enough):
            return
        yield POLL * ((first + number * _GOLDEN) % 1)
