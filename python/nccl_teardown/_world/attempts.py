"""Gives the ranks that torchrun has started together one name that no earlier attempt had.

torchrun's store outlives a restart, with the addresses of the last attempt's ranks in it. Its
restart count cannot tell attempts apart, since a node counts only its own failures. What does hold
is that every old rank is dead before a new one starts. So each rank draws a ticket, and whichever
rank 0 answers it is alive.
"""

from __future__ import annotations

import os
import uuid

from .._base.background_call import BackgroundCall
from .._torch.registries import Store
from .context import Context

_ROOT = "nccl_teardown/attempt"
_TICKETS, _ANSWERED = f"{_ROOT}/tickets", f"{_ROOT}/answered"


def may_be_restarted(size: int) -> bool:
    """Whether a world of this size has all the ranks of a job that torchrun may restart."""
    allowed = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    return allowed and size > 1 and os.environ.get("WORLD_SIZE") == str(size)


def agree_on_prefix(context: Context, store: Store, rank: int, size: int) -> str:
    """Other ranks wait for rank 0, for the store's timeout at most."""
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
