"""The one way into a teardown of process groups, by whichever call.

The callers differ only in their `Request`. `end` runs the registered steps, such as the world's
hooks, and begins the teardown of any raw communicators that were named too. Then `claiming` frees
the groups, and both parts go into one report.
"""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import logging
import sys
from typing import Any

from .._base import interpreter, timing
from .._base.background_call import BackgroundCall
from .._base.stop import Cause
from .._communicators.teardown import RawTeardown
from .._context import Context
from .._errors import underlying
from .._exit import watch_exit
from .._report import Aliases, Outcome, Reason, Report, Result, log
from .._world.world import World
from .claiming import Ending, tear_down
from .request import Request
from .worlds import Worlds

_DOOMED = Cause(Reason.NCCL_ERROR, "torch's watchdog is about to end this process")


def request_of_program(worlds: Worlds, groups: object, **options: Any) -> Request:
    """Checks the arguments of an explicit call, and touches nothing."""
    request = Request.checked(worlds.context.torch, groups, **options)
    if worlds.is_inherited():
        raise RuntimeError(
            "these process groups were inherited across a fork; "
            "only the process that made them may tear them down"
        )
    return request


def cause_in(context: Context, error: BaseException) -> BaseException:
    """A signal handler's exit says nothing of the exception that it happened to interrupt."""
    return error if context.hurry.notice.is_set else underlying(error)


def end(worlds: Worlds, request: Request) -> Ending:
    """Returns within `timing.worst_destroy`, after the participants' steps."""
    context = worlds.context
    began = context.clock.now()
    watch_exit(context)
    participants = worlds.participants
    for participant in participants:
        request = participant.before_teardown(request)

    world = worlds.current()  # Only now, since a hook may have ended it.
    if world is not None and request.whole_world and request.error is not None:
        _note_error(context, world, request.error, is_provisional=request.is_provisional)
    aliases = request.aliases_by_name(context.torch)
    freed = filter(context.claims.is_done, request.named_groups(context.torch))
    earlier = list(filter(None, map(context.claims.result_of, freed)))
    if (raw := request.communicators) is not None:
        raw.begin()
        BackgroundCall(context.clock, "teardown", raw.wait_until_over)
    ending = tear_down(context, worlds.handover, world, request)
    report = ending.report
    report._earlier = earlier
    for result in report.results:
        result._aliases.update(aliases.get(result.name, Aliases()))
    _say_what_holds_groups(context, world, report)
    if raw is not None:
        _add_communicators(context, raw, request, report)
    report.seconds = context.clock.now() - began

    if world is not None and not request.is_provisional:
        world.discarded = world.discarded or ending.discarded
    for participant in reversed(participants):
        participant.after_teardown(request, world, ending)
    is_over = world is not None and request.whole_world
    if is_over and not any(p.needs_past_world(world) for p in participants if world):
        worlds.let_go_of_past(wait=False)
    return ending


def _note_error(
    context: Context, world: World, error: BaseException, *, is_provisional: bool
) -> None:
    from .._diagnosis import errors

    # An exception that may yet be caught must not hide a later one.
    if not (is_provisional and errors.is_own_failure(error)):
        world.evidence.note_error(cause_in(context, error))


def _say_what_holds_groups(context: Context, world: World | None, report: Report) -> None:
    """The frees wait for the whole device, and so for work that this teardown has left alone."""
    if not any(result.outcome is Outcome.ABANDONED for result in report.results):
        return
    from .._communicators.diagnosis import find_holders

    device = context.torch.current_device() if world is None else world.local.device_at_end
    find = functools.partial(find_holders, context, [device], asks_ras=False)
    call = BackgroundCall(context.clock, "find-holders", find)
    if (
        context.clock.after(timing.RETURN_MARGIN).wait(call.ended)
        and call.value
        and str(call.value)
    ):
        report.notes.append(f"a free is stuck: {call.value}")
        log(logging.WARNING, report.rank, report.notes[-1])


def _add_communicators(
    context: Context, raw: RawTeardown, request: Request, report: Report
) -> None:
    deadline = context.clock.never()
    if context.leaks.doomed:
        raw.abort_for(_DOOMED)
        deadline = context.clock.after(timing.OTHER_ABORT)
    deadline.wait_in_slices(raw.step)
    own = raw.report()
    report.results = _in_order(report.results + own.results, request.order)
    report.notes += own.notes
    if report.diagnosis is None or (own.diagnosis and not report.diagnosis.culprits):
        report.diagnosis = own.diagnosis or report.diagnosis


def _in_order(results: list[Result], order: list[int]) -> list[Result]:
    """`order` has the ids of the targets as the program named them. A result that it did not name
    stays behind the one before it."""
    places = {}
    place = 0
    for result in results:
        place = next((n for n, target in enumerate(order) if result._aliases.has_id(target)), place)
        places[id(result)] = place
    return sorted(results, key=lambda result: places[id(result)])


def with_exception_in_hand(context: Context, request: Request) -> Request:
    """For a call that the program makes itself. Only the world takes that exception for its cause:
    code often tears a subgroup down inside an `except`, and carries on."""
    handled = interpreter.handled_failure()
    if request.error is not None or not request.whole_world or handled is None:
        return request
    from .._diagnosis import errors

    is_proof = handled is context.system.uncaught() or errors.proves_failure(handled)
    if request.communicators is not None:
        request.communicators.note_exception(handled, is_proof=is_proof)
    return dataclasses.replace(request, error=handled, is_provisional=not is_proof)


def end_for_caller(worlds: Worlds, request: Request) -> Ending:
    request = with_exception_in_hand(worlds.context, request)
    ending = end(worlds, request)
    if skipped := [hook.name for hook in ending.report.hooks if hook.status == "skipped"]:
        # The exception may yet be caught, and then nothing else would tell of this until the exit.
        if request.is_provisional:
            log(logging.WARNING, None, f"put off because of an exception: {', '.join(skipped)}")
        else:
            log(logging.WARNING, None, f"skipped because of an error: {', '.join(skipped)}")
    return ending


class BackgroundEnding:
    """Runs `end_for_caller` on a thread of its own. Any thread may use it once it has been made.

    What belongs to the calling thread is taken first: its device, its exception in hand, and
    DTensor's caches.
    """

    def __init__(self, worlds: Worlds, request: Request) -> None:
        context = worlds.context
        torch = context.torch
        self._worlds = worlds
        self._clock = context.clock
        self._request: list[Request] = [with_exception_in_hand(context, request)]
        self._groups = request.named_groups(torch)
        world = worlds.current()
        self._device = torch.current_device() if world is None else world.local.device()
        if request.ends_a_mesh(torch):
            torch.clear_mesh_caches()

        context.claims.announce(self._groups)
        hooks_come_first = request.whole_world and worlds.participants
        if request.communicators is not None and not hooks_come_first:
            request.communicators.begin()
        self._call: BackgroundCall[Report] | None = None
        if not sys.is_finalizing():
            run = functools.partial(contextvars.copy_context().run, self._run_on_device)
            self._call = BackgroundCall(self._clock, "teardown", run)
        if self._call is None or (self._call.error is not None and self._request):
            self._call = None  # No thread can run, so the caller must wait after all.
            self._report = self._run()

    def _run_on_device(self) -> Report:
        self._worlds.context.torch.try_to_bind(self._device)
        return self._run()

    def _run(self) -> Report:
        context = self._worlds.context
        try:
            return end_for_caller(self._worlds, self._request.pop()).report
        finally:
            while self._groups:
                context.claims.announced.discard(self._groups.pop())

    def is_over(self, seconds: float) -> bool:
        return self._call is None or self._clock.after(seconds).wait(self._call.ended)

    def report(self) -> Report:
        """Call once it is over."""
        if self._call is None:
            return self._report
        if self._call.error is not None:
            raise self._call.error
        assert self._call.value is not None
        return self._call.value
