"""The diagnosis of errors that are causes. They need no other evidence."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from .._base import timing
from .._base.ranks import named
from .._errors import one_line
from .._report import Diagnosis
from .._report import DiagnosisKind as Kind
from . import wording
from .evidence import CAUSE, FINISHED, SYMPTOM, TIMEOUT, Evidence

_DEVICE_ERROR = re.compile(r"CUDA error|HIP error|device-side assert|uncorrectable ECC")


def signature(error: str) -> str:
    """The type and the place of an error from `with_place`. Its text may name a rank or a file."""
    _, has_place, place = error.rpartition(", in ")
    return f"{error.partition(':')[0]} {place}" if has_place else error


def of_error(who: str, culprits: Collection[int], error: str, more: str = "") -> Diagnosis:
    kind = Kind.DEVICE_ERROR if _DEVICE_ERROR.search(error) else Kind.EXCEPTION
    exited = error.startswith("SystemExit: ")
    what = f"exited with {error.removeprefix('SystemExit: ')}" if exited else f"raised {error}"
    return Diagnosis(kind, sorted(culprits), f"{who} {one_line(what)}.{more}")


def of_common_error(who: str, error: str) -> Diagnosis:
    return of_error(who, [], error, " So no single rank or node is at fault.")


def of_errors(evidence: Sequence[Evidence], first: int) -> Diagnosis:
    """`first` has raised. A launcher may stop the others before they raise the same, so most of the
    ranks stand for all, unless one is known to have got further."""
    one = next(one for one in evidence if one.rank == first)
    raised = (other for other in evidence if other.error_is == CAUSE)
    alike = {other.rank for other in raised if signature(other.error) == signature(one.error)}
    got_further = any(
        other.call
        or other.waited >= timing.HEARTBEAT
        or other.phase == FINISHED
        or other.error_is in (SYMPTOM, TIMEOUT)
        for other in evidence
        if other.rank not in alike
    )
    if len(alike) == one.size > 1:
        return of_common_error("every rank", one.error)
    if 2 * len(alike) > one.size > 1 and not got_further:
        return of_common_error(named(alike), one.error)
    return of_error(wording.who(alike, {first: one.origin}), alike, one.error)
