"""torch's own distributed tests pass with install() wherever they pass without it. On Gloo."""

import json
import sys

import pytest

from support.launcher import TESTS, run

PARTS = 2


@pytest.mark.slow
@pytest.mark.timeout(3000)
@pytest.mark.parametrize("part", range(PARTS))
def test_torchs_tests_end_alike(pytestconfig, tmp_path, part):
    count = pytestconfig.getoption("torch_tests")
    command = [sys.executable, TESTS / "support" / "torch_suite.py", count, part, PARTS]
    ended = run(*command, cwd=tmp_path, limit=2900)
    assert ended.returncode == 0, ended.stderr[-5000:]
    results = json.loads((tmp_path / "results.json").read_text())
    passed = [name for name, (plain, _) in results.items() if plain == "passed"]
    print(f"{len(passed)} of {len(results)} pass without install()")
    assert passed and [name for name in passed if results[name][1] != "passed"] == []
