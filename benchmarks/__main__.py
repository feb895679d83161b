"""Measures teardown latency, on GPUs if there are any and otherwise on the simulated device."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import track

from nccl_teardown import _core
from nccl_teardown._cli import doctor, launch

from . import cases, latency, overhead, plots, processes, ratios, scale, stall, tables

SCHEMA_VERSION = 1
SUITES = ("latency", "overhead", "scale")


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--suites", nargs="+", choices=SUITES, default=SUITES)
    add("--stacks", nargs="+", choices=[*cases.RAW_STACKS, "nccl", "nccl2", "megatron"])
    add("--scenarios", nargs="+", choices=cases.SCENARIOS)
    add("--contenders", nargs="+", choices=cases.CONTENDERS, default=cases.CONTENDERS)
    add(
        "--counts",
        nargs="+",
        type=_positive,
        default=[1, 4, 16, 64],
        help="communicators or groups",
    )
    add("--repeats", type=_positive, default=7, help="trials of each case")
    add("--allowance", type=_positive, default=30, help="seconds after which 3 trials are enough")
    add("--ranks", nargs="+", type=_positive, default=[64, 256, 1024, 4096], help="for scale")
    add("--simulated", action="store_true", help="even if there is a GPU")
    add("--gpu-tests", action="store_true", help="run tests/gpu first, into the same report")
    add("--out", type=Path, default=Path("results"), help="folder for the report and the plots")
    return parser


def _grid(parser: argparse.ArgumentParser, options: argparse.Namespace) -> list[cases.Case]:
    stacks = [*cases.RAW_STACKS, *cases.torch_stacks()]
    stacks += ["megatron"] if cases.installed("megatron") else []
    if missing := set(options.stacks or ()) - set(stacks):
        parser.error(f"not available here: {', '.join(missing)}")
    if "stalled" in (options.scenarios or ()) and not stall.available():
        parser.error("the stalled scenario needs nvcc")
    on_gpu = not _core.simulated() and stall.available()
    scenarios = options.scenarios or [s for s in cases.SCENARIOS if s != "stalled" or on_gpu]
    return cases.grid(options.stacks or stacks, scenarios, options.counts, options.contenders)


def _gpu_tests() -> dict[str, Any]:
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "-rA", "--tb=short", "tests/gpu"]
    command += ["-o", "addopts=--import-mode=importlib"]  # One at a time: they share the GPU.
    root = Path(__file__).parents[1]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=3600)
    return {"exit_code": done.returncode, "output": done.stdout + done.stderr}


def _measure(grid: list[cases.Case], options: argparse.Namespace, results: dict[str, Any]) -> None:
    progress = Console(stderr=True)
    if options.gpu_tests:
        results["gpu_tests"] = _gpu_tests()
    if "latency" in options.suites:
        for case in track(grid, "latency", console=progress):
            results["latency"].append(latency.measure(case, options.repeats, options.allowance))
    if "overhead" in options.suites:
        for measure in track([overhead.measure], "overhead", console=progress):
            results["overhead"] = measure()
    if "scale" in options.suites:
        for size in track(options.ranks, "scale", console=progress):
            results["scale"].append(scale.measure(size))
        results["scale_estimate"] = scale.estimate(results["scale"])


def _report(results: dict[str, Any], folder: Path) -> None:
    results["ratios"] = ratios.of(results)
    (folder / "report.json").write_text(json.dumps(results, indent=1) + "\n")
    console = Console(record=True, markup=False, width=None if sys.stdout.isatty() else 140)
    if "gpu_tests" in results:
        console.print(results["gpu_tests"]["output"])
    for table in tables.of(results):
        console.print(table)
    if results["latency"] and not cases.installed("nvidia_resiliency_ext"):
        console.print("NVRx was not measured: nvidia-resiliency-ext is not installed.")
    console.save_text(str(folder / "report.txt"))
    plots.save(results, folder)
    console.print(f"The report and the plots are in {folder}")


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    try:
        simulated = options.simulated or launch.gpu_count() == 0
        options.out.mkdir(parents=True, exist_ok=True)
    except (RuntimeError, OSError) as error:
        parser.error(str(error))
    if options.gpu_tests and simulated:
        parser.error("--gpu-tests needs a GPU")
    if simulated and not _core.simulated():
        os.execve(sys.executable, sys.orig_argv, launch.environment(simulated=True))

    grid = _grid(parser, options)
    processes.context.set_forkserver_preload(["torch", "benchmarks.latency"])
    results: dict[str, Any] = {
        "schema_version": SCHEMA_VERSION,
        "environment": doctor.findings() | {"cores": len(os.sched_getaffinity(0))},
        "arguments": sys.argv[1:],
        "latency": [],
        "overhead": {},
        "scale": [],
    }
    try:
        _measure(grid, options, results)
    finally:  # What was measured before Ctrl-C or an error is kept.
        _report(results, options.out)
    failed = any(map(latency.failed, results["latency"]))
    return int(failed or results.get("gpu_tests", {}).get("exit_code", 0) != 0)


if __name__ == "__main__":
    sys.exit(main())
