"""One pure function from the ranks' evidence to a diagnosis.

It follows who waits for whom to the ranks that wait for nobody. "Unknown" is a right answer, and a
wrong culprit is not.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from .._base import timing
from .._base.interpreter import without_gc
from .._base.ranks import named
from .._errors import one_line
from .._report import Diagnosis
from .._report import DiagnosisKind as Kind
from . import wording
from .evidence import (
    CAUSE,
    ENDING,
    FINISHED,
    SAVING,
    SIGNAL,
    SYMPTOM,
    TIMEOUT,
    TRAINING,
    Evidence,
)
from .waits import Wait, WaitGraph

_DEVICE_ERROR = re.compile(r"CUDA error|HIP error|device-side assert|uncorrectable ECC")
_SAME_SIZES = ("all_reduce", "broadcast")  # Other collectives may differ between ranks.
_LONGEST_STORY = 3


@dataclass(frozen=True)
class Absence:
    """What is known of the ranks that gave no evidence. `were_asked` says that each would have
    answered if it could, and `first` is the rank that said first that the job had failed.
    `unended` have left no report of their end, though the others have."""

    dead: Collection[int] = ()
    stopped: Collection[int] = ()
    origins: Mapping[int, str] = field(default_factory=dict)
    were_asked: bool = False
    first: int | None = None
    unended: Collection[int] = ()
    among: Collection[int] | None = None  # The ranks whose evidence was wanted, if not all.


@dataclass(frozen=True)
class Finding:
    """`stuck` are ranks whose wait is proven never to end, which `Diagnosis` does not show.
    `nobody_works` says that every rank has finished or is waiting for a peer."""

    diagnosis: Diagnosis
    stuck: frozenset[int] = frozenset()
    nobody_works: bool = False


def of_error(rank: int, origin: str, error: str) -> Diagnosis:
    """For an error that is a cause. It needs no other evidence."""
    kind = Kind.DEVICE_ERROR if _DEVICE_ERROR.search(error) else Kind.EXCEPTION
    exited = error.startswith("SystemExit: ")
    what = f"exited with {error.removeprefix('SystemExit: ')}" if exited else f"raised {error}"
    return Diagnosis(kind, [rank], f"{wording.who([rank], {rank: origin})} {one_line(what)}.")


def analyse(evidence: Iterable[Evidence], absence: Absence) -> Finding:
    """`evidence` is from one world, and not empty."""
    with without_gc():
        return _Analysis({one.rank: one for one in evidence}, absence).finding()


class _Analysis:
    def __init__(self, evidence: dict[int, Evidence], absence: Absence) -> None:
        self._all, self._absence = dict(sorted(evidence.items())), absence
        self._size = next(iter(evidence.values())).size
        self._silent = [rank for rank in range(self._size) if rank not in evidence]
        self._origins = {**absence.origins, **{r: one.origin for r, one in evidence.items()}}
        self._graph = WaitGraph(self._all)
        self._awaited = self._graph.waits_for()

    def finding(self) -> Finding:
        steps = (self._own_error, self._dead, self._mismatch, self._waits, self._local, self._rest)
        stuck = self._graph.stuck()
        for parties, _, is_stuck in self._mismatches():
            stuck.update(*parties if is_stuck else ())
        nobody_works = not self._silent and self._graph.nobody_works(stuck)
        diagnosis = next(found for step in steps if (found := step()))
        return Finding(diagnosis, frozenset(stuck), nobody_works)

    def _who(self, ranks: Collection[int]) -> str:
        return wording.who(ranks, self._origins)

    def _ranks_with(self, name: str, *values: object) -> list[int]:
        def has(one: Evidence) -> bool:
            return getattr(one, name) in values if values else bool(getattr(one, name))

        return [rank for rank, one in self._all.items() if has(one)]

    def _say(self, kind: Kind, culprits: Collection[int], first: str, *more: str) -> Diagnosis:
        missing = []
        among = self._absence.among
        wanted = self._silent if among is None else set(among).intersection(self._silent)
        if among is not None and not among and self._silent:
            missing.append("the other ranks could not be asked")
        elif silent := set(wanted).difference(culprits):
            missing.append(f"{named(silent)} gave no evidence")
        if blind := self._ranks_with("has_recorder", False):
            missing.append(f"torch's flight recorder was off on {named(blind)}")
        rest = (wording.sentence(text) for text in (*more, *missing) if text)
        return Diagnosis(kind, sorted(culprits), " ".join([f"{first}.", *rest]))

    # Causes that need no waits.

    def _own_error(self) -> Diagnosis | None:
        if dead := self._ranks_with("device", "dead"):
            return self._say(
                Kind.DEVICE_ERROR, dead, f"the CUDA context of {self._who(dead)} has a fatal error"
            )
        if not (failed := self._ranks_with("error_is", CAUSE)):
            return None
        one = self._all[min(failed, key=lambda rank: rank != self._absence.first)]
        return of_error(one.rank, one.origin, one.error)

    def _dead(self) -> Diagnosis | None:
        """Of several, any may have been ended by the launcher, over another's death."""
        dead = [rank for rank in self._silent if rank in self._absence.dead]
        # The first error was a lost connection, so its other end had gone without a word.
        first_to_fail = self._all.get(-1 if self._absence.first is None else self._absence.first)
        if (
            not dead
            and len(self._silent) == 1
            and first_to_fail
            and first_to_fail.error_is == SYMPTOM
        ):
            waits = self._graph.of[first_to_fail.rank]
            only = set(self._silent).difference(self._absence.stopped)
            dead = sorted(only) if any(wait.absent == only for wait in waits) else []
        if not dead:
            return None
        first = f"{self._who(dead)} ended without a teardown: killed, crashed, or left by os._exit"
        story = self._story(self._awaited.get(dead[0], [])[:1])
        return self._say(Kind.KILLED, dead if len(dead) == 1 else [], first, *story)

    def _mismatches(self) -> Iterable[tuple[list[list[int]], str, bool]]:
        """For each group's first collective on which members differ: its parties, smallest first,
        its story, and whether every member is blocked in it."""
        for states in self._graph.states.values():
            calls: dict[int, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
            unfinished: Counter[int] = Counter()
            for rank, state in states.items():
                for op in (op for op in state.operations if op.peer < 0 < op.number):
                    sizes = f" of {op.sizes}" if op.name in _SAME_SIZES else ""
                    calls[op.number][op.name + sizes].append(rank)
                    unfinished[op.number] += not op.done and self._all[rank].is_held
            if number := min((n for n, parties in calls.items() if len(parties) > 1), default=0):
                group = next(iter(states.values()))
                parties = sorted(calls[number].items(), key=lambda party: len(party[1]))
                told = [f"{self._who(r)} called {one_line(call[:80])}" for call, r in parties]
                place = f"as collective #{number} on {wording.group_text(group)}"
                is_stuck = unfinished[number] == len(group.ranks)
                yield [r for _, r in parties], f"{told[0]} {place}, where {told[-1]}", is_stuck

    def _mismatch(self) -> Diagnosis | None:
        for parties, text, _ in self._mismatches():
            # A collective in a `finally` differs from its peers' because of the exception.
            failed = [rank for party in parties for rank in party if self._all[rank].handling]
            if failed and any(set(party).isdisjoint(failed) for party in parties):
                return self._blocked_in_handler(sorted(failed), text)
            odd = [rank for party in parties[:-1] for rank in party]
            if len(odd) < len(parties[-1]):
                return self._say(Kind.MISMATCHED, odd, text)
        return None

    def _blocked_in_handler(self, ranks: list[int], story: str) -> Diagnosis:
        error = one_line(self._all[ranks[0]].handling)
        first = f"{self._who(ranks)} raised {error}, and got stuck while handling it"
        return self._say(Kind.EXCEPTION, ranks, first, story)

    # Waits.

    def _is_proven(self, one: Evidence) -> bool:
        """Whether its wait has outlasted a limit, or anything that a healthy step would take."""
        operations = (wait.operation for wait in self._graph.of[one.rank])
        is_long = any(op.timed_out or op.age >= timing.LONG_WAIT for op in operations)
        return is_long or one.gave_up or one.error_is == TIMEOUT

    def _waits(self) -> Diagnosis | None:
        graph = self._graph
        proven = [
            rank for rank, one in self._all.items() if graph.of[rank] and self._is_proven(one)
        ]
        roots = {r for r in graph.reach(proven) if r in self._awaited and r not in graph.blocked}
        # A wait for a rank that has finished or been stopped needs no more proof.
        roots |= {r for r in self._awaited if self._is_finished(r) or r in self._absence.stopped}
        present = sorted(rank for rank in roots if rank in self._all)
        stopped = sorted(roots.intersection(self._absence.stopped).difference(present))
        if stopped:
            return self._frozen(stopped, "its process is stopped")
        if found := self._present_roots(present):
            return found
        waiting = [rank for rank in self._all if graph.of[rank]]
        handling = [rank for rank in waiting if self._all[rank].handling]
        for start in (*handling[:1], *proven[:1]):
            if cycle := graph.deadlock(start):
                return self._cycle(cycle)
        silent = sorted(roots.difference(present))
        if len(silent) == 1 == len(self._silent) and self._absence.were_asked and not present:
            return self._frozen(
                silent, "it does not answer, so it is dead, frozen or holding the GIL"
            )
        return None

    def _is_finished(self, rank: int) -> bool:
        """With its program, or with a group in which it is awaited."""
        if rank not in self._all or rank in self._graph.blocked:
            return False
        states = (self._graph.states[wait.group.key].get(rank) for wait in self._awaited[rank])
        return self._all[rank].phase == FINISHED or any(s and s.is_being_freed for s in states)

    def _story(self, waits: list[Wait]) -> list[str]:
        """These waits, and then those that they hold up in turn."""
        told = list(waits)
        while told and len(told) < _LONGEST_STORY:
            behind = (w for rank in told[-1].waiters[:64] for w in self._awaited.get(rank, ()))
            if (wait := next((wait for wait in behind if wait not in told), None)) is None:
                break
            told.append(wait)
        return [wording.waiting(wait) for wait in told]

    def _blame(self, kind: Kind, ranks: list[int], state: str) -> Diagnosis:
        wait = self._awaited[ranks[0]][0]
        first = f"{self._who(ranks)} {wording.never_came(wait, self._all)}"
        subject = state if len(ranks) == 1 else f"on rank {ranks[0]}: {state}"
        return self._say(kind, ranks, first, subject, *self._story([wait])[1:])

    def _frozen(self, ranks: list[int], why: str) -> Diagnosis:
        return self._blame(Kind.FROZEN, ranks, why)

    def _state_of(self, one: Evidence) -> tuple[Kind, str] | None:
        """What a rank that waits for nobody was doing, if that makes it a cause."""
        where = f"in {one_line(one.where)}" if one.where else "outside the program's own code"
        if one.handling:
            return Kind.EXCEPTION, f"it was handling {one_line(one.handling)}"
        if one.device == "busy" and one.has_graphs:
            return Kind.CUDA_GRAPH, "its device was busy, perhaps replaying a CUDA graph"
        if one.device == "busy":
            return (
                Kind.KERNEL,
                f"it was {where}, behind a kernel that is not NCCL's",
            )
        if one.phase == SAVING:
            return Kind.SAVE, f"it was saving, {where}"
        if one.phase == FINISHED:
            return Kind.UNEVEN, "it had finished"
        if self._is_finished(one.rank):
            return Kind.SKIPPED, f"it was tearing that group down, {where}"
        return (Kind.HUNG, f"it was {where}") if one.phase == TRAINING else None

    def _present_roots(self, roots: list[int]) -> Diagnosis | None:
        states = {rank: was for rank in roots if (was := self._state_of(self._all[rank]))}
        # A rank that is still at work can hold a finished one's part of a batch of sends too.
        states = {r: s for r, s in states.items() if s[0] is not Kind.UNEVEN} or states
        if not states:
            return None
        ranks, (kind, state) = list(states), next(iter(states.values()))
        if kind is not Kind.UNEVEN:
            return self._blame(kind, ranks, state)
        wait = self._awaited[ranks[0]][0]
        if all(self._all[rank].phase == FINISHED for rank in wait.waiters):
            kind = Kind.SKIPPED
        if len(wait.waiters) == 1 < len(wait.absent):
            what = f"{wording.operation_text(wait.operation)} on {wording.group_text(wait.group)}"
            first = f"{self._who(wait.waiters)} started {what}, and no other member did"
            return self._say(kind, wait.waiters, first, f"{named(ranks)} had finished")
        return self._blame(kind, ranks, state)

    def _cycle(self, cycle: set[int]) -> Diagnosis:
        waits = list(dict.fromkeys(wait for rank in sorted(cycle) for wait in self._graph.of[rank]))
        story = "; ".join(wording.waiting(wait) for wait in waits[:_LONGEST_STORY])
        members = [self._all[rank] for rank in sorted(cycle)]
        if failed := [one.rank for one in members if one.handling]:
            return self._blocked_in_handler(failed, story)
        first = f"{named(cycle)} wait for each other"
        if all(wait.operation.peer >= 0 for wait in waits):
            return self._say(Kind.CYCLE, cycle, first, story)
        parties = [cycle.intersection(wait.waiters) for wait in waits if not wait.is_queued]
        parties.sort(key=len)
        if len(parties) > 1 and len(parties[0]) < len(parties[1]):
            odd = sorted(parties[0])
            return self._blame(Kind.SKIPPED, odd, "it had gone on to another operation")
        return self._say(Kind.CYCLE, [], first, story)

    # What is left.

    def _local(self) -> Diagnosis | None:
        """What holds up a rank's own end, with no peer waiting for it."""
        for parties, text, _ in self._mismatches():
            return self._say(
                Kind.MISMATCHED,
                [],
                text,
                f"either of {named(parties[0] + parties[-1])} may be wrong",
            )
        finished = [self._all[rank] for rank in self._ranks_with("phase", FINISHED, ENDING)]
        own = [one for one in finished if one.rank not in self._graph.blocked]
        if busy := [one for one in own if one.device == "busy" and one.gave_up]:
            ranks = [one.rank for one in busy]
            if any(
                one.has_graphs for one in busy
            ):  # A replay waits for peers, and is not recorded.
                first = f"the device of {self._who(ranks)} stayed busy while a CUDA graph was alive"
                return self._say(Kind.CUDA_GRAPH, [], first)
            first = f"the device of {self._who(ranks)} stayed busy, with no NCCL work of torch's"
            return self._say(Kind.KERNEL, ranks, first)
        if held := [one.rank for one in own if one.has_graphs]:
            first = f"{self._who(held)} could not free a group while a CUDA graph was alive"
            return self._say(Kind.CUDA_GRAPH, held, first)
        if stopped := [rank for rank in self._silent if rank in self._absence.stopped]:
            return self._say(
                Kind.FROZEN, stopped, f"the process of {self._who(stopped)} is stopped"
            )
        if unended := self._absence.unended:
            first = f"{self._who(unended)} left no word after its start: it is dead or frozen"
            return self._say(Kind.KILLED, unended, first)
        lost = [r for r in self._ranks_with("lost_save") if r not in self._graph.blocked]
        if lost and not self._ranks_with("error_is", SIGNAL):
            first = f"{self._who(lost)} lost a save: {one_line(self._all[lost[0]].lost_save)}"
            # A save that all ranks make together fails on all of them, whichever is at fault.
            return self._say(Kind.SAVE, lost if len(lost) < max(2, self._size) else [], first)
        return None

    def _rest(self) -> Diagnosis:
        """Nobody is to blame for these, as far as the evidence goes."""
        waits = list(dict.fromkeys(w for waits in self._graph.of.values() for w in waits))
        if signalled := self._ranks_with("error_is", SIGNAL):
            first = f"{self._who(signalled)} got {one_line(self._all[signalled[0]].error)}"
            return self._say(Kind.SIGNAL, [], first, "no rank had been waiting for long")
        if self._ranks_with("lost_store"):
            return self._say(Kind.STORE_LOST, [], "the store is dead or does not answer")
        if broken := self._ranks_with("network_error"):
            first = f"on {self._who(broken)}, {one_line(self._all[broken[0]].network_error)}"
            return self._say(Kind.NETWORK_ERROR, [], first)
        late = [r for r in self._ranks_with("phase", TRAINING, SAVING) if not self._all[r].error]
        if late and self._ranks_with("phase", FINISHED) and not self._graph.blocked:
            where = one_line(self._all[late[0]].where) or "a library"
            first = f"{self._who(late)} had not finished when the others stopped waiting"
            return self._say(Kind.LATE, [], first, f"rank {late[0]} was in {where}")
        errors = [f"rank {r} had {one_line(self._all[r].error)}" for r in self._ranks_with("error")]
        story = [wording.waiting(wait) for wait in waits[:_LONGEST_STORY]]
        if not story and (blocked := self._graph.blocked):
            story = [f"{named(blocked)} had unfinished work, with no member known to be absent"]
        return self._say(Kind.UNKNOWN, [], "the cause is unknown", *story, *errors[:1])
