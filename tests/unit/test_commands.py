"""demo, doctor and simulate, as a user starts them."""

import json
import re
import sys
from pathlib import Path

import pytest

from support.launcher import run

COMMAND = Path(sys.executable).with_name("nccl-teardown")


def test_the_demo_shows_each_outcome_and_says_that_it_is_simulated():
    result = run(COMMAND, "demo", "--simulated", limit=200)
    assert result.returncode == 0 and "simulated" in result.stdout, result.stderr
    outcomes = re.findall(r": (\w+) in \d+\.\d+ s", result.stdout)
    assert outcomes[:6] == ["destroyed"] * 2 + ["aborted"] * 2 + ["destroyed"] * 2
    assert outcomes[-2:] == ["aborted"] * 2 and "A stuck pipeline" in result.stdout
    assert re.search(
        r'diagnosis: rank 1 .* never joined all_reduce #2 on group "dp"', result.stdout
    )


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
