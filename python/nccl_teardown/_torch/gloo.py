"""Releases a Gloo group. Its abort() and shutdown() do nothing, and its destructor waits for every
queued operation, which for a stuck one takes the group's whole timeout."""

from __future__ import annotations

from datetime import timedelta

from .._base import timing
from .._base.clock import Deadline
from .._base.stop import Cause, StopSignal
from .._errors import describe
from .._report import Reason
from .registries import Backend, Group, backends_of
from .target import Kind

_UNUSED_TAG = 0x7E4D0000


def free(
    backend: Backend,
    cause: Cause | None,
    grace_end: Deadline,
    stop: StopSignal,
    *,
    idle: bool,
    keep_open: bool,
) -> Cause | None:
    """Returns why it was aborted, or None if its work finished. Can block for ever.

    Gloo's barrier ends only after all earlier work has. Before the verdict a barrier could release
    a peer that waits in one of its own. `idle` says that this rank is known to have no work left,
    and so nothing to lose. `keep_open` leaves a healthy group's connections to its destructor.
    """
    import torch.distributed as dist

    if idle:
        grace_end = grace_end.within(timing.GLOO_PATIENCE)
    if cause is None:
        barrier = backend.barrier(dist.BarrierOptions())
        # A finished peer may have closed while it waited. One that closes late has given up.
        early = grace_end.clock.after(max(grace_end.remaining() / 2, timing.PEER_LOOK))
        grace_end.poll(lambda: barrier.is_completed() or stop.cause)
        whose = "a peer's" if idle else "its"
        cause = stop.cause or Cause(Reason.GRACE_EXPIRED, f"{whose} work did not finish")
        if barrier.is_completed():
            try:
                barrier.wait()
            except RuntimeError as error:  # A member has closed its connections already.
                is_harmless = idle and not early.passed()
                cause = None if is_harmless else Cause(Reason.PEER_ABORTED, describe(error))
            else:
                # The barrier does not cover a receive, which only closing releases. A second one
                # shows that every peer is past the first, so closing cannot fail theirs.
                cause, second = None, backend.barrier(dist.BarrierOptions())
                grace_end.poll(lambda: second.is_completed() or stop.cause)
                if keep_open and second.is_completed():
                    return None

    _close_connections(backend)
    grace_end.clock.never().poll(backend.barrier(dist.BarrierOptions()).is_completed)
    return cause


def close(group: Group) -> None:
    """Makes the peers' operations that need this rank fail, as the end of its process would."""
    for backend in backends_of(group):
        if Kind.of(backend) is Kind.GLOO:
            _close_connections(backend)


def _close_connections(backend: Backend) -> None:
    """A receive that times out makes Gloo fail every connection of its context."""
    import torch

    peers = [rank for rank in range(backend.size()) if rank != backend.rank()]
    contexts = len(getattr(getattr(backend, "options", None), "_devices", ())) or 1
    limit = timedelta(seconds=timing.GLOO_CLOSING_RECEIVE)
    for context in range(contexts):
        for peer in peers:
            try:
                buffer = torch.empty(1, device="cpu")
                backend.recv([buffer], peer, _UNUSED_TAG + context).wait(limit)
            except RuntimeError as error:
                # A connection that was closed already raises at once, and fails no others.
                if "Timed out" in str(error):
                    break
