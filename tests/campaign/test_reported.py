"""Incidents after public bug reports. A model that had seen none of this package wrote the programs
in `reported`, and labelled their culprits. `explain` must name those, or say that it cannot."""

import ast
import contextlib
import json
import os
import signal
import tempfile
from pathlib import Path

import pytest

from nccl_teardown._cli import main as command

PROGRAMS = {path.stem: path for path in sorted((Path(__file__).parent / "reported").glob("*.py"))}
FLAGS = [
    "--report-dir=reports",
    "--preempt-timeout=6",
    "--teardown-timeout=10",
    "--peer-timeout=20",
]
# The evidence does not tell for these, so the answer must have no culprit.
UNKNOWN = ("dense_stages_skip_aux_loss", "gpu_stops_responding", "store_host_finishes_first")


def pytest_generate_tests(metafunc):
    metafunc.parametrize("name", list(PROGRAMS)[: metafunc.config.getoption("reported")])


def labels_of(path):
    assigned = (node for node in ast.parse(path.read_text()).body if isinstance(node, ast.Assign))
    named = ((getattr(node.targets[0], "id", ""), node.value) for node in assigned)
    wanted = ("RANKS", "LAUNCHER", "CULPRITS", "ALSO_RIGHT")
    return {name: ast.literal_eval(value) for name, value in named if name in wanted}


def verdict_on(found, right):
    if found["kind"] in ("unknown", "healthy") or (not found["culprits"] and [] not in right):
        return "unknown"
    if found["culprits"] in right:
        return "right"
    return "some" if any(set(found["culprits"]) < set(ranks) for ranks in right) else "wrong"


@pytest.fixture
def short_folder():
    with tempfile.TemporaryDirectory() as folder:
        yield folder


@pytest.mark.slow
def test_explain_names_the_reported_cause(ranks, torchruns, capsys, short_folder, name):
    labels = labels_of(PROGRAMS[name])
    # A DataLoader's socket needs a shorter path than the test's folder has.
    variables = {"TORCH_NCCL_DUMP_ON_TIMEOUT": "0", "TMPDIR": short_folder}
    options = {"runner": FLAGS, "env": variables}
    if labels["LAUNCHER"] == "torchrun":
        job = torchruns(PROGRAMS[name], [labels["RANKS"]], **options)
    else:
        job = ranks(PROGRAMS[name], size=labels["RANKS"], **options)
    for limit in (50, 35):  # Then a scheduler would cancel it.
        if not job.until(lambda: None not in job.codes, limit):
            for process in (process for process in job if process.code is None):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGTERM)
    job.kill()
    assert command(["explain", "--json", str(job.folder / "reports")]) == 0
    found = json.loads(capsys.readouterr().out)
    verdict = verdict_on(found, [labels["CULPRITS"], *labels["ALSO_RIGHT"]])
    told = f"{verdict}: {labels}: {found['kind']} {found['culprits']}: {found['summary']}"
    assert verdict == ("unknown" if name in UNKNOWN else "right"), f"{told}\n{job}"
