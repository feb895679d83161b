"""The command that runs the GPU checks, on checks of this test's own that need no device."""

import argparse
import json
import os
import signal
import sys
import time

import pytest

from scripts import gpu

CHECKS = """
import os, time, pytest
pytestmark = pytest.mark.gpu

def test_passes(record_property):
    import callers_own
    record_property("figure", 7)

def test_reads_the_report(record_property):
    record_property("report", open("out/gpu-report.json").read())
    assert False, "as it should"

def test_hangs(tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "0.notes").write_text("measured so far")
    print("said so far")
    open("pid", "w").write(str(os.getpid()))
    time.sleep(300)

def test_comes_too_late():
    pass
"""


@pytest.mark.slow
def test_each_check_has_a_limit_and_the_report_is_whole_after_each(tmp_path, monkeypatch):
    for folder in ("out", "mine"):
        (tmp_path / folder).mkdir()
    (tmp_path / "mine" / "callers_own.py").touch()
    (tmp_path / "checks.py").write_text(CHECKS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "mine"))
    monkeypatch.setattr(gpu, "ROOT", tmp_path)
    options = argparse.Namespace(budget=200, check_limit=60, out=tmp_path / "out")
    run = gpu.Run(options, tmp_path)
    names = ("passes", "reads_the_report", "hangs", "comes_too_late")
    run.report["checks"] = [{"name": f"checks.py::test_{n}", "status": "not run"} for n in names]
    check = run._check

    def with_little_time_for_the_hang(name):
        if name.endswith("hangs"):
            run._end = time.monotonic() + 10
        return check(name)

    run._check = with_little_time_for_the_hang
    run.check_all()

    checks = json.loads((tmp_path / "out" / "gpu-report.json").read_text())["checks"]
    assert [check["status"] for check in checks] == ["passed", "failed", "cut off", "not run"]
    assert all(
        text in checks[2]["output"] for text in ("measured so far", "said so far", "in test_hangs")
    )
    assert checks[0]["measured"] == {"figure": "7"}
    meanwhile = json.loads(checks[1]["measured"]["report"])["checks"]
    assert [check["status"] for check in meanwhile[:3]] == ["passed", "interrupted", "not run"]
    assert "as it should" in (tmp_path / "out" / "gpu-report.txt").read_text()
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGCONT)


@pytest.mark.parametrize("value", ["0", "-1", "nan", "inf", "soon"])
def test_a_bad_budget_is_named(value, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gpu", f"--budget={value}"])
    with pytest.raises(SystemExit):
        gpu.main()
    assert "--budget: must be a number of seconds" in capsys.readouterr().err
