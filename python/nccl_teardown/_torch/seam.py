"""All that the layers above ask of torch, as one object, which the fast tests replace."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any

from .. import _core
from .._base import graphs
from . import (
    attachment,
    calls,
    devices,
    flight_recorder,
    gloo,
    handles,
    meshes,
    nccl,
    probe,
    registries,
    stock_peers,
)
from .backlog import Backlog, Backlogs, note_finished_work
from .captures import Captures
from .registries import Group
from .releases import Releases
from .stores import (
    WorldStore,
    another_client,
    has_other_clients,
    has_own_store,
    launchers_store,
    with_prefix,
)
from .target import Target
from .watchdogs import Watchdogs

if TYPE_CHECKING:
    from .._diagnosis.evidence import GroupState


class Torch:
    """The Context owns it. Each function's own docstring says whether it can block."""

    world = staticmethod(registries.world)
    groups = staticmethod(registries.groups)
    destroy_plainly = staticmethod(registries.destroy_plainly)
    is_unique = staticmethod(registries.is_unique)
    name_of = staticmethod(registries.name_of)
    is_group = staticmethod(registries.is_group)
    is_backend = staticmethod(registries.is_backend)
    is_registered = staticmethod(registries.is_registered)
    was_unregistered = staticmethod(registries.was_unregistered)
    owner_of = staticmethod(registries.owner_of)
    backends_of = staticmethod(registries.backends_of)
    ranks_of = staticmethod(registries.ranks_of)
    handles_of = staticmethod(handles.handles_of)
    is_gone = staticmethod(handles.is_gone)
    may_be_aborting = staticmethod(handles.may_be_aborting)
    is_mesh = staticmethod(meshes.is_mesh)
    groups_of_mesh = staticmethod(meshes.groups_of)
    is_of_mesh = staticmethod(meshes.is_of_mesh)
    clear_mesh_caches = staticmethod(meshes.clear_caches)
    is_non_member = staticmethod(registries.is_non_member)
    is_communicating = staticmethod(registries.is_communicating)
    check_support = staticmethod(registries.check_support)
    finalize_torchcomms = staticmethod(registries.finalize_torchcomms)
    has_team_pools = staticmethod(registries.has_team_pools)
    release_team_pools = staticmethod(registries.release_team_pools)
    release_extras = staticmethod(registries.release_extras)
    calls_in_progress = staticmethod(calls.in_progress)
    activity_of = staticmethod(calls.activity_of)
    others_work = staticmethod(calls.others_work)
    leak = staticmethod(_core.leak)

    store_of = staticmethod(WorldStore.of)
    has_other_clients = staticmethod(has_other_clients)
    has_own_store = staticmethod(has_own_store)
    launchers_store = staticmethod(launchers_store)
    another_client = staticmethod(another_client)
    with_prefix = staticmethod(with_prefix)

    bind = staticmethod(devices.bind)
    try_to_bind = staticmethod(devices.try_to_bind)
    bind_for_reading = staticmethod(devices.bind_for_reading)
    synchronize = staticmethod(devices.synchronize_all)
    mark_work = staticmethod(graphs.mark_work)
    is_capturing = staticmethod(graphs.this_thread_is_capturing)
    device_is_dead = staticmethod(devices.is_dead)
    free_bytes = staticmethod(devices.free_bytes)
    was_aborted = staticmethod(flight_recorder.was_aborted)
    has_sleeping_watchdog = staticmethod(flight_recorder.has_sleeping_watchdog)
    recorded_error = staticmethod(flight_recorder.recorded_error)
    recorded_error_of = staticmethod(flight_recorder.recorded_error_of)
    collectives_started = staticmethod(flight_recorder.collectives_started)
    finished_counts = staticmethod(flight_recorder.finished_counts)
    note_finished_work = staticmethod(note_finished_work)
    stillness = staticmethod(flight_recorder.stillness)
    stop_reading_counts = staticmethod(_core.stop_reading_counts)
    pending_gloo_collectives = staticmethod(flight_recorder.pending_gloo_collectives)
    unrecorded_gloo_sends = staticmethod(flight_recorder.unrecorded_gloo_sends)
    idle_gloo_groups = staticmethod(flight_recorder.idle_gloo_groups)
    has_captured_graphs = staticmethod(graphs.any_captured)
    live_graphs = staticmethod(graphs.live)

    nccl_library = staticmethod(nccl.library)
    wait_for_completion_hooks = staticmethod(nccl.wait_for_completion_hooks)
    free_classic = staticmethod(nccl.free_classic)
    free_nccl2 = staticmethod(nccl.free_nccl2)
    free_gloo = staticmethod(gloo.free)
    close_gloo = staticmethod(gloo.close)
    stock_peer_waits = staticmethod(stock_peers.waiting_in_destroy)

    watch_groups = staticmethod(attachment.watch_groups)
    watch_world = staticmethod(attachment.watch_world)
    watch_init_call = staticmethod(attachment.watch_init_call)
    watch_new_groups = staticmethod(attachment.watch_new_groups)
    watch_frees = staticmethod(attachment.watch_frees)
    watch_pools = staticmethod(attachment.watch_pools)
    watch_captures = staticmethod(attachment.watch_captures)
    watch_async_saves = staticmethod(attachment.watch_async_saves)
    watch_init = staticmethod(attachment.watch_init)

    def __init__(self) -> None:
        # Held while torch's C++ log level, which is one for the process, is changed.
        self.log_level_lock = threading.Lock()
        self.watchdogs, self.records = Watchdogs(), flight_recorder.Records()
        self.probe = probe.Probes()
        self.captures = Captures()
        self._backlogs = Backlogs(self.records, self.captures)
        self.releases, self._current_device = Releases(), devices.CurrentDevice()

    def target_of(self, group: Group, mode: str) -> Target:
        return Target.of(group, mode, self.releases.stage_of(group))

    def forget(self, groups: list[Group], *, whole_world: bool) -> list[object]:
        self.releases.remember([] if whole_world else groups)
        return registries.forget(groups, whole_world=whole_world)

    def put_aside(self, target: Target) -> list[object]:
        self.forget_backends(target.group)
        return self.releases.put_aside(target)

    def forget_backends(self, group: Group) -> None:
        """Call before it gets others."""
        self.probe.forget(group)
        self._backlogs.forget(group)

    def is_released(self, group: Group) -> bool:
        return self.releases.is_released(group)

    def backlog_of(self, groups: list[Group]) -> Backlog:
        return self._backlogs.of(groups)

    def current_device(self, training_device: int | None = None) -> int | None:
        return self._current_device(training_device)

    def pending_work(self) -> dict[str, str]:
        return self.records.pending_work()

    def revocable(self, targets: Sequence[Target]) -> list[int] | None:
        return handles.revocable(self.records, targets)

    # These two are for the diagnosis, which is loaded only on trouble.

    def call_in(self, frames: Sequence[FrameType], targets: Sequence[Target]) -> dict[str, Any]:
        from . import observation

        return observation.call_in(frames, targets)

    def group_states(
        self, targets: Sequence[Target], idle: bool, gloo_before: int | None
    ) -> tuple[list[GroupState], bool]:
        from . import observation

        return observation.group_states(self.records, targets, idle=idle, gloo_before=gloo_before)
