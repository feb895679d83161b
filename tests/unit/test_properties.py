"""Properties of the pure parts: deadlines, options, store messages and reports."""

import json
import math
from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nccl_teardown as nt
from nccl_teardown._base import arguments
from nccl_teardown._base.clock import Clock
from nccl_teardown._cli import run
from nccl_teardown._errors import MAX_TEXT, one_line
from nccl_teardown._store.messages import Action, Message

settings.register_profile(
    "busy machine", deadline=None, database=None, suppress_health_check=["too_slow"]
)
settings.load_profile("busy machine")

durations = st.floats(0, 1e6)
json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.sampled_from(["abort", "error"]),
    lambda inner: st.lists(inner, max_size=6),
)
results = st.builds(
    nt.Result,
    st.text(),
    st.sampled_from(arguments.MODES),
    st.sampled_from(nt.Outcome),
    st.sampled_from(nt.Reason),
    durations,
    st.text(),
    st.none() | st.integers(1, 99).map(nt.NcclResult),
)
statuses = st.sampled_from(["finished", "failed", "overran", "skipped"])
reports = st.builds(
    nt.Report,
    st.lists(results, max_size=8),
    st.lists(st.builds(nt.HookResult, st.text(), statuses, durations, st.text()), max_size=3),
    durations,
    st.dictionaries(st.text(), durations, max_size=3),
    st.lists(st.text(), max_size=2),
    st.none() | st.integers(0, 4095),
    st.booleans(),
)


@given(durations)
def test_the_default_grace_leaves_half_or_five_seconds_for_the_abort(timeout):
    budget = arguments.Budget.of(timeout)
    assert timeout - budget.grace == pytest.approx(min(timeout / 2, 5), abs=1e-6)
    assert arguments.Budget.of(timedelta(seconds=timeout)).timeout == pytest.approx(
        timeout, abs=1e-6
    )


@given(st.floats() | st.integers())
def test_a_duration_is_refused_by_name_or_is_usable(value):
    if 0 <= value < math.inf:
        assert 0 <= Clock().after(arguments.seconds("timeout", value)).remaining() <= 1e8 + 1
    else:
        with pytest.raises(ValueError, match="timeout"):
            arguments.seconds("timeout", value)


@given(durations, durations)
def test_a_part_of_a_deadline_never_outlasts_it_or_its_own_length(whole, part):
    deadline = Clock().after(whole)
    inner = deadline.within(part)
    assert inner <= deadline and inner.remaining() <= part + 1e-6


@pytest.mark.parametrize(
    ("mode", "error", "reason"),
    [
        ("auto", None, None),
        ("auto", SystemExit(0), None),
        ("auto", SystemExit(), None),
        ("auto", SystemExit(2), "error"),
        ("auto", SystemExit("0"), "error"),
        ("auto", KeyboardInterrupt(), "error"),
        ("destroy", OSError(), None),
        ("abort", None, "requested"),
        ("abort", OSError(), "requested"),
    ],
)
def test_the_choice_between_destroy_and_abort(mode, error, reason):
    cause = arguments.cause_to_abort(mode, arguments.failure(error))
    assert (cause and cause.reason) == reason


@given(  # Reading report_dir makes that folder.
    st.sampled_from([name for name in run.OPTIONS if name != "report_dir"]),
    st.text(min_size=1) | st.floats().map(str),
)
def test_a_flag_and_its_variable_agree_and_a_bad_value_is_named(name, text):
    variable = run.PREFIX + name.upper()
    try:
        from_variable = run.options_from({}, {variable: text})
    except ValueError as error:
        assert variable in str(error)
        with pytest.raises(ValueError, match=name.replace("_", "-")):
            run.options_from({name: text}, {})
    else:
        assert run.options_from({name: text}, {variable: "overridden"}) == from_variable


@given(st.lists(st.sampled_from(["--wake-proxies", "-m", "--", "-h", "--peer-timeout", "x"])))
def test_the_scripts_arguments_are_left_alone(theirs):
    ours = ["--wake-proxies", "--peer-timeout", "3", "--report-dir=r"]
    assert run.split([*ours, "train.py", *theirs]) == (ours, ["train.py", *theirs])


@given(st.text(max_size=2 * MAX_TEXT) | st.just("\U0001f4a5\n" * 5000))
def test_a_peers_text_is_bounded_and_escaped(text):
    line = one_line(text)
    assert len(line) <= MAX_TEXT and line.isprintable() and one_line(line) == line


@given(
    st.sampled_from(Action),
    st.integers(0, 2**20),
    st.sampled_from(nt.Reason),
    st.text() | st.just("\U0001f4a5" * 5000),
)
def test_a_message_survives_the_store(action, rank, reason, text):
    sent, line = Message(action, rank, reason, text, 1.5, text, text), one_line(text)
    received = Message.decode(sent.encode().encode())
    assert received == Message(action, rank, reason, line, 1.5, line, line)


def test_a_message_may_gain_fields_and_another_version_means_abort():
    sent = Message(Action.DESTROY, 3)
    fields = json.loads(sent.encode())
    assert Message.decode(json.dumps(fields | {"new": [1]}).encode()) == sent
    newer = Message.decode(json.dumps(fields | {"version": 2}).encode())
    assert newer.action is Action.ABORT and "version" in newer.text


@given(st.sampled_from(["rank", "reason", "text", "at", "group", "action"]), json_values)
def test_a_message_with_any_value_in_a_field_is_read_safely(field, value):
    fields = json.loads(Message(Action.ABORT, 3).encode()) | {field: value}
    message = Message.decode(json.dumps(fields).encode())
    assert message.action is Action.ABORT and message.text.isprintable()


@given(
    st.binary() | json_values.map(lambda value: json.dumps(value).encode()) | st.just(b"[" * 9000)
)
def test_whatever_else_is_in_the_store_means_abort(data):
    message = Message.decode(data)
    assert message.action is Action.ABORT and message.text.isprintable()


@given(reports)
def test_a_report_survives_json(report):
    again = nt.Report.from_dict(json.loads(json.dumps(report.to_dict())))
    assert again == report and str(again) == str(report)


@given(reports)
def test_a_report_is_clean_only_if_nothing_went_wrong(report):
    leaked = any(result.outcome in ("abandoned", "failed") for result in report.results)
    assert report.released == (not leaked)
    assert ("simulated" in str(report).partition(":")[0]) == report.simulated
    if report.clean:
        assert report.restartable and {result.reason for result in report.results} <= {"requested"}
        report.raise_for_status()
    else:
        with pytest.raises(nt.TeardownError):
            report.raise_for_status()


@pytest.mark.parametrize(
    "damage",
    [
        {"results": ""},
        {"results": {}},
        {"results": [{"name": 1}]},
        {"hooks": [{"name": "save", "status": "fine", "seconds": 0, "detail": ""}]},
        {"notes": "text"},
        {"phases": []},
        {"seconds": "1"},
        {"rank": True},
        {"simulated": "no"},
        {"earlier_leaks": None},
        {"schema_version": True},
    ],
    ids=str,
)
def test_a_damaged_report_is_refused(damage):
    with pytest.raises(ValueError, match="not a teardown report"):
        nt.Report.from_dict(nt.Report().to_dict() | damage)


@pytest.mark.parametrize("data", [{}, {"schema_version": 2}, {"schema_version": 1, "results": 3}])
def test_a_foreign_report_is_refused(data):
    with pytest.raises(ValueError, match="report"):
        nt.Report.from_dict(data)
