"""How long each launcher here waits between SIGTERM and SIGKILL."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import subprocess
from dataclasses import dataclass

from .._base import launchers, timing
from .._base.launchers import Launcher

_ASKING_LIMIT = 5.0  # scontrol goes on trying for much longer if Slurm's controller is down.


@dataclass(frozen=True)
class KillDelay:
    launcher: str
    seconds: float
    setting: str  # What changes it, if anything does.
    assumed: bool = False  # Whether this is only the launcher's default.


def _from_variable(launcher: str, variable: str, default: float, setting: str) -> KillDelay:
    given = launchers.number(variable)
    return KillDelay(launcher, default if given is None else given, setting, given is None)


def _slurm() -> KillDelay:
    try:
        command = ["scontrol", "show", "config"]
        answer = subprocess.run(command, capture_output=True, timeout=_ASKING_LIMIT).stdout
    except (OSError, subprocess.TimeoutExpired):
        answer = b""
    found = re.search(rb"(?m)^KillWait\s*=\s*(\d{1,9})", answer)
    seconds = int(found[1]) if found else timing.LAUNCHER_KILL_DELAY
    return KillDelay("Slurm", seconds, "KillWait in slurm.conf", not found)


def _of(launcher: Launcher) -> KillDelay:
    if launcher is Launcher.TORCHRUN:
        variable = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
        return _from_variable("torchrun", variable, timing.LAUNCHER_KILL_DELAY, variable)
    if launcher is Launcher.MPIRUN:
        variable = "OMPI_MCA_odls_base_sigkill_timeout"
        return _from_variable("mpirun", variable, timing.MPIRUN_KILL_DELAY, variable)
    if launcher is Launcher.DEEPSPEED:
        return KillDelay("DeepSpeed", timing.LAUNCHER_KILL_DELAY, "")
    return _slurm()


def _installed() -> list[Launcher]:
    found = {
        Launcher.TORCHRUN: True,
        Launcher.DEEPSPEED: importlib.util.find_spec("deepspeed"),
        Launcher.MPIRUN: shutil.which("ompi_info"),
        Launcher.SRUN: shutil.which("scontrol"),
    }
    return [launcher for launcher, is_here in found.items() if is_here]


def find() -> list[KillDelay]:
    """Of the launchers that started this process. If none did, of those that are installed."""
    delays = [_of(launcher) for launcher in launchers.around(os.environ) or _installed()]
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        setting = "the pod's terminationGracePeriodSeconds"
        delays.append(KillDelay("Kubernetes", timing.LAUNCHER_KILL_DELAY, setting, assumed=True))
    return delays


def warning(delay: KillDelay, preempt_timeout: float) -> str | None:
    if preempt_timeout <= delay.seconds:
        return None
    source = f"{delay.launcher} sends SIGKILL {delay.seconds:g} s after SIGTERM"
    remedy = f", or raise {delay.setting}" if delay.setting else ""
    return (
        f"preempt_timeout is {preempt_timeout:g} s, but {source}{' by default' * delay.assumed}, "
        f"which can cut a save short. Lower preempt_timeout{remedy}."
    )
