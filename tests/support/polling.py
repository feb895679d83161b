"""A rank's view of one build of tests/fake_nccl/polling_nccl.cpp."""

import concurrent.futures
import ctypes
import os
import re
import subprocess
from pathlib import Path

from nccl_teardown import _core

from . import rank

Poll = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_ulong, ctypes.c_int)


class Copy:
    def __init__(self, path):
        self.path = path
        # ctypes would bind every import at once.
        libc = ctypes.CDLL(None)
        libc.dlopen.restype = ctypes.c_void_p
        self._code = ctypes.CDLL(path, handle=libc.dlopen(path.encode(), os.RTLD_LAZY))
        self.library = _core.Library.bind(path)

    def poll(self, descriptor=-1, timeout=500, count=1):
        return self._code.fakePoll(descriptor, count, timeout)

    def start_poll(self, descriptor=-1):
        """A future, once the poll has reached the wrapper."""
        before = self.polls
        future = concurrent.futures.ThreadPoolExecutor(1).submit(self.poll, descriptor)
        rank.until(lambda: self.polls > before)
        return future

    def is_cut_short(self):
        """Whether a poll that begins now is ended early."""
        before = self.ended_early
        assert self.poll() == 0
        return self.ended_early > before

    @property
    def teardowns(self):
        return self.library.early_wake_counts()[0]

    @property
    def polls(self):
        return self.library.early_wake_counts()[1]

    @property
    def ended_early(self):
        return self.library.early_wake_counts()[2]

    def mappings(self):
        """The address range and the protection of each."""
        lines = Path("/proc/self/maps").read_text().splitlines()
        return [line.split()[:2] for line in lines if line.endswith(self.path)]

    def slot(self):
        """The word through which it calls poll, found without the code under test."""
        command = ["readelf", "--relocs", "--wide", self.path]
        table = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        (offset,) = re.findall(r"(?m)^([0-9a-f]+) .* poll@", table)
        base = self.mappings()[0][0].split("-")[0]
        return ctypes.c_void_p.from_address(int(base, 16) + int(offset, 16))

    def hook(self):
        """Hooks its poll as another tool would. Returns the list of the timeouts that it sees."""
        slot = self.slot()
        previous = Poll(slot.value)
        timeouts = []

        def noting_poll(descriptors, count, timeout):
            timeouts.append(timeout)
            return previous(descriptors, count, timeout)

        hook = Poll(noting_poll)
        _core.leak(hook)
        slot.value = ctypes.cast(hook, ctypes.c_void_p).value
        return timeouts


def timers():
    """This process's timer descriptors."""
    links = Path("/proc/self/fd").iterdir()
    return [int(link.name) for link in links if "timerfd" in os.path.realpath(link)]
