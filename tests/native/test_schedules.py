"""The native teardown against the fake NCCL, under the sanitizers."""

import platform

import pytest

from support.launcher import ROOT, TESTS, run

PRODUCT = ("communicator", "device_api", "doorbell", "early_wake", "import_table", "teardown")
SOURCES = [
    *(ROOT / "csrc" / f"{name}.cpp" for name in PRODUCT),
    TESTS / "fake_nccl" / "fake_nccl.cpp",
    TESTS / "native" / "campaign.cpp",
]


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_no_schedule_breaks_a_rule_and_the_naive_ladder_does(sanitizer, tmp_path, request):
    program = tmp_path / "campaign"
    flags = ["-std=c++17", "-g1", "-pthread", "-rdynamic", "-fno-sanitize-recover=all"]
    includes = [f"-I{ROOT / 'csrc'}", f"-I{TESTS / 'fake_nccl'}"]
    built = run(
        "c++",
        *flags,
        f"-fsanitize={sanitizer}",
        *includes,
        *SOURCES,
        "-o",
        program,
        "-ldl",
        limit=300,
    )
    assert built.returncode == 0, built.stderr
    # Older sanitizer runtimes cannot start under a new kernel's address randomization.
    fixed = ["setarch", platform.machine(), "-R"]
    start = [*fixed, program] if run(*fixed, "true").returncode == 0 else [program]

    naive = run(*start, "naive")
    assert (naive.returncode, naive.stdout) == (1, "used after a free was entered\n")

    first, count = map(request.config.getoption, ("first_seed", "schedules"))
    result = run(*start, first, count, limit=900)
    print(result.stdout)
    assert result.returncode == 0, result.stdout + result.stderr
    counts = dict(pair.split("=") for pair in result.stdout.split())
    assert counts.pop("breaches") == "0"
    assert count < 100 or "0" not in counts.values(), "an outcome was never reached"
