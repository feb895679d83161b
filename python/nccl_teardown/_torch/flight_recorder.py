"""What torch has recorded about the work of its groups."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Sequence

from .registries import native
from .target import Kind, Target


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


def idle_gloo_groups(targets: Sequence[Target]) -> set[str]:
    """The keys of those that have no Gloo work on record that is pending.

    A send or a receive counts until it has been waited for. Not every version records them.
    """
    try:
        dump = json.loads(native()._dump_fr_trace_json(True, True))
    except (AttributeError, TypeError, RuntimeError):  # Not in this version.
        dump = {}
    pending = (e for e in dump.get("entries", []) if not e["retired"])
    busy = {entry["process_group"][0] for entry in pending}
    recording = bool(dump.get("pg_status"))
    return {
        target.key
        for target in targets
        for kind, backend in target.backends
        if kind is Kind.GLOO
        and (target.name not in busy if recording else not backend._get_sequence_number_for_group())
    }


def collectives_started(target: Target) -> int | None:
    """On its NCCL backend, which does not count sends and receives. It needs no recorder."""
    for kind, backend in target.backends:
        if kind.is_nccl:
            with contextlib.suppress(AttributeError, RuntimeError):
                return int(backend._get_sequence_number_for_group())
    return None


def recorded_error(target: Target) -> str | None:
    """The name of the error that torch's watchdog last saw on the group, if it saw one."""
    for kind, backend in target.backends:
        if kind.is_nccl and hasattr(backend, "get_error"):
            name = str(backend.get_error().name)
            if name != "SUCCESS":
                return name
    return None
