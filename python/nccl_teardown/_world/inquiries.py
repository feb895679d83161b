"""Decides when a world's ranks look for a cause, and keeps what they found."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import re
from collections.abc import Collection
from typing import Any

from .._base import timing
from .._base.background_call import BackgroundCall
from .._base.clock import Deadline, Latch
from .._base.stop import Cause
from .._context import Context
from .._diagnosis import exceptions, wording
from .._diagnosis.evidence import Absence
from .._report import Diagnosis, DiagnosisKind, log
from .._store.peers import Peers
from . import survey
from .evidence import EvidenceTaker
from .inquiry import Inquiry, Question

_END = "end"  # The one inquiry into how the world ends.
_NUMBERED = re.compile(r"(stall|hang|group)-(\d{1,9})", re.ASCII)


class Inquiries:
    """Its World owns it. Any thread may call, and only `diagnosis` blocks."""

    def __init__(
        self, context: Context, evidence: EvidenceTaker, peers: Peers | None, rank: int
    ) -> None:
        self._context, self._clock, self._peers, self._rank = context, context.clock, peers, rank
        self.evidence = evidence
        self.findings = 0  # It grows when there is something new to report.
        self._by_name: dict[str, Inquiry] = {}
        self._latest: Inquiry | None = None  # Of the numbered ones.
        self._of_error: dict[None, Diagnosis] = {}
        self._comparison = Latch[
            BackgroundCall[None] | None
        ]()  # Of this rank's error with others'.
        self._survey: tuple[BackgroundCall[tuple[list[bytes], Absence]], Deadline] | None = None

    def _open(self, question: Question, *, alone: bool = False, **known: Any) -> Inquiry:
        member = None if alone or self._peers is None else self._peers.member

        def take() -> Any:
            deadline = self._clock.after(timing.EVIDENCE_LIMIT)
            return self.evidence.take(deadline, is_stall=question.is_live, **known)

        inquiry = Inquiry(self._clock, member, question, take, self._answered)
        if (first := self._by_name.setdefault(question.name, inquiry)) is inquiry:
            inquiry.start()
        return first

    def _answered(self, inquiry: Inquiry) -> None:
        answer = inquiry.answer.value
        is_news = not (inquiry.question.is_live or self._of_error)
        if answer is not None and answer.is_own and is_news:
            self._log(answer.finding.diagnosis)
        self.findings += not inquiry.question.is_live
        self._context.changed.ring()

    def _log(self, diagnosis: Diagnosis) -> None:
        level = logging.ERROR if diagnosis.culprits else logging.WARNING
        if diagnosis.kind is not DiagnosisKind.STORE_LOST:  # The monitor has a line for that.
            log(level, self._rank, f"diagnosis: {diagnosis.summary}")

    # Occasions.

    def about_error(self, cause: Cause) -> Diagnosis | None:
        """None unless `cause` explains itself, as an error does that is no symptom. One that may
        yet be caught is not kept as the world's diagnosis."""
        if not cause.origin or cause.rank is None:
            return None
        who = wording.who([cause.rank], {cause.rank: cause.origin})
        diagnosis = exceptions.of_error(who, [cause.rank], cause.operation or cause.detail)
        if not cause.is_provisional and self._of_error.setdefault(None, diagnosis) is diagnosis:
            # No error in taking evidence may keep the caller from its abort.
            with contextlib.suppress(Exception):
                self.evidence.take(self._clock.after(0), brief=True)
            if cause.rank == self._rank and self._peers is not None:
                self._log(diagnosis)
            self.findings += 1
            self._context.changed.ring()
        return self._of_error.get(None, diagnosis)

    def about_own_end(self, cause: Cause, *, alone: bool) -> None:
        """Call when this rank fails. After a peer's error, that may be with the same."""
        if self._of_error:
            with contextlib.suppress(Exception):
                self.evidence.take(self._clock.after(0), brief=True)
        if not cause.origin or cause.rank != self._rank or self._comparison.is_set:
            return
        compare = functools.partial(self._compare_errors, cause.operation or cause.detail)
        self._comparison.set(None if alone else BackgroundCall(self._clock, "compare", compare))

    def _compare_errors(self, error: str) -> None:
        """Counts the ranks that have raised the same, for as long as more come."""
        assert self._peers is not None
        member, text = self._peers.member, exceptions.signature(error).encode(errors="replace")
        key = f"failure/alike/{hashlib.blake2b(text, digest_size=8).hexdigest()}"
        own, pause = member.count(key, 1), timing.crowd(member.size)
        before, count = 0, own
        while before < count < member.size:
            self._clock.after(timing.ERROR_SPREAD + pause).wait()
            before, count = count, member.count(key)
        if count >= member.size:
            self._of_error[None] = exceptions.of_common_error("every rank", error)
            if own == member.size:
                self._log(self._of_error[None])

    def can_survey(self) -> bool:
        peers = self._peers
        is_open = peers is not None and peers.monitor.is_on and peers.member.verdict is None
        return is_open and not (peers is None or peers.monitor.store_is_gone or self.of_end())

    def survey(self) -> BackgroundCall[tuple[list[bytes], Absence]]:
        """Shares one that is under way, or has just been."""
        assert self._peers is not None
        if (latest := self._survey) is None or latest[1].passed():
            ask = functools.partial(survey.ask, self._peers.member)
            call = BackgroundCall(self._clock, "survey", ask)
            self._survey = latest = call, self._clock.after(timing.STATUS_REUSE)
        return latest[0]

    def about_failure(self, cause: Cause, *, alone: bool) -> Inquiry | None:
        if self.about_error(cause):
            return None
        is_lost = self._peers is not None and self._peers.monitor.store_is_gone
        return self._open(Question(_END, first=cause.rank), alone=alone, lost_store=is_lost)

    def about_end(self, among: Collection[int] | None, *, alone: bool, **known: Any) -> Inquiry:
        return self._open(Question(_END, among, asks=among is None), alone=alone, **known)

    def about_subgroups(
        self, name: str, among: Collection[int], *, alone: bool, **known: Any
    ) -> Inquiry:
        """Where the ranks have monitors, all of them are asked, since waits cross groups."""
        if alone or self._peers is None or not self._peers.monitor.since_init:
            self._by_name = {k: v for k, v in self._by_name.items() if k == _END or v.is_open()}
            return self._open(Question(name, among), alone=alone, **known)
        return self._numbered("group", self._clock.now() - timing.INQUIRY_PATIENCE, **known)

    def on_own(self, *, whole_world: bool, **known: Any) -> Inquiry:
        """For trouble that shows only once the peers have left."""
        self._by_name.pop("own", None)
        return self._open(Question(_END if whole_world else "own"), alone=True, **known)

    def about_stall(self, since: float, kind: str = "stall", **known: Any) -> Inquiry:
        """For a rank that may be in a deadlock. Nothing is logged."""
        return self._numbered(kind, since, **known)

    def _numbered(self, kind: str, since: float, **known: Any) -> Inquiry:
        """Shares the latest one, if that began after `since`."""
        latest = self._latest
        match = latest and _NUMBERED.fullmatch(latest.question.name)
        if latest and match and match[1] == kind and latest.began > since:
            return latest
        return self._join(
            Question(f"{kind}-{int(match[2]) + 1 if match else 1}", asks=True), **known
        )

    def _join(self, question: Question, **known: Any) -> Inquiry:
        self._by_name = {k: v for k, v in self._by_name.items() if k in (_END, question.name)}
        self._latest = self._open(question, **known)
        return self._latest

    def asked(self, name: str) -> None:
        """Call when a peer has posted that it needs this rank's evidence."""
        if name == _END:
            self._open(Question(_END))
        elif _NUMBERED.fullmatch(name):
            self._join(Question(name))
        elif survey.NAME.fullmatch(name) and self._peers is not None:
            answer = functools.partial(survey.answer, self._peers.member, name, self.evidence)
            BackgroundCall(self._clock, "survey", answer)

    # Results.

    def of_end(self) -> Inquiry | None:
        return self._by_name.get(_END)

    def diagnosis(self, limit: float = 0.0) -> Diagnosis | None:
        """Of the world's end, if there is one within `limit` seconds."""
        if limit and (comparison := self._comparison.value) is not None:
            deadline = self._clock.after(min(limit, timing.POST_LIMIT))
            self._context.hurry.wait(deadline, comparison.ended)
        if self._of_error or (inquiry := self.of_end()) is None:
            return self._of_error.get(None)
        answer = inquiry.wait(self._context.hurry, limit) if limit else inquiry.answer.value
        return None if answer is None else answer.finding.diagnosis

    def hosts(self) -> tuple[str, ...]:
        """Of the culprits in that diagnosis, whose own files may be lost with them."""
        answer = inquiry.answer.value if (inquiry := self.of_end()) else None
        return () if self._of_error or answer is None else answer.finding.hosts

    def is_shared(self) -> bool:
        """Whether the diagnosis rests on more than this rank's own evidence."""
        answer = inquiry.answer.value if (inquiry := self.of_end()) else None
        return bool(self._of_error or (answer and answer.is_shared))
