"""Ray Train on Gloo. It makes the world itself, and trains on a thread that is not the main one."""

import os
import re
import signal
import sys
import tempfile

import pytest

from support import docs, endings

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("only_loopback")]

DRIVER = """
import functools, ray, ray.train
from ray.train.torch import TorchConfig, TorchTrainer

def train():
    from support import endings
    endings.train()

ray.init = functools.partial(
    ray.init, num_cpus=4, include_dashboard=False, object_store_memory=10**8)
{recipe}

from support import endings
seconds = int(endings.group_timeout().total_seconds())
TorchTrainer(
    train_func,
    torch_config=TorchConfig(backend="gloo", timeout_s=seconds),
    scaling_config=ray.train.ScalingConfig(num_workers=2),
    run_config=ray.train.RunConfig(storage_path=str(endings.folder() / "runs")),
).fit()
"""


@pytest.mark.parametrize("ending", endings.ALL)
def test_ray_train(tmp_path, ending):
    def signal_workers(driver):
        for file in tmp_path.glob("*.pid"):
            os.kill(int(file.read_text()), signal.SIGTERM)

    (tmp_path / "driver.py").write_text(DRIVER.format(recipe=docs.example("Ray Train")))
    with tempfile.TemporaryDirectory() as short:  # The path of a Unix socket has a limit.
        variables = {"RAY_TMPDIR": short, "RAY_USAGE_STATS_ENABLED": "0", "RAY_DEDUP_LOGS": "0"}
        ended = endings.run(
            [sys.executable, "driver.py"], tmp_path, ending, env=variables, preempt=signal_workers
        )
    result = ended.output.partition("Training failed due to worker errors")[2]
    assert "shutdown timed out" not in ended.output, ended
    if ending == "preempt":  # Ray's own handler ends a worker at once, and with it the save.
        assert ended.code == 1 and "Worker exits unexpectedly by a signal" in result, ended
    else:
        ended.check(reports=False)
        assert ending == "success" or re.search(endings.DIAGNOSES[ending], result), ended
