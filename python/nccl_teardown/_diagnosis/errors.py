"""Tells an error that is a cause from one that only reports a peer's absence, and finds its
place."""

from __future__ import annotations

import dis
import os
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import NamedTuple

from .._base import interpreter
from .._errors import PeerFailedError, TeardownError, describe, one_line
from .evidence import CAUSE, LOST_WORK, SIGNAL, SYMPTOM, TIMEOUT

# torch has no types for these, so its text is all there is.
_TIMEOUT = re.compile(
    r"Timed out waiting|monitoredBarrier|(operation|Work) timed out|operation timeout"
    r"|wait timeout after|Socket Timeout|Timed out after"
)
_SYMPTOM = re.compile(
    r"^Dist(Network|Store)Error|remote process exited|NCCL Async Error|communicator was aborted"
    r"|Connection (closed|reset) by|gloo/transport|Application timeout caused pair closure"
)
_NAMES_A_BACKEND = re.compile(r"gloo|Gloo|NCCL|c10d")
_NOT_THE_PROGRAMS = {"torch", "nccl_teardown", *sys.stdlib_module_names}
_LONGEST_CHAIN = 8
_LONGEST_STACK = 12


def chain(error: BaseException) -> Iterator[BaseException]:
    """It, and the errors that led to it."""
    link: BaseException | None = error
    for _ in range(_LONGEST_CHAIN):
        if link is not None:
            yield link
            link = link.__cause__ or link.__context__


def is_from_communication(error: BaseException) -> bool:
    """Whether it came out of torch's communication, whatever its text says."""
    if type(error).__module__.startswith("torch.distributed"):
        return True
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or type(error) is not RuntimeError:
        return False
    if str(last.tb_frame.f_globals.get("__name__")).startswith("torch.distributed"):
        return True
    # A work's wait() and a backward pass raise from native code, under any frame.
    was_raised = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return not was_raised and bool(_NAMES_A_BACKEND.search(describe(error)))


def _kind_of_text(text: str) -> str:
    return TIMEOUT if _TIMEOUT.search(text) else SYMPTOM if _SYMPTOM.search(text) else CAUSE


def _kind_of_one(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return SIGNAL
    if isinstance(error, TeardownError):
        return LOST_WORK
    if isinstance(error, PeerFailedError):
        return SYMPTOM
    return _kind_of_text(describe(error)) if is_from_communication(error) else CAUSE


def _wrapped_by(error: BaseException) -> BaseException | None:
    """The error that this one only passes on. A later error of the program's own wraps nothing."""
    earlier = error.__context__
    if error.__cause__ is not None or earlier is None:
        return error.__cause__
    words = describe(earlier).partition(": ")[2][:80]
    return (
        earlier if isinstance(error, SystemExit) or (words and words in describe(error)) else None
    )


def classify(error: BaseException) -> tuple[str, BaseException]:
    """Its kind, and the link of its chain that shows it. Wrapping a symptom does not change it."""
    link: BaseException | None = error
    for _ in range(_LONGEST_CHAIN):
        if link is not None:
            if (kind := _kind_of_one(link)) != CAUSE:
                return kind, link
            link = _wrapped_by(link)
    return CAUSE, error


def reads_as_cause(text: str) -> bool:
    """For a report file that has only the error's one line, and not its kind."""
    others = (
        r"(PeerFailed|Teardown|DiscardedWork|Aborted)Error|KeyboardInterrupt|SystemExit: (143|129)$"
    )
    return bool(text) and not re.match(others, text) and _kind_of_text(text) == CAUSE


def is_own_failure(error: BaseException) -> bool:
    return interpreter.as_failure(error) is not None and classify(error)[0] == CAUSE


def proves_failure(error: BaseException) -> bool:
    """Whether communication has broken, so that catching `error` cannot bring its work back."""
    return classify(error)[0] in (SYMPTOM, TIMEOUT, LOST_WORK)


def frames_of(error: BaseException) -> list[tuple[FrameType, int]]:
    return list(traceback.walk_tb(error.__traceback__))


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_scaffolding(frame: FrameType) -> bool:
    is_runners_main = frame.f_globals.get("__package__") == "nccl_teardown"
    return is_runners_main or package_of(frame) in ("nccl_teardown", "runpy")


class Line(NamedTuple):
    function: str
    path: str
    number: int
    is_own: bool  # The program's or a library's, and neither torch's nor Python's.

    def __str__(self) -> str:
        return one_line(f"{self.function[:60]} ({os.path.basename(self.path)[:60]}:{self.number})")


def describe_stack(frames: Iterable[tuple[FrameType, int]]) -> tuple[tuple[str, ...], str]:
    """The last frames that are not this package's, and the last that is the program's own."""
    return describe_lines(
        [
            Line(
                f.f_code.co_name, f.f_code.co_filename, line, package_of(f) not in _NOT_THE_PROGRAMS
            )
            for f, line in frames
            if not _is_scaffolding(f)
        ]
    )


def describe_lines(listed: list[Line]) -> tuple[tuple[str, ...], str]:
    own = [line for line in listed if line.is_own]
    where, local = own[-1:], [line for line in own if "-packages/" not in line.path]
    if local and local[-1] is not own[-1]:  # A library's line alone would say little.
        where.append(local[-1])
    return tuple(map(str, listed[-_LONGEST_STACK:])), ", under ".join(map(str, where))


def with_place(error: BaseException) -> str:
    """As in "ValueError: bad batch, in train (train.py:14)"."""
    where = describe_stack(frames_of(error))[1]
    return describe(error).partition("\\n")[0][:300] + (f", in {where}" if where else "")
