"""How `explain` and `status` print a diagnosis, and the ranks by where they are."""

from __future__ import annotations

import json
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping

from .._base.ranks import named, pack
from .._diagnosis.evidence import SYMPTOM, TIMEOUT, Evidence
from .._diagnosis.wording import advice_for, host_of
from .._errors import one_line
from .._report import Diagnosis

State = tuple[str, tuple[str, ...]]  # What a rank is doing, and its stack.

_MOST_CLUSTERS = 12
_SYMPTOMS = {SYMPTOM: "an error over a lost peer", TIMEOUT: "a timeout"}


def state_of(one: Evidence) -> State:
    # The texts of symptoms have addresses in them, and so differ on every rank.
    error = f", with {_SYMPTOMS.get(one.error_is, one.error)}" if one.error else ""
    phase = "exiting" if one.exiting_for else one.phase if one.has_world else "before init"
    stack = [*one.stack[-12:]]
    if one.loader_worker:
        stack += [f"its DataLoader's worker, pid {one.loader_worker}:", *one.loader_stack[-6:]]
    stack += [f"thread {thread}" for thread in one.threads[:4] if one.exiting_for]
    return one_line(phase + error + ", holding the GIL" * one.holds_gil), tuple(
        map(one_line, stack)
    )


def show(
    diagnosis: Diagnosis,
    states: Mapping[int, State],
    origins: Mapping[int, str],
    more_hosts: Iterable[str] = (),
    *,
    as_json: bool,
    **more: object,
) -> None:
    """The culprits come first, and then the smallest sets. Only JSON has `more`."""
    alike, culprits = defaultdict(list), set(diagnosis.culprits)
    for rank, state in sorted(states.items()):
        alike[(rank in culprits, *state)].append(rank)
    found = sorted(alike.items(), key=lambda item: (not item[0][0], len(item[1])))
    advice = advice_for(diagnosis)
    if as_json:
        ranks = [{"ranks": pack(r), "phase": phase, "stack": s} for (_, phase, s), r in found]
        known = {host_of(origins.get(rank, "")) for rank in culprits}
        hosts = sorted(known.union(map(one_line, more_hosts)) - {""})
        data = {"hosts": hosts, "ranks": ranks, "advice": advice, **more}
        print(json.dumps(diagnosis.to_dict() | data))
        return
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    print(diagnosis.summary)
    for (_, phase, stack), members in found[:_MOST_CLUSTERS]:
        print(f"\n{named(members)}: {phase}", *stack, sep="\n    ")
    if rest := [rank for _, members in found[_MOST_CLUSTERS:] for rank in members]:
        print(f"\n{named(rest)}: in {len(found) - _MOST_CLUSTERS} other places, which --json lists")
    if advice:
        print(f"\nWhat to try: {advice}")
