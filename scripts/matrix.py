"""Tests every supported version of Python, torch and NCCL on the simulated device."""

from __future__ import annotations

import sys

from .environments import ROOT, TEST_TOOLS, Check, Environment, main

# The tests that depend on torch's or Python's version, and need no framework.
_TORCH_TESTS = (
    "tests/groups",
    "tests/simulator",
    "tests/recovery/test_release.py",
    "tests/job/test_guard.py",
    "tests/job/test_harmless.py",
    "tests/job/test_public_failures.py",
    "tests/job/test_runner.py",
    "tests/job/test_saves.py",
    "tests/job/test_saving.py",
    "tests/job/test_sigterm.py",
)
_NCCL_TESTS = (
    "tests/communicators/test_teardown.py",
    "tests/communicators/test_wake_proxies.py::test_each_way_to_free_a_raw_communicator_wakes",
    "tests/communicators/test_api.py::test_polling_tells_stuck_work_from_an_idle_communicator",
    "tests/communicators/test_api.py::test_an_adopted_handle_tells_its_rank_size_and_device",
    "tests/communicators/test_api.py::test_nested_blocks_that_are_all_stuck_are_freed[True]",
)
_NCCL = {
    "2.18": "nvidia-nccl-cu12==2.18.3",
    "2.20": "nvidia-nccl-cu12==2.20.5",
    "2.21": "nvidia-nccl-cu12==2.21.5",
    "2.22": "nvidia-nccl-cu12==2.22.3",
    "2.26": "nvidia-nccl-cu12==2.26.2",
    "2.27": "nvidia-nccl-cu12==2.27.7",
    "2.30": "nvidia-nccl-cu13==2.30.7",
    "newest": "nvidia-nccl-cu13",
}


def _torch(python: str, requirement: str) -> Check:
    def check(environment: Environment) -> None:
        environment.install(ROOT, *TEST_TOOLS, requirement)
        environment.pytest("-m", "not gpu and not heavy", *_TORCH_TESTS)

    return python, check


def _nccl(requirement: str) -> Check:
    def check(environment: Environment) -> None:
        environment.install("--no-deps", ROOT)
        environment.install(*TEST_TOOLS, "cuda-pathfinder", "rich", requirement)
        (library,) = environment.folder.glob("venv/**/libnccl.so.2")
        options = ("-q", "--tb=short", "-m", "not gpu and not heavy", f"--nccl={library}")
        environment.run("pytest", *options, *_NCCL_TESTS, cwd=ROOT)

    return "3.12", check


CHECKS = {
    "torch-2.7": _torch("3.10", "torch==2.7.1"),
    "torch-2.11": _torch("3.13", "torch==2.11.0"),
    "torch-2.14": _torch("3.11", "torch==2.14.1"),
    "torch-newest": _torch("3.14", "torch"),
    **{f"nccl-{name}": _nccl(requirement) for name, requirement in _NCCL.items()},
}

if __name__ == "__main__":
    sys.exit(main(__doc__, CHECKS))
