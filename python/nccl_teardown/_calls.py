"""The calls that take any target: `status`, `teardown`, `start_teardown` and
`destroy_process_group`.

Each checks its arguments, and hands raw communicators to `_communicators` and torch's groups to
`_teardown`. The latter is imported only when a group is named, since it is far the larger. A
teardown of both kinds is one request to `_teardown.ending`, which also drives the raw part.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from . import _load_teardown_if_out_of_descriptors, _targets
from ._base import arguments, timing
from ._base import graphs as cuda_graphs
from ._base.arguments import Budget, Modes, Seconds
from ._base.clock import Clock
from ._communicators import owners
from ._communicators import status as statuses
from ._communicators.communicator import Communicator
from ._communicators.handle import RawHandle
from ._communicators.status import Status
from ._communicators.teardown import RawTeardown
from ._context import Context, current_context, idle_answers
from ._exit import finish_before_exit
from ._report import Report
from ._targets import Targets

if TYPE_CHECKING:
    from ._teardown.request import Request


def status(target: Any, stream: Any = None) -> Status:
    """Whether a target is idle, busy, failed or closed. Any thread may ask.

    It waits for no work and no peer, spoils no graph capture, and adopts nothing. A target is a
    Communicator, a process group, a backend, a DeviceMesh, or a communicator of nccl4py, CuPy, vLLM
    or SGLang. `dist.group.WORLD` stands for all groups.

    `stream` is the one on which the target's work runs: torch's, CuPy's, cuda.core's, or an
    address. A raw communicator needs it for `busy_for`, and all work on it counts. A group needs
    it only for what torch does not record, such as a graph's replay.

    On a non-blocking raw communicator this counts as an NCCL call, so do not overlap it with
    another thread's call on that handle.
    """
    if type(target) is Communicator:
        return target._raw.status(stream)
    remembered = idle_answers.get(id(target))
    if remembered is not None and stream is None:
        answer: Status | None = remembered[0]()
        if answer is not None:
            return answer
    if (handle := _targets.adopted_handle_of(target)) is not None:
        return handle.status(stream)
    if (owner := owners.owner_of(target)) is not None:
        return statuses.of_owner(owner, stream)
    from ._teardown.status import status_of_groups

    return status_of_groups(current_context(), target, stream)


class PendingTeardown:
    """A teardown in progress, from `start_teardown`. Any thread may use it.

    `await pending` gives its Report without blocking asyncio's loop.
    """

    def __init__(
        self, count: int, is_over: Callable[[float], bool], report: Callable[[], Report]
    ) -> None:
        """`is_over(seconds)` waits that long at most."""
        self._count = count
        self._is_over = is_over
        self._report = report

    def done(self) -> bool:
        """Whether `wait` would return at once."""
        return self._is_over(0)

    def wait(self, timeout: Seconds | None = None) -> Report:
        """Waits for the report, which comes by the teardown's own deadline.

        After `timeout` it raises TimeoutError. Neither that nor Ctrl-C stops the teardown, and you
        can wait again.
        """
        limit = arguments.optional_seconds("timeout", timeout)
        deadline = Clock().never() if limit is None else Clock().after(limit)
        if not deadline.wait_in_slices(self._is_over):
            raise TimeoutError(f"the teardown is still under way after a wait of {limit:g} s")
        return self._report()

    def __await__(self) -> Generator[Any, None, Report]:
        import asyncio  # Here, because it is slow to import.

        pause = timing.FIRST_POLL
        while not self.done():
            yield from asyncio.sleep(pause).__await__()
            pause = min(1.1 * pause, timing.LONGEST_POLL)
        return self._report()

    def __repr__(self) -> str:
        state = "done" if self.done() else "under way"
        return f"<PendingTeardown of {self._count} target(s), {state}>"


class _Call:
    """The arguments of `teardown`, checked. Making one raises for whatever is wrong, and frees
    nothing.

    `request` is None if no target is torch's. Otherwise it includes `raw`.
    """

    def __init__(
        self,
        context: Context,
        given: Any,
        *,
        timeout: object,
        grace: object,
        mode: object,
        error: object,
        peer_timeout: object,
        graphs: object,
        wake_proxies: object,
    ) -> None:
        _load_teardown_if_out_of_descriptors()
        self.given = _targets.as_list(given)
        targets = Targets.sort(context, self.given)
        budget = Budget.of(timeout, grace)
        failure = arguments.failure(error)
        patience = arguments.optional_seconds("peer_timeout", peer_timeout)
        doomed_graphs = cuda_graphs.checked(graphs)
        wake = arguments.flag("wake_proxies", wake_proxies)
        raw_mode, torch_mode = _split_mode(mode, targets)
        raw_modes = arguments.modes_for(targets.raw, raw_mode)

        self.request: Request | None = None
        if targets.of_torch:
            self.request = _request_for(
                targets.of_torch,
                timeout=timeout,
                grace=grace,
                mode=_with_mode_of_world(context, torch_mode),
                error=error,
                peer_timeout=peer_timeout,
                graphs=doomed_graphs,
                wake_proxies=wake,
            )

        modes: dict[RawHandle, str] = {}
        for target, its_mode in zip(targets.raw, raw_modes, strict=True):
            handle = _targets.handle_of(context, target, wakes=wake)
            if handle is None:
                continue
            if target not in handle.aliases:  # A collection clears them before it runs a __del__.
                handle.aliases.add(target)
            # One communicator may have been named both by its owner and by our object.
            if modes.get(handle, "auto") == "auto":
                modes[handle] = its_mode
        self.raw = RawTeardown(
            context,
            modes,
            budget,
            error=failure,
            peer_timeout=patience,
            graphs=doomed_graphs,
            wake_proxies=wake,
        )
        if self.request is not None and modes:
            self.request = self.request.with_communicators(self.raw, self.given)


def _split_mode(mode: object, targets: Targets) -> tuple[object, object]:
    """The modes of the raw targets, and those of torch's."""
    if not isinstance(mode, Mapping):
        return mode, mode
    # A key may name a raw communicator by its other object.
    by_handle = {_targets.adopted_handle_of(target): target for target in targets.raw}
    raw, of_torch = {}, {}
    for key, value in mode.items():
        if (handle := _targets.adopted_handle_of(key)) is not None:
            raw[by_handle.get(handle, key)] = value
        elif _targets.is_raw(key) or (key is not None and not targets.of_torch):
            raw[key] = value
        else:
            of_torch[key] = value
    return raw, of_torch


def _with_mode_of_world(context: Context, mode: object) -> object:
    """The world stands for all its groups, and so does its mode."""
    world = context.torch.world()
    if world is None or not isinstance(mode, Mapping) or world not in mode:
        return mode
    named = {g for key in mode for g in _targets.groups_of(context.torch, key) or ()}
    others = [group for group in context.torch.groups() if group not in named]
    return dict.fromkeys(others, mode[world]) | dict(mode)


def _request_for(groups: object, **options: Any) -> Request:
    from ._teardown import ending, worlds

    return ending.request_of_program(worlds.current_worlds(), groups, **options)


def _tear_down_groups(request: Request) -> Report:
    from ._teardown import ending, worlds

    return ending.end_for_caller(worlds.current_worlds(), request).report


def start_teardown(
    communicators: Any,
    *,
    timeout: Seconds = 30,
    grace: Seconds | None = None,
    mode: Modes = "auto",
    error: BaseException | None = None,
    peer_timeout: Seconds | None = None,
    graphs: Iterable[Any] = (),
    wake_proxies: bool = True,
) -> PendingTeardown:
    """Starts `teardown` and returns at once. Start no more work on its targets.

    The process waits at its exit for one that is still under way, until its deadline.
    """
    call = _Call(
        current_context(),
        communicators,
        timeout=timeout,
        grace=grace,
        mode=mode,
        error=error,
        peer_timeout=peer_timeout,
        graphs=graphs,
        wake_proxies=wake_proxies,
    )
    if call.request is None:
        call.raw.begin()
        pending = PendingTeardown(len(call.given), call.raw.step, call.raw.report)
    else:
        from ._teardown import ending, worlds

        started = ending.BackgroundEnding(worlds.current_worlds(), call.request)
        pending = PendingTeardown(len(call.given), started.is_over, functools.cache(started.report))
    finish_before_exit(current_context(), pending)
    return pending


def teardown(
    communicators: Any,
    *,
    timeout: Seconds = 30,
    grace: Seconds | None = None,
    mode: Modes = "auto",
    error: BaseException | None = None,
    peer_timeout: Seconds | None = None,
    graphs: Iterable[Any] = (),
    wake_proxies: bool = True,
) -> Report:
    """Frees one target, or any mix of them at once, and returns within `timeout`.

    A target is a Communicator, a process group, a backend, a DeviceMesh, or a communicator of
    nccl4py, CuPy, vLLM or SGLang. `dist.group.WORLD` stands for all groups.

    Each gets `grace` to finish its work and is then aborted. `mode` is "auto", "destroy", "abort",
    or a mapping from targets to these; "auto" aborts at once if `error` is given. `peer_timeout` is
    extra time for late ranks and slow work, before `timeout` starts. `graphs` are CUDA graphs to
    reset, since one that has captured a target would hold its free. With the world among the
    targets, its hooks and saves come before `timeout` too. None is skipped.

    Trouble goes into the report. Only wrong arguments raise, and then nothing has been touched.
    """
    call = _Call(
        current_context(),
        communicators,
        timeout=timeout,
        grace=grace,
        mode=mode,
        error=error,
        peer_timeout=peer_timeout,
        graphs=graphs,
        wake_proxies=wake_proxies,
    )
    if call.request is not None:
        return _tear_down_groups(call.request)
    call.raw.begin()
    return call.raw.wait()


def destroy_process_group(
    group: Any = None,
    *,
    timeout: Seconds = 30,
    grace: Seconds | None = None,
    mode: Modes = "auto",
    error: BaseException | None = None,
    peer_timeout: Seconds | None = None,
    graphs: Iterable[Any] = (),
    wake_proxies: bool = True,
) -> Report:
    """`teardown` under torch's name: for one process group, a sequence of them, or the world.

    A group need not be in torch's registry. A bare backend or a DeviceMesh can stand for groups.

    A group is destroyed if all its members arrive within `grace` with their work done and ask for
    that; otherwise all of them abort it. `mode` is "auto", "destroy", "abort", or a mapping from
    groups to these. "auto" aborts at once after `error` or a peer's. With an exception in hand it
    aborts the world once this rank's own work is done. `graphs` are CUDA graphs to reset first.

    Two waits come before `timeout` starts: the world's hooks, and `peer_timeout` for late peers.
    Work that is only slow gets `peer_timeout` too, unless you give `grace`.
    Trouble goes into the report. Only wrong arguments raise, and then nothing has been touched.
    """
    _load_teardown_if_out_of_descriptors()
    request = _request_for(
        group,
        timeout=timeout,
        grace=grace,
        mode=mode,
        error=error,
        peer_timeout=peer_timeout,
        graphs=graphs,
        wake_proxies=wake_proxies,
    )
    return _tear_down_groups(request)
