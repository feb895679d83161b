"""That the benchmark runs and tells the truth. Nothing here depends on how fast anything is."""

import collections
import json
import sys
from pathlib import Path

import pytest

from nccl_teardown._bench import command, crew, latency, plots, ratios
from nccl_teardown._bench.layout import Layout
from support.launcher import ROOT, run, torchrun

RELEASED = Path(__file__).with_name("benchmark_v1.json")


def row(contender, status, count=16):
    case = {"stack": "nccl", "scenario": "healthy", "count": count, "contender": contender}
    return case | {"status": status, "median": 1 if contender == "ours" else 10}


@pytest.mark.parametrize(
    ("ours", "theirs", "ratio"),
    [("ok", "ok", (10, False)), ("ok", "hang", (None, True)), ("ok", "error", (None, False))]
    + [(status, "hang", (None, False)) for status in ("hang", "leaked", "escalated", "error")],
)
def test_only_a_teardown_that_worked_wins(ours, theirs, ratio):
    rows = [row("ours", ours), row("torch destroy", theirs)]
    (found,) = ratios.of({"latency": rows, "overhead": {}})
    assert (found["value"], found["rival_hangs"]) == ratio
    assert any(map(latency.failed, rows)) == (ratio == (None, False))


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
    plots.save(json.loads(RELEASED.read_text()) | {"warnings": warnings}, tmp_path)
    assert {"has warnings" in title for title in titles} == {bool(warnings)}


@pytest.mark.parametrize("text", ["", "[]", '{"schema_version": 2}', RELEASED.read_text()[:-9]])
def test_a_damaged_result_file_is_named(tmp_path, capsys, text):
    (tmp_path / "old.json").write_text(text)
    with pytest.raises(SystemExit, match="2"):
        command.main(["--show", str(tmp_path / "old.json")])
    assert "old.json is not a benchmark's report" in capsys.readouterr().err


@pytest.mark.slow
def test_the_benchmark_measures_cuts_off_a_hang_and_reports(tmp_path):
    (tmp_path / "report.json").write_text("earlier")
    grid = ["--stacks", "blocking", "--scenarios", "stuck", "--counts", "2", "--repeats", "1"]
    rivals = ["--contenders", "ours", "raw in turn", "--suites", "latency", "scale"]
    scale = ["--ranks", "16", "--endings", "guard", "runner", "failure", "replayed-runner"]
    scale.append("replayed-status")
    program = [sys.executable, "-m", "benchmarks", "--simulated", "--out", tmp_path]
    result = run(*program, *grid, *rivals, *scale, cwd=ROOT, limit=300)
    assert result.returncode == 0 and "simulated device" in result.stdout, result.stderr
    assert "[2/3] blocking, stuck, 2, raw in turn: hang" in result.stderr
    assert (tmp_path / "report-1.json").read_text() == "earlier"
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["schema_version"] == 1 and report["environment"]["simulated"]
    assert [row["status"] for row in report["latency"]] == ["ok", "hang"]
    ours = report["latency"][0]
    assert ours["trials"][0]["outcomes"] == {"aborted": 2}
    assert ours["remake_seconds"] > 0 and 0 < ours["returned_bytes"] <= ours["taken_bytes"]
    assert (tmp_path / "blocking.png").stat().st_size > 1000
    assert [one["training_requests"] for one in report["scale"][0]["endings"].values()] == [0] * 5


@pytest.mark.slow
def test_under_torchrun_it_uses_the_ranks_of_that_job(tmp_path):
    grid = ["--scenarios", "healthy", "--contenders", "ours", "--counts", "3", "--repeats", "1"]
    # Ranks 0 and 2 get the same GPU, as under two agents on one machine.
    bench = 'LOCAL_RANK=$((RANK % 2)) exec "$0" -m nccl_teardown bench "$@"'
    program = ["--nproc-per-node=3", "--no-python", "sh", "-c", bench, sys.executable]
    program += ["--out", tmp_path]
    result = torchrun(*program, *grid, limit=300)
    assert result.returncode == 0, result.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["complete"] and report["layout"]["ranks"] == 3
    assert report["latency"][0]["trials"][0]["outcomes"] == {"destroyed": 3}
