"""The launchers' own results for each ending, with the recipes from the docs, on Gloo."""

import os
import re
import signal
import sys

import pytest

from nccl_teardown._cli.launch import free_port
from support import docs, endings, slurm
from support.launcher import run

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("only_loopback")]
each_ending = pytest.mark.parametrize("ending", endings.ALL)
PAGE = "docs/clusters.md"
TRAIN = "from support import endings\n\nendings.train()\n"
# What a script does under a launcher that does not set torch's variables.
OWN_VARIABLES = """import os
os.environ.update(RANK=os.environ[{rank!r}], WORLD_SIZE="2")
os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="{port}")
"""


@pytest.fixture(scope="module")
def cluster(only_loopback, tmp_path_factory):
    with slurm.cluster(tmp_path_factory.mktemp("slurm")) as variables:
        yield variables


def write_script(folder, rank):
    (folder / "train.py").write_text(OWN_VARIABLES.format(rank=rank, port=free_port()) + TRAIN)


@each_ending
def test_deepspeed(tmp_path, ending):
    first = "import sys\nassert sys.argv[1].startswith('--local_rank=')\n"
    (tmp_path / "train.py").write_text(first + TRAIN)
    (tmp_path / "hosts").write_text("127.0.0.1 slots=2\n")
    launcher, *recipe = docs.command("DeepSpeed", PAGE)
    own = ["--hostfile=hosts", "--no_ssh_check", "--master_addr=127.0.0.1"]
    command = [launcher, *own, f"--master_port={free_port()}", *recipe]
    # The deepspeed command passes no signal on, so this one goes to its whole process group.
    options = {
        "env": {"DS_ACCELERATOR": "cpu"},
        "preempt": lambda p: os.killpg(p.pid, signal.SIGTERM),
    }
    ended = endings.run(command, tmp_path, ending, **options).check()
    assert ending == "preempt" or ended.code == endings.CODES[ending], ended
    # It prints the last rank's command whichever has failed, so only its code can be checked.


@each_ending
def test_mpirun(tmp_path, ending):
    write_script(tmp_path, "OMPI_COMM_WORLD_RANK")
    launcher, *recipe = docs.command("Open MPI", PAGE)
    loopback = ["--mca", "oob_tcp_if_include", "lo"]
    command = [launcher, "--allow-run-as-root", "--oversubscribe", *loopback, *recipe]
    # It waits this delay before its SIGTERM and again after it, so the save spans the signal.
    delay = {"OMPI_MCA_odls_base_sigkill_timeout": "6", "SAVE_SECONDS": "8"}
    ended = endings.run(command, tmp_path, ending, env=delay if ending == "preempt" else {}).check()
    if ending not in ("success", "preempt"):
        named = re.search(r"Process name: \[\[\d+,\d+\],(\d+)\]", ended.output)
        assert (ended.code, named and int(named[1])) == (endings.CODES[ending], 1), ended


@each_ending
@pytest.mark.parametrize("kill", [[], ["--kill-on-bad-exit"]], ids=["default", "kill"])
def test_srun(cluster, tmp_path, ending, kill):
    def cancel(process):
        assert run("scancel", "--name", tmp_path.name, env=cluster).returncode == 0

    write_script(tmp_path, "SLURM_PROCID")
    launcher, *recipe = docs.command("Slurm", PAGE)
    recipe = [word for word in recipe if word != "--kill-on-bad-exit"]
    command = [launcher, f"--job-name={tmp_path.name}", *kill, *recipe]
    ended = endings.run(command, tmp_path, ending, env=cluster, preempt=cancel).check()
    if ending not in ("success", "preempt"):
        first = re.search(r"tasks? ([\d,-]+): Exited with exit code (\d+)", ended.output)
        assert (ended.code, first[1]) == (endings.CODES[ending], "1"), ended


def test_doctor_asks_slurm_for_its_delay(cluster):
    output = run(sys.executable, "-m", "nccl_teardown", "doctor", env=cluster).stdout
    assert "preempt_timeout is 25 s, but Slurm sends SIGKILL 20 s after SIGTERM," in output


SUBMIT = """
import os, pathlib, subprocess, time, submitit
from support import endings

def train():
    submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False)
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    endings.train()

{recipe}
executor = submitit.SlurmExecutor("logs")
executor.update_parameters(ntasks_per_node=2, time=10, job_name=endings.folder().name)
job = executor.submit(main)
while subprocess.check_output(["squeue", "--noheader", "--name", endings.folder().name]):
    time.sleep(0.5)  # job.wait() would ask Slurm's accounting, which this cluster lacks.
print(*(log.read_text() for log in pathlib.Path("logs").glob("*.err")))
job.task(0).result()
"""


@each_ending
def test_submitit(cluster, tmp_path, ending):
    def warn(process):
        command = ["scancel", "--signal=USR2", "--name", tmp_path.name]
        assert run(*command, env=cluster).returncode == 0

    (tmp_path / "submit.py").write_text(SUBMIT.format(recipe=docs.example("submitit", PAGE)))
    command = [sys.executable, "submit.py"]
    ended = endings.run(command, tmp_path, ending, env=cluster, preempt=warn)
    result = ended.check(reports=False).output.partition("FailedJobError")[2]
    assert ending in ("success", "preempt") or re.search(endings.DIAGNOSES[ending], result), ended
    assert ending != "exit" or "task 1: Exited with exit code 7" in ended.output, ended
