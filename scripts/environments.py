"""Runs checks in throwaway environments, one at a time. Needs uv on the PATH."""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

ROOT = Path(__file__).parents[1]
TEST_TOOLS = ("hypothesis", "numpy", "pytest", "pytest-timeout", "pytest-xdist")
_LIMIT = 3600
# Slurm's resolver takes a machine with no address but 127.0.0.1 for one without IPv4.
_LOOPBACK_UP = 'ip link set lo up && ip address add 127.0.0.2/8 dev lo && exec "$@"'
_ONLY_LOOPBACK = ("unshare", "--net", "sh", "-c", _LOOPBACK_UP, "sh")


def find_python(version: str) -> str:
    """pyenv hides the versions that are not selected, so it is asked first."""
    if shutil.which("pyenv"):
        found = subprocess.run(
            ["pyenv", "prefix", version], capture_output=True, text=True, timeout=60
        )
        if found.returncode == 0:
            return f"{found.stdout.strip()}/bin/python"
    return version


class Environment:
    """A method raises CalledProcessError if its command fails."""

    def __init__(self, folder: Path, python: str) -> None:
        self.folder = folder
        self.bin = folder / "venv" / "bin"
        self.run("uv", "venv", "-q", "--python", find_python(python), folder / "venv")

    def run(self, *command: object, cwd: Path | None = None) -> None:
        variables = os.environ | {
            "PATH": f"{self.bin}:{os.environ['PATH']}",
            "UV_SYSTEM_CERTS": "1",
        }
        variables.pop("PYTHONDONTWRITEBYTECODE", None)  # Or every rank would compile torch again.
        words = list(map(str, command))
        subprocess.run(words, cwd=cwd or self.folder, env=variables, check=True, timeout=_LIMIT)

    def install(self, *requirements: object) -> None:
        self.run("uv", "pip", "install", "-q", "--python", self.bin / "python", *requirements)

    def pytest(self, *arguments: object, isolated: bool = False) -> None:
        """With `isolated`, the tests get a network that has nothing but loopback."""
        self.run("nccl-teardown", "doctor", "--kill-delay=30")  # So that it asks no scheduler.
        self.run(
            *(_ONLY_LOOPBACK if isolated else ()),
            "pytest",
            "-q",
            "--tb=short",
            "-p",
            "no:cacheprovider",
            *arguments,
            cwd=ROOT,
        )


Check = tuple[str, Callable[[Environment], None]]


def main(description: str | None, checks: Mapping[str, Check]) -> int:
    """`checks` maps each name to its Python version and its function."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(checks)} (default: all)")
    names = parser.parse_args().names or list(checks)
    if unknown := set(names) - checks.keys():
        parser.error(f"no such check: {', '.join(sorted(unknown))}")
    if shutil.which("uv") is None:
        parser.error("uv is not on the PATH; `pip install uv`")
    failed = []
    for name in names:
        print(f"== {name}", flush=True)
        python, check = checks[name]
        with tempfile.TemporaryDirectory() as folder:
            try:
                check(Environment(Path(folder), python))
            except subprocess.SubprocessError as error:
                print(error, file=sys.stderr)
                failed.append(name)
    for name in names:
        print(f"{name}: {'FAILED' if name in failed else 'ok'}")
    return int(bool(failed))
