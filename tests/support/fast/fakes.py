"""A torch whose groups only count their frees, and a system whose exits are only recorded."""

import contextlib
import traceback

import greenlet

from nccl_teardown._base import timing
from nccl_teardown._base.clock import Latch
from nccl_teardown._base.threads import Place
from nccl_teardown._diagnosis.evidence import GroupState, Operation
from nccl_teardown._torch.backlog import Backlog
from nccl_teardown._torch.calls import Activity
from nccl_teardown._torch.seam import Torch
from nccl_teardown._torch.target import Kind, Target

from .device import Device


def nothing(*_, **__):
    return None


class Group:
    """It is its own NCCL backend."""

    bound_device_id = None
    description = ""

    def __init__(self, torch, name, rank, members):
        self._torch, self.name, self._rank, self.members = torch, name, rank, members
        self.frees, self.work, self.started = [], None, 0
        self.aborted, self.pending = Latch(), []  # The numbers of its unfinished collectives.
        self.has_lost_work = False

    def rank(self):
        return self._rank

    def size(self):
        return len(self.members)

    def stall(self):
        """Enqueues a collective that only an abort ends."""
        self.work = self.aborted
        self.started += 1

    def all_reduce(self, seconds=0.0):
        self.started += 1
        self.pending.append(self.started)
        self._torch.device.collective(self, self.started, seconds)

    def unfinished(self):
        return self.pending + [self.started] * bool(self.work and not self.work.is_set)

    def _free(self):
        self._torch.synchronize()
        self._torch.clock.sleep(timing.NCCL_PROXY_POLL * self._torch.clock.scheduler.dice.random())

    def shutdown(self):
        self.frees.append("destroy")
        self._free()

    def abort(self):
        self.frees.append("abort")
        self.has_lost_work = bool(self.unfinished())
        self.aborted.set(None)
        self._free()


class FakeTorch(Torch):
    check_support = release_extras = leak = bind = try_to_bind = nccl_library = nothing
    recorded_error = wait_for_completion_hooks = stock_peer_waits = is_non_member = nothing
    watch_groups = watch_async_saves = watch_init = is_communicating = close_gloo = nothing
    is_backend = is_mesh = is_of_mesh = clear_mesh_caches = launchers_store = nothing
    watch_frees = watch_pools = nothing
    watch_new_groups = watch_captures = has_sleeping_watchdog = has_own_store = nothing
    note_finished_work = nothing
    stop_reading_counts = recorded_error_of = was_unregistered = nothing
    others_work = staticmethod(lambda thread, daemons: False)
    was_aborted = device_is_dead = has_team_pools = bind_for_reading = nothing
    unrecorded_gloo_sends = idle_gloo_groups = staticmethod(lambda targets: set())
    has_captured_graphs = staticmethod(lambda seconds: False)
    calls_in_progress = list
    is_unique = staticmethod(str.isdecimal)

    def __init__(self, clock, link, meetings):
        super().__init__()
        self.device = Device(clock, meetings)
        self.clock, self._link, self.world_changed = clock, link, nothing
        self.made, self._live = [], []
        self.natives = []  # Of the raw communicators on its device.
        self._counts, self._moved, self._idle = None, 0, 0
        self.watchdogs.is_lethal = nothing

    def new_group(self, name, rank, members):
        self.made.append(Group(self, name, rank, members))
        self._live.append(self.made[-1])
        if len(self._live) == 1:
            self.world_changed()
        return self.made[-1]

    def world(self):
        return self._live[0] if self._live else None

    def groups(self):
        return list(self._live)

    def name_of(self, group):
        return group.name

    def backends_of(self, group):
        return [group]

    def is_group(self, value):
        return isinstance(value, Group)

    def target_of(self, group, mode):
        key = f"{group.name}-{group.members[0]}"
        parts = (group, group.name, key, group.size(), mode, [(Kind.NCCL, group)], group.members)
        return Target(*parts, description=group.description)

    def forget(self, doomed, *, whole_world):
        self._live = [] if whole_world else [g for g in self._live if g not in doomed]
        if whole_world:
            self.world_changed()
        return []

    def store_of(self, group):
        return self._link

    def with_prefix(self, prefix, store):
        return prefix

    def current_device(self, training_device=None):
        return 0

    def synchronize(self):
        greenlet.getcurrent().waits_for_device = True
        self.device.synchronize()
        for communicator in (*self.made, *self.natives):
            if communicator.work:
                self.clock.never().wait(communicator.work)
        greenlet.getcurrent().waits_for_device = False

    def activity_of(self, thread):
        return Activity.DEVICE if thread.waits_for_device else Activity.WORKING

    def finished_counts(self, nccl):
        return tuple(group.started - len(group.unfinished()) for group in self.made)

    def live_graphs(self, seconds):
        return []

    def collectives_started(self, target):
        return target.group.started

    def call_in(self, frames, targets):
        return {}

    def stillness(self):
        now, counts = self.clock.now(), self.finished_counts(nccl=True)
        if counts != self._counts:
            self._counts, self._moved = counts, now
        if self._moved == now or not self.pending_work():
            self._idle = now
        return now - self._moved, now - self._moved, now - self._idle

    def group_states(self, targets, idle, gloo_before):
        def state(target, group):
            pending = tuple(Operation(number, "all_reduce") for number in group.unfinished()[:8])
            return GroupState(target.key, target.name, target.members, group.started, pending)

        return [state(target, target.group) for target in targets], True

    def backlog_of(self, groups):
        """Now and then it takes a while, so that a teardown moves on in the middle of a poll."""
        dice = self.clock.scheduler.dice
        if dice.random() < 0.1:
            thread = greenlet.getcurrent()
            thread.reads_records = True
            self.clock.sleep(dice.random() * dice.choice([0.001, 0.01, timing.DRAIN_LOOK]))
            thread.reads_records = False
        is_busy = any(group.unfinished() for group in groups)
        return Backlog(on_record=float(is_busy), words=None)

    def pending_work(self):
        return {g.name: "all_reduce" for g in self._live if g.unfinished()}


class FakeSystem:
    native_threads_run_python = nothing
    other_threads_are_working = is_multiprocessing_child = has_stuck_communicators = nothing
    can_handle_signals = prepare_for_exit_timer = uncaught = parent_pid = nothing
    launcher = finalize_program = has_forgotten_thread = nothing
    listen = brief_deputy = withdraw_brief = nothing
    rank_and_size = staticmethod(lambda: (None, None))
    current_thread = staticmethod(greenlet.getcurrent)
    as_ordinary_thread = contextlib.nullcontext

    def __init__(self, rank):
        self._rank, self._clock = rank, rank.clock
        self._started_at, self._timer_code = rank.clock.wall(), None
        self._at_exit, self._main_thread_ends, self._in_place_of_0 = [], [], 0
        self.marks, self._timer_is_due = set(), float("inf")

    def place_of(self, thread):
        """Its innermost frame that is not part of waiting."""
        top = thread.gr_frame
        for frame, _ in traceback.walk_stack(top) if top else ():
            if not Place(frame).module.endswith(("scheduler", "clock")):
                return Place(frame, frame.f_lasti)
        return Place()

    def main_thread(self):
        return self._clock.first_thread

    def steps_of(self, thread, exactly=True):
        return thread.steps

    def handled_by(self, thread):
        return self._clock.handled

    def this_process(self):
        return str(self._rank.pid)

    def started_at(self):
        return self._started_at

    def is_running(self, seat):
        other = self._rank.cluster.processes[int(seat.split()[0])]
        if other.host != self._rank.host:
            return None
        stopped = other.clock.frozen_until > self._clock.scheduler.now
        return other.clock.alive and (None if stopped else True)

    def origin(self):
        return f"host-{self._rank.host}, pid {self._rank.pid}"

    def is_frozen(self, seat):
        pid = int(seat.split()[0])
        return self._rank.cluster.processes[pid].host == self._rank.host and self.is_stopped(pid)

    def pid(self):
        return self._rank.pid

    def is_stopped(self, pid):
        return self._rank.cluster.processes[pid].clock.frozen_until > self._clock.scheduler.now

    def show_mark(self, name):
        if "" in self.marks_shown(name):
            return None
        self.marks.add(name)
        return name

    def hide_mark(self, name):
        self.marks.remove(name)

    def marks_shown(self, prefix):
        ranks = (r for r in self._rank.cluster.processes if r.host == self._rank.host)
        names = (name for rank in ranks if rank.clock.alive for name in rank.system.marks)
        return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]

    def at_exit(self, during, after):
        self._at_exit.append((during, after))

    def when_main_thread_ends(self, function):
        self._main_thread_ends.append(function)

    def replace_exit_0(self, code):
        self._in_place_of_0 = code

    def arm_exit_timer(self, limit, code):
        self._timer_code = code
        self._set_timer(min(self._timer_is_due, self._clock.scheduler.now + limit))

    def postpone_exit_timer(self, limit):
        self._set_timer(max(self._timer_is_due, self._clock.scheduler.now + limit))

    def _set_timer(self, due):
        def fire():
            if self._timer_is_due == due:
                self._rank.end(self._timer_code)

        self._timer_is_due = due
        self._clock.soon(fire, due - self._clock.scheduler.now)

    def exit_now(self, code):
        self._rank.end(code)
        self._clock.scheduler.pause()

    def exit_interpreter(self, code):
        """In Python's order."""
        for function in reversed(self._main_thread_ends):
            function(code)
        for during, _ in reversed(self._at_exit):
            during()
        for _, after in self._at_exit:
            after()
        self.exit_now(code or self._in_place_of_0)
