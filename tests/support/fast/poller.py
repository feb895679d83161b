"""Polls the status of one rank's targets, and notes each answer that breaks a rule.

Nothing changes between the steps of a rank's threads, so the polling thread sleeps until one has
taken a step. That sees as much as a tight loop would, at a small part of the cost.
"""

import greenlet

from nccl_teardown._base import timing
from nccl_teardown._communicators.status import Phase
from nccl_teardown._teardown import status as group_status

from .fakes import Group

ORDER = list(Phase)


class Poller:
    """Any of the rank's threads may call. The target None is the world, as `dist.group.WORLD` is
    once that has gone."""

    def __init__(self, rank, targets):
        self._rank = rank
        self._targets = targets
        self._world = rank.torch.world()
        self._furthest = dict.fromkeys(targets, Phase.READY)
        self._stepped = rank.clock.alarm()
        self._thread = None
        self._is_polling = False
        self.breaches = []
        self.polls_while_closing = 0
        rank.clock.start_thread("poller", self._run)

    def _run(self):
        self._thread = greenlet.getcurrent()
        self._rank.clock.on_step = self._note_step
        while True:
            self._is_polling = True
            self.poll_all()
            self._is_polling = False
            self._stepped.sleep(timing.FOREVER)

    def _note_step(self):
        if greenlet.getcurrent() is not self._thread:
            self._stepped.ring()
        elif self._is_polling and not self._thread.reads_records:
            self.breaches.append("status waited for something other than torch's records")

    def poll_all(self):
        for target in self._targets:
            try:
                self._poll(target)
            except Exception as error:
                self.breaches.append(f"status raised {error!r}")

    def _status(self, target):
        if target is None or isinstance(target, Group):
            return group_status.status_of_groups(self._rank.process.context, target, None)
        return target.status()

    def _poll(self, target):
        named = self._world if target is None else target
        furthest = self._furthest[target]
        reported = self._reported_outcome(named.name)
        work = {group: set(group.unfinished()) for group in self._groups_behind(named)}
        status = self._status(target)

        def require(rule, breach):
            if not rule:
                self.breaches.append(f"{breach}: {status} of {target and target.name!r}")

        require(ORDER.index(status.phase) >= ORDER.index(furthest), "status went backwards")
        if reported is not None:
            is_closed = status.phase is Phase.CLOSED and status.outcome == reported
            require(is_closed, "status is not closed as the report says")
        if status.busy_for == 0.0:
            is_busy = any(work[group].intersection(group.unfinished()) for group in work)
            require(not is_busy, "status is idle with unfinished work")
            has_lost_work = isinstance(named, Group) and named.has_lost_work
            require(not has_lost_work, "status is idle after work was discarded")
        self._furthest[target] = max(self._furthest[target], status.phase, key=ORDER.index)
        self.polls_while_closing += status.phase is Phase.CLOSING

    def _groups_behind(self, target):
        if target is self._world:
            return [target, *self._rank.torch.groups()]
        return [target] if isinstance(target, Group) else []

    def _reported_outcome(self, name):
        for report in self._rank.reports:
            for result in report.results:
                if result.name == name and result.released:
                    return result.outcome
        return None
