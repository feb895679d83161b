"""Runs the early wake's campaign on each version of NCCL, on the simulated device.

It downloads NCCL's wheels with uv, and runs tests/campaign/test_early_wake.py on each of them in
this Python environment. The table that it prints is the one in docs/contributors/evidence.md.
"""

from __future__ import annotations

import argparse
import collections
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from .environments import ROOT

# docs/contributors/early-wake.md says why 2.23 to 2.25 are left out.
VERSIONS = (
    "2.20.5",
    "2.21.5",
    "2.22.3",
    "2.26.2",
    "2.27.7",
    "2.28.9",
    "2.29.7",
    "2.30.7",
    "2.31.2",
    "2.32.3",
    "2.32.7",
)
_FIRST_FOR_CUDA_13 = 28
_DOWNLOAD_LIMIT = 1800
_COLUMNS = [(hosts, outcome) for hosts in "12" for outcome in ("destroyed", "aborted")]


def _download(version: str, wheels: Path) -> Path:
    library = wheels / version / "nvidia" / "nccl" / "lib" / "libnccl.so.2"
    if not library.exists():
        cuda = 13 if int(version.split(".")[1]) >= _FIRST_FOR_CUDA_13 else 12
        command = ["uv", "pip", "install", "-q", "--no-deps", f"--python={sys.executable}"]
        command += [f"--target={wheels / version}", f"nvidia-nccl-cu{cuda}=={version}"]
        subprocess.run(command, check=True, timeout=_DOWNLOAD_LIMIT)
    return library


def _run(library: Path, frees: int, first_seed: int, results: Path) -> list[int] | None:
    """The counts in the order of the columns, or None if the test has failed."""
    command = [sys.executable, "-m", "pytest", "tests/campaign/test_early_wake.py", "-qs", "-n0"]
    command += [f"--nccl={library}", f"--wake-frees={frees}", f"--first-seed={first_seed}"]
    # The test has a limit of its own, which grows with the number of frees.
    command += [f"--junitxml={results}", "-o", "junit_family=xunit1", "-o", "timeout=0"]
    if subprocess.run(command, cwd=ROOT).returncode != 0:
        return None
    counts = collections.Counter[tuple[str, str]]()
    for case in ElementTree.parse(results).iter("testcase"):
        hosts, *outcomes = case.iter("property")
        for outcome in outcomes:
            counts[hosts.attrib["value"], outcome.attrib["name"]] += int(outcome.attrib["value"])
    return [counts[column] for column in _COLUMNS]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("versions", nargs="*", default=VERSIONS, help="such as 2.32.3")
    parser.add_argument(
        "--frees", type=int, default=250, help="for each rank, number of hosts and version"
    )
    parser.add_argument("--wheels", type=Path, help="a folder that keeps the downloads")
    options = parser.parse_args()
    rows = {}
    with tempfile.TemporaryDirectory() as folder:
        for version in options.versions:
            print(f"== NCCL {version}", flush=True)
            library = _download(version, (options.wheels or Path(folder)).absolute())
            first_seed = int(version.replace(".", "")) * 1000  # Each version gets other rounds.
            rows[version] = _run(library, options.frees, first_seed, Path(folder) / "results.xml")
    print("| NCCL | one host: destroyed | aborted | two hosts: destroyed | aborted |")
    print("|---|--:|--:|--:|--:|")
    for version, counts in rows.items():
        cells = "FAILED" if counts is None else " | ".join(map(str, counts))
        print(f"| {version} | {cells} |")
    print(f"{sum(sum(counts or []) for counts in rows.values())} frees passed in all")
    return int(None in rows.values())


if __name__ == "__main__":
    sys.exit(main())
