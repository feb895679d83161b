"""Inside a rank: which `Entry` plays a case."""

from __future__ import annotations

import logging

from .._cli.workload import Rank
from . import raw_entries
from .cases import RAW_STACKS, Case, is_ours
from .device import Device
from .entry import Entry
from .layout import Layout

_RAW: dict[str, type[Entry]] = {
    "raw in turn": raw_entries.InTurn,
    "one destroy": raw_entries.DestroyAlone,
    "one abort": raw_entries.InTurn,
    "bare aborts": raw_entries.AbortsAtOnce,
    "nccl4py": raw_entries.Nccl4py,
    "nccl4py abort": raw_entries.Nccl4py,
}


def _raw_kind(case: Case) -> type[Entry]:
    if not is_ours(case.contender):
        return _RAW[case.contender]
    return raw_entries.OursFirstCall if case.way.is_first_call else raw_entries.Ours


def _torch_kind(case: Case) -> type[Entry]:
    from . import torch_entries  # It imports torch, which printing a result file must not need.

    if case.stack == "megatron":
        return torch_entries.Megatron
    kinds = {
        "torch destroy": torch_entries.TorchDestroy,
        "torch abort": torch_entries.TorchAbort,
        "NVRx abort": torch_entries.NvrxAbort,
        "ours patched": torch_entries.OursPatched,
    }
    return kinds.get(case.contender, torch_entries.Ours)


def enter(case: Case, rank: Rank, layout: Layout) -> Entry:
    logging.getLogger("nccl_teardown").setLevel(logging.CRITICAL)
    is_raw = case.stack in RAW_STACKS or case.way.is_bare
    kind = _raw_kind(case) if is_raw else _torch_kind(case)
    return kind(case, rank, layout, Device(rank.device))
