"""Builds this checkout without a network, and runs the GPU checks within a time budget.

It needs torch, pytest, pip and the build tools. It installs into a temporary folder, and changes
nothing in the Python environment.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

ROOT = Path(__file__).parents[1]
SCHEMA_VERSION = 1
# A check is not started with less than this left, since importing torch takes most of it.
_SHORTEST_CHECK = 10.0
# From SIGTERM to SIGKILL, and again from SIGKILL to giving up on a process stuck in the driver.
_KILL_PATIENCE = 2.0
_OUTPUT_LIMIT = 20_000
# Without the project's usual options and plugins, which need more than pytest itself.
_PYTEST = "-m pytest -m gpu -o addopts= --import-mode=importlib -p no:cacheprovider -q".split()  # noqa: SIM905


@dataclass(frozen=True)
class Ended:
    code: int | None  # None if it was killed at its limit.
    output: str


class Run:
    """One run of the command. Its report on disk is whole after every step."""

    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self._options, self._folder = options, folder
        self._end: float = time.monotonic() + options.budget
        self._python = [sys.executable]
        path = filter(None, [str(folder / "site"), os.environ.get("PYTHONPATH")])
        self._variables = os.environ | {
            "PYTHONPATH": os.pathsep.join(path),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTEST_ADDOPTS": "",
            "PYTHONUNBUFFERED": "1",
        }
        self.report: dict[str, Any] = {"schema_version": SCHEMA_VERSION, "checks": []}

    def _left(self) -> float:
        return self._end - time.monotonic() - 2 * _KILL_PATIENCE

    def _run(self, arguments: list[str], limit: float) -> Ended:
        # A file, because a pipe would stay open for as long as any rank lives.
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            process = subprocess.Popen(
                [*self._python, *arguments],
                cwd=ROOT,
                env=self._variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            try:
                code: int | None = process.wait(max(limit, 0))
            except subprocess.TimeoutExpired:
                code = None
            finally:
                _end_group(process)
            output.seek(0)
            return Ended(code, output.read()[-_OUTPUT_LIMIT:])

    def _prepare(self, step: str, arguments: list[str]) -> str:
        """Returns the step's output. Raises RuntimeError with that output if it fails."""
        print(f"{step} ...", flush=True)
        ended = self._run(arguments, self._left())
        if ended.code != 0:
            why = "used up the budget" if ended.code is None else "failed"
            raise RuntimeError(f"{step} {why}:\n{ended.output}")
        return ended.output

    def set_up(self) -> None:
        offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
        target = f"--target={self._folder / 'site'}"
        self._prepare("building", ["-m", "pip", "install", "-q", *offline, target, str(ROOT)])
        if self._options.simulated:
            self._python += ["-m", "nccl_teardown", "simulate", sys.executable]
        found = self._folder / "doctor.json"
        describe = (
            "import json, sys; from nccl_teardown._cli.doctor import findings; "
            "json.dump(findings(), open(sys.argv[1], 'w'))"
        )
        self._prepare("looking at the machine", ["-c", describe, str(found)])
        machine = self.report["environment"] = json.loads(found.read_text())
        if not machine["nccl"].get("devices"):
            why = machine["nccl"].get("error", "the driver shows no device")
            raise RuntimeError(f"there is no GPU ({why}); --simulated rehearses without one")
        simulated = machine["simulated"]
        self.report["evidence"] = "real NCCL on the simulated device" if simulated else "GPU"
        selection = ["--collect-only", "-k", self._options.only, "tests/gpu"]
        listing = self._prepare("listing the checks", [*_PYTEST, *selection]).splitlines()
        names = [line for line in listing if line.startswith("tests/gpu/") and "::" in line]
        self.report["checks"] = [{"name": name, "status": "not run"} for name in names]

    def check_all(self) -> None:
        for check in self.report["checks"]:
            if self._left() < _SHORTEST_CHECK:
                break
            check["status"] = "interrupted"  # What the report says if this process is killed.
            self.save()
            check |= self._check(check["name"])
            self.save()
            print(_describe(check), flush=True)

    def _check(self, name: str) -> dict[str, Any]:
        results, began = self._folder / "results.xml", time.monotonic()
        results.unlink(missing_ok=True)
        options = [f"--junitxml={results}", "-o", "junit_family=xunit1", "--tb=short"]
        ranks = self._folder / "ranks"
        # Shortly before the limit, so that a check that is cut off shows where it was.
        limit = min(self._options.check_limit, self._left())
        options += ["-o", f"faulthandler_timeout={max(limit - _KILL_PATIENCE, 1)}"]
        options += [f"--basetemp={ranks}", "--capture=no"]
        ended = self._run([*_PYTEST, *options, name], limit)
        check = {"seconds": time.monotonic() - began, "output": ended.output}
        if ended.code is None or not results.exists():
            check["output"] = ended.output + _left_by_ranks(ranks)
            return check | {"status": "cut off" if ended.code is None else "failed"}
        tree = ElementTree.parse(results)
        measured = {item.get("name"): item.get("value") for item in tree.iter("property")}
        if (skipped := tree.find(".//skipped")) is not None:
            return check | {"status": "skipped", "measured": {"reason": skipped.get("message")}}
        return check | {"status": "failed" if ended.code else "passed", "measured": measured}

    def save(self) -> None:
        lines = [f"evidence: {self.report.get('evidence', 'none')}", self.report.get("error", "")]
        lines += map(_describe, self.report["checks"])
        lines += [
            f"\n=== {check['name']}\n{check['output']}"
            for check in self.report["checks"]
            if check["status"] in ("failed", "cut off")
        ]
        for name, text in (("json", json.dumps(self.report, indent=1)), ("txt", "\n".join(lines))):
            partial = self._options.out / f"gpu-report.{name}.part"
            partial.write_text(text + "\n")
            partial.replace(partial.with_suffix(""))


def _left_by_ranks(folder: Path) -> str:
    """Their output and measurements so far, which pytest would have shown had it ended."""
    files = sorted(
        path for kind in ("notes", "out", "err") for path in folder.glob(f"*/*/*.{kind}")
    )
    texts = {path.name: path.read_text(errors="replace")[-_OUTPUT_LIMIT:] for path in files}
    return "".join(f"\n--- {name}\n{text}" for name, text in texts.items() if text)


def _end_group(process: subprocess.Popen[bytes]) -> None:
    """The ranks lead groups of their own. SIGTERM lets the process that forked them kill them."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        deadline = time.monotonic() + _KILL_PATIENCE
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)
            while time.monotonic() < deadline:
                process.poll()
                os.killpg(process.pid, 0)
                time.sleep(0.02)


def _describe(check: dict[str, Any]) -> str:
    took = f" in {check['seconds']:.0f} s" if "seconds" in check else ""
    figures = [f"\n    {name}: {value}" for name, value in check.get("measured", {}).items()]
    return f"{check['name'].partition('::test_')[2]}: {check['status']}{took}{''.join(figures)}"


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number of seconds above 0, not {text!r}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m scripts.gpu", description=__doc__)
    add = parser.add_argument
    add("--budget", type=_seconds, default=540, help="seconds for everything (default: 540)")
    add("--check-limit", type=_seconds, default=90, help="seconds for one check (default: 90)")
    add("--out", type=Path, default=Path("results"), help="the report's folder (default: results)")
    add("--only", default="", metavar="EXPRESSION", help="choose checks, as `pytest -k` does")
    add("--simulated", action="store_true", help="rehearse on the simulated device")
    options = parser.parse_args()
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the folder for --out: {error}")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory() as folder:
        run = Run(options, Path(folder))
        try:
            run.save()  # So that an earlier run's report is not taken for this one's.
            run.set_up()
            run.check_all()
        except RuntimeError as error:
            run.report["error"] = str(error)
            print(f"{parser.prog}: {error}", file=sys.stderr)
        finally:
            run.save()
    statuses = [check["status"] for check in run.report["checks"]]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses))
    print(f"{counts or 'no check ran'}; see {options.out / 'gpu-report.txt'}")
    return 0 if set(statuses) == {"passed"} else 1


if __name__ == "__main__":
    sys.exit(main())
