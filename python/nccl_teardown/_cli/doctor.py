"""nccl-teardown doctor: what this machine's NCCL and torch allow."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import platform
from typing import Any

from .. import __version__, _core
from .._base import early_wake, timing
from .._base import library as libraries
from .._base.arguments import typed_seconds
from .._errors import describe
from .._job.options import PREFIX, SWITCH, VARIABLES
from .._torch import registries
from . import kill_delays

SCHEMA_VERSION = 1

_SETTINGS = {
    "NCCL_COMM_BLOCKING": "overrides the blocking mode of every communicator",
    "NCCL_COMM_SPLIT_SHARE_RESOURCES": "split communicators then share one abort flag",
    "NCCL_CUMEM_ENABLE": "decides whether a free waits for the node's other ranks",
    "NCCL_CUMEM_HOST_ENABLE": "decides whether a free waits for the node's other ranks",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "at 1 or 3, a guard takes over from torch's watchdog",
    "TORCH_NCCL_BLOCKING_WAIT": "turns off the watchdog that records NCCL errors",
    "TORCH_NCCL_USE_COMM_NONBLOCKING": "makes torch's communicators non-blocking",
    "TORCH_NCCL_TRACE_BUFFER_SIZE": "at 0, one stuck group gets all NCCL groups aborted",
    "TORCH_FR_BUFFER_SIZE": "at 0, one stuck group gets all NCCL groups aborted",
    "TORCH_DISTRIBUTED_DEBUG": "DETAIL adds Gloo groups that teardown cannot reach",
}


def _torch() -> dict[str, Any]:
    try:
        import torch
        import torch.distributed as dist

        registries.check_support()
    except Exception as error:
        return {"error": describe(error)}
    backend = getattr(dist, "ProcessGroupNCCL", None)
    return {
        "version": torch.__version__,
        "cuda": torch.version.cuda,
        "hip": torch.version.hip,
        "nccl_backend": backend and backend.__name__,
    }


def _nccl() -> dict[str, Any]:
    try:
        library = libraries.load()
    except RuntimeError as error:
        return {"error": str(error)}
    early_wake.prepare(library)  # Only an attempt shows whether the kernel allows it.
    why_no_wake = early_wake.why_not(library)
    return {
        "version": libraries.version_text(library),
        "file": library.path,
        "rccl": library.rccl,
        "devices": library.device_count(),
        "escalation": "two-phase abort" if library.aborts_in_two_phases else "wait, then choose",
        "wake_proxies": not why_no_wake,
        "why_no_wake": why_no_wake,
    }


def findings(
    preempt_timeout: float = timing.PREEMPT_TIMEOUT, kill_delay: float | None = None
) -> dict[str, Any]:
    given = None if kill_delay is None else [kill_delays.KillDelay("the launcher", kill_delay, "")]
    delays = given or kill_delays.find()
    names = [name for name in sorted(os.environ) if name in _SETTINGS or name.startswith(SWITCH)]
    return {
        "schema_version": SCHEMA_VERSION,
        "nccl_teardown": __version__,
        "python": platform.python_version(),
        "simulated": _core.simulated(),
        "torch": _torch(),  # First, so that the NCCL found next is torch's.
        "nccl": _nccl(),
        "environment": {name: os.environ[name] for name in names},
        "preempt_timeout": preempt_timeout,
        "kill_delays": [dataclasses.asdict(delay) for delay in delays],
        "warnings": [text for d in delays if (text := kill_delays.warning(d, preempt_timeout))],
    }


def _lines(found: dict[str, Any]) -> list[tuple[str, str]]:
    torch, nccl = found["torch"], found["nccl"]
    lines = [("nccl-teardown", f"{found['nccl_teardown']} on Python {found['python']}")]
    if "error" in torch:
        lines.append(("torch", torch["error"]))
    else:
        lines.append(("torch", f"{torch['version']}, NCCL backend {torch['nccl_backend']}"))
        lines.append(("ROCm", torch["hip"]) if torch["hip"] else ("CUDA", torch["cuda"] or "none"))
    if "error" in nccl:
        lines.append(("NCCL", nccl["error"]))
    else:
        lines += [
            ("RCCL" if nccl["rccl"] else "NCCL", f"{nccl['version']} at {nccl['file']}"),
            ("devices", f"{nccl['devices']}{' (simulated)' if found['simulated'] else ''}"),
            ("escalation", f"non-blocking: poll, then abort; blocking: {nccl['escalation']}"),
            ("wake_proxies", f"off: {nccl['why_no_wake']}" if nccl["why_no_wake"] else "on"),
        ]
    meanings = _SETTINGS | dict.fromkeys(VARIABLES, "an option") | {SWITCH: "on, observe or off"}
    for name, value in found["environment"].items():
        meaning = meanings.get(name, "no such option, so it is ignored")
        lines.append(("setting", f"{name}={value}: {meaning}"))
    if not found["environment"]:
        lines.append(("settings", "none that change teardown"))
    delays = (f"{delay['launcher']} {delay['seconds']:g} s" for delay in found["kill_delays"])
    lines.append(("until SIGKILL", ", ".join(delays)))
    return lines + [("warning", text) for text in found["warnings"]]


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="nccl-teardown doctor", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--preempt-timeout", metavar="TIME", help="the one that your job will use")
    parser.add_argument(
        "--kill-delay", metavar="TIME", help="your launcher's time from SIGTERM to SIGKILL"
    )
    options = parser.parse_args(arguments)
    name, text = "--preempt-timeout", options.preempt_timeout
    if text is None:
        name = f"{PREFIX}PREEMPT_TIMEOUT"
        text = os.environ.get(name) or str(timing.PREEMPT_TIMEOUT)
    try:
        preempt_timeout, delay = typed_seconds(name, text), options.kill_delay
        kill_delay = None if delay is None else typed_seconds("--kill-delay", delay)
    except ValueError as error:
        parser.error(str(error))
    found = findings(preempt_timeout, kill_delay)
    if options.json:
        print(json.dumps(found, indent=2))
    else:
        print("\n".join(f"{label:<14}{text}" for label, text in _lines(found)))
    return 1 if "error" in found["nccl"] or "error" in found["torch"] else 0
