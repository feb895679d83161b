"""Tests against the packages that are too heavy for CI, each in an environment of its own.

deepspeed, switched-on, mpirun, slurm and ray need root and iproute2, for a network namespace.
mpirun also needs Debian's openmpi-bin, and slurm its slurmctld, slurmd, slurm-client
and munge.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence

from .environments import ROOT, TEST_TOOLS, Check, Environment, main

_HERE = "tests/frameworks"
_RECIPES, _LAUNCHERS = f"{_HERE}/test_recipes.py", f"{_HERE}/test_launchers.py"
_OWNERS = "tests/communicators/test_owners.py"
# The full lists of these two include GPU kernel packages that cannot be installed everywhere.
_BRIDGE_NEEDS = (
    "accelerate datasets diffusers einops hydra-core megatron-core nvidia-resiliency-ext omegaconf "
    "peft qwen-vl-utils rich sentencepiece tensorboard tiktoken timm torch transformers wandb"
)
_SGLANG_NEEDS = (
    "aiohttp fastapi ipython meteorjson msgspec pillow psutil pybase64 pydantic pyzmq requests "
    "torchvision tqdm transformers"
)


def _check(
    packages: Sequence[str],
    tests: str,
    keyword: str,
    bare: Sequence[str] = (),
    *,
    isolated: bool = False,
) -> Check:
    def check(environment: Environment) -> None:
        environment.install(ROOT, *TEST_TOOLS, *packages)
        if bare:
            environment.install("--no-deps", *bare)
        environment.pytest(
            "-n",
            0,
            "--require-frameworks",
            "-m",
            "heavy",
            *tests.split(),
            "-k",
            keyword,
            isolated=isolated,
        )

    return "3.12", check


def _oldest_megatron(environment: Environment) -> None:
    packages = ("megatron-core==0.16.1", "nvidia-resiliency-ext", "torch==2.14.1")
    environment.install(ROOT, *TEST_TOOLS, *packages)
    environment.pytest("--require-frameworks", "-m", "not heavy", f"{_HERE}/test_megatron.py")


CHECKS = {
    "megatron-0.16": ("3.11", _oldest_megatron),
    "nemo": _check(["nemo-toolkit[asr]==3.0.0"], "tests/frameworks/test_lightning.py", "nemo"),
    "bridge": _check(_BRIDGE_NEEDS.split(), _RECIPES, "bridge", ["megatron-bridge==0.8.0"]),
    "megatron": _check(
        ["megatron-core", "pyyaml"],
        f"{_HERE}/test_megatron_training.py {_HERE}/test_megatron_pretrain.py",
        "megatron",
    ),
    "torchtitan": _check(["torchtitan==0.4.0"], f"{_HERE}/test_torchtitan.py", "torchtitan"),
    "hydra": _check(["hydra-core"], f"{_HERE}/test_wrappers.py", "hydra"),
    "deepspeed": _check(["deepspeed"], _LAUNCHERS, "deepspeed", isolated=True),
    "switched-on": _check(
        ["accelerate", "deepspeed", "lightning"], f"{_HERE}/test_switched_on.py", "", isolated=True
    ),
    "mpirun": _check([], _LAUNCHERS, "mpirun", isolated=True),
    "slurm": _check(["submitit"], _LAUNCHERS, "srun or slurm or submitit", isolated=True),
    "ray": _check(["ray[train]"], f"{_HERE}/test_ray.py", "ray", isolated=True),
    # It uses torch.jit.script, which torch 2.16 no longer has, and cannot import mcore-bridge 1.8.
    "ms-swift": _check(
        ["ms-swift==4.6.0", "mcore-bridge==1.6.5", "megatron-core", "torch==2.14.1"],
        _RECIPES,
        "swift",
    ),
    "vllm": _check(["vllm==0.35.0"], f"{_OWNERS} tests/recovery/test_apart.py", "vllm"),
    "sglang": _check(_SGLANG_NEEDS.split(), _OWNERS, "sglang", ["sglang==1.0.1"]),
}

if __name__ == "__main__":
    sys.exit(main(__doc__, CHECKS))
