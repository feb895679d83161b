"""Tells an error that is a cause from one that only reports a peer's absence, and finds its
place."""

from __future__ import annotations

import os
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType

from .._errors import PeerFailedError, TeardownError, describe, exit_code, one_line
from .._report import HookResult
from .evidence import CAUSE, LOST_WORK, SIGNAL, SYMPTOM, TIMEOUT

_TIMEOUT = re.compile(
    r"Timed out waiting|monitoredBarrier|(operation|Work) timed out|operation timeout"
    r"|wait timeout after|Socket Timeout|Timed out after"
)
_SYMPTOM = re.compile(
    r"^Dist(Network|Store)Error|remote process exited|NCCL Async Error|communicator was aborted"
    r"|Connection (closed|reset) by|gloo/transport|Application timeout caused pair closure"
)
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


def _kind_of_one(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return SIGNAL
    if isinstance(error, TeardownError):
        return LOST_WORK
    if isinstance(error, PeerFailedError):
        return SYMPTOM
    # The program's own connections, such as a loader's, raise OSError and the like.
    is_torchs = isinstance(error, RuntimeError) or type(error).__module__.startswith("torch")
    text = describe(error) if is_torchs else ""
    return TIMEOUT if _TIMEOUT.search(text) else SYMPTOM if _SYMPTOM.search(text) else CAUSE


def classify(error: BaseException) -> tuple[str, BaseException]:
    """Its kind, and the link of its chain that shows it. Wrapping a symptom does not change it."""
    kinds = ((_kind_of_one(link), link) for link in chain(error))
    return next((found for found in kinds if found[0] != CAUSE), (CAUSE, error))


def reads_as_cause(text: str) -> bool:
    """For an error of which only its one line is left."""
    others = (
        r"(PeerFailed|Teardown|DiscardedWork|Aborted)Error|KeyboardInterrupt|SystemExit: (143|129)$"
    )
    return bool(text) and not (
        re.match(others, text) or _TIMEOUT.search(text) or _SYMPTOM.search(text)
    )


def is_own_loss(hook: HookResult) -> bool:
    """Whether a hook that failed or overran did so for a reason of its own."""
    if hook.status == "failed":
        return reads_as_cause(hook.detail) and hook.detail != "it needs every rank"
    return "had failed" not in hook.detail


def is_own_failure(error: BaseException) -> bool:
    is_control_flow = isinstance(error, StopIteration | StopAsyncIteration | GeneratorExit)
    return bool(exit_code(error)) and not is_control_flow and classify(error)[0] == CAUSE


def frames_of(error: BaseException) -> list[tuple[FrameType, int]]:
    return list(traceback.walk_tb(error.__traceback__))


def _shown(frame: FrameType, line: int) -> str:
    code = frame.f_code
    return one_line(f"{code.co_name[:60]} ({os.path.basename(code.co_filename)[:60]}:{line})")


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_scaffolding(frame: FrameType) -> bool:
    is_runners_main = frame.f_globals.get("__package__") == "nccl_teardown"
    return is_runners_main or package_of(frame) in ("nccl_teardown", "runpy")


def describe_stack(frames: Iterable[tuple[FrameType, int]]) -> tuple[tuple[str, ...], str]:
    """The last frames that are not this package's, and the last that is the program's own."""
    listed = [entry for entry in frames if not _is_scaffolding(entry[0])]
    own = [entry for entry in listed if package_of(entry[0]) not in _NOT_THE_PROGRAMS]
    stack = tuple(_shown(*entry) for entry in listed[-_LONGEST_STACK:])
    where = [_shown(*entry) for entry in own[-1:]]
    local = [entry for entry in own if "-packages/" not in entry[0].f_code.co_filename]
    if local and local[-1] is not own[-1]:  # A library's line alone would say little.
        where.append(_shown(*local[-1]))
    return stack, ", under ".join(where)


def with_place(error: BaseException) -> str:
    """As in "ValueError: bad batch, in train (train.py:14)"."""
    where = describe_stack(frames_of(error))[1]
    return describe(error).partition("\\n")[0][:300] + (f", in {where}" if where else "")
