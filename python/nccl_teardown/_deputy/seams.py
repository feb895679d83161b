"""torch and the system as a deputy sees them: those of its rank, through the link."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable
from typing import NoReturn

from .._base import timing
from .._base.stop import Cause
from .._base.system import System
from .._diagnosis.evidence import GroupState
from .._report import Reason
from .._torch import flight_recorder, observation
from .._torch.seam import Torch
from .._torch.stores import BareStore
from .link import Link

_STATUS_SOCKET = 4
_NCCL_RECORDERS = (1, 2, 3)


def _nothing(*_: object, **__: object) -> None:
    return None


class Backend:
    """Stands for all of the rank's watched backends, and for its default group."""

    is_watched_natively = False
    watch_natively = unwatch = will_dump_records = _nothing

    def __init__(self, link: Link) -> None:
        self._link, self.backend = link, self

    def rank(self) -> int:
        return int(self._link.brief["rank"])

    def size(self) -> int:
        return int(self._link.brief["size"])

    def trouble(self) -> Cause | None:
        if not (error := self._link.facts().error):
            return None
        what = "timed out" if error == 1 else "had a network or device error"
        text = f"an NCCL operation {what}, while a thread holds the GIL"
        return Cause(Reason.NCCL_ERROR, text, timed_out=error == 1)


def torch_of(link: Link, group: Backend) -> Torch:
    torch, brief = Torch(), link.brief
    torch.records = flight_recorder.Records(**brief["records"])
    finished, last = [0], [timing.FOREVER]

    def finished_counts(*, nccl: bool) -> tuple[int]:
        facts = link.facts()
        quiet = facts.nccl if nccl else facts.gloo
        finished[0], last[0] = finished[0] + (quiet < last[0]), quiet
        return (finished[0],)

    def group_states(*_: object) -> tuple[list[GroupState], bool]:
        nccl = list(map(link.records, _NCCL_RECORDERS))
        return observation.states_on_record(torch.records, nccl, link.records(0), group.rank())

    idle = (
        "try_to_bind bind_for_reading current_device device_is_dead has_captured_graphs "
        "watch_frees leak nccl_library"
    )
    vars(torch).update(
        dict.fromkeys(idle.split(), _nothing),
        world=lambda: group if brief["has_world"] else None,
        groups=list,
        store_of=lambda _: brief["seat"] and BareStore(brief["seat"], group.size()),
        activity_of=lambda _: link.activity(),
        others_work=lambda *_, **__: brief["others_work"],
        stillness=lambda: link.facts()[:3],
        finished_counts=finished_counts,
        pending_work=lambda: {"": ""} if link.facts().pending >= timing.HEARTBEAT else {},
        group_states=group_states,
        call_in=lambda *_: link.place(),
    )
    vars(torch.watchdogs).update(is_lethal=_nothing)
    return torch


def system_of(link: Link, leave: Callable[[], NoReturn]) -> System:
    system, brief, has_place = System(), link.brief, link.brief["has_status_socket"]

    def exit_now(code: int) -> NoReturn:
        link.end_rank(code)
        leave()

    idle = (
        "at_exit when_main_thread_ends can_handle_signals handled_by steps_of brief_deputy "
        "arm_exit_timer postpone_exit_timer prepare_for_exit_timer"
    )
    vars(system).update(
        dict.fromkeys(idle.split(), _nothing),
        pid=lambda: brief["pid"],
        origin=lambda: f"{socket.gethostname()}, pid {brief['pid']}",
        listen=lambda _: socket.socket(fileno=os.dup(_STATUS_SOCKET)) if has_place else None,
        exit_now=exit_now,
    )
    return system
