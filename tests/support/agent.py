"""torchrun, with one change: its ranks are forked, and so need not import torch again.

The arguments are torchrun's, and begin with --nproc-per-node=N. Each rank has its own files for
output, and dies with its agent, as when a node is lost.
"""

import contextlib
import ctypes
import json
import os
import runpy
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch.distributed.run
from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

PR_SET_PDEATHSIG = 1


class Worker:
    """What torchrun uses of a Popen."""

    def __init__(self, pid, index):
        self.pid, self.returncode, self._ended = pid, None, threading.Event()
        threading.Thread(target=self._reap, args=(index,), daemon=True).start()

    def _reap(self, index):
        code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        Path(f"{index}.part").write_text(json.dumps([self.pid, code, time.time()]))
        Path(f"{index}.part").rename(f"{index}.ended")
        self.returncode = code
        self._ended.set()

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        if not self._ended.wait(timeout):
            raise subprocess.TimeoutExpired("rank", timeout)
        return self.returncode


def be_rank(pipe):
    os.setsid()
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    with open(pipe) as requests:
        (_, _, *command), variables = json.loads(requests.readline())  # After "python -u".
    os.environ.update(variables)
    for descriptor, kind in ((1, "out"), (2, "err")):
        os.dup2(os.open(f"{variables['RANK']}.{kind}", os.O_WRONLY | os.O_CREAT), descriptor)
    if command[0] == "-m":
        from nccl_teardown._cli import main

        sys.exit(main(command[2:]))
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")


def be_agent(idle):
    def start(handler, command, variables):
        pid, pipe = idle.pop()
        os.write(pipe, json.dumps([command, variables]).encode() + b"\n")
        return Worker(pid, variables["RANK"])

    def close(handler, *arguments, original=SubprocessHandler.close, **options):
        # A real rank stays a zombie until torchrun polls it, so signalling it never fails.
        with contextlib.suppress(ProcessLookupError):
            original(handler, *arguments, **options)

    SubprocessHandler._popen, SubprocessHandler.close = start, close
    torch.distributed.run.main(sys.argv[1:])


def fork_ranks():
    idle = []
    for _ in range(int(sys.argv[1].partition("=")[2])):
        reader, writer = os.pipe()
        if (pid := os.fork()) == 0:
            return be_rank(reader)
        idle.append((pid, writer))
    return be_agent(idle)


fork_ranks()
