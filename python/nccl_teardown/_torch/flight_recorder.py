"""What torch has recorded about the work of its NCCL groups."""

from __future__ import annotations

import json
from collections.abc import Callable

from .registries import native
from .target import Target


def pending_work() -> dict[str, str]:
    """The first unfinished operation of each group that has one, by the group's name."""
    dumps: list[Callable[[], bytes]] = [
        lambda: native()._dump_nccl_trace_json(True, True),
        lambda: native()._dump_fr_trace_json(True, True, backend="nccl2"),
        lambda: native()._dump_fr_trace_json(True, True, backend="nccl"),
    ]
    pending: dict[str, str] = {}
    for dump in dumps:
        try:
            entries = json.loads(dump()).get("entries", [])
        except (AttributeError, TypeError, RuntimeError):  # Not in this version.
            continue
        for entry in entries:
            if entry["state"] != "completed":
                pending.setdefault(entry["process_group"][0], entry.get("profiling_name", ""))
    return pending


def recorded_error(target: Target) -> str | None:
    """The name of the error that torch's watchdog last saw on the group, if it saw one."""
    for kind, backend in target.backends:
        if kind.is_nccl and hasattr(backend, "get_error"):
            name = str(backend.get_error().name)
            if name != "SUCCESS":
                return name
    return None
