"""Imports torch once, and forks a rank for each request, which saves seconds for every test.

A rank runs its script and then leaves through the interpreter's ordinary exit.
"""

import faulthandler
import gc
import importlib
import json
import os
import runpy
import select
import signal
import sys


def reply(**message):
    os.write(1, json.dumps(message).encode() + b"\n")


def serve():
    """Returns, with its request, only in a child."""
    requests = os.fdopen(os.dup(0), "rb", buffering=0)
    children = set()

    def leave(*_):
        for pid in children:
            os.kill(pid, signal.SIGKILL)
        os._exit(0)

    signal.signal(signal.SIGTERM, leave)
    while True:
        if select.select([requests], [], [], 0.01)[0]:
            line = requests.readline()
            if not line:
                leave()
            if (pid := os.fork()) == 0:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                requests.close()
                return json.loads(line)
            children.add(pid)
            reply(started=pid)
        while children and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            children.discard(ended[0])
            reply(ended=ended[0], code=os.waitstatus_to_exitcode(ended[1]))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        importlib.import_module(name)
    gc.freeze()  # Or each rank would copy the whole heap, only to collect it at exit.
    request = serve()
    os.setsid()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # nohup ignores it.
    for descriptor, path in enumerate([os.devnull, request["stdout"], request["stderr"]]):
        os.dup2(os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND), descriptor)
    faulthandler.register(signal.SIGRTMAX)  # A test asks for the stacks of a rank that hangs.
    os.chdir(request["folder"])
    os.environ.update(request["env"])
    if request["runner"] is None:
        sys.argv = [request["script"], *request["args"]]
        runpy.run_path(request["script"], run_name="__main__")
    else:
        from nccl_teardown._cli import main

        sys.exit(main(["run", *request["runner"], request["script"], *request["args"]]))
