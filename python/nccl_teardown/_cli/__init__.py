"""The nccl-teardown command. Each subcommand is a module with `main(arguments)`."""

from __future__ import annotations

import argparse
import importlib
import re
import sys

_COMMANDS = {
    "run": "run a training script under the guard",
    "status": "ask a running job whom it is waiting for",
    "explain": "say why a job ended as it did, from its reports",
    "doctor": "show what this machine's NCCL and torch allow",
    "bench": "measure teardown, here or on the ranks of a torchrun or srun job",
    "demo": "tear down healthy and stuck communicators (experimental)",
    "simulate": "run a command on the simulated device (experimental)",
}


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
    name = parser.parse_args(arguments[:1]).command
    command = importlib.import_module(f"{__name__}.{name}").main
    code: int = command(arguments[1:], local_rank) if name == "run" else command(arguments[1:])
    return code
