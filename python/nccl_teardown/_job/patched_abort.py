"""What torch's own abort() does once it is patched.

An abort stops its group's work, and then waits for the whole device. If another group is stuck too,
the program never gets to abort that one. So on a busy device the free goes on in the background.
"""

from __future__ import annotations

import functools
import sys
import threading
import traceback

from .._base import timing
from .._base.background_call import BackgroundCall
from .._base.clock import Latch
from .._torch.registries import Backend
from .._torch.target import Kind
from .current import current
from .process import Process


def _is_our_own_call() -> bool:
    """A teardown makes its calls on threads that run nothing but this package."""
    modules = (
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    return all(str(module).startswith("nccl_teardown.") for module in modules)


def before_free(backends: list[Backend], is_abort: bool) -> bool:
    """Whether the abort has been made here. It waits no longer than torch's own would."""
    process = current()
    torch, clock, running = process.torch, process.clock, process.context.claims.background_aborts
    kinds = list(map(Kind.of, backends))
    nccl = [backend for kind, backend in zip(kinds, backends, strict=True) if kind.is_nccl]
    if len(nccl) != 1 or Kind.OTHER in kinds:
        return False
    backend, thread = nccl[0], threading.get_ident()
    is_programs = not _is_our_own_call()
    earlier = running.get(id(backend))
    if earlier is not None and earlier[0].value != thread:  # Two at once would crash.
        if is_abort and is_programs:
            return True
        clock.never().wait(earlier[1])
    if not (is_abort and process.options and is_programs):
        return False
    mark = torch.mark_work()
    if mark is not None and mark.wait(0) is not None:
        return False

    begun, ended, owner = Latch[None](), Latch[None](), Latch[int]()
    running[id(backend)] = owner, ended
    free = functools.partial(_abort, process, backend, torch.current_device(), begun)
    call = BackgroundCall(clock, "abort", free)
    process.context.leaks.add_destructors(call)
    clock.never().wait(begun, call.ended)
    if mark is not None and mark.wait(timing.IDLE_DEVICE_BUSY_HOST) is not None:
        for _, other in [*running.values()]:
            clock.never().wait(other)
    elif mark is None:
        clock.after(2 * timing.NCCL_PROXY_POLL).wait(call.ended)
    return call.error is None  # Or torch's own call is to raise it.


def _abort(process: Process, backend: Backend, device: int | None, begun: Latch[None]) -> None:
    torch, (owner, ended) = process.torch, process.context.claims.background_aborts[id(backend)]
    owner.set(threading.get_ident())
    flag_is_up = functools.partial(begun.set, None)
    try:
        torch.try_to_bind(device)
        if Kind.of(backend) is Kind.NCCL2:
            torch.free_nccl2(backend, torch.nccl_library(), None, abort=True, begun=flag_is_up)
        else:
            torch.free_classic(backend, abort=True, begun=flag_is_up)
    finally:
        del process.context.claims.background_aborts[id(backend)]
        ended.set(None)
