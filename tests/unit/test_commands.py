"""demo, doctor, simulate and the benchmark, as a user starts them."""

import json
import re
import sys
from pathlib import Path

import pytest

from support import docs
from support.launcher import ROOT, run

COMMAND = Path(sys.executable).with_name("nccl-teardown")


def test_the_demo_shows_each_outcome_and_says_that_it_is_simulated():
    result = run(COMMAND, "demo", "--simulated", limit=200)
    assert result.returncode == 0 and "simulated" in result.stdout, result.stderr
    outcomes = re.findall(r": (\w+) in \d+\.\d+ s", result.stdout)
    assert outcomes[:6] == ["destroyed"] * 2 + ["aborted"] * 2 + ["destroyed"] * 2
    assert outcomes[-1] == "aborted"


def test_doctor_names_the_library_and_the_settings():
    setting = {"NCCL_COMM_BLOCKING": "1"}
    found = json.loads(run(COMMAND, "simulate", COMMAND, "doctor", "--json", env=setting).stdout)
    assert found["simulated"] and found["nccl"]["devices"] == 8 and found["schema_version"] == 1
    assert Path(found["nccl"]["file"]).is_file() and found["environment"] == setting
    text = run(COMMAND, "doctor", env=setting).stdout
    assert "simulated" not in text and "two-phase abort" in text and "NCCL_COMM_BLOCKING=1" in text
    assert found["nccl"]["version"] in text and found["torch"]["version"] in text


@pytest.mark.parametrize(
    ("arguments", "code", "text"),
    [
        (["sh", "-c", "exit 5"], 5, "simulated device"),
        ([], 2, "name a command"),
        (["no-such-program"], 127, "no-such-program"),
        (["--nccl", "/absent/libnccl.so.2", "true"], 2, "/absent"),
    ],
)
def test_simulate(arguments, code, text):
    result = run(COMMAND, "simulate", *arguments)
    assert result.returncode == code and text in result.stderr


@pytest.mark.parametrize("heading", ["Raw communicators", "Process groups"])
def test_the_readmes_examples_run(ranks, tmp_path, heading):
    script = tmp_path / "example.py"
    script.write_text(docs.example(heading, "README.md"))
    job = ranks(script, size=1 if heading == "Raw communicators" else 2).succeed()
    assert "destroyed" in job[0].out and job[0].err == ""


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
