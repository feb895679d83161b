"""The rules that hold the job layer together: one table of durations, and one mutable global."""

import ast
import inspect
from pathlib import Path

import pytest

import nccl_teardown as nt
from nccl_teardown._base import timing as t

PACKAGE = Path(nt.__file__).parent
LAYERS = ("_base", "_diagnosis", "_torch", "_world", "_job", "_recovery", "integrations")
SOURCES = {
    str(path.relative_to(PACKAGE)): path.read_text()
    for layer in LAYERS
    for path in (PACKAGE / layer).glob("*.py")
}
TAKE_SECONDS = {"after", "within", "shifted", "sleep", "bound", "timedelta", "acquire"}


@pytest.mark.parametrize(
    "inequality",
    [
        "PREEMPT_TIMEOUT + FLUSH_LIMIT < LAUNCHER_KILL_DELAY",
        "MEGATRON_RESTART + BACKSTOP < RESTART_THREAD_LIMIT",
        "2 * STORE_PATIENCE + FLAG_LIMIT + GRAPH_PATIENCE + NCCL_PROXY_POLL < ABORT_RESERVE",
        "HOST_LINGER + STORE_PATIENCE + NCCL_PROXY_POLL + DROP_LIMIT < ABORT_RESERVE",
        "ABORT_RESERVE <= TEARDOWN_TIMEOUT / 2",
        "2 * NCCL_PROXY_POLL < GRAPH_PATIENCE",
        "FIRST_POLL < LONGEST_POLL <= RETURN_MARGIN < BACKSTOP",
        "IDLE_DEVICE < IDLE_DEVICE_BUSY_HOST < DRAIN_LOOK <= VOTE_LEAD",
        "PEER_LOOK < LATE < STOCK_PATIENCE",
        "5 * HEARTBEAT <= SHORTEST_SILENCE",
        "2 * WATCH_RENEWAL < WATCH_LEASE",
        "NEWS_POLL + POST_LIMIT < FATAL_NEWS <= HOST_LINGER",
        "HOST_LINGER + STORE_PATIENCE <= KEEP_SERVING < MARK_LIMIT",
        "THREAD_LOOK < STILL_THREAD < STUCK_DEVICE",
        "LATE < FIRST_REMINDER < REMINDER < PEER_TIMEOUT",
        "STUCK_DEVICE < PREEMPT_TIMEOUT * (1 - ABORT_SHARE)",
        "SIGTERM_POLL + BLOCKED_MAIN_THREAD < PREEMPT_TIMEOUT * HANDLER_SHARE",
        "HANDLER_SHARE < BLOCKED_SHARE < LAPSE_SHARE < 1 - ABORT_SHARE",
        "1 - ABORT_SHARE < SIDE_HANDLER_SHARE < LAST_SHARE < 1",
        "FINALIZE_LIMIT < EXIT_TIMEOUT",
        "2 * STILL_THREAD + DRAIN_LOOK < EVIDENCE_LIMIT < EVIDENCE_PATIENCE < INQUIRY_PATIENCE",
        "FLAG_LEAD < FLAG_LIMIT",
        "WATCHDOG_LOOK + RECOVERY + STUCK_DEVICE < TORCH_KILL_DELAY",
        "STUCK_DEVICE + HEARTBEAT < HOOKS_START",
        "HEARTBEAT + FAREWELL_LOOK < HOST_LINGER < SAVER_SILENCE",
        "STORE_WAIT * 1000 < 2**31",
    ],
)
def test_the_durations_fit_together(inequality):
    assert eval(inequality, dict(vars(t)))


def test_the_public_defaults_are_those_of_the_table():
    defaults = {name: p.default for name, p in inspect.signature(nt.guard).parameters.items()}
    names = ("teardown_timeout", "peer_timeout", "preempt_timeout")
    assert [defaults[name] for name in names] == [getattr(t, name.upper()) for name in names]


def bare_durations(source):
    return [
        ast.unparse(call)
        for call in ast.walk(ast.parse(source))
        if isinstance(call, ast.Call)
        and ast.unparse(call.func).rpartition(".")[2] in TAKE_SECONDS
        and any(
            isinstance(value, ast.Constant) and type(value.value) in (int, float) and value.value
            for value in (*call.args, *(keyword.value for keyword in call.keywords))
        )
    ]


def test_no_wait_has_a_number_of_its_own():
    assert bare_durations("clock.after(0); end.within(0.5)") == ["end.within(0.5)"]
    assert {name: found for name, text in SOURCES.items() if (found := bare_durations(text))} == {}


def test_only_the_process_and_a_cache_are_ever_rebound():
    rebound = [
        name
        for text in SOURCES.values()
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.Global)
        for name in node.names
    ]
    assert sorted(rebound) == ["_default", "_process"]
