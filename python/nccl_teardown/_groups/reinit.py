"""Lets init_process_group work again on a store that has carried a world before.

torch's keys outlive its groups, and its group names start again at "0". A rank that is ahead of
its peers would read their addresses from the last world. So a later world gets a fresh prefix.
"""

from __future__ import annotations

import contextlib
import os
import threading

from .._calls import Call, poll
from .._patching import Patches
from .._policy import Deadline
from . import identity
from . import torch_internals as internals
from .torch_internals import Store

_MARK_LIMIT = 10.0
_KEEP_LIMIT = 30.0
# The file stays for as long as any rank holds a group of the last world.
_DELETION_LIMIT = 1.0

_patches: Patches | None = None
_marking: Call[None] | None = None
_keeper: threading.Timer | None = None
_avoids_last_attempt = False
_last_file: tuple[str, int] | None = None  # The path and size of the last world's FileStore.


def _marker() -> str:
    return f"nccl_teardown/used-by/{identity.this_process()}"


def mark_used(store: Store, generation: int) -> None:
    """Can block for ever. A world on a store without this mark is left as torch makes it."""
    import torch.distributed as dist

    global _last_file
    store.compare_set(_marker(), "", str(generation))
    if isinstance(base := internals.base_store(store), dist.FileStore):
        _last_file = (base.path, _size(base.path))


def _size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError:
        return 0


def _await_deletion(url: str) -> None:
    """The last rank to drop a FileStore deletes its file, even if a peer has just reopened it."""
    global _last_file
    last, _last_file = _last_file, None
    if last is not None and last[0] in str(url):
        path, size = last  # The file only grows, so a smaller one is the next world's.
        poll(lambda: _size(path) < size, Deadline.after(_DELETION_LIMIT))


def _fresh(store: Store, size: int) -> Store:
    import torch.distributed as dist

    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    # torchrun keeps its store across restarts. Only one node's ranks surely count them alike.
    if _avoids_last_attempt and attempt != "0" and os.environ.get("LOCAL_WORLD_SIZE") == str(size):
        store = dist.PrefixStore(f"nccl_teardown/attempt-{attempt}", store)
    if _marking is not None:
        _marking.wait(Deadline.after(_MARK_LIMIT))
    marker = _marker()
    try:
        if not store.check([marker]):
            return store
    except (RuntimeError, NotImplementedError):  # torch will report a store that is broken.
        return store
    generation = store.get(marker).decode(errors="replace")
    return dist.PrefixStore(f"nccl_teardown/{generation}/{store.add(marker + '/n', 1)}", store)


def enable(*, across_restarts: bool = False) -> None:
    """`across_restarts` is safe only if every rank of the node asks for it before its init."""
    global _patches, _avoids_last_attempt
    _avoids_last_attempt |= across_restarts
    if _patches is None:
        _patches = Patches()
        internals.wrap_world_store(_patches, _fresh)
        internals.before_rendezvous(_patches, _await_deletion)


def expect_mark(marking: Call[None]) -> None:
    """Makes the next init look for the mark, once the call that writes it has ended."""
    global _marking
    _marking = marking
    enable()


def keep_serving(store: Store) -> None:
    """Keeps a server that torch started alive for a while, so that the next init shares it.

    A peer that is ahead may have connected to it for that init already.
    """
    global _keeper
    if _keeper is not None:
        _keeper.cancel()
    _keeper = threading.Timer(_KEEP_LIMIT, [internals.base_store(store)].clear)
    _keeper.daemon = True
    with contextlib.suppress(RuntimeError):  # The interpreter is exiting.
        _keeper.start()
