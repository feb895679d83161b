"""Takes a group's NCCL backend out of it, and puts new backends in."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from .._base import graphs, timing
from .._base.clock import Clock, Latch
from .._errors import TeardownError
from . import calls, registries, slots, stand_in, stores
from .blueprint import Blueprint, Identity
from .registries import Backend, Group, Store, c10d, native
from .stand_in import Refusal
from .target import Target


@dataclass
class History:
    """One group's. It must not hold that group."""

    identity: Identity
    has_own_store: bool
    # Differs after each release and each rebuild, and is the same on all members.
    stage: str = ""
    # The first round of the members' next rendezvous, and the one that this rank has come to.
    first_round: int = 0
    round: int = 0
    attempt: Latch[None] | None = None  # Set once the latest try at a rebuild is over.
    was_connected: bool = True
    stand_in: Backend | None = None
    blueprint: Blueprint | None = None
    used_stores: list[tuple[Blueprint, Store]] = field(default_factory=list)
    # For a group that was taken out of torch's registries: its entries there, and its world.
    entries: dict[str, Any] = field(default_factory=dict)
    world: weakref.ref[Group] | None = None

    @property
    def refusal(self) -> Refusal | None:
        return None if self.stand_in is None else stand_in.refusal_of(self.stand_in)


class Releases:
    """The seam owns it, and it keeps no group alive. Any thread may read. Changes to a group need
    the lock of the claims."""

    def __init__(self) -> None:
        self._histories = weakref.WeakKeyDictionary[Group, History]()
        self._pools = weakref.WeakKeyDictionary[Any, set[object]]()  # By group, or else by backend.

    def history_of(self, group: Group) -> History:
        if (history := self._histories.get(group)) is None:
            name, described = registries.own_name(group), str(group.group_desc)
            ranks, bound = registries.ranks_of(group), group.bound_device_id
            identity = Identity(name, described, group.rank(), ranks, bound)
            history = History(identity, stores.has_own_store(group))
        return self._histories.setdefault(group, history)

    def stage_of(self, group: Group) -> str:
        history = self._histories.get(group)
        return "" if history is None else history.stage

    def is_released(self, group: Group) -> bool:
        history = self._histories.get(group)
        return history is not None and history.stand_in is not None

    def released(self) -> list[Group]:
        known = (ref() for ref in self._histories.keyrefs())
        return [group for group in known if group is not None and self.is_released(group)]

    def note_pool(self, backend: Backend, pool: Any, is_registered: bool) -> None:
        known = self._pools.setdefault(registries.owner_of(backend, ()) or backend, set())
        known.add(pool.id) if is_registered else known.discard(pool.id)

    def has_pool(self, group: Group) -> bool:
        return any(map(self._pools.get, (group, *registries.backends_of(group))))

    def remember(self, groups: Iterable[Group]) -> None:
        """Call before they leave the registries of a world that goes on."""
        for group in groups if registries.world() is not None else ():
            if type(group) is c10d().ProcessGroup and registries.is_registered(group):
                history = self.history_of(group)
                history.entries = registries.entries_of(group)
                history.world = weakref.ref(registries.world())

    def put_aside(self, target: Target) -> list[object]:
        """Gives the group a stand-in for the backend that has been freed. Returns what the caller
        must drop with care."""
        group, history = target.group, self.history_of(target.group)
        identity, blueprint = history.identity, Blueprint.of(group, target.backends[0][1])
        label = f"{target.name!r}" + f" [{target.description}]" * bool(target.description)
        refusal = stand_in.Refusal(weakref.ref(group), label, blueprint.options)
        backend = stand_in.make(identity.rank, len(identity.ranks), refusal)
        carrier = identity.carrier_of(backend, blueprint.devices)
        _detach_recorder(group)
        slots.exchange(group, carrier)
        history.stand_in, history.blueprint = backend, blueprint
        history.stage += "-released"
        if len(registries.backends_of(group)) > 1:
            _attach_recorder(group)
        return [carrier]

    def put_in(self, group: Group, carriers: list[Group]) -> list[object]:
        """Gives the group their backends, and its place in the registries. Returns what the caller
        must drop with care."""
        history = self.history_of(group)
        _detach_recorder(group)
        for carrier in carriers:
            slots.exchange(group, carrier)
        held = [*carriers, history.stand_in]
        registries.registry("pg_coalesce_state").pop(group, None)
        if history.entries:
            registries.enter(group, history.entries)
        history.stand_in, history.blueprint, history.entries = None, None, {}
        history.stage, history.was_connected = f"-{history.round}", True
        if registries.is_registered(group):
            if hasattr(native(), "HealthCheckHook"):
                native().HealthCheckHook.attach(group)
            _attach_recorder(group)
        return held


def _detach_recorder(group: Group) -> None:
    """Its hook has bare pointers to the backends, and must not go while a call is passing it."""
    if (
        hook := getattr(c10d()._world, "pg_flight_recorder_hooks", {}).pop(group, None)
    ) is not None:
        if len(group._device_types) > 1:
            limit = Clock().after(timing.DRAIN_LOOK)
            limit.poll(lambda: all(call.group is not group for call in calls.in_progress()))
        hook.remove()


def _attach_recorder(group: Group) -> None:
    attach = getattr(c10d(), "_maybe_attach_flight_recorder", None)
    if attach is not None and registries.is_registered(group):
        config = c10d().BackendConfig(registries.registry("pg_backend_config")[group])
        attach(group, config, registries.ranks_of(group))


def uses_symmetric_memory(group: Group) -> bool:
    """Whether it may have some that lives in its communicator, or is tied to its name."""
    if (module := sys.modules.get("torch.distributed._symmetric_memory")) is None:
        return False
    tables = ("_group_name_to_store", "_group_name_to_workspace_tensor")
    if any(registries.own_name(group) in getattr(module, table, ()) for table in tables):
        return True
    return hasattr(module, "get_backend") and module.get_backend("cuda") == "NCCL"


def reset_wrappers(groups: list[Group]) -> None:
    """DDP and FSDP2 take a backward pass that was cut short for one that is still going on. After
    this DDP agrees on its buckets anew, so every member must call it. For the training thread."""
    ddp = sys.modules["torch"].nn.parallel.DistributedDataParallel
    for model in graphs.instances_of(ddp):
        if getattr(model, "process_group", None) in groups:
            model._update_process_group(model.process_group)
    sharded = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", object)
    for model in graphs.instances_of(sharded) if sharded is not object else ():
        state = model._get_fsdp_state()
        if state._is_root and state._state_ctx.post_backward_final_callback_queued:
            if not hasattr(model, "reset_iter_state"):
                raise TeardownError(
                    "a backward pass of FSDP2 was cut short, and before torch 2.14 its gradients "
                    "are wrong from then on; make the model again"
                )
            model.reset_iter_state()
