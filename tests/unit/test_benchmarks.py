"""That the benchmark runs and tells the truth. Nothing here depends on how fast anything is."""

import collections
import csv
import dataclasses
import json
import sys
from pathlib import Path

import pytest

from nccl_teardown._bench import (
    cases,
    command,
    crew,
    latency,
    leaks,
    options,
    plots,
    ratios,
    results,
    schedule,
    targets,
    timers,
)
from nccl_teardown._bench.cases import Case
from nccl_teardown._bench.layout import Layout
from nccl_teardown._bench.planning import Planner
from support.launcher import ROOT, run, torchrun

RELEASED = Path(__file__).with_name("benchmark_v1.json")
RELEASED_WITH_WAKE = Path(__file__).with_name("benchmark_v1_with_wake.json")


def row(case, status="ok", seconds=1):
    times = dict.fromkeys(["median", "min", "max"], seconds)
    return dataclasses.asdict(case) | {"ranks": case.size or 2, "status": status} | times


def results_with(rows):
    return results.empty() | {"environment": results.read(RELEASED)["environment"], "latency": rows}


def plan_for(arguments, place=None):
    chosen = options.parser_for("bench").parse_args(arguments.split())
    options.complete(chosen, place)
    return Planner(chosen, options.layout_for(chosen, place)).plan(crew.Crew())


@pytest.mark.parametrize(
    ("ours", "theirs", "ratio"),
    [("ok", "ok", (10, False)), ("ok", "hang", (None, True)), ("ok", "error", (None, False))]
    + [(status, "hang", (None, False)) for status in ("hang", "leaked", "escalated", "error")],
)
def test_only_a_teardown_that_worked_wins(ours, theirs, ratio):
    rows = [
        row(Case("nccl", "healthy", 16, "ours"), ours, 1),
        row(Case("nccl", "healthy", 16, "torch destroy"), theirs, 10),
    ]
    (found,) = ratios.of(results_with(rows))
    assert (found["value"], found["rival_hangs"]) == ratio
    assert any(map(latency.failed, rows)) == (ratio == (None, False))


def test_a_ratio_is_between_cases_of_one_size_and_depth():
    ours = Case("blocking", "stuck", 2, "ours abort", size=4, depth=8)
    bare = dataclasses.replace(ours, contender="bare aborts")
    others = [dataclasses.replace(bare, size=2), dataclasses.replace(bare, depth=0)]
    found = ratios.of(results_with([row(ours), row(bare, seconds=4), *map(row, others)]))
    name = "blocking, stuck, 2, size 4, depth 8: ours abort / bare aborts"
    assert [(ratio["name"], ratio["value"]) for ratio in found] == [(name, 0.25)]


@pytest.mark.parametrize(
    ("ours", "status", "verdicts"),
    [
        (0.5, "ok", [True, True]),
        (1, "ok", [False, True]),
        (16, "ok", [False, False]),
        (0.5, "leaked", [None, None]),
    ],
)
def test_a_target_is_met_only_by_a_teardown_that_worked_in_time(ours, status, verdicts):
    rows = [
        row(case, status, ours) if cases.is_ours(case.contender) else row(case, seconds=10)
        for case in targets.cases(with_nvrx=False)
    ]
    met = {target["name"]: target["met"] for target in targets.of(results_with(rows))}
    assert verdicts == [
        met["16 groups after install(), against torch's destroy"],
        met["16 groups after install(), one stuck, against one bare abort"],
    ]


def test_a_timer_has_the_statistics_of_every_rank():
    def trial(*ranks):
        return {"ranks": [{"rank": n, "timers": own} for n, own in enumerate(ranks)]}

    first = trial({"destroy": [1, 1], "caller released": [7]}, {"destroy": [3, 3]})
    second = trial({"destroy": [9, 9]}, {"destroy": [11, 11]})
    summary = timers.summarize([first, second])
    assert summary["destroy"] == {
        "max": 11,
        "mean": 6,
        "deviation": pytest.approx(17**0.5),
        "between_ranks": 1,
        "slowest_rank": 1,
        "samples": 8,
    }
    assert summary["caller released"]["samples"] == 1


def test_the_trials_cover_the_poll_from_a_random_point():
    delays, others = (list(schedule.delays(crew.Crew(), 9, 3600)) for _ in range(2))
    assert {int(5 * delay / schedule.POLL) for delay in delays} == {0, 1, 2, 3, 4}
    assert delays[0] != others[0]


def test_three_trials_are_enough_after_the_allowance():
    assert len(list(schedule.delays(crew.Crew(), 9, 0))) == 3


def test_what_only_the_first_cycle_takes_is_no_leak():
    def readings(threads, descriptors):
        quiet = dict.fromkeys(leaks.RESOURCES, 0)
        return [quiet, quiet | {"threads": threads, "descriptors": descriptors}]

    growth = leaks.growth([readings(1, 10), readings(6, 20), readings(6, 22), readings(6, 24)])
    assert growth["threads"] == {"first": 5, "per_cycle": 0}
    assert growth["descriptors"] == {"first": 10, "per_cycle": 2}


def test_a_sweep_leaves_out_the_axes_that_mean_nothing():
    plan = plan_for("--contenders ours --counts 2 --sizes 1 4 4 --depths 0 8")
    assert [step.name for step in plan.steps] == [
        "nccl, healthy, 2, size 1, ours",
        "nccl, healthy, 2, size 4, ours",
        "nccl, stuck, 2, size 4, ours",
        "nccl, stuck, 2, size 4, depth 8, ours",
    ]


def test_the_released_names_of_contenders_still_work():
    plan = plan_for("--scenarios healthy --contenders ours+wake ours-abort+wake")
    assert [step.name.rpartition(", ")[2] for step in plan.steps] == ["ours", "ours abort"]


def test_a_contender_that_has_no_case_is_named():
    (note,) = plan_for("--contenders ours raw-in-turn").notes
    assert "'raw in turn' is left out: it needs one of --stacks nonblocking blocking" in note


@pytest.mark.parametrize(
    ("file", "is_offered"),
    [("inprocess/__init__.py", True), ("inprocess/left-over", False), ("other.py", False)],
)
def test_nvrx_is_offered_only_where_it_has_inprocess(tmp_path, monkeypatch, file, is_offered):
    package = tmp_path / "nvidia_resiliency_ext"
    (package / file).parent.mkdir(parents=True)
    (package / file).touch()
    (package / "__init__.py").write_text("raise RuntimeError('it must not be imported')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, package.name, raising=False)
    names = [step.name for step in plan_for("--suites targets").steps]
    assert any("NVRx" in name for name in names) == is_offered
    if not is_offered:
        with pytest.raises(ValueError, match=r"needs the module nvidia_resiliency_ext\.inprocess"):
            plan_for("--contenders nvrx-abort")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--suites latency scale", "run `python -m benchmarks.scale`"),
        ("--ranks 64", "run `python -m benchmarks.scale`"),
        ("--depths -1", "'-1' is not an integer from 0 to"),
        ("--cycles 1", "'1' is not an integer from 2 to"),
        ("--sizes 65", "run it under torchrun or srun"),
        ("--sizes 4 --tp 2", "leave out --tp and --pp"),
        ("--suites exit --sizes 4", "are for the latency and leaks suites"),
    ],
)
def test_a_wrong_option_is_named(capsys, arguments, cause):
    with pytest.raises(SystemExit, match="2"):
        command.main(arguments.split())
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--scenarios healthy --depths 8", "a scenario with stuck work"),
        ("--suites leaks --scenarios dead-peer", "no leaks case has"),
        ("--sizes 8", "this job has only 4 ranks"),
        ("--suites targets", "starts its own ranks"),
    ],
)
def test_what_a_job_cannot_measure_is_named(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        plan_for(arguments, crew.Place(0, 4, 0, "127.0.0.1", 1))


@pytest.mark.parametrize("size", [1, 2, 3, 6, 8, 64, 4096])
def test_every_rank_has_the_same_number_of_groups_at_any_size(size):
    members = collections.Counter(r for group in Layout.of(size).subgroups(15) for r in group)
    assert members == dict.fromkeys(range(size), 15)


def test_the_groups_are_laid_out_as_in_megatron():
    groups = [group for group in Layout.of(8, 2, 2).subgroups(3) if 0 in group]
    assert groups == [[0, 1], [0, 2], [0, 4]]
    with pytest.raises(ValueError, match="must divide the number of ranks, which is 8"):
        Layout.of(8, 3)


@pytest.mark.parametrize(
    ("nodes", "host"),
    [("a", "a"), ("gpu[007-009,012],b", "gpu007"), ("b,a[1-2]", "b"), ("r[1-2]n[03,05]", "r1n03")],
)
def test_under_srun_the_ranks_meet_on_the_first_node(nodes, host):
    step = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_JOB_ID": "41", "SLURM_STEP_NODELIST": nodes}
    first, last = (crew.place_from(step | {"SLURM_PROCID": rank}) for rank in "07")
    assert (last.rank, last.size, last.host, last.port) == (7, 8, host, first.port)


def test_a_batch_script_is_no_job():
    assert crew.place_from({"SLURM_JOB_ID": "41", "SLURM_PROCID": "0", "SLURM_NTASKS": "8"}) is None


def test_a_released_result_file_opens_and_compares(tmp_path, capsys):
    stored = json.loads(RELEASED.read_text())
    assert command.main(["--show", str(RELEASED)]) == 0
    shown = capsys.readouterr().out
    assert f"{stored['latency'][0]['median']:.3f}" in shown and "hang" in shown
    assert all(name in shown for name in stored["overhead"])
    assert "guarded_step_ratio" in shown and f"{stored['scale'][0]['requests_mean']:.1f}" in shown
    stored["latency"][0]["median"] *= 3
    (tmp_path / "report.json").write_text(json.dumps(stored))
    assert command.main(["--compare", str(RELEASED), str(tmp_path)]) == 0
    assert "3.00" in capsys.readouterr().out


def test_a_released_file_with_former_contenders_and_the_scale_suite_opens_whole(capsys):
    stored = json.loads(RELEASED_WITH_WAKE.read_text())
    wanted = [f"{one['median']:.3f}" for one in stored["latency"]]
    wanted += [ratio["name"] for ratio in stored["ratios"]]
    wanted += [*stored["scale"][0]["endings"], "ours abort+wake"]
    wanted += ["recovery_group_s", "2_groups_rebuild_s", "exit_working_ours_s"]
    for arguments in (["--show"], ["--compare", str(RELEASED)]):
        assert command.main([*arguments, str(RELEASED_WITH_WAKE)]) == 0
        shown = capsys.readouterr().out
        assert [text for text in wanted if text not in shown] == []


def test_a_spoiled_or_unfinished_run_says_so(tmp_path, capsys):
    stored = json.loads(RELEASED.read_text()) | {"warnings": ["[/busy]"], "complete": False}
    (tmp_path / "report.json").write_text(json.dumps(stored))
    assert command.main(["--show", str(tmp_path)]) == 0
    shown = capsys.readouterr().out
    assert "[/busy]" in shown and "did not finish" in shown


@pytest.mark.parametrize("warnings", [[], ["busy"]])
def test_a_plot_says_whether_its_run_had_warnings(tmp_path, monkeypatch, warnings):
    titles = []
    monkeypatch.setattr(plots.Figure, "savefig", lambda it, _: titles.append(it.get_suptitle()))
    plots.save(results.read(RELEASED) | {"warnings": warnings}, tmp_path)
    assert {"has warnings" in title for title in titles} == {bool(warnings)}


@pytest.mark.parametrize(
    ("axes", "plotted"),
    [
        ({"counts": [2, 4]}, ["nccl-by-count.png"]),
        ({"sizes": [2, 4], "depths": [0, 8]}, ["nccl-by-ranks.png", "nccl-by-depth.png"]),
    ],
)
def test_each_swept_axis_has_a_plot(tmp_path, monkeypatch, axes, plotted):
    names = []
    monkeypatch.setattr(plots.Figure, "savefig", lambda _, path: names.append(path.name))
    grid = cases.grid(["nccl"], ["healthy", "stuck"], contenders=["ours"], **{"counts": [2]} | axes)
    plots.save(results_with([row(case) for case in grid]), tmp_path)
    assert names == ["nccl.png", *plotted]


@pytest.mark.parametrize("text", ["", "[]", '{"schema_version": 3}', RELEASED.read_text()[:-9]])
def test_a_damaged_result_file_is_named(tmp_path, capsys, text):
    (tmp_path / "old.json").write_text(text)
    with pytest.raises(SystemExit, match="2"):
        command.main(["--show", str(tmp_path / "old.json")])
    assert "old.json is not a benchmark's report" in capsys.readouterr().err


@pytest.mark.slow
def test_the_benchmark_measures_cuts_off_a_hang_and_reports(tmp_path):
    (tmp_path / "report.json").write_text("earlier")
    grid = ["--stacks", "blocking", "--scenarios", "stuck", "--counts", "2", "--depths", "5"]
    rivals = ["--contenders", "ours", "raw in turn", "--suites", "latency", "--repeats", "1"]
    program = [sys.executable, "-m", "benchmarks", "--simulated", "--out", tmp_path]
    result = run(*program, *grid, *rivals, cwd=ROOT, limit=300)
    assert result.returncode == 0 and "simulated device" in result.stdout, result.stderr
    assert "[2/2] blocking, stuck, 2, depth 5, raw in turn: hang" in result.stderr
    assert (tmp_path / "report-1.json").read_text() == "earlier"
    report = results.read(tmp_path)
    assert report["environment"]["simulated"]
    assert [row["status"] for row in report["latency"]] == ["ok", "hang"]
    ours = report["latency"][0]
    assert ours["trials"][0]["outcomes"] == {"aborted": 2}
    assert ours["remake_seconds"] > 0 and 0 < ours["returned_bytes"] <= ours["taken_bytes"]
    assert (tmp_path / "blocking.png").stat().st_size > 1000

    lines = list(csv.DictReader((tmp_path / "samples.csv").read_text().splitlines()))
    assert {line["device"] for line in lines} == {"simulated device"}
    (hang,) = [line for line in lines if line["status"] == "hang"]
    assert hang["measure"] == "cut off" and float(hang["value"]) > 0
    lines.remove(hang)
    ranks = collections.defaultdict(list)
    for line in lines:
        ranks[line["measure"]].append(int(line["rank"]))
    assert ranks["init"] == ranks["abort"] == [0, 0, 1, 1]
    assert ranks["memory back"] == ranks["teardown"] == [0, 1]
    assert ranks["caller released"] == [0, 0]
    teardowns = [float(line["value"]) for line in lines if line["measure"] == "teardown"]
    assert max(teardowns) == ours["median"]


@pytest.mark.slow
def test_the_scale_suite_runs_from_a_checkout(tmp_path):
    endings = ["guard", "runner", "failure", "replayed-runner", "replayed-status"]
    program = [sys.executable, "-m", "benchmarks.scale", "--out", tmp_path]
    result = run(*program, "--ranks", "16", "--endings", *endings, cwd=ROOT, limit=300)
    assert result.returncode == 0 and "no device" in result.stderr, result.stderr
    (scale,) = results.read(tmp_path)["scale"]
    assert [one["training_requests"] for one in scale["endings"].values()] == [0] * 5


@pytest.mark.slow
def test_under_torchrun_it_uses_the_ranks_of_that_job(tmp_path):
    grid = ["--scenarios", "healthy", "--contenders", "ours", "--counts", "3", "--repeats", "1"]
    grid += ["--sizes", "2", "3"]
    # Ranks 0 and 2 get the same GPU, as under two agents on one machine.
    bench = 'LOCAL_RANK=$((RANK % 2)) exec "$0" -m nccl_teardown bench "$@"'
    program = ["--nproc-per-node=3", "--no-python", "sh", "-c", bench, sys.executable]
    program += ["--out", tmp_path]
    result = torchrun(*program, *grid, limit=300)
    assert result.returncode == 0, result.stderr
    report = results.read(tmp_path)
    assert report["complete"] and report["layout"]["ranks"] == 3
    trials = [row["trials"][0] for row in report["latency"]]
    assert [trial["outcomes"] for trial in trials] == [{"destroyed": 3}] * 2
    assert [[rank["rank"] for rank in trial["ranks"]] for trial in trials] == [[0, 1], [0, 1, 2]]
