"""A Slurm cluster of one node, whose files are all in one folder. It needs root."""

import contextlib
import os
import socket
import subprocess
import time

from nccl_teardown._cli.launch import free_port

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=20
NodeName={host} NodeAddr=127.0.0.1 CPUs=8 RealMemory=16000
PartitionName=main Nodes=ALL Default=YES State=UP
"""


@contextlib.contextmanager
def cluster(folder):
    """Gives the variables with which Slurm's commands reach it."""
    host, ports = socket.gethostname().partition(".")[0], [free_port(), free_port()]
    (folder / "slurm.conf").write_text(CONFIGURATION.format(host=host, ports=ports, folder=folder))
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    own = {"SLURM_CONF": str(folder / "slurm.conf")}
    files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed", "log")]
    munged = ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files]

    def ask(*command):
        return subprocess.run(command, env=os.environ | own, capture_output=True, timeout=60).stdout

    def is_up():
        return b"idle" in ask("sinfo", "--noheader", "--format=%t")

    def end_jobs():
        """Their steps would outlive the daemons."""
        ask("scancel", "--partition=main")
        deadline = time.monotonic() + 60
        while ask("squeue", "--noheader"):
            assert time.monotonic() < deadline, "a job outlasts scancel"
            time.sleep(0.2)

    with contextlib.ExitStack() as stack:
        log = stack.enter_context(open(folder / "daemons.log", "w"))
        deadline = time.monotonic() + 60
        for command, is_ready in (
            (munged, (folder / "munge.socket").exists),
            (["slurmctld", "-D"], lambda: True),
            (["slurmd", "-D"], is_up),
        ):
            daemon = subprocess.Popen(command, env=os.environ | own, stdout=log, stderr=log)
            stack.callback(daemon.wait, 30)
            stack.callback(daemon.kill)
            while not is_ready():
                assert time.monotonic() < deadline, (folder / "daemons.log").read_text()
                time.sleep(0.2)
        stack.callback(end_jobs)
        yield own
