"""What the reports of one run say together."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter

from .._base.ranks import named
from .._diagnosis.analysis import analyse
from .._diagnosis.errors import reads_as_cause
from .._diagnosis.evidence import CAUSE, SYMPTOM, Absence, Evidence
from .._diagnosis.exceptions import of_errors
from .._diagnosis.wording import host_of
from .._errors import one_line
from .._report import Diagnosis
from .._report import DiagnosisKind as Kind
from .report_folder import Folder


def diagnose(found: Folder) -> Diagnosis:
    reports = found.reports
    if all(one.is_well for one in reports) and not found.missing:
        return Diagnosis(Kind.HEALTHY, [], f"{named(one.rank for one in reports)} ended well.")
    if not any(one.has_ended or one.evidence for one in reports):
        return _without_an_end(found)
    # What the ranks agreed on was taken at one moment, which the files' evidence need not be.
    shared = [one.diagnosis for one in reports if one.data.get("shared") is True]
    votes = Counter((d.kind, tuple(d.culprits), d.summary) for d in shared if d is not None)
    agreed = [Diagnosis(kind, list(who), text) for (kind, who, text), _ in votes.most_common()]
    blaming = next((diagnosis for diagnosis in agreed if diagnosis.culprits), None)
    if raised := _of_errors(found, blaming):
        return raised
    # A rank that had no world could not take part, and only its file says where it was.
    outside = {one.rank for one in reports if one.evidence and not one.evidence.has_world}
    if blaming and outside.isdisjoint(blaming.culprits):
        return blaming
    again = _from_evidence(found) or _unknown(found)
    if blaming:
        return again if again.culprits == blaming.culprits else blaming
    is_known = agreed and agreed[0].kind is not Kind.UNKNOWN
    explains_death = is_known and agreed[0].kind is Kind.MISMATCHED and again.kind is Kind.KILLED
    return agreed[0] if explains_death or (is_known and not again.culprits) else again


def _of_errors(found: Folder, blaming: Diagnosis | None) -> Diagnosis | None:
    """Only the files show which ranks went on to raise the same error as the first."""
    size, told, evidence = len(found.reports) + len(found.missing), Counter[int](), []
    for one in sorted(found.reports, key=lambda one: one.moment("time")):
        if match := re.match(r"PeerFailedError: rank (\d{1,7}) failed", one.text("error")):
            told[int(match[1])] += 1
        if one.evidence is not None:
            evidence.append(one.evidence)
        elif reads_as_cause(error := one.text("error")):  # An older file has only that.
            evidence.append(Evidence(one.rank, size, one.origin, error=error, error_is=CAUSE))
    raised = [one.rank for one in evidence if one.error_is == CAUSE]
    raised = [rank for rank in raised if blaming is None or rank in blaming.culprits]
    return of_errors(evidence, max(raised, key=told.__getitem__)) if raised else None


def _lost(found: Folder, evidence: list[Evidence]) -> list[int]:
    """Once the others have gone, ranks that have said nothing since their start have been lost. Of
    several, the launcher may have killed some over another's end."""
    silent = [one for one in found.reports if not one.has_ended and one.evidence is None]
    heard = [one for one in found.reports if one.has_ended or one.evidence is not None]
    ranks = [one.rank for one in silent]
    if not all(one.has_ended for one in heard):
        return []
    if 0 not in ranks and any(one.lost_store for one in evidence):  # They could not be asked.
        return []
    hosts = [{host_of(one.origin) for one in some} for some in (silent, heard)]
    went_first = len(silent) <= len(heard) and any(one.error_is == SYMPTOM for one in evidence)
    return ranks if len(ranks) == 1 or hosts[0].isdisjoint(hosts[1]) or went_first else []


def _from_evidence(found: Folder) -> Diagnosis | None:
    evidence = [one.evidence for one in found.reports if one.evidence and not one.is_well]
    if not (evidence := [one for one in evidence if one.size == evidence[0].size]):
        return None
    origins, lost = {one.rank: one.origin for one in found.reports}, _lost(found, evidence)
    unwell = [one.rank for one in found.reports if not one.is_well] + list(found.missing)
    were_asked = bool(lost) and not found.missing
    absence = Absence(origins=origins, were_asked=were_asked, among=unwell, unended=lost)
    return analyse(evidence, absence).diagnosis


def _without_an_end(found: Folder) -> Diagnosis:
    """The job is running, or all its ranks were killed at once."""
    alive = [one for one in found.reports if one.is_running is not False]
    if running := next((one for one in alive if one.is_running), None):
        command = f"nccl-teardown status --pid {running.number('pid')}"
        state = f"the job is still running. Ask it with `{command}`."
    elif alive:
        command = f"`nccl-teardown status` on {one_line(alive[0].text('host')[:100])}"
        state = f"no rank has reported its end. If the job is running, ask it with {command}."
    else:
        state = f"{named(one.rank for one in found.reports)} ended with no word, as after a signal."
    warned = [one for one in found.reports if one.warning is not None]
    if warned and (last := max(warned, key=lambda one: one.moment("time")).warning):
        return dataclasses.replace(last, summary=f"{state} Its last warning was: {last.summary}")
    return Diagnosis(Kind.UNKNOWN, [], state)


def _unknown(found: Folder) -> Diagnosis:
    reports = found.reports
    troubled = [one for one in reports if one.has_ended and not one.is_well]
    sentences = ["the cause is unknown."]
    if unfinished := [one.rank for one in reports if not one.has_ended]:
        ask = "`nccl-teardown status` asks a rank that is still running"
        sentences.append(f"No word from {named(unfinished)} after the start; {ask}.")
    if troubled:
        what = troubled[0].text("error") or troubled[0].trouble or ""
        sentences.append(f"Rank {troubled[0].rank} had: {one_line(what)}.")
    if found.missing:
        sentences.append(f"There is no report for {named(found.missing)}.")
    own = next((one.diagnosis for one in troubled if one.diagnosis), None)
    return own or Diagnosis(Kind.UNKNOWN, [], " ".join(sentences))
