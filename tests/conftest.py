import functools
import subprocess
from importlib.metadata import version

import pytest

from support.launcher import Launcher, Zygote, child_environment

TORCH_MODULES = ("torch", "torch.distributed")


def pytest_addoption(parser):
    parser.addoption("--nccl", help="the libnccl.so.2 for the tests that need no torch")
    parser.addoption("--schedules", type=int, default=600, help="schedules on the fake NCCL")
    parser.addoption("--faults", type=int, default=4, help="fault runs on the real NCCL")
    parser.addoption("--blames", type=int, default=2, help="failed jobs under torchrun")
    parser.addoption("--incidents", type=int, default=4, help="incidents to explain")
    parser.addoption("--reported", type=int, default=2, help="incidents from public reports")
    parser.addoption("--cycles", type=int, default=12, help="weight transfers, with faults")
    parser.addoption("--release-cycles", type=int, default=4, help="releases and rebuilds")
    parser.addoption("--release-faults", type=int, default=2, help="of the 24 faults in those")
    parser.addoption("--wake-frees", type=int, default=7, help="frees with the early wake")
    parser.addoption("--jobs", type=int, default=150, help="schedules of jobs in one process")
    parser.addoption("--programs", type=int, default=5, help="generated programs to compare")
    parser.addoption(
        "--torch-tests", type=int, default=8, help="how many of torch's own to compare"
    )
    parser.addoption("--preemptions", type=int, default=3, help="moments to preempt a fine-tune")
    parser.addoption("--also-plain", action="store_true", help="preempt it without the runner too")
    parser.addoption("--worlds", type=int, default=30, help="worlds in a row on one store")
    parser.addoption(
        "--ways",
        default="runner,guard,install,on,observe",
        help="the ways in that the programs take in turn, or `all` for each in every way",
    )
    parser.addoption("--first-seed", type=int, default=0, help="where the campaigns start")
    parser.addoption(
        "--require-frameworks",
        action="store_true",
        help="fail, and do not skip, if a framework cannot be imported",
    )


def pytest_report_header():
    return (
        "evidence: real NCCL on the simulated device, a fake NCCL or torch; a GPU only with -m gpu"
    )


def pytest_generate_tests(metafunc):
    """A test that takes `nccl_backend` runs on each NCCL backend that this torch has."""
    if "nccl_backend" in metafunc.fixturenames:
        import torch.distributed as dist

        newer = getattr(dist, "ProcessGroupNCCL2", dist.ProcessGroupNCCL)
        metafunc.parametrize(
            "nccl_backend", ["nccl"] if newer is dist.ProcessGroupNCCL else ["nccl", "nccl2"]
        )


@pytest.fixture(scope="session")
def zygotes(request):
    started = {}

    def get(*modules, simulated=True):
        if (modules, simulated) not in started:
            nccl = None if modules else request.config.getoption("nccl")
            variables = child_environment(simulated=simulated, nccl=nccl)
            started[modules, simulated] = Zygote(variables, *modules)
        return started[modules, simulated]

    yield get
    for zygote in started.values():
        zygote.close()


@pytest.fixture
def launcher_with(zygotes, tmp_path):
    """Makes a launcher whose ranks start with the given modules imported."""
    made = []

    def make(*modules, simulated=True):
        made.append(Launcher(zygotes(*modules, simulated=simulated), tmp_path))
        return made[-1]

    yield make
    for launcher in made:
        launcher.close()


@pytest.fixture
def raw_ranks(launcher_with):
    """Ranks on the simulated device that have not imported torch."""
    return launcher_with()


@pytest.fixture
def ranks(launcher_with):
    """Ranks on the simulated device, with torch."""
    return launcher_with(*TORCH_MODULES)


@pytest.fixture
def torchruns(ranks):
    """The same, under torchrun's agents."""
    return ranks.on_nodes


@pytest.fixture(scope="session")
def import_error(zygotes, tmp_path_factory):
    """Why a module cannot be imported beside this torch, or None."""

    def main(module):
        __import__(module)

    @functools.cache
    def find(module):
        launcher = Launcher(zygotes(*TORCH_MODULES), tmp_path_factory.mktemp("import"))
        try:
            (process,) = launcher(main, size=1, module=module).wait(200)
        finally:
            launcher.close()
        return process.err.strip().rpartition("\n")[2] or "a crash" if process.code else None

    return find


@pytest.fixture(autouse=True)
def importable_frameworks(request, import_error):
    for module in (name for mark in request.node.iter_markers("framework") for name in mark.args):
        if error := import_error(module):
            required = request.config.getoption("require_frameworks")
            reason = f"{module} cannot be imported with torch {version('torch')}: {error}"
            (pytest.fail if required else pytest.skip)(reason)


@pytest.fixture(scope="session")
def only_loopback():
    """For servers that listen on every address, and for Ray, which asks cloud metadata services."""
    command = ["ip", "-oneline", "link", "show", "up"]
    links = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout
    if [line.split()[1] for line in links.splitlines()] != ["lo:"]:
        pytest.fail("this needs a network namespace with loopback alone; use scripts/frameworks.py")
