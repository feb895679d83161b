"""Brings every rank's evidence to one rank, for `nccl-teardown status`, which analyses it.

Unlike in an inquiry, the others append theirs and are done. **These can block for ever.**
"""

from __future__ import annotations

import re
import uuid

from .._base import timing
from .._base.stop import Cause
from .._diagnosis.evidence import Absence
from .._report import Reason
from .._store.membership import EXPECTED, Membership
from .._store.messages import Action
from .evidence import EvidenceTaker
from .inquiry import Question, absence_from

NAME = re.compile(r"status-[0-9a-f]{8}")
_RANK = re.compile(rb'{"rank":(\d{1,7}),')


def _keys(name: str) -> list[str]:
    return [f"inquiry/{name}/evidence", f"inquiry/{name}/count"]


def answer(member: Membership, name: str, taker: EvidenceTaker) -> None:
    evidence, count = _keys(name)
    # The reader deletes the count, and a rank that comes after that must leave nothing behind.
    if (own := taker.current()) is not None and member.client.has(member.key(count)):
        member.client.append(member.key(evidence), f"{own.encode()}\n")
        member.count(count, 1)


def ask(member: Membership, name: str = "") -> tuple[list[bytes], Absence]:
    name = name or f"status-{uuid.uuid4().hex[:8]}"
    deadline = member.clock.after(timing.status_limit(member.size) - 2 * timing.STORE_PATIENCE)
    evidence, count = _keys(name)
    member.count(count)
    expected = member.count(EXPECTED)
    if member.post(Action.EXPLAIN, Cause(Reason.REQUESTED, name)).action is Action.EXPLAIN:
        deadline.poll(lambda: member.count(count) >= expected)
    lines = (member.client.glance(member.key(evidence)) or b"").splitlines()
    for key in (count, evidence):
        member.client.delete(member.key(key))
    member.delete_later(_keys(name))
    found = {int(match[1]) for match in map(_RANK.match, lines) if match}
    return lines, absence_from(member, Question(name), found, expected)
