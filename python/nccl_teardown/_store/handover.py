"""Lets init_process_group work again on a store that has carried a world before.

torch's keys outlive its groups, and its group names start again at "0". A rank that is ahead of
its peers would read their addresses from the last world. So a later world gets a fresh prefix.
"""

from __future__ import annotations

import contextlib
import os
import uuid
from collections import deque
from collections.abc import Callable
from typing import Any

from .._base import timing
from .._base.background_call import BackgroundCall
from .._base.clock import Latch
from .._base.patching import PatchSets
from .._context import Context
from .._torch.registries import Store
from .ballot import count_in
from .membership import Membership

_LATER_WORLDS = "nccl_teardown/after-"
_WORLDS_BEHIND = 16  # A rank that is further behind its peers may never leave.


def _size_of(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError:
        return 0


def _has_own_prefix(member: Membership) -> bool:
    """Whether no other world will ever use this one's keys."""
    return _LATER_WORLDS in (member.client.prefix or "")


class Handover:
    """The Process owns it. A world's teardown calls it, and then the next init, in turn.

    This process puts a label on the store, and a teardown marks that label with its epoch. A store
    with no marked label is left as torch makes it. On a marked one, each seat (a rank in a world of
    some size) counts its worlds in the store. All seats of a world have counted alike, whichever
    processes sat in them and whatever worlds of other sizes came between, so the count is the
    prefix.
    """

    def __init__(self, context: Context) -> None:
        self._context, self._clock = context, context.clock
        self._patches = PatchSets()
        self._across_restarts = False
        self._marks: dict[bytes, str] = {}
        self._attempt: str | None = None
        self._marked: Latch[Any] | None = None
        self._last_file: tuple[str, int] | None = None  # Its path and size.
        self._release_server = Latch[None]()
        self._leftovers = deque[tuple[str | None, str, int, set[str]]](maxlen=_WORLDS_BEHIND)

    def enable(self, *, across_restarts: bool = False) -> None:
        """`across_restarts` is safe only if every rank asks for it before its init."""
        self._across_restarts |= across_restarts
        watch = self._context.torch.watch_init
        self._patches.apply({"init": lambda p: watch(p, self._await_deletion, self.build_world)})

    @property
    def is_on_every_rank(self) -> bool:
        return self._across_restarts

    def disable(self) -> None:
        """Leaves the next init to torch alone."""
        self._patches.undo(["init"])
        self._release_server.set(None)

    def resume(self) -> None:
        """Undoes `disable`."""
        if self._marked is not None:
            self.enable()

    def inherit(self, parent: Handover) -> None:
        """In the child of a fork, takes the parent's patches over, and none of its worlds."""
        if parent._patches.names():
            parent._patches.undo(["init"])
            self.enable(across_restarts=parent._across_restarts)

    # The end of a world.

    def _marker(self) -> str:
        return f"used-by/{self._context.system.this_process()}"

    def label(self, member: Membership) -> bytes:
        """**This can block for ever,** but only the first time."""
        if member.label is None and _has_own_prefix(member):
            member.label = b""  # The store has the label of this process's first world.
        if member.label is None:
            member.label = member.client.put_once_outside_world(self._marker(), uuid.uuid4().hex)
        return member.label

    def mark(self, member: Membership) -> None:
        """**This can block for ever.**"""
        self._marks.setdefault(self.label(member), member.epoch or member.join())
        if (path := member.client.store.path) is not None:
            self._last_file = (path, _size_of(path))

    def note_keys(self, member: Membership, readers: str) -> None:
        """Call once this rank has counted itself in `readers`, as one that has left the world."""
        if _has_own_prefix(member):
            client = member.client
            self._leftovers.append((client.prefix, readers, member.size, client.written))

    def delete_leftovers(self, member: Membership) -> None:
        """Deletes what this rank wrote in earlier worlds that every rank has left. A count that is
        gone was deleted by a rank that saw it complete. **This can block for ever.**"""
        can_reach = _has_own_prefix(member) and member.client.store.can_wait
        for entry in list(self._leftovers) if can_reach else ():
            prefix, readers, size, keys = entry
            count = member.client.glance(readers, prefix)
            if count is None or (count.isdigit() and count_in(int(count)) >= size):
                self._leftovers.remove(entry)
                for key in list(keys):
                    member.client.delete(key, prefix)

    def expect_mark(self, marked: Latch[Any]) -> None:
        """Makes the next init look for the mark, once `marked` is set."""
        self._marked = marked
        self.enable()

    def keep_serving(self, server: Store) -> None:
        """Keeps a server that torch started alive while any peer is connected to it.

        A peer that is ahead may have connected for the next init, which must then share it.
        """
        previous, self._release_server = self._release_server, Latch()
        release, until = self._release_server, self._clock.after(timing.KEEP_SERVING)

        def hold() -> None:
            until.wait(release)
            while not release.is_set and self._context.torch.has_other_clients(server):
                self._clock.after(timing.CLIENT_LOOK).wait(release)

        BackgroundCall(self._clock, "keep-store", hold)
        previous.set(None)

    # The next init.

    def _await_deletion(self, url: str) -> None:
        """The last rank to drop a FileStore deletes its file, even if a peer has reopened it."""
        last, self._last_file = self._last_file, None
        if last is not None and last[0] in url:
            path, size = last  # The file only grows, so a smaller one is the next world's.
            self._clock.after(timing.FILE_DELETION).poll(lambda: _size_of(path) < size)

    def build_world(self, build: Callable[[Store], Any], store: Store, rank: int, size: int) -> Any:
        """Calls `build` with the store for the new world. Blocks as init_process_group does."""
        with_prefix = self._context.torch.with_prefix
        self._context.torch.clear_mesh_caches()
        if self._across_restarts and (base := self._context.torch.launchers_store(store)):
            if self._attempt is None and _may_be_restarted(size):
                self._attempt = _agree_on_prefix(self._context, base, rank, size)
            if self._attempt is not None:
                store = with_prefix(self._attempt, store)
        prefix = self._claim_prefix(store, rank, size)
        if prefix is None:
            return build(store)
        try:
            return build(with_prefix(prefix, store))
        except Exception:
            # A peer that has yet to come must not wait under this prefix for a rank that has left.
            with contextlib.suppress(RuntimeError):
                store.set(f"{prefix}/given-up", "1")
            raise

    def _claim_prefix(self, store: Store, rank: int, size: int) -> str | None:
        if self._marked is None:
            return None
        self._clock.after(timing.MARK_LIMIT).wait(self._marked)
        marker = f"nccl_teardown/{self._marker()}"
        try:
            if not store.check([marker]):
                return None
        except (RuntimeError, NotImplementedError):  # torch will report a store that is broken.
            return None
        if (epoch := self._marks.get(bytes(store.get(marker)))) is None:
            return None
        worlds = f"{_LATER_WORLDS}{epoch}/size-{size}"
        while True:
            prefix = f"{worlds}/{store.add(f'{worlds}/seat/{rank}', 1)}"
            if not store.check([f"{prefix}/given-up"]):
                return prefix


_ROOT = "nccl_teardown/attempt"
_TICKETS, _ANSWERED = f"{_ROOT}/tickets", f"{_ROOT}/answered"


def _may_be_restarted(size: int) -> bool:
    """Whether a world of this size has all the ranks of a job that torchrun may restart."""
    allowed = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    return allowed and size > 1 and os.environ.get("WORLD_SIZE") == str(size)


def _agree_on_prefix(context: Context, store: Store, rank: int, size: int) -> str:
    """Gives the ranks that torchrun has started together one name that no earlier attempt had.

    torchrun's store outlives a restart, and its restart count cannot tell attempts apart, since a
    node counts only its own failures. But every old rank is dead before a new one starts. So each
    rank draws a ticket, and whichever rank 0 answers it is alive. The others wait for rank 0, for
    the store's timeout at most.
    """
    if rank == 0:
        prefix = f"{_ROOT}-{uuid.uuid4().hex[:16]}"
        client = context.torch.another_client(store)  # This thread is about to block on its own.
        call = BackgroundCall(
            context.clock, "attempt", lambda: _serve(context, client, prefix, size)
        )
        if call.error is not None:
            raise call.error
        return prefix
    answer = f"{_ROOT}/answer/{store.add(_TICKETS, 1)}"
    prefix = bytes(store.get(answer))[:100].decode(errors="replace")
    store.delete_key(answer)
    store.add(f"{prefix}/joined", 1)
    return prefix


def _serve(context: Context, client: Store, prefix: str, size: int) -> None:
    answered = client.add(_ANSWERED, 0)

    def all_have_joined() -> bool:
        nonlocal answered
        if (drawn := client.add(_TICKETS, 0)) > answered:
            keys = [f"{_ROOT}/answer/{ticket + 1}" for ticket in range(answered, drawn)]
            client.multi_set(keys, [prefix] * len(keys))
            answered = client.add(_ANSWERED, len(keys))
        return bool(client.add(f"{prefix}/joined", 0) >= size - 1)

    context.clock.never().poll(all_have_joined)
