"""Every duration that the package chooses, in seconds, with its reason.

The functions at the end add them up to the longest time that each public call can take.
tests/unit/test_structure.py checks the inequalities that the reasons rely on.
"""

from __future__ import annotations

from collections.abc import Sequence

# Defaults of public options.

TEARDOWN_TIMEOUT = 30.0  # Many times what a healthy teardown takes.
PEER_TIMEOUT = 600.0  # torch's default for an NCCL collective, so the wait of a final barrier.
SAVE_TIMEOUT = 600.0  # A save may have collectives in it, so it gets as long as one of those.
PREEMPT_TIMEOUT = 25.0  # Less than LAUNCHER_KILL_DELAY, so that our end comes before SIGKILL.
EXIT_TIMEOUT = 30.0  # After a failure, for the program's threads and atexit handlers.
HANG_WARNING = 60.0  # Longer than a healthy step or most saves, and well before any timeout.

# Set by others.

LAUNCHER_KILL_DELAY = 30.0  # From SIGTERM to SIGKILL, in torchrun, DeepSpeed and Slurm.
MPIRUN_KILL_DELAY = 1.0  # The same in Open MPI.
TORCH_KILL_DELAY = 15.0  # From an error to SIGABRT under torch 2.16's watchdog. 2.14 takes 60 s.
TORCH_HEARTBEAT = 480.0  # Between the classic backend's looks at whether its watchdog is stuck.
TORCH_ERROR_SLEEP = (
    75.0  # After an error that watchdog sleeps 60 s, and its destructor waits for it.
)
NCCL_PROXY_POLL = 0.5  # Every free joins a thread that sleeps in a poll this long.
RESTART_THREAD_LIMIT = 10.0  # What Megatron's in-process restart gives its clean-up thread.

# Waiting.

FOREVER = 1e8  # Longer than any job, and short enough for every clock that a wait is handed to.
SIGNAL_SLICE = 0.1  # A signal that another thread took does not wake the main thread.
FIRST_POLL = 0.002  # Where nothing can wake a waiter, it looks again after this at first,
LONGEST_POLL = 0.05  # and after this at most.

# One teardown of process groups. These fall inside `timeout`.

ABORT_RESERVE = 5.0  # The most that the default `grace` leaves for the abort: ten NCCL polls.
RETURN_MARGIN = 0.05  # Kept back for clearing torch's registries and returning.
VOTE_LEAD = 0.25  # The drain ends this early, so that the vote reaches peers within their grace.
IDLE_DEVICE = 0.05  # An idle device says so within this, unless the host is busy.
IDLE_DEVICE_BUSY_HOST = 0.12  # With no pending work on record, the device gets this long.
DRAIN_LOOK = 0.25  # Between looks at the flight recorder, and the time that one look gets.
FLAG_LIMIT = 0.5  # Frees are held back this long for an abort that has not raised its flag.
FLAG_LEAD = 0.05  # The classic abort() gives no sign of its flag, so it gets this head start.
DEVICE_LOOK = 0.5  # For the driver to say which devices are in use.
TEAM_POOLS = 2.0  # For NVSHMEM to release a group's teams, before its free starts anyway.
WAKING_THREAD = 1.0  # For a thread to come out of torch once its group has been freed.
GLOO_MOMENT = 0.5  # Gloo drains after the verdict, and gets this even if the verdict came late.
GLOO_PATIENCE = 2.0  # A rank whose own Gloo work is done waits this long for its peers' to end.
GLOO_CLOSING_RECEIVE = 0.001  # The shortest timeout that Gloo takes for one.
GRAPH_RESET = 0.5  # A slower reset goes on beside the rest, which it may be waiting for.
GRAPH_PATIENCE = 2.0  # A free that takes several NCCL polls may wait for a CUDA graph.
GRAPH_SHARE = 0.5  # A program that goes on may need its graphs, so frees get this part of the time.
UNKNOWN_GRAPH = 2.0  # After GRAPH_PATIENCE, for a subgroup's free while some other graph is alive.
HEAP_WALK = 1e-7  # For each allocated block, the time that the search for graphs may hold the GIL.
COUNTS_DELAY = 0.1  # A teardown that has no verdict by then compares the ranks' collectives.
STOCK_PATIENCE = 2.0  # A peer is missing this long before we look for it in torch's own destroy.
PEER_LOOK = 0.25  # Between looks for such peers, and for peers that are not guarded.
WORLD_LOOK = 1.0  # Between a subgroup's looks at whether a peer has aborted the whole world.
STORE_PATIENCE = 0.5  # What a store that has stopped answering may cost, at each point it can.
STORE_TURN = 1e-4  # Several times what the store takes for one request.
SHORTEST_STORE_PATIENCE = 0.05  # Even with no time left, a healthy store gets to give its verdict.
HOST_LINGER = 2.0  # The store's host stays this long for ranks that have yet to read.
DROP_LIMIT = 1.0  # For the destructors of freed groups, which go on in the background after it.
LOG_LEVEL_LOCK = 1.0  # For another thread to restore torch's log level, which takes milliseconds.
HANDLED_GRACE = 2.0  # For a subgroup's other members, in a patched call with an exception in hand.
# This alone comes on top of `timeout`, and only if the teardown's own thread is stuck in torch.
BACKSTOP = 0.25

# The blocks of abort_after.

BLOCK_LOOK = 0.05  # Between looks for an error on their targets, and at torch's records of work.
WORK_LOOK = 0.0005  # Between a block's looks at work for which there is nothing to wait on.
OTHER_ABORT = 3.0  # For an abort that somebody else has begun: several NCCL polls.

# The monitor.

LATE = 0.5  # A rank that has waited this long for its peers asks for signs of life.
HEARTBEAT = 1.0  # Between two signs of life.
WATCH_LEASE = 30.0  # Ranks give signs of life for this long after each such request,
WATCH_RENEWAL = 10.0  # and a rank that is still waiting repeats it after this.
SHORTEST_SILENCE = 5.0  # A rank that is silent for less has only missed a few heartbeats.
FIRST_REMINDER = 10.0  # A finished rank says whom it waits for after this,
REMINDER = 60.0  # and again after each of these.
KEEP_ALIVE = 240.0  # A wait on the store is renewed after this. NATs forget a connection at 350 s.
STORE_LIMIT = 6.0  # A store that takes longer is lost. Its server may spend 5 s on asking DNS.
FIRST_RECONNECT = 0.1  # The pause after a lost connection. It doubles with each failure,
LONGEST_RECONNECT = 5.0  # up to this.
NEWS_POLL = 0.2  # Between looks at a FileStore or HashStore, where no wait can be woken.
MONITOR_END = 0.25  # For a monitor that has been told to stop to say so in the store.

# The supervisor.

LOOK = (
    0.2  # Between its looks. Only a native handler sees a signal while the main thread is blocked.
)
STANDSTILL = (
    2.0  # In a wait this long, with no operation finishing. torch's counts lag by a second.
)
BURIED_ERROR = 5.0  # An exception in hand is logged once its thread has stood still this long.
SIGNAL_SPREAD = 0.25  # For a launcher's signal to reach the other ranks, which may begin a save.
SIGNAL_WITHOUT_PYTHON = 3.0  # With nothing to save, a signal waits this long for the GIL.

# The watchdog.

THREAD_NAME = 0.5  # For the classic backend's watchdog thread to start and name itself.
RECOVERY = 10.0  # With no guard, for a side thread to tear a broken world down.
RECORDS_DUMP = 5.0  # After an error, the least that torch gets to save the ranks' flight recorders.

# The diagnosis.

EVIDENCE_LIMIT = 1.5  # For a rank to take its evidence: three looks at its thread, and its records.
EVIDENCE_PATIENCE = 2.5  # The reader goes on without the others once none has come for this long.
INQUIRY_PATIENCE = 4.5  # The others then give it time to analyse.
LONG_WAIT = 10.0  # Before SIGTERM, a rank that has been awaited for less may only have been slow.
RAS_LIMIT = 1.0  # For NCCL's status service to answer. It is asked this long before the abort.
ERROR_SPREAD = 0.1  # Ranks that run the same code raise the same error within this of each other.
STATUS_LIMIT = 2.5  # For the ranks to answer `status`, which has promised 3 s.
STATUS_REUSE = 2.0  # A rank gives the same answer for this long, however often it is asked.
LOOKOUT = 1.5  # A block that is this close to its deadline looks for the rank that is missing.
OBSERVED_FAILURE = 2.5  # For the diagnosis, where we only observe and have promised 3 s.
CLOCK_SKEW = 600.0  # The clocks of a job's nodes, and its ranks' starts, differ by less.

# The end of a job.

POST_LIMIT = 1.0  # For a failure to reach the store.
FATAL_NEWS = 2.0  # A peer that aborted over an exception gets this to say that it was fatal.
HOOKS_START = 5.0  # After a failure, for a rank to find that it is blocked and start its hooks.
SAVER_SILENCE = 5.0  # A rank that is saving says so at each heartbeat, or is given up after this.
NODE_LEAD = 2.0  # For a rank that is ready to exit to do so, and for its agent to notice.
LAUNCHER_LOOK = 5.0  # For mpirun or DeepSpeed, which looks once a second, to see the first exit.
FILE_LOCK = 1.0  # For another rank's write of the termination log.
VICTIM_DELAY = 2.0  # torchrun blames the earliest error file, and reads whole seconds.
QUICK_HOOK = 0.05  # Even with no time left, a hook that needs none gets to end.
DESTRUCTOR_LIMIT = 8.0  # At the exit, for late destructors.
FINALIZE_LIMIT = 8.0  # For the interpreter to exit while a free or a hook is stuck.
REPORT_WRITE = 10.0  # For another thread's write of the report, perhaps to a network disk.
FLUSH_LIMIT = 1.0  # Flushing before an immediate exit can block on a full pipe.
STACK_DUMP_LEAD = 0.1  # The stacks are dumped this long before the exit timer fires.
SIGNAL_RESERVE = (
    0.1  # This last share of `preempt_timeout` is for the report: our waits end before.
)

# Initializing again.

MARK_LIMIT = 10.0  # For the last world's mark to reach the store.
KEEP_SERVING = 2.5  # For the peers to leave the last world, or to connect for the next one.
CLIENT_LOOK = 1.0  # After that, between looks at whether any is still connected.
FILE_DELETION = 1.0  # The store's file stays while any rank holds a group of the last world.

# Frameworks.

MEGATRON_RESTART = 8.0  # Less than RESTART_THREAD_LIMIT.
MEGATRON_CALLBACKS = 1.0  # Teardown callbacks that take longer may be waiting for a peer.
MEGATRON_FAILED_SHARE = 0.2  # Of grace, for those callbacks once the job is known to have failed.

# Not a duration, but it bounds one: how often hooks may add hooks that add hooks.
HOOK_ROUNDS = 8


def store_patience(ranks: int) -> float:
    """For forcing a verdict, when every rank may be making a few requests at the same moment."""
    return STORE_PATIENCE * max(1, ranks / 2048)


def crowd(ranks: int) -> float:
    """The least pause between two requests that every rank may be repeating. The store has one
    thread, which this leaves mostly free for the requests that somebody is waiting for."""
    return ranks * STORE_TURN


def status_limit(ranks: int) -> float:
    """Each rank makes a few requests."""
    return STATUS_LIMIT + 5 * crowd(ranks)


def store_answer(ranks: int) -> float:
    """A request that has had no answer for this long is made again, on a new connection."""
    return max(STORE_PATIENCE / 2, 5 * crowd(ranks))


def store_limit(ranks: int) -> float:
    """For that connection. Each costs the server a reverse lookup, and all ranks may want one."""
    return max(STORE_LIMIT, 100 * crowd(ranks))


def heartbeat(ranks: int) -> float:
    """Each takes a few requests."""
    return max(HEARTBEAT, 5 * crowd(ranks))


def worst_hooks(functions: Sequence[float], saves: Sequence[float]) -> float:
    """One round of the queue, given the timeouts of its functions and of its tracked saves.

    Functions run in turn. Saves are in flight together, so only the longest counts.
    """
    quick = QUICK_HOOK * (len(functions) + len(saves))
    return sum(functions) + max(saves, default=0) + quick


def worst_destroy(timeout: float, peer_timeout: float = 0, hooks: float = 0) -> float:
    """`destroy_process_group`. A raw communicator's `destroy`, `abort` and `teardown` take
    `timeout` alone. `install`, `before_teardown` and `track` do not wait."""
    return hooks + peer_timeout + timeout + BACKSTOP


def worst_abort_after(timeout: float) -> float:
    """From the end of a block whose targets are aborted. Other threads' blocks get a moment to
    end."""
    return OTHER_ABORT + 2 * WAKING_THREAD + DEVICE_LOOK + worst_destroy(timeout) + BACKSTOP


def worst_release() -> float:
    """`uninstall`, entering a guard, and what a new world adds to `init_process_group` for
    letting go of the last one. A re-init can add MARK_LIMIT and FILE_DELETION."""
    return MONITOR_END


def worst_guard_exit(timeout: float, peer_timeout: float, hooks: float = 0) -> float:
    """Leaving a guard. A success that turns into a failure goes through both paths. Hooks that
    were put off may also wait `peer_timeout`, for a peer's exception to be caught or not."""
    success = worst_destroy(timeout, peer_timeout, hooks) + FATAL_NEWS + peer_timeout * bool(hooks)
    inquiry = EVIDENCE_LIMIT + 2 * INQUIRY_PATIENCE
    failure = POST_LIMIT + worst_destroy(timeout) + inquiry + HOST_LINGER
    return success + failure + worst_release()
