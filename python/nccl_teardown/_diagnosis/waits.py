"""Who waits for whom. The ranks that wait in one operation share one Wait, so that the work does
not grow with the square of a group's size."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from .._base.ranks import pack
from .evidence import ALL, FINISHED, SYMPTOM, TIMEOUT, Evidence, GroupState, Operation


@dataclass(eq=False)
class Wait:
    """`absent` have not come to `operation`. If they gave no evidence, that is only likely.

    With `is_queued`, they have enqueued it, but behind other work that is stuck.
    """

    group: GroupState
    operation: Operation
    absent: frozenset[int]
    is_queued: bool = False
    is_likely: bool = False  # For a group that is being made, which no record shows.
    waiters: list[int] = field(default_factory=list)


class WaitGraph:
    """`of` has each rank's waits. `blocked` also has the ranks that wait for nobody knows whom."""

    def __init__(self, evidence: Mapping[int, Evidence]) -> None:
        self.evidence = evidence
        self.states: dict[str, dict[int, GroupState]] = defaultdict(dict)
        for one in evidence.values():
            for group in one.groups:
                self.states[group.key][one.rank] = group
        self._shared: dict[tuple[object, ...], Wait] = {}
        self._least = {key: min(s.started for s in by.values()) for key, by in self.states.items()}
        self._oldest = {rank: _oldest_pending(one) for rank, one in evidence.items()}
        self.of: dict[int, list[Wait]] = {}
        self.blocked: set[int] = set()
        for rank, one in evidence.items():
            self.of[rank] = waits = [wait for wait in self._waits_of(one) if wait.absent]
            for wait in waits:
                wait.waiters.append(rank)
            is_unsure = one.device == "busy" and not one.has_recorder
            if waits or one.call or self._oldest[rank] or is_unsure:
                self.blocked.add(rank)

    def _wait(
        self,
        group: GroupState,
        operation: Operation,
        why: str,
        is_absent: Callable[[int, GroupState], bool],
    ) -> Wait:
        key = (group.key, why, operation.number, operation.name)
        if key not in self._shared:
            states = self.states[group.key]
            absent = frozenset(
                rank
                for rank in group.ranks
                if (is_absent(rank, states[rank]) if rank in states else self._may_be_absent(rank))
            )
            self._shared[key] = Wait(group, operation, absent, is_queued=why == "queued")
        return self._shared[key]

    def _may_be_absent(self, rank: int) -> bool:
        """For a member that has said nothing of a group: it is silent, or has freed the group."""
        return rank not in self.evidence or self.evidence[rank].all_groups

    def _waits_of(self, one: Evidence) -> Iterator[Wait]:
        found = False
        for group in one.groups:
            for wait in (*self._for_collective(one, group), *self._for_peers(one, group)):
                found |= bool(wait.absent)
                yield wait
        if found:
            return
        if one.call_members and one.is_still:
            yield self._for_new_group(one)
        if used := next((g for g in one.groups if one.call and g.key == one.call_group), None):
            yield (wait := self._for_call(one, used))
            found = bool(wait.absent)
        if not found and (oldest := self._oldest[one.rank]):
            first = (oldest[0].key, oldest[1].number)

            def has_earlier_work(rank: int, state: GroupState) -> bool:
                theirs = self._oldest[rank]
                is_past_it = all(op.done or op.number > first[1] for op in state.operations)
                return not is_past_it and theirs is not None and theirs[0].key != first[0]

            if oldest[1].peer < 0:
                yield self._wait(*oldest, "queued", has_earlier_work)

    def _for_collective(self, one: Evidence, group: GroupState) -> Iterator[Wait]:
        """The first collective that some member has not started, unless it has finished anyway."""
        states, started = self.states[group.key], group.started
        if started <= 0 or (self._least[group.key] >= started and len(states) == len(group.ranks)):
            return
        has_raised = one.error_is in (SYMPTOM, TIMEOUT) and one.call_group == group.key
        collectives = [op for op in group.operations if op.peer < 0]
        open_ones = [
            op for op in collectives if not op.done or (has_raised and op.number == started)
        ]
        if not one.has_recorder and (one.device == "busy" or one.call_group == group.key):
            name = one.call if one.call_group == group.key else "collective"
            open_ones = [Operation(max(1, min(started, self._least[group.key] + 1)), name)]
        for operation in open_ones:
            if (wait := self._by_count(group, operation)).absent:
                yield wait
                return

    def _by_count(self, group: GroupState, operation: Operation) -> Wait:
        return self._wait(group, operation, "count", lambda _, s: 0 <= s.started < operation.number)

    def _for_peers(self, one: Evidence, group: GroupState) -> Iterator[Wait]:
        seen = set()
        for operation in group.operations:
            is_open = operation.peer >= 0 and not operation.done and operation.peer not in seen
            if is_open and not self._is_matched(one.rank, group, operation):
                seen.add(operation.peer)
                yield Wait(group, operation, frozenset([operation.peer]))

    def _is_matched(self, rank: int, group: GroupState, operation: Operation) -> bool:
        """Whether the peer has made the send or the receive that goes with this one."""
        theirs = self.states[group.key].get(operation.peer)
        if theirs is None:
            return False
        mine, other = (1, 2) if operation.name == "send" else (2, 1)
        if group.traffic is not None and theirs.traffic is not None:
            own = sum(row[mine] for row in group.traffic if row[0] == operation.peer)
            return own <= sum(row[other] for row in theirs.traffic if row[0] == rank)
        pending = (op for op in theirs.operations if op.peer == rank and not op.done)
        return any(op.name != operation.name for op in pending)

    def _for_new_group(self, one: Evidence) -> Wait:
        def is_absent(rank: int) -> bool:
            other = self.evidence.get(rank)
            is_through = other is not None and other.has_world and one.call == "init_process_group"
            return other is None or (other.call != one.call and not is_through)

        if (key := (one.call, one.call_members)) not in self._shared:
            members = pack(range(one.size)) if one.call_members == ALL else one.call_members
            group, operation = GroupState("", "", members), Operation(0, one.call)
            absent = frozenset(filter(is_absent, group.ranks))
            self._shared[key] = Wait(group, operation, absent, is_likely=True)
        return self._shared[key]

    def _for_call(self, one: Evidence, group: GroupState) -> Wait:
        """For what has no count or record: the members that are not in the same call."""
        operation = Operation(0, one.call, peer=one.call_peer)
        if one.call_peer >= 0:
            other = self.evidence.get(one.call_peer)
            is_matched = other and other.call_peer == one.rank and other.call != one.call
            return Wait(group, operation, frozenset([] if is_matched else [one.call_peer]))
        recorded = [op for op in group.operations if op.peer < 0 and not op.done]
        if recorded and group.started >= 0:  # Every member has started it, or it would be a count.
            return Wait(group, operation, frozenset())

        def is_elsewhere(rank: int, _: GroupState) -> bool:
            other = self.evidence[rank]
            return (other.call, other.call_group) != (one.call, one.call_group)

        return self._wait(group, operation, "call", is_elsewhere)

    # Following the waits.

    def reach(self, starts: Iterable[int]) -> dict[int, Wait | None]:
        """Every rank that `starts` wait for in the end, nearest first, with the wait that led
        there."""
        found: dict[int, Wait | None] = dict.fromkeys(starts)
        queue, seen = list(found), set()
        for rank in queue:
            for wait in self.of.get(rank, ()):
                if wait not in seen:
                    seen.add(wait)
                    for other in sorted(wait.absent - found.keys()):
                        found[other] = wait
                        queue.append(other)
        return found

    def waits_for(self) -> dict[int, list[Wait]]:
        awaited = defaultdict(list)
        every = dict.fromkeys(wait for waits in self.of.values() for wait in waits)
        for wait in sorted(every, key=lambda wait: (wait.is_queued, -wait.operation.age)):
            for rank in wait.absent:
                awaited[rank].append(wait)
        return awaited

    def stuck(self) -> set[int]:
        """The ranks none of whose waits can ever end: each leads to a rank that has finished, or
        round a cycle of ranks that are all held, with no other thread at work."""

        def never_comes(rank: int, wait: Wait) -> bool:
            if wait.is_queued or rank not in self.evidence:
                return False
            one, state = self.evidence[rank], self.states[wait.group.key].get(rank)
            is_freed = state.is_being_freed if state else wait.group.key in one.freed.split()
            return one.phase == FINISHED or is_freed

        held = {rank for rank, one in self.evidence.items() if one.is_held}
        waits = {wait for rank in held for wait in self.of[rank] if not wait.is_likely}
        hopeless = {w for w in waits if any(never_comes(rank, w) for rank in w.absent)}
        behind = self._queued_behind({rank for wait in hopeless for rank in wait.waiters})
        stuck = {rank for rank in held if self.of[rank] or rank in behind}
        while True:
            inert = {rank for rank in stuck if not self.evidence[rank].others_work}
            endless = hopeless | {wait for wait in waits if not wait.absent.isdisjoint(inert)}
            kept = {
                r for r in stuck if endless.issuperset(self.of[r]) and behind.get(r, r) in stuck
            }
            if kept == stuck:
                return stuck
            stuck = kept

    def _queued_behind(self, doomed: set[int]) -> dict[int, int]:
        """The ranks whose oldest send or receive the peer has enqueued, with that peer, where the
        peer waits for `doomed` in the end. Anywhere else, one of the two may only be computing."""
        followers, awaited = defaultdict(list), self.waits_for()
        for rank, oldest in self._oldest.items():
            if oldest and not self.of[rank]:
                followers[oldest[1].peer].append(rank)
        queue, seen, found = list(doomed), set[Wait](), {}
        for peer in queue:
            found.update(dict.fromkeys(later := followers.pop(peer, []), peer))
            waits = set(awaited.pop(peer, ())) - seen
            seen |= waits
            queue += later + [rank for wait in waits for rank in wait.waiters]
        return found

    def nobody_works(self, stuck: set[int]) -> bool:
        """Whether some ranks have finished, and each of the others is held and waits for a peer.
        That proves nothing of a call such as new_group, which does not say for whom."""
        return any(one.phase == FINISHED for one in self.evidence.values()) and all(
            one.phase == FINISHED
            or rank in stuck
            or (one.is_held and bool(self.of[rank] or (one.call and not one.call_group)))
            for rank, one in self.evidence.items()
        )

    def deadlock(self, start: int) -> set[int]:
        """Ranks that `start` waits for, and that all wait for each other and for nobody else."""
        awaited = self.waits_for()
        while True:
            ahead, behind, seen = self.reach([start]), [start], set()
            back = {start}
            for rank in behind:
                for wait in (w for w in awaited.get(rank, ()) if w not in seen):
                    seen.add(wait)
                    behind += [waiter for waiter in wait.waiters if waiter not in back]
                    back.update(wait.waiters)
            beyond = [rank for rank in ahead if rank not in back]
            if not beyond:
                return set(ahead) if len(ahead) > 1 else set()
            start = beyond[-1]


def _oldest_pending(one: Evidence) -> tuple[GroupState, Operation] | None:
    pending = [(group, op) for group in one.groups for op in group.operations if not op.done]
    return max(pending, key=lambda entry: entry[1].age, default=None)
