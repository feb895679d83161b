"""Runs the distributed tests that torch's wheel ships, on Gloo, without and with install().

The tests are unchanged. Their ranks are forked, so that torch is imported once.
Usage: torch_suite.py COUNT PART PARTS. It writes results.json.
"""

import json
import multiprocessing
import os
import random
import sys
import unittest

os.environ.update(BACKEND="gloo", WORLD_SIZE="8", TEMP_DIR=os.getcwd(), GLOO_SOCKET_IFNAME="lo")
os.environ.update(DISTRIBUTED_TESTS_DEFAULT_TIMEOUT="60", CI="")
for folder in ("barrier", "test_dir"):
    os.makedirs(folder, exist_ok=True)

from torch.testing._internal.distributed import distributed_test  # noqa: E402

import nccl_teardown as nt  # noqa: E402


class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)


def outcome(name):
    result = unittest.TestResult()
    Suite(name).run(result)
    return "skipped" if result.skipped else "passed" if result.wasSuccessful() else "failed"


def can_run(name):
    """torch replaces a test that it rules out for this backend by one that passes at once."""
    test = getattr(Suite, name)
    while test is not None and "reason" not in test.__code__.co_freevars:
        test = getattr(test, "__wrapped__", None)
    return test is None


if __name__ == "__main__":
    count, part, parts = map(int, sys.argv[1:])
    names = [name for name in unittest.TestLoader().getTestCaseNames(Suite) if can_run(name)]
    random.Random(0).shuffle(names)
    results = {}
    for name in names[part::parts]:
        if len(results) * parts >= count:
            break
        for size in ("3", "8"):  # torch skips its tests of subgroups in a smaller world than 8.
            os.environ["WORLD_SIZE"] = size
            if (plain := outcome(name)) != "skipped":
                nt.install()
                results[name] = [plain, outcome(name)]
                nt.uninstall()
                break
    with open("results.json", "w") as file:
        json.dump(results, file)
