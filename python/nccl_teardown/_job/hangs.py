"""Keeps the time for `hang_warning` and `hang_timeout`, and finds out whether a stall is a hang."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import logging
import math

from .._base import timing
from .._base.background_call import BackgroundCall
from .._base.ranks import named
from .._base.stop import Cause
from .._diagnosis.analysis import analyse
from .._diagnosis.evidence import Absence
from .._report import Reason, log
from .._torch.calls import Activity
from .._world.evidence import EvidenceTaker
from .._world.inquiry import Answer
from .._world.world import World
from . import status_client
from .policy import Situation, State
from .process import Process


class _Stall:
    """What has been found and done during one stall. The times are seconds into it."""

    def __init__(self) -> None:
        self.length = self.awaited_for = 0.0
        self.awaited = frozenset[int]()
        self.activity, self.next_sample = Activity.WORKING, 0.0
        self.group_timeout: float | None = None
        self.warned_at = self.asked_at = 0.0
        self.asking: BackgroundCall[Answer | None] | None = None
        self.is_for_warning = False


class HangWatch:
    """For the supervisor's thread. Until a stall has lasted as long as a limit, it sends no signal
    and makes no request."""

    def __init__(self, process: Process) -> None:
        self._process, self._clock, self._system = process, process.clock, process.context.system
        self._stall, self._mark = _Stall(), list[int]()
        self._hung_before = process.hung_seconds

    def observe(self, now: Situation, taker: EvidenceTaker) -> Situation:
        process, local, timer = self._process, taker.local, taker.local.stall
        thread = local.training_thread()
        is_saving = process.saves.is_running() or bool(process.saves.blocks())
        has_finished = process.program_ended.is_set and thread is self._system.main_thread()
        is_free = now.state is State.RUNNING and not is_saving
        if not (now.state is State.STOPPING and timer.exiting_for()):  # That is evidence now.
            timer.look(thread, is_exiting=has_finished and is_free)
        if (length := max(timer.suspected(), timer.exiting_for())) < self._stall.length:
            self.forget()
        stall, self._stall.length = self._stall, length
        if stall.awaited_for:
            process.hung_seconds = self._hung_before + length
        if length < timing.STANDSTILL or process.context.blocks.hold(thread):
            return now
        self._read_answer(taker)
        if stall.group_timeout is None:
            stall.group_timeout = self._group_timeout(taker)
        limit = min(now.options.hang_timeout or math.inf, stall.group_timeout)
        warning = max(now.options.hang_warning or math.inf, 2 * stall.warned_at)
        if length < min(limit, warning):
            return now
        if length >= stall.next_sample:
            stall.activity = process.torch.activity_of(thread)
            stall.next_sample = length + max(timing.STANDSTILL, length / 8)
        retry = max(limit, stall.asked_at + max(timing.STANDSTILL, stall.asked_at - limit))
        return dataclasses.replace(
            now,
            stalled_for=timer.waited(stall.activity),
            exiting_for=timer.exiting_for(),
            awaited_for=stall.awaited_for,
            group_timeout=stall.group_timeout,
            next_question=math.inf if stall.asking else min(warning, retry),
        )

    def forget(self) -> None:
        """Call when the stall is over."""
        self._stall, self._hung_before = _Stall(), self._process.hung_seconds
        self._hide_mark()
        if self._process.hang_warning is not None:
            self._process.hang_warning = self._process.hang_warning[0], False

    def _group_timeout(self, taker: EvidenceTaker) -> float:
        """torch applies none to an NCCL call that is still connecting, as a group's first does."""
        local, watchdog = taker.local, self._process.watchdog
        if local.stall.has_pending_work() or not watchdog.has_backends():
            return math.inf
        key = taker.call().get("call_group")
        used = [b for target in local.targets() if target.key == key for _, b in target.backends]
        return watchdog.timeout_of(used)

    def ask(self, now: Situation, world: World | None, taker: EvidenceTaker) -> None:
        stall = self._stall
        warning = max(now.options.hang_warning or math.inf, 2 * stall.warned_at)
        stall.is_for_warning, stall.asked_at = stall.length >= warning, stall.length
        stall.warned_at = stall.length if stall.is_for_warning else stall.warned_at
        # Ranks come to a stall at different times, and one warning does for them all.
        age = stall.length / 3 if stall.is_for_warning else timing.STANDSTILL
        if world is not None and world.inquiries.can_survey() and not now.exiting_for:
            inquiry = world.inquiries.about_stall(self._clock.now() - age, kind="hang")
            find = functools.partial(inquiry.wait, self._process.context.hurry)
        else:
            find = functools.partial(self._ask_on_this_node, taker, alone=bool(now.exiting_for))
        stall.asking = BackgroundCall(self._clock, "hang", find)

    def give_up(self, now: Situation, taker: EvidenceTaker) -> Cause:
        limit, taker.gave_up = now.options.hang_timeout or math.inf, True
        text = f"no progress for {limit:g} s, which is the hang_timeout"
        text += f", while it waited for {named(self._stall.awaited)}" if self._stall.awaited else ""
        if now.exiting_for >= limit:
            text = f"the process did not exit within {limit:g} s, which is the hang_timeout"
        elif now.group_timeout < limit:
            text = (
                f"a call was still connecting after its group's timeout of {now.group_timeout:g} s"
            )
        world = self._process.latest_world
        if world is None or not world.stop.has_failed:
            log(logging.ERROR, taker.local.rank, text)
        return Cause(Reason.ERROR, text, taker.local.rank, timed_out=True)

    def _ask_on_this_node(self, taker: EvidenceTaker, *, alone: bool) -> Answer | None:
        evidence = [own] if (own := taker.current()) else []
        for job in [] if alone else status_client.jobs():
            if self._system.pid() in job.pids:
                evidence = status_client.ask(job)[0] or evidence
        absence = Absence(among=[taker.local.rank] if alone else None, is_live=True)
        return Answer(analyse(evidence, absence), is_own=True) if evidence else None

    def _read_answer(self, taker: EvidenceTaker) -> None:
        stall = self._stall
        if (call := stall.asking) is None or not call.ended.is_set:
            return
        stall.asking = None
        if (answer := call.value) is None or not answer.finding.hung_for:
            return
        stall.awaited = answer.finding.awaited
        stall.awaited_for = min(answer.finding.hung_for, stall.length)
        if not stall.is_for_warning:
            return
        diagnosis = answer.finding.diagnosis
        self._process.hang_warning = diagnosis, True
        if answer.is_own and (answer.is_shared or self._is_first_on_node(taker)):
            log(logging.WARNING, taker.local.rank, diagnosis.summary)

    def _is_first_on_node(self, taker: EvidenceTaker) -> bool:
        """With no store to choose one rank, a node's ranks that are in one place choose theirs."""
        place = hashlib.blake2b(repr(taker.call().get("stack")).encode(), digest_size=8).hexdigest()
        if not self._mark:
            shown = self._system.show_mark(f"{self._process.job_name()}/warns/{place}")
            self._mark = [] if shown is None else [shown]
        return bool(self._mark)

    def _hide_mark(self) -> None:
        while self._mark:
            self._system.hide_mark(self._mark.pop())
