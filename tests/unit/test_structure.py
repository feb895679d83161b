"""The rules that hold the job layer together: one table of durations, and one way out."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import nccl_teardown as nt
from nccl_teardown._base import timing as t

PACKAGE = Path(nt.__file__).parent
LAYERS = (
    "_base",
    "_diagnosis",
    "_torch",
    "_store",
    "_world",
    "_teardown",
    "_job",
    "_recovery",
    "integrations",
)
SOURCES = {
    str(path.relative_to(PACKAGE)): path.read_text()
    for layer in LAYERS
    for path in (PACKAGE / layer).glob("*.py")
} | {"_context.py": (PACKAGE / "_context.py").read_text()}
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
        "LOOK < PEER_LOOK < STANDSTILL < BURIED_ERROR",
        "LATE < FIRST_REMINDER < REMINDER < PEER_TIMEOUT",
        "LOOK + SIGNAL_SPREAD + STORE_PATIENCE < SIGNAL_WITHOUT_PYTHON < PREEMPT_TIMEOUT",
        "FLUSH_LIMIT + LOOK < PREEMPT_TIMEOUT * SIGNAL_RESERVE",
        "FINALIZE_LIMIT < EXIT_TIMEOUT",
        "3 * PEER_LOOK + 2 * DRAIN_LOOK < EVIDENCE_LIMIT < EVIDENCE_PATIENCE < INQUIRY_PATIENCE",
        "FLAG_LEAD < FLAG_LIMIT",
        "LOOK + RECOVERY + STANDSTILL < TORCH_KILL_DELAY",
        "STANDSTILL + HEARTBEAT < HOOKS_START",
        "HEARTBEAT + LATE < HOST_LINGER < SAVER_SILENCE",
        "3 * 60 < KEEP_ALIVE < 350",
    ],
)
def test_the_durations_fit_together(inequality):
    assert eval(inequality, dict(vars(t)))


def test_the_public_defaults_are_those_of_the_table():
    defaults = {name: p.default for name, p in inspect.signature(nt.guard).parameters.items()}
    names = ("teardown_timeout", "peer_timeout", "preempt_timeout")
    assert [defaults[name].value for name in names] == [getattr(t, name.upper()) for name in names]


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


def test_only_a_cache_and_what_a_fork_replaces_are_ever_rebound():
    rebound = [
        name
        for text in SOURCES.values()
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.Global)
        for name in node.names
    ]
    assert sorted(rebound) == ["_context", "_default", "_process", "_worlds"]


def test_only_exit_ends_the_process():
    ways_out = re.compile(r"\.(exit_now|arm_exit_timer|replace_exit_0|end_process|_exit|exit)\(")
    users = {name for name, text in SOURCES.items() if ways_out.search(text)}
    assert users == {"_job/exit.py", "_base/system.py"}
