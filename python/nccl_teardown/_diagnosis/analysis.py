"""One pure function from the ranks' evidence to a diagnosis.

It follows who waits for whom to the ranks that wait for nobody. "Unknown" is a right answer, and a
wrong culprit is not.
"""

from __future__ import annotations

import contextlib
import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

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
    Absence,
    Evidence,
)
from .exceptions import of_errors
from .waits import Wait, WaitGraph

_SAME_SIZES = ("all_reduce", "broadcast")  # Other collectives may differ between ranks.
_LONGEST_STORY, _MOST_HOSTS = 3, 64


@dataclass(frozen=True)
class Finding:
    """`stuck` are ranks whose wait is proven never to end, which `Diagnosis` does not show.
    `nobody_works` says that every rank has finished or is waiting for a peer.

    In a running job, others wait for `awaited`, which wait for nobody. `hung_for` is 0 unless the
    stall is a hang, which one behind a busy device is not."""

    diagnosis: Diagnosis
    stuck: frozenset[int] = frozenset()
    nobody_works: bool = False
    awaited: frozenset[int] = frozenset()
    hung_for: float = 0.0
    hosts: tuple[str, ...] = ()  # The culprits'.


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
        self._was = "is" if absence.is_live else "was"
        self._graph = WaitGraph(self._all)
        self._awaited = self._graph.waits_for()

    def finding(self) -> Finding:
        stuck = self._graph.stuck()
        for parties, _, is_stuck in self._mismatches():
            stuck.update(*parties if is_stuck else ())
        nobody_works = not self._silent and self._graph.nobody_works(stuck)
        if self._absence.is_live and not self._ranks_with("error"):
            diagnosis, awaited, hung_for = self._live(stuck)
            return Finding(diagnosis, frozenset(stuck), nobody_works, awaited, hung_for)
        diagnosis = self._cause() or self._rest()
        hosts = tuple(self._hosts_of(diagnosis.culprits)[:_MOST_HOSTS])
        return Finding(diagnosis, frozenset(stuck), nobody_works, hosts=hosts)

    def _cause(self) -> Diagnosis | None:
        steps = (
            self._own_error,
            self._dead,
            self._lost_work,
            self._mismatch,
            self._waits,
            self._lost_hosts,
            self._local,
            self._crossed_sends,
        )
        return next((found for step in steps if (found := step())), None)

    def _live(self, stuck: set[int]) -> tuple[Diagnosis, frozenset[int], float]:
        graph, everyone = self._graph, self._all.values()
        waiters = [one for one in everyone if graph.of[one.rank] and self._is_proven(one)]
        roots = self._roots([one.rank for one in waiters])
        awaited = frozenset(roots.intersection(self._all) or roots)
        is_busy = all(rank in self._all and self._all[rank].device == "busy" for rank in awaited)
        hung = [self._all[rank] for rank in stuck] + ([] if is_busy else waiters)
        if not stuck and (at_work := self._at_work(waiters)):
            story = "; ".join(self._waits_told([one.rank for one in waiters]))
            first = f"the job is making progress on {named(at_work)}"
            return self._say(Kind.HEALTHY, [], first, story), frozenset(at_work), 0
        if waiters or stuck:
            waited = max(one.waited for one in hung or waiters)
            found = self._cause() or self._say(
                Kind.UNKNOWN, [], "; ".join(self._waits_told()) or "the ranks wait"
            )
            summary = f"no progress for {waited:.0f} s: " * (waited >= 1) + found.summary
            return Diagnosis(found.kind, found.culprits, summary), awaited, waited * bool(hung)
        if exiting := [one for one in everyone if one.exiting_for >= timing.STANDSTILL]:
            return self._exit_is_stuck(exiting), awaited, max(one.exiting_for for one in exiting)
        if still := [one for one in everyone if one.waited >= timing.STANDSTILL]:
            first = f"no operation has finished for {max(one.waited for one in still):.0f} s"
            who = f"{named(one.rank for one in still)} may only be waiting for a busy device"
            return (
                self._say(Kind.UNKNOWN, [], f"{first}, and no rank is absent from one", who),
                awaited,
                0,
            )
        if self._silent:
            first = "none of the ranks that answered is waiting for another"
            return self._cause() or self._say(Kind.UNKNOWN, [], first), awaited, 0
        idle = min(one.idle_for for one in everyone)
        first = "the job is making progress"
        if idle >= timing.LONG_WAIT:
            first = f"no rank waits for another, and no operation has finished for {idle:.0f} s"
        return self._say(Kind.HEALTHY, [], first), awaited, 0

    def _at_work(self, waiters: list[Evidence]) -> set[int]:
        """The ranks that they wait for, if each is computing or still starting operations."""
        ranks = [one.rank for one in waiters]
        ahead = set(self._graph.reach(ranks)).difference(ranks)
        waited = min((one.waited for one in waiters), default=0)
        # A rank's answer may be one that it gave before the wait had begun.
        recent = min(timing.STANDSTILL, waited - timing.STATUS_REUSE - timing.HEARTBEAT)
        known = [self._all.get(rank) for rank in ahead]

        def works(one: Evidence | None) -> bool:
            ages = (op.age for group in (one.groups if one else ()) for op in group.operations)
            return one is not None and (one.computes or min(ages, default=recent) < recent)

        return ahead if all(map(works, known)) else set()

    def _waits_told(self, ranks: Iterable[int] | None = None) -> list[str]:
        waits = dict.fromkeys(wait for rank in ranks or self._all for wait in self._graph.of[rank])
        return [wording.waiting(wait) for wait in list(waits)[:_LONGEST_STORY]]

    def _exit_is_stuck(self, exiting: list[Evidence]) -> Diagnosis:
        ranks, one = [one.rank for one in exiting], exiting[0]
        first = f"{self._who(ranks)} finished, and had not exited {one.exiting_for:.0f} s later"
        culprits = ranks if len(ranks) < max(2, self._size) else []
        return self._say(
            Kind.HUNG, culprits, first, f"rank {one.rank} {self._was} {wording.place_of(one)}"
        )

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
            first = f"the CUDA context of {self._who(dead)} has a fatal error"
            return self._say(
                Kind.DEVICE_ERROR, dead if len(dead) < max(2, self._size) else [], first
            )
        if not (failed := self._ranks_with("error_is", CAUSE)):
            return None
        return of_errors(
            list(self._all.values()), min(failed, key=lambda rank: rank != self._absence.first)
        )

    def _lost_work(self) -> Diagnosis | None:
        """The groups whose teardown discarded it are gone, and their evidence with them."""
        for rank in self._ranks_with("lost_work"):
            with contextlib.suppress(ValueError, RecursionError):
                return Diagnosis.from_dict(json.loads(self._all[rank].lost_work))
        return None

    def _hosts_of(self, ranks: Collection[int]) -> list[str]:
        return sorted({wording.host_of(self._origins.get(rank, "")) for rank in ranks} - {""})

    def _on_hosts(self, ranks: Collection[int]) -> str:
        hosts = self._hosts_of(ranks)
        return (
            f"{named(ranks)} ({', '.join(hosts[:4])})"
            if hosts and len(ranks) > 1
            else self._who(ranks)
        )

    def _are_whole_hosts(self, ranks: Collection[int]) -> bool:
        hosts = {wording.host_of(self._origins.get(rank, "")) for rank in ranks}
        heard = {wording.host_of(one.origin) for one in self._all.values()}
        return bool(hosts) and hosts.isdisjoint(heard | {""})

    def _lost_hosts(self) -> Diagnosis | None:
        is_missed = any(
            one.error_is in (SYMPTOM, TIMEOUT)
            or one.network_error
            or (self._graph.of[one.rank] and self._is_proven(one))
            for one in self._all.values()
        )
        if not (is_missed and self._absence.were_asked and self._are_whole_hosts(self._silent)):
            return None
        first = f"{self._on_hosts(self._silent)} did not answer, nor did any other rank there"
        return self._say(Kind.KILLED, self._silent, first, "the node is down, frozen or cut off")

    def _dead(self) -> Diagnosis | None:
        """If most are, the launcher may have killed some over another's death."""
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
        for wait in self._awaited.get(dead[0], [])[:1]:
            if found := self._uneven_gather(wait, dead):
                return found
        first = (
            f"{self._on_hosts(dead)} ended without a teardown: killed, crashed, or left by os._exit"
        )
        story = self._story(self._awaited.get(dead[0], [])[:1])
        are_few = 2 * len(dead) <= self._size or self._are_whole_hosts(dead)
        return self._say(Kind.KILLED, dead if are_few else [], first, *story)

    def _uneven_gather(self, wait: Wait, dead: list[int]) -> Diagnosis | None:
        """Gloo aborts a process that is sent more than it expects."""
        states, operation = self._graph.states[wait.group.key], wait.operation
        pending = (op for state in states.values() for op in state.operations if not op.done)
        sizes = sorted({op.sizes for op in pending if op.number == operation.number})
        if "gather" not in operation.name or len(sizes) < 2:
            return None
        what = f"{wording.operation_text(operation)} on {wording.group_text(wait.group)}"
        first = (
            f"the members called {what} with different sizes: {one_line(' and '.join(sizes[:3]))}"
        )
        return self._say(Kind.MISMATCHED, [], first, f"{self._who(dead)} died in it")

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
        if self._absence.is_live:
            return one.waited >= timing.STANDSTILL or one.gave_up
        operations = (wait.operation for wait in self._graph.of[one.rank])
        is_long = any(op.timed_out or op.age >= timing.LONG_WAIT for op in operations)
        return is_long or one.waited >= timing.LONG_WAIT or one.gave_up or one.error_is == TIMEOUT

    def _roots(self, waiters: list[int]) -> set[int]:
        """The ranks that they wait for in the end, and that wait for nobody."""
        reached = self._graph.reach(waiters)
        return {r for r in reached if r in self._awaited and r not in self._graph.blocked}

    def _waits(self) -> Diagnosis | None:
        graph = self._graph
        proven = [
            rank for rank, one in self._all.items() if graph.of[rank] and self._is_proven(one)
        ]
        roots = self._roots(proven)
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
        is_few = 0 < 2 * len(silent) <= self._size and not present
        if is_few and set(silent) <= set(self._absence.unjoined):
            text = "it has not reached its teardown or, under a guard, its init_process_group"
            return self._blame(Kind.HUNG, silent, text)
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
        never = "never" if not self._absence.is_live else "have not" if ranks[1:] else "has not"
        first = f"{self._on_hosts(ranks)} {wording.never_came(wait, self._all, never)}"
        subject = state if len(ranks) == 1 else f"on rank {ranks[0]}: {state}"
        return self._say(kind, ranks, first, subject, *self._story([wait])[1:])

    def _frozen(self, ranks: list[int], why: str) -> Diagnosis:
        return self._blame(Kind.FROZEN, ranks, why)

    def _state_of(self, one: Evidence) -> tuple[Kind, str] | None:
        """What a rank that waits for nobody was doing, if that makes it a cause."""
        was, thread = self._was, self._awaited[one.rank][0].operation.thread
        where = wording.place_of(one, thread)
        if one.handling:
            return Kind.EXCEPTION, f"it {was} handling {one_line(one.handling)}"
        if one.device == "busy" and one.has_graphs:
            return Kind.CUDA_GRAPH, f"its device {was} busy, perhaps replaying a CUDA graph"
        if one.device == "busy":
            return (
                Kind.KERNEL,
                f"it {was} {where}, behind a kernel that is not NCCL's",
            )
        if one.phase == SAVING:
            return Kind.SAVE, f"it {was} saving, {where}"
        if one.phase == FINISHED:
            return Kind.UNEVEN, "it had finished"
        if self._is_finished(one.rank):
            return Kind.SKIPPED, f"it {was} tearing that group down, {where}"
        return (Kind.HUNG, f"it {was} {where}") if one.phase == TRAINING else None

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
        # The others may have enqueued that other operation too, behind the one that was left out.
        own = [wait for wait in waits if not wait.is_queued]
        if len(own) == 1 and len(own[0].absent) < len(own[0].waiters):
            odd = sorted(own[0].absent)
            return self._blame(Kind.SKIPPED, odd, "it had gone on to another operation")
        return self._say(Kind.CYCLE, [], first, story)

    def _crossed_sends(self) -> Diagnosis | None:
        """The records do not show a batch, in which this is harmless. So it takes a timeout."""
        for states in self._graph.states.values():
            heads = {
                r: next((o for o in s.operations if not o.done), None) for r, s in states.items()
            }
            for rank, own in heads.items():
                other = heads.get(own.peer) if own and own.timed_out else None
                if own and other and (other.peer, other.name) == (rank, own.name):
                    pair, name = named([rank, own.peer]), one_line(own.name)
                    first = f"{pair} each began with a {name} for the other"
                    place = wording.group_text(states[rank])
                    return self._say(
                        Kind.CYCLE, [], f"{first}, on {place}", "outside a batch, neither can end"
                    )
        return None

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
        if exiting := [one for one in self._all.values() if one.exiting_for and one.gave_up]:
            return self._exit_is_stuck(exiting)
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
            first = f"{self._on_hosts(unended)} left no word after the start: dead or frozen"
            return self._say(Kind.KILLED, unended, first)
        lost = [r for r in self._ranks_with("lost_save") if r not in self._graph.blocked]
        if lost and not self._ranks_with("error_is", SIGNAL):
            first = f"{self._who(lost)} lost a save: {one_line(self._all[lost[0]].lost_save)}"
            # A save that all ranks make together fails on all of them, whichever is at fault.
            return self._say(Kind.SAVE, lost if len(lost) < max(2, self._size) else [], first)
        return None

    def _rest(self) -> Diagnosis:
        """Nobody is to blame for these, as far as the evidence goes."""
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
        story = self._waits_told()
        if not story and (blocked := self._graph.blocked):
            story = [f"{named(blocked)} had unfinished work, with no member known to be absent"]
            story.append("a stuck kernel, a failed GPU and a broken link all look so")
        return self._say(Kind.UNKNOWN, [], "the cause is unknown", *story, *errors[:1])
