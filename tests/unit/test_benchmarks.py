"""That the benchmark runs and judges truly. Nothing here depends on how fast anything is."""

import json
import sys

import pytest

from benchmarks import latency, ratios
from support.launcher import ROOT, run


def row(contender, status, count=16):
    case = {"stack": "nccl", "scenario": "healthy", "count": count, "contender": contender}
    return case | {"status": status, "median": 1 if contender == "ours" else 10}


@pytest.mark.parametrize(
    ("ours", "theirs", "met"),
    [("ok", "ok", True), ("ok", "hang", True), ("ok", "error", False)]
    + [(status, "hang", False) for status in ("hang", "leaked", "escalated", "error")],
)
def test_a_target_is_met_only_by_a_teardown_that_worked(ours, theirs, met):
    rows = [row("ours", ours), row("torch destroy", theirs)]
    assert [ratio["met"] for ratio in ratios.of({"latency": rows, "overhead": {}})] == [met]
    assert any(map(latency.failed, rows)) != met


@pytest.mark.slow
def test_the_benchmark_measures_cuts_off_a_hang_and_reports(tmp_path):
    grid = ["--stacks", "blocking", "--scenarios", "stuck", "--counts", "2", "--repeats", "1"]
    rivals = ["--contenders", "ours", "raw in turn", "--suites", "latency", "scale"]
    command = [sys.executable, "-m", "benchmarks", "--simulated", "--out", tmp_path]
    result = run(*command, *grid, *rivals, "--ranks", "4", "64", cwd=ROOT, limit=300)
    assert result.returncode == 0 and "simulated device" in result.stdout, result.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["schema_version"] == 1 and report["environment"]["simulated"]
    assert [row["status"] for row in report["latency"]] == ["ok", "hang"]
    assert report["latency"][0]["trials"][0]["outcomes"] == {"aborted": 2}
    assert (tmp_path / "blocking.png").stat().st_size > 1000
    few, many = report["scale"]
    assert 0 < many["requests_max"] <= few["requests_max"] + 2
