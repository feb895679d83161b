"""Every code block of the manual runs: here on the simulated device, or in the named test."""

import os
import re
import sys
import time
from pathlib import Path

import pytest

import nccl_teardown as nt
from nccl_teardown._cli.launch import free_port
from support import rank
from support.launcher import RECORDER, ROOT, run

PAGES = [ROOT / "README.md", ROOT / "benchmarks/README.md", *sorted(ROOT.glob("docs/*.md"))]
ELSEWHERE = {
    "README: nccl-teardown": ".ci/run",
    "clusters: accelerate": "tests/frameworks/test_hugging_face.py",
    "clusters: DeepSpeed": "tests/frameworks/test_launchers.py",
    "clusters: Open MPI": "tests/frameworks/test_launchers.py",
    "clusters: Slurm": "tests/frameworks/test_launchers.py",
    "clusters: submitit": "tests/frameworks/test_launchers.py",
    "frameworks: megatron-core": "tests/frameworks/test_megatron.py",
    "frameworks: Megatron-Bridge": "tests/frameworks/test_recipes.py",
    "frameworks: Lightning and NeMo": "tests/frameworks/test_lightning.py",
    "frameworks: Ray Train": "tests/frameworks/test_ray.py",
    "frameworks: torchtitan": "tests/frameworks/test_torchtitan.py",
    "frameworks: ms-swift": "tests/frameworks/test_recipes.py",
    "frameworks: Hydra and record": "tests/frameworks/test_wrappers.py",
    "frameworks: MultiProcessTestCase": "tests/frameworks/test_torch_harness.py",
    "recovery: Abort a link and carry on": "tests/recovery/test_release.py",
}
RAW = "me = rank.raw(); tp, dp = me.connect('tp'), me.connect('dp')"
# For each Python block: what comes before it, and what must be true after it.
PYTHON = {
    "README: The low-level calls": ("", "[r.outcome for r in report.results] == BOTH"),
    "api: API reference": ("", "'guard' in nt.__all__"),
    "jobs: Jobs": ("", "job.report.clean and not dist.is_initialized()"),
    "saves: Your own saves": (
        "rank.init(); os.chdir(tempfile.mkdtemp(dir='.')); state = [1]\n"
        "upload = lambda path: (time.sleep(1), torch.load(path))\n"
        "pool = concurrent.futures.ThreadPoolExecutor(); write_final_model = train",
        "[hook.status for hook in nt.destroy_process_group().hooks] == ['finished'] * 2",
    ),
    "saves: Preemption": ("", "pytest.raises(SystemExit, signal.raise_signal, 15).match('143')"),
    "teardown: Raw communicators": ("", "comm.status().phase == 'closed'"),
    "teardown: Polling": (
        f"{RAW}; target, stream = tp, me.streams[tp]; time.sleep(rank.index / 5)\n"
        "me.all_reduce(tp)",
        "me.is_idle(tp) and nt.teardown([tp, dp]).clean",
    ),
    "teardown: Tearing down": (
        f"{RAW}; rank.init()",
        "[r.outcome for r in report.results] == ['destroyed', *BOTH]",
    ),
    "teardown: Without waiting": (RAW, "[r.outcome for r in report.results] == BOTH"),
    "teardown: Process groups": ("", "report.clean and report.results"),
    "recovery: Release and rebuild": (
        "rank.init()",
        "report.freed_bytes > 0 and not train() and nt.destroy_process_group().clean",
    ),
}
# What a shell block's commands print, where the block does not show that.
PRINTS = {
    "README: Benchmarks": "torch destroy",
    "simulator: The simulated device": "destroyed",
}
TRAIN = """
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
print("trained")
"""


def blocks(*languages):
    found = []
    for page in PAGES:
        heading = ""
        for title, language, code in re.findall(
            r"(?ms)^#+ ([^\n]*)|^```(\w*)\n(.*?)^```", page.read_text()
        ):
            heading = title or heading
            if code and (language in languages or not languages):
                found.append((f"{page.stem}: {heading}", language, code))
    return found


def here(*languages):
    cases = [
        pytest.param(name, code, id=f"{name} ({language})")
        for name, language, code in blocks(*languages)
        if name not in ELSEWHERE
    ]
    return pytest.mark.parametrize(("name", "code"), cases)


def test_no_block_is_left_out():
    assert {language for _, language, _ in blocks()} == {"python", "sh", "console", "yaml"}
    for name, test in ELSEWHERE.items():
        (code,) = [code for found, _, code in blocks() if found == name]
        text = (ROOT / test).read_text()
        assert f'"{name.partition(": ")[2]}"' in text or code.splitlines()[-1] in text, name


@here("python")
def test_python(ranks, name, code):
    def main(before, code, after):
        import torch
        import torch.distributed as dist

        def train():
            dist.all_reduce(rank.tensor())

        names = {"train": train, "nt": nt, "time": time, "BOTH": ["destroyed", "aborted"]}
        names |= {"rank": rank, "torch": torch, "dist": dist, "os": os, "sys": sys}
        torch.cuda.set_device(rank.index)
        exec(f"import concurrent.futures, signal, tempfile, pytest\n{before}\n{code}", names)
        assert eval(after, names)

    before, after = PYTHON[name]
    for process in ranks(main, before=before, code=code, after=after).succeed():
        assert not process.messages, process


def shell(script, folder, **variables):
    (folder / "train.py").write_text(TRAIN)
    (folder / "examples").symlink_to(ROOT / "examples")
    variables |= {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": str(free_port()), **RECORDER}
    variables["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    script = re.sub(r"(--nproc-per-node[ =])8", r"\g<1>2", script)
    script = script.replace("bench --counts 16", "bench --repeats 1 --counts 2")
    return run("bash", "-c", script, simulated=True, cwd=folder, env=variables, limit=300)


@pytest.mark.slow
@here("sh")
def test_commands(tmp_path, name, code):
    result = shell(code, tmp_path)
    assert result.returncode == 0 and PRINTS.get(name, "trained") in result.stdout, result


@pytest.mark.slow
@here("console")
def test_commands_and_their_output(tmp_path, name, code):
    script = "\n".join(line[2:] for line in code.splitlines() if line.startswith("$ "))
    # Other tests' jobs are running too, and a person would ask once the job had come to its hang.
    ask = "nccl-teardown status --pid $!"
    wait = f"for _ in $(seq 60); do {ask} | grep -q 'no progress' && break; sleep 1; done"
    result = shell(
        script.replace("nccl-teardown status", f"{wait}; {ask}; kill $!; wait"), tmp_path
    )
    shown = [line for line in code.splitlines() if not line.startswith("$ ")]
    assert shown
    for line in shown:
        pattern = ".*".join(re.escape(part.strip()) for part in line.split("..."))
        assert re.search(pattern, result.stdout + result.stderr), (line, result)


@pytest.mark.slow
@here("yaml")
def test_a_pods_command_and_variables(tmp_path, name, code):
    command = re.search(r"command: \[(.*)\]", code)[1].replace(",", "")
    code = code.replace("/dev/", f"{tmp_path}/")
    variables = dict(re.findall(r'name: (\w+), value: "?([^"}]+)', code))
    result = shell(command.replace("train.py", "examples/failed_rank.py"), tmp_path, **variables)
    assert result.returncode == 1 and "bad batch" in (tmp_path / "termination-log").read_text()
