"""demo, doctor and simulate, as a user starts them."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from nccl_teardown import Report, _cli
from support.launcher import run

COMMAND = Path(sys.executable).with_name("nccl-teardown")


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """The demo's paragraphs, from a run in which no optional package can be imported."""
    folder = tmp_path_factory.mktemp("bare")
    hidden = ["numpy", "cupy", "nccl", "cuda.core"]
    (folder / "sitecustomize.py").write_text(
        f"import sys\nsys.modules.update(dict.fromkeys({hidden}))"
    )
    result = run(COMMAND, "demo", "--simulated", limit=200, env={"PYTHONPATH": str(folder)})
    assert result.returncode == 0, result
    assert result.stderr == ""
    return dict(
        zip(["title", "healthy", "stuck", "pipeline"], result.stdout.split("\n\n"), strict=True)
    )


def outcomes(paragraph):
    return re.findall(r"(world|comm)\b.*: (\w+) in \d+\.\d+ s", paragraph)


@pytest.mark.xdist_group("demo")
class TestDemo:
    def test_it_says_that_it_is_simulated(self, demo):
        assert "simulated device" in demo["title"]

    def test_it_polls_a_healthy_pair_before_and_after_one_teardown(self, demo):
        before, after = demo["healthy"].split("nt.teardown([group, comm]")
        polls = r"nt.status\((\w+).*phase=(\w+).*busy_for=0.0\b"
        assert re.findall(polls, before) == [("group", "ready"), ("comm", "ready")]
        assert outcomes(after) == [("world", "destroyed"), ("comm", "destroyed")]
        assert re.findall(polls, after) == [("group", "closed"), ("comm", "closed")]

    def test_it_sees_a_stuck_pair_age_and_aborts_it_in_one_teardown(self, demo):
        before, after = demo["stuck"].split("nt.teardown([group, comm]")
        ages = [float(age) for age in re.findall(r"busy_for=([\d.e-]+)", before)]
        group_first, comm_first, group_later, comm_later = ages
        assert 0 < group_first <= group_later
        assert 0 < comm_first < comm_later
        assert outcomes(after) == [("world", "aborted"), ("comm", "aborted")]
        assert re.search(r"diagnosis: rank 1 .* never joined all_reduce #2", after)

    def test_it_names_the_stage_that_holds_up_a_pipeline(self, demo):
        assert outcomes(demo["pipeline"]) == [("world", "aborted")]
        assert re.search(r"diagnosis: rank 1 .* never answered rank 0's recv", demo["pipeline"])


@pytest.mark.slow
def test_the_demo_under_head_ends_quietly_and_leaves_no_folder(tmp_path):
    script = 'set -o pipefail; "$0" demo --simulated | head -n 3'
    result = run("bash", "-c", script, COMMAND, env={"TMPDIR": str(tmp_path)})
    assert result.stderr == ""
    assert result.returncode == 128 + signal.SIGPIPE
    assert "Healthy" in result.stdout
    assert list(tmp_path.iterdir()) == []


def with_closed_output(*command, unbuffered=""):
    reader, writer = os.pipe()
    os.close(reader)
    variables = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    with open(writer) as output:
        return subprocess.run(
            command, env=variables, stdout=output, stderr=subprocess.PIPE, text=True, timeout=120
        )


@pytest.mark.parametrize(
    ("arguments", "unbuffered"),
    [
        (["--help"], ""),
        (["demo", "--simulated"], ""),
        pytest.param(["doctor"], "", marks=pytest.mark.slow),
        pytest.param(["doctor"], "1", marks=pytest.mark.slow),
        (["simulate", "echo"], ""),
    ],
)
def test_a_command_whose_reader_has_gone_ends_quietly(arguments, unbuffered):
    result = with_closed_output(COMMAND, *arguments, unbuffered=unbuffered)
    assert "Broken pipe" not in result.stderr
    assert result.returncode == -signal.SIGPIPE


def test_explain_does_not_blame_the_folder_for_a_closed_output(tmp_path):
    (tmp_path / "rank-0.json").write_text(json.dumps(Report(rank=0).to_dict()))
    result = with_closed_output(COMMAND, "explain", "--all", tmp_path, unbuffered="1")
    assert result.stderr == ""
    assert result.returncode == -signal.SIGPIPE


def test_a_broken_pipe_that_is_not_the_output_is_still_an_error(monkeypatch):
    def write_to_a_lost_peer(arguments):
        raise BrokenPipeError

    monkeypatch.setattr("nccl_teardown._cli.doctor.main", write_to_a_lost_peer)
    with pytest.raises(BrokenPipeError):
        _cli.main(["doctor"])


def test_doctor_names_the_library_and_the_settings():
    setting = {"NCCL_COMM_BLOCKING": "1"}
    found = json.loads(run(COMMAND, "simulate", COMMAND, "doctor", "--json", env=setting).stdout)
    assert found["simulated"] and found["nccl"]["devices"] == 8 and found["schema_version"] == 1
    assert Path(found["nccl"]["file"]).is_file() and found["environment"] == setting
    text = run(COMMAND, "doctor", env=setting | {"NCCL_TEARDOWN_TIMOUT": "5"}).stdout
    assert "NCCL_TEARDOWN_TIMOUT=5: no such option" in text
    assert "simulated" not in text and "two-phase abort" in text and "NCCL_COMM_BLOCKING=1" in text
    assert found["nccl"]["version"] in text and found["torch"]["version"] in text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "code", "text"),
    [
        (["sh", "-c", "exit 5"], 5, "simulated device"),
        ([], 2, "name a command"),
        (["no-such-program"], 127, "no-such-program"),
        (["--kernel-time", "soon", "true"], 2, "--kernel-time"),
        (["--collective-time", "25h", "true"], 2, "a day at most"),
        (["--launch-queue", "0", "true"], 2, "--launch-queue: must be a whole number"),
        (["--nccl", "/absent/libnccl.so.2", "true"], 2, "/absent"),
    ],
)
def test_simulate(arguments, code, text):
    result = run(COMMAND, "simulate", *arguments)
    assert result.returncode == code and text in result.stderr
