"""Installs the package in each way, outside the checkout, and runs the demo."""

from __future__ import annotations

import shutil
import sys

from .environments import ROOT, Check, Environment, main


def _demo(environment: Environment, *requirements: object) -> None:
    environment.install(*requirements)
    environment.run("nccl-teardown", "demo")


def _build(environment: Environment, kind: str) -> object:
    out = environment.folder / "dist"
    python = environment.bin / "python"
    environment.run("uv", "build", "-q", f"--{kind}", "--python", python, "-o", out, ROOT)
    (built,) = out.glob("nccl_teardown-*")
    return built


def _wheel(environment: Environment) -> None:
    """One wheel, under the oldest torch and then the newest."""
    wheel = _build(environment, "wheel")
    _demo(environment, wheel, "torch==2.7.1")
    shutil.rmtree(environment.bin.parent)
    _demo(Environment(environment.folder, "3.12"), wheel, "torch")


CHECKS: dict[str, Check] = {
    "sdist": ("3.12", lambda environment: _demo(environment, _build(environment, "sdist"))),
    "wheel": ("3.12", _wheel),
    "git": ("3.12", lambda environment: _demo(environment, f"git+{ROOT.as_uri()}")),
}

if __name__ == "__main__":
    sys.exit(main(__doc__, CHECKS))
