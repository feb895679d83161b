"""One try at giving one group new backends."""

from __future__ import annotations

import contextlib
import functools
import uuid
from dataclasses import dataclass, field

from .._base.background_call import BackgroundCall
from .._base.clock import Latch
from .._base.ranks import named
from .._base.stop import StopSignal
from .._context import Context
from .._errors import describe
from .._report import Reason
from .._store.membership import GroupMembership
from .._store.peers import Peers
from .._store.rendezvous import Rendezvous
from .._teardown.worlds import Worlds
from .._torch import flight_recorder, registries
from .._torch.blueprint import Blueprint, blueprints_of
from .._torch.registries import Backend, Group
from .._torch.target import Kind, key_of
from .._torch.watchdogs import QuietBackend
from .._world.world import World


@dataclass
class _Built:
    """The new backends of one round, so far."""

    backends: list[Backend] = field(default_factory=list)
    carriers: list[Group] = field(default_factory=list)
    quiet: list[QuietBackend] = field(default_factory=list)
    stores: list[tuple[Blueprint, registries.Store]] = field(default_factory=list)
    had_backward_cut: bool = False


def needs_rebuild(context: Context, group: Group) -> bool:
    return context.torch.is_released(group) or group in context.claims.aborted


class Attempt:
    """It runs on a thread of its own, which starts at once. Any thread may read, and nothing waits.

    Once `given_up` is set, with any reason, it ends as soon as the store has answered.
    `trouble` then says why the group is as it was, or is empty.
    """

    def __init__(
        self, worlds: Worlds, world: World | None, group: Group, device: int | None
    ) -> None:
        self._worlds = worlds
        self._context = worlds.context
        self._clock = worlds.context.clock
        self._torch = worlds.context.torch
        self._group, self.given_up, self.had_backward_cut = group, Latch[str](), False
        self._history = history = self._torch.releases.history_of(group)
        self._identity = identity = history.identity
        self._world = None if history.has_own_store else world
        self._device = getattr(identity.bound_device, "index", device)
        self._key = key_of(identity.name, sorted(identity.ranks))
        self.label = registries.described_as(identity.description) or identity.name
        self.members = identity.ranks if self._world else []
        self.trouble = "the store does not answer"
        self.ended, self._held = Latch[None](), list[object]()
        earlier, history.attempt = history.attempt, self.ended
        if error := BackgroundCall(self._clock, "rebuild", lambda: self._run(earlier)).error:
            self._end(describe(error))

    def _end(self, trouble: str) -> None:
        if not self.ended.is_set:
            self.trouble = trouble
            self.ended.set(None)

    def _run(self, earlier: Latch[None] | None) -> None:
        try:
            if earlier is not None:
                self._clock.never().wait(earlier)
            with contextlib.ExitStack() as stack:
                if needs_rebuild(self._context, self._group):
                    self._rebuild(self._rendezvous(stack))
            self._end("")
        except Exception as error:
            self._end(describe(error))

    def _rendezvous(self, stack: contextlib.ExitStack) -> Rendezvous | None:
        rank = self._identity.rank
        size = len(self._identity.ranks)
        if size == 1:
            return None
        peers, key = self._world.peers if self._world else None, self._key
        if peers is None:
            if (store := self._torch.store_of(self._group)) is None:
                raise RuntimeError("it has no store")
            stop, key = StopSignal(self._context.hurry), "own"  # Its members' names can differ.
            parts = (self._context, self._worlds.handover, store, stop, stop, rank, size)
            stack.callback((peers := Peers(*parts, membership=GroupMembership)).close)
        return Rendezvous(peers.member, key, rank, size, self._history.first_round)

    def _rebuild(self, meeting: Rendezvous | None) -> None:
        history, trouble = self._history, "the time was too short"
        flags = [history.was_connected, bool(history.refusal and history.refusal.has_cut_backward)]
        while not self.given_up.is_set:
            number, history.round = history.round, history.round + 1
            name = meeting.gather(number, flags, self.given_up) if meeting else uuid.uuid4().hex
            if name is None:
                if meeting and self.given_up.is_set:
                    absent = [self._identity.ranks[index] for index in meeting.missing(number)]
                    trouble = f"{named(absent)} did not come" if absent else "it came too late"
                continue
            built = _Built()
            # Even with no time left: the others may be inside NCCL, and only this frees them.
            work = functools.partial(self._build, built, name, meeting, number, flags)
            call = BackgroundCall(self._clock, "connect", work)
            is_final, trouble = self._await(call, meeting, number)
            if not (trouble or (trouble := self._put_in(built))):
                self._end("")
                return self._tidy(built, meeting, number)
            discard = functools.partial(self._discard, built, call)
            self._context.leaks.add(BackgroundCall(self._clock, "abort", discard))
            if is_final:
                break
        self._end(self.given_up.value or trouble)

    def _await(
        self, call: BackgroundCall[None], meeting: Rendezvous | None, number: int
    ) -> tuple[bool, str]:
        """Whether another round would be in vain, and the trouble."""
        if meeting is None:
            if self._clock.never().wait(call.ended, self.given_up) and call.succeeded():
                return True, ""
            return True, describe(call.error) if call.error else "NCCL did not connect"
        verdict = meeting.confirm(number, call, self.given_up)
        if verdict.everyone_voted:
            self._history.first_round = number + 1
            return True, ""
        if verdict.reason is Reason.ERROR:
            return True, f"rank {verdict.rank} could not connect: {verdict.cause.detail}"
        return False, "all members came, and then one did not finish connecting"

    def _build(
        self, built: _Built, name: str, meeting: Rendezvous | None, number: int, flags: list[bool]
    ) -> None:
        torch, group, identity, history = self._torch, self._group, self._identity, self._history
        connects, built.had_backward_cut = meeting.any_has(number, flags) if meeting else flags
        torch.bind(self._device)
        is_replaced = any(one.replaces_watchdog() for one in self._worlds.participants)
        # An abort has ended every backend of the group, and a release only NCCL's.
        was_aborted = group in self._context.claims.aborted
        blueprints = [history.blueprint] if history.blueprint else []
        for blueprint in blueprints + (blueprints_of(group) if was_aborted else []):
            store = torch.with_prefix(
                f"rebuilt-{name}-{blueprint.kind.name}", group.get_group_store()
            )
            # A wait holds the client that the groups share. It is safe only on a lower rank.
            uses_gloo = blueprint.kind is Kind.GLOO or blueprint.is_checked
            if uses_gloo or identity.ranks[0] != min(identity.ranks):
                store = store.clone()
            built.stores.append((blueprint, store))
            backend, quiet = torch.watchdogs.remake(
                group,
                blueprint.kind,
                functools.partial(blueprint.construct, identity, store, self._device),
                quietly=is_replaced and bool(self._world),
            )
            built.backends.append(backend)
            built.quiet += quiet
            built.carriers.append(blueprint.carrier_of(backend, identity, store))
            if connects:
                blueprint.connect(backend, identity, self._device)

    def _put_in(self, built: _Built) -> str:
        """Returns the trouble."""
        group = self._group
        world = self._world
        claims = self._context.claims
        with claims.lock:
            is_over = world is not None and world.teardowns.have_ended_world
            if is_over or claims.owner_of(group) or group in claims.destroyed:
                return "it was destroyed meanwhile"
            self._torch.forget_backends(group)
            self._held = self._torch.releases.put_in(group, built.carriers)
            claims.note_rebuilt(group)
            if world is not None:
                self._torch.records.forget([self._identity.name])
                world.teardowns.note_rebuilt(self._key)
                if world.peers:
                    world.peers.note_whole(self._key)
        self.had_backward_cut = built.had_backward_cut
        for participant in self._worlds.participants if built.quiet else ():
            participant.watch(built.quiet)
        built.carriers.clear()
        return ""

    def _tidy(self, built: _Built, meeting: Rendezvous | None, number: int) -> None:
        history, identity = self._history, self._identity
        used, history.used_stores = history.used_stores, built.stores
        if meeting is not None:
            meeting.sign_off(number)
        self._torch.bind_for_reading(self._device)
        for blueprint, store in used:
            is_lazy = blueprint.kind is Kind.NCCL and identity.bound_device is None
            partners = flight_recorder.partners_of(identity.name) if is_lazy else ()
            for key in blueprint.store_keys(identity, partners):
                store.delete_key(key)
        self._held.clear()

    def _discard(self, built: _Built, call: BackgroundCall[None]) -> None:
        torch = self._torch
        self._clock.never().wait(call.ended)
        self._history.used_stores += built.stores
        torch.try_to_bind(self._device)
        for backend in built.backends:
            if Kind.of(backend) is Kind.NCCL2:
                library, lock = torch.nccl_library(), torch.log_level_lock
                torch.free_nccl2(backend, library, lock, abort=True, begun=lambda: None)
            else:
                backend.abort()
