"""The nccl-teardown command. Each subcommand is a module with `main(arguments)`."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import re
import select
import signal
import sys
from collections.abc import Callable, Iterator

_COMMANDS = {
    "run": "run a training script under the guard",
    "status": "ask a running job whom it is waiting for",
    "explain": "say why a job ended as it did, from its reports",
    "doctor": "show what this machine's NCCL and torch allow",
    "bench": "measure teardown, here or on the ranks of a torchrun or srun job",
    "demo": "poll and free healthy and stuck communicators (experimental)",
    "simulate": "run a command on the simulated device (experimental)",
}


def _has_lost_its_reader() -> bool:
    """Whether standard output or standard error is a pipe whose other end has closed."""
    outputs = select.poll()
    for descriptor in (1, 2):
        outputs.register(descriptor, 0)
    return any(events & (select.POLLERR | select.POLLHUP) for _, events in outputs.poll(0))


@contextlib.contextmanager
def _ending_quietly_on_closed_output() -> Iterator[None]:
    """Under `head`, ends by SIGPIPE as other programs do, once the command has cleaned up.

    The signal stays ignored until then, or a write to a rank that has gone would also be fatal.
    """
    try:
        try:
            yield
        finally:
            if sys.stdout is not None:
                sys.stdout.flush()
    except BrokenPipeError:
        if _has_lost_its_reader():
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)
            signal.raise_signal(signal.SIGPIPE)
        raise


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(
        prog="nccl-teardown",
        description="Tear down NCCL communicators and torch process groups under a deadline.",
    )
    parser.add_argument(
        "--version", action="version", version=sys.modules["nccl_teardown"].__version__
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    # DeepSpeed and torch.distributed.launch put this straight after the module's name.
    local_rank = [word for word in arguments[:1] if re.fullmatch(r"--local[-_]rank=\d+", word)]
    arguments = arguments[len(local_rank) :]
    with _ending_quietly_on_closed_output():
        name = parser.parse_args(arguments[:1]).command
    command: Callable[..., int] = importlib.import_module(f"{__name__}.{name}").main
    if name == "run":  # The script's output, and its errors, are its own.
        return command(arguments[1:], local_rank)
    with _ending_quietly_on_closed_output():
        return command(arguments[1:])
