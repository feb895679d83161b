"""Brings the ranks' evidence to one reader, and its diagnosis back to them.

Each rank appends its evidence to one key. The first to do so asks the others, reads, and writes
the diagnosis. A rank makes the same few requests however many ranks there are.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Collection
from dataclasses import dataclass

from .._base import ranks, timing
from .._base.background_call import BackgroundCall
from .._base.clock import Clock, Latch
from .._base.stop import Cause, Hurry
from .._diagnosis.analysis import Finding, analyse
from .._diagnosis.evidence import MAX_BYTES, Absence, Evidence, read_lines
from .._report import Diagnosis, Reason
from .._store.membership import EXPECTED, Membership
from .._store.messages import Action

_MOST_LOOKED_UP = 128  # Of the silent ranks, so many have their processes looked for.


@dataclass(frozen=True)
class Answer:
    """`is_own` says that this rank worked it out, and so is the one to log it."""

    finding: Finding
    is_own: bool
    is_shared: bool = False


@dataclass(frozen=True)
class Question:
    """`among` are the ranks to wait for, or None for all that have joined. With `asks`, their
    monitors are told to answer. `first` is the rank that failed first."""

    name: str
    among: Collection[int] | None = None
    asks: bool = False
    first: int | None = None

    @property
    def is_live(self) -> bool:
        """Such a wait may be harmless, so its inquiry leaves no trace."""
        return self.name.startswith(("stall", "hang"))


class Inquiry:
    """One exchange. Any thread may call, and only `wait` blocks.

    It lasts only while evidence keeps coming. Without a store, or a reader, a rank is left with
    what its own evidence shows.
    """

    def __init__(
        self,
        clock: Clock,
        member: Membership | None,
        question: Question,
        take: Callable[[], Evidence],
        answered: Callable[[Inquiry], None],
    ) -> None:
        self._clock, self._member, self.question, self._answered = clock, member, question, answered
        self.evidence, self.answer = Latch[Evidence](), Latch[Answer]()
        self.began = clock.now()
        self._lease = clock.after(timing.EVIDENCE_LIMIT + timing.INQUIRY_PATIENCE)
        self._take: list[Callable[[], Evidence]] = [take]
        self.call: BackgroundCall[None] | None = None

    def start(self) -> None:
        self.call = BackgroundCall(self._clock, "inquiry", self._run)

    def is_open(self) -> bool:
        return not (self.answer.is_set or self._lease.passed())

    def wait(self, hurry: Hurry, limit: float = timing.FOREVER) -> Answer | None:
        deadline = self._clock.after(limit)
        while self.is_open() and not (deadline.passed() or hurry.is_out_of_time()):
            hurry.wait(min(deadline, self._lease), self.answer)
        self._settle_alone()
        return self.answer.value

    def _settle(self, answer: Answer) -> None:
        if self.answer.set(answer):
            self._answered(self)

    def _settle_alone(self) -> None:
        if not self.answer.is_set and (own := self.evidence.value) is not None:
            self._settle(
                Answer(
                    analyse([own], Absence(among=(), is_live=self.question.is_live)), is_own=True
                )
            )

    def _run(self) -> None:
        self.evidence.set(own := self._take.pop()())
        if self._member is not None:
            with contextlib.suppress(Exception):  # The store has gone.
                self._exchange(self._member, own)
        self._settle_alone()

    def _key(self, name: str) -> str:
        return f"inquiry/{self.question.name}/{name}"

    def _exchange(self, member: Membership, own: Evidence) -> None:
        result = member.key(self._key("diagnosis"))
        if not member.client.has(result):
            member.client.append(member.key(self._key("evidence")), f"{own.encode()}\n")
            if member.count(self._key("count"), 1) == 1:
                self._read(member, result)
                return
        # The reader gives up first, and needs time to analyse.
        patience = timing.INQUIRY_PATIENCE
        if self._while_evidence_comes(
            member, patience, lambda _: member.client.wait_for(result, patience / 3)
        ):
            data = json.loads(member.client.get(result)[: 2 * MAX_BYTES])
            stuck, awaited = (
                ranks.unpack(data[n]) if data[n] else frozenset() for n in ("stuck", "awaited")
            )
            more = data["nobody_works"] is True, awaited, float(data["hung_for"])
            hosts = tuple(map(str, data["hosts"]))
            finding = Finding(Diagnosis.from_dict(data), stuck, *more, hosts)
            self._settle(Answer(finding, is_own=False, is_shared=True))

    def _while_evidence_comes(
        self, member: Membership, patience: float, is_done: Callable[[int], bool]
    ) -> bool:
        last, quiet_until, done = -1, self._clock.never(), False

        def look() -> bool:
            nonlocal last, quiet_until, done
            if (count := member.count(self._key("count"))) != last:
                last, quiet_until = count, self._clock.after(patience)
                self._lease = self._clock.after(timing.INQUIRY_PATIENCE)
            done = is_done(count)
            return done or quiet_until.passed()

        self._clock.never().poll(look, timing.PEER_LOOK, 2 * timing.crowd(member.size))
        return done

    def _read(self, member: Membership, result: str) -> None:
        question = self.question
        if question.asks:
            member.post(Action.EXPLAIN, Cause(Reason.REQUESTED, question.name))
        expected = member.count(EXPECTED) if question.among is None else len(question.among)
        found: dict[int, Evidence] = {}
        counted = -1

        def read(count: int) -> bool:
            """A rank and its deputy may both have answered."""
            nonlocal counted
            if count != counted:
                counted, text = count, member.client.get(member.key(self._key("evidence")))
                found.update(
                    (one.rank, one)
                    for one in read_lines(text.splitlines())
                    if one.size == member.size
                )
            # A rank that holds the GIL may not have joined, and then is not among the expected.
            is_unsure = question.among is None and any(one.holds_gil for one in found.values())
            return len(found) >= (member.size if is_unsure else expected)

        patience = timing.EVIDENCE_PATIENCE
        if not self._while_evidence_comes(member, patience, lambda n: n >= expected and read(n)):
            read(-2)
        assert self.evidence.value is not None
        found[member.rank] = self.evidence.value
        finding = analyse(found.values(), absence_from(member, question, found, expected))
        shared = finding.diagnosis.to_dict() | {"stuck": ranks.pack(sorted(finding.stuck))}
        shared |= {"nobody_works": finding.nobody_works, "hung_for": finding.hung_for}
        shared |= {"awaited": ranks.pack(sorted(finding.awaited)), "hosts": finding.hosts}
        try:
            member.client.put_once(result, json.dumps(shared))
        finally:
            self._settle(Answer(finding, is_own=True, is_shared=True))
        member.client.delete(member.key(self._key("evidence")))
        member.delete_later([self._key(name) for name in ("evidence", "count", "diagnosis")])


def absence_from(
    member: Membership, question: Question, found: Collection[int], expected: int
) -> Absence:
    """**This can block for ever.**"""
    asked = range(member.size) if question.among is None else question.among
    dead, stopped, unjoined, origins = [], [], [], {}
    for rank in [rank for rank in asked if rank not in found][:_MOST_LOOKED_UP]:
        if (seat := member.client.glance(member.key(f"seat/{rank}"))) is None:
            unjoined.append(rank)
        elif not member.client.has(member.key(f"left/{rank}")):
            origins[rank] = seat.partition(b"|")[2][:100].decode("ascii", "replace")
            dead += [rank] * (member.system.is_running(seat) is False)
            stopped += [rank] * member.system.is_frozen(seat)
    were_asked = question.among is None and expected == member.size
    more = {"among": question.among, "unjoined": unjoined, "is_live": question.is_live}
    return Absence(dead, stopped, origins, were_asked, question.first, **more)  # type: ignore[arg-type]
