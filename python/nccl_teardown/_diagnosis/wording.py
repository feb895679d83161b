"""The phrases of a diagnosis. Whatever a rank has said passes through `one_line` here."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from .._base.ranks import named
from .._errors import one_line
from .._report import Diagnosis
from .._report import DiagnosisKind as Kind
from .evidence import FINISHED, Evidence, GroupState, Operation
from .waits import Wait

ADVICE = {
    Kind.EXCEPTION: "Read that rank's traceback, which is in its report and its log.",
    Kind.KILLED: "Look for a crash in that rank's log, or the OOM killer in its kernel's.",
    Kind.FROZEN: "Check that the host is up, and look at the rank with `py-spy dump --native`.",
    Kind.HUNG: "Find out what that line waits for. If it is only slow, raise the timeout.",
    Kind.SKIPPED: "Look for a collective under a condition that differs between ranks.",
    Kind.MISMATCHED: "Look for a condition, a shape or a number of steps that differs by rank. "
    "TORCH_DISTRIBUTED_DEBUG=DETAIL checks every collective.",
    Kind.UNEVEN: "Give every rank the same number of steps, as drop_last=True or Join does.",
    Kind.CYCLE: "Make all ranks use their groups, and their sends and receives, in the same order.",
    Kind.CUDA_GRAPH: "Reset the graphs that captured collectives first, or pass them as graphs=.",
    Kind.KERNEL: "Run with CUDA_LAUNCH_BLOCKING=1 to see which kernel it is.",
    Kind.DEVICE_ERROR: "Run with CUDA_LAUNCH_BLOCKING=1, and look for an Xid in the kernel log.",
    Kind.NETWORK_ERROR: "Run with NCCL_DEBUG=WARN, and check the links between the hosts.",
    Kind.STORE_LOST: "Read the log of whatever runs the store: the first agent, or rank 0.",
    Kind.SAVE: "Check the storage, or give the save a longer timeout.",
    Kind.SIGNAL: "Ask the scheduler, or whoever stopped the job, why.",
    Kind.LATE: "Raise peer_timeout if the others should have waited.",
    Kind.UNKNOWN: "Compare the stacks above, and run with NCCL_DEBUG=WARN.",
}


_FOR_ALL_ALIKE = "Look for what the ranks share: the code, its settings or a file."


def advice_for(diagnosis: Diagnosis) -> str | None:
    if diagnosis.kind is Kind.EXCEPTION and not diagnosis.culprits:
        return _FOR_ALL_ALIKE
    # An answer that points to `status` needs no other advice.
    is_pointer = diagnosis.kind is Kind.UNKNOWN and "nccl-teardown status" in diagnosis.summary
    return None if is_pointer else ADVICE.get(diagnosis.kind)


def host_of(origin: str) -> str:
    return one_line(origin.rpartition(", pid ")[0][:100])


def place_of(one: Evidence, thread: str = "") -> str:
    """Where its training thread is, as in "in next_batch (data.py:41)", or the thread so named."""
    if thread:
        named = (
            text.removeprefix(f"{thread}: ")
            for text in one.threads
            if text.startswith(f"{thread}: ")
        )
        if place := next(named, ""):
            return f"in {one_line(place)}, on its thread {one_line(thread)!r}"
    where = f"in {one_line(one.where)}" if one.where else "outside the program's own code"
    if one.exiting_for and not one.where and one.threads:
        where = f"waiting for its thread {one_line(one.threads[0])}"
    if one.loader_worker:
        where += f", waiting for its DataLoader's worker, pid {one.loader_worker}"
        where += f", in {one_line(one.loader_stack[-1])}" if one.loader_stack else ""
    return (
        where
        + ", holding the GIL" * one.holds_gil
        + ", before init_process_group" * (not one.has_world)
    )


def who(ranks: Collection[int], origins: Mapping[int, str]) -> str:
    """As in "rank 3 (node-b, pid 4121)"."""
    origin = origins.get(min(ranks)) if len(ranks) == 1 else None
    return named(ranks) + (f" ({one_line(origin[:100])})" if origin else "")


def group_text(group: GroupState) -> str:
    if not group.key:
        return f"a new group of {named(group.ranks)}"
    return f'group "{one_line(group.label[:80])}" ({named(group.ranks)})'


def operation_text(operation: Operation) -> str:
    number = f" #{operation.number}" if operation.number > 0 and operation.peer < 0 else ""
    return one_line(operation.name[:40]) + number


def never_came(wait: Wait, evidence: Mapping[int, Evidence], never: str) -> str:
    """What follows the absent rank's name."""
    waiter, name = evidence[wait.waiters[0]], operation_text(wait.operation)
    what = f"{never} joined {name}"
    if wait.operation.peer >= 0:
        what = f"{never} answered rank {waiter.rank}'s {name}"
    place = ""
    if wait.operation.thread:
        place = f", started by the thread {one_line(wait.operation.thread)!r}"
    elif waiter.where and waiter.phase != FINISHED:
        line = one_line(waiter.where.rpartition("(")[2].rstrip(")"))
        is_inside = waiter.call_group == wait.group.key
        place = f", called at {line}" if is_inside else f", awaited at {line}"
    is_init = wait.operation.name == "init_process_group"
    return f"{what}{'' if is_init else f' on {group_text(wait.group)}'}{place}"


def waiting(wait: Wait) -> str:
    verb = "waits" if len(wait.waiters) == 1 else "wait"
    inside = f"{operation_text(wait.operation)} on {group_text(wait.group)}"
    return f"{named(wait.waiters)} {verb} for {named(wait.absent)} in {inside}"


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."
