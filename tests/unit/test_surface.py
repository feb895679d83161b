"""What has been released. A line of public_api.txt may be added or extended, never taken away."""

import enum
import inspect
import json
import sys
from pathlib import Path

import pytest

import nccl_teardown as nt
from nccl_teardown._cli import run as run_command
from support.launcher import run

HERE = Path(__file__).parent


def signature(function):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(bare))


def described(name, value):
    if not inspect.isclass(value):
        yield name + signature(value)
    elif issubclass(value, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in value)
    else:
        yield name
        fields = [*getattr(value, "__annotations__", {}), *getattr(value, "_fields", ())]
        members = {**dict.fromkeys(fields), **vars(value)}
        for member in sorted(m for m in members if not m.startswith("_")):
            found = getattr(value, member, None)
            yield f"{name}.{member}" + (signature(found) if inspect.isroutine(found) else "")


def surface():
    from nccl_teardown.integrations import lightning, megatron, megatron_bridge

    for module in (nt, megatron, megatron_bridge, lightning):
        for name in module.__all__:
            yield from described(f"{module.__name__}.{name}", getattr(module, name))
    yield "TeardownCallback" + signature(lightning.TeardownCallback)
    # What public functions return, and what an exception carries.
    hook = nt.before_teardown(print)
    hook.remove()
    for name, value in (
        ("guard()", nt.guard()),
        ("before_teardown()", hook),
        ("PeerFailedError()", nt.PeerFailedError(0, "")),
    ):
        own = set(dir(value)) - set(dir(RuntimeError))
        yield from (f"{name}.{member}" for member in sorted(own) if not member.startswith("_"))
    yield from (
        f"run {name} = {getattr(run_command.DEFAULTS, name)!r}" for name in run_command.OPTIONS
    )


@pytest.mark.framework("lightning.pytorch", "pytorch_lightning")
@pytest.mark.xdist_group("lightning")
def test_the_public_names_and_signatures_are_pinned():
    assert list(surface()) == (HERE / "public_api.txt").read_text().splitlines()


def test_a_stored_report_of_each_schema_version_still_opens_whole():
    stored = json.loads((HERE / "report_v1.json").read_text())
    assert nt.Report.from_dict(stored).to_dict() == stored


def test_importing_starts_and_loads_nothing():
    code = """
import atexit, logging, os, signal, sys
handlers = atexit._ncallbacks()
import nccl_teardown
assert [name for name in sys.modules if "nccl_teardown." in name] == ["nccl_teardown._forks"]
[getattr(nccl_teardown, name) for name in nccl_teardown.__all__]
assert "torch" not in sys.modules and atexit._ncallbacks() == handlers
assert len(os.listdir("/proc/self/task")) == 1 and signal.getsignal(15) is signal.SIG_DFL
maps = open("/proc/self/maps").read()
assert not any(name in maps for name in ("libnccl", "libcuda", "libtorch", "_simulated_device"))
"""
    result = run(sys.executable, "-c", code)
    assert result.returncode == 0, result.stderr
