"""nccl-teardown simulate: runs a command with eight simulated devices under the real NCCL."""

from __future__ import annotations

import argparse
import math
import os
import signal
import sys
from pathlib import Path

from .. import _core
from .._base import library as libraries
from .._base.arguments import typed_seconds

_DEVICE = Path(_core.__file__).parent / "_simulated_device"
_TOPOLOGY = Path(__file__).with_name("simulated_topology.xml")
# What the simulated device models, and loopback only.
_SETTINGS = {
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_ALGO": "Ring",
    "NCCL_PROTO": "Simple",
    "NCCL_MAX_NCHANNELS": "1",
    "NCCL_MAX_P2P_NCHANNELS": "1",
    # With these sizes, the stand-in kernel's message fills one step of a connection's own buffer.
    "NCCL_BUFFSIZE": str(4 << 20),
    "NCCL_P2P_NET_CHUNKSIZE": str(512 << 10),
    "NCCL_NET_SHARED_BUFFERS": "0",
    "NCCL_TOPO_FILE": str(_TOPOLOGY),
}
# The simulated device reads this, and gives each rank its NCCL_HOSTID.
RANKS_PER_HOST = "SIMULATED_RANKS_PER_HOST"
_LONGEST_WORK = 86400


def pace(
    kernel_time: float | None = None,
    collective_time: float | None = None,
    launch_queue: int | None = None,
) -> dict[str, str]:
    """The variables that make the simulated device take time. Times are in seconds."""
    values = {
        "SIMULATED_KERNEL_MICROSECONDS": kernel_time and math.ceil(kernel_time * 1e6),
        "SIMULATED_COLLECTIVE_MICROSECONDS": collective_time and math.ceil(collective_time * 1e6),
        "SIMULATED_LAUNCH_QUEUE": launch_queue,
    }
    return {name: str(int(value)) for name, value in values.items() if value is not None}


def environment(nccl: str | None = None) -> dict[str, str]:
    """This process's environment, plus the simulated device. Raises RuntimeError without NCCL."""
    if _core.simulated() and nccl is None:
        return dict(os.environ)
    library = Path(libraries.load().path if nccl is None else nccl).absolute()
    if not library.is_file() or not library.name.startswith("libnccl.so"):
        raise RuntimeError(f"{library} is not a libnccl.so.2, which the simulated device needs")

    def before(name: str, *values: object) -> str:
        return ":".join(filter(None, [*map(str, values), os.environ.get(name)]))

    # By name, because LD_PRELOAD cannot hold a path with a space in it.
    preload = before("LD_PRELOAD", "libcuda.so.1", "libnvidia-ml.so.1", library.name)
    search = before("LD_LIBRARY_PATH", _DEVICE, library.parent)
    return {**os.environ, **_SETTINGS, "LD_PRELOAD": preload, "LD_LIBRARY_PATH": search}


def _positive(text: str) -> int:
    if not (text.strip().isdecimal() and 0 < int(text) < 2**31):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)


def _time(text: str) -> float:
    try:
        if (seconds := typed_seconds("it", text)) <= _LONGEST_WORK:
            return seconds
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    raise argparse.ArgumentTypeError(f"it must be a day at most, not {text!r}")


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="nccl-teardown simulate",
        description="Experimental. Runs a command with eight simulated devices under the real "
        "NCCL. Its operations wait for their peers; other kernels do next to nothing.",
    )
    parser.add_argument("--nccl", metavar="PATH", help="the libnccl.so.2 (default: torch's)")
    parser.add_argument(
        "--ranks-per-host",
        metavar="N",
        type=_positive,
        help="put every N ranks on a host of their own, joined by sockets (default: one host)",
    )
    parser.add_argument(
        "--kernel-time",
        metavar="TIME",
        type=_time,
        help="how long each kernel takes, in seconds or such as 2ms (default: no time)",
    )
    parser.add_argument(
        "--collective-time",
        metavar="TIME",
        type=_time,
        help="how long each NCCL operation takes once its ranks have come (default: no time)",
    )
    parser.add_argument(
        "--launch-queue",
        metavar="N",
        type=_positive,
        help="block a launch while its stream has N unfinished ones (default: no limit)",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND...")
    options = parser.parse_args(arguments)
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        parser.error("name a command")
    try:
        variables = environment(options.nccl)
        variables |= pace(options.kernel_time, options.collective_time, options.launch_queue)
        if options.ranks_per_host is not None:
            variables.pop("NCCL_HOSTID", None)
            variables[RANKS_PER_HOST] = str(options.ranks_per_host)
        banner = "nccl-teardown: running on a simulated device, which does next to no arithmetic"
        print(banner, file=sys.stderr, flush=True)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Or it would inherit Python's SIG_IGN.
        os.execvpe(command[0], command, variables)
    except RuntimeError as error:
        parser.error(str(error))
    except OSError as error:
        parser.exit(127, f"{parser.prog}: cannot run {command[0]!r}: {error.strerror}\n")
