"""NCCL_TEARDOWN=on under each launcher, with a command and a script that do not name us. Gloo."""

import os
import signal
import sys

import pytest

from nccl_teardown._cli.launch import free_port
from support import endings

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("only_loopback")]
TRAIN = "from support import endings\n\nendings.train()\n"
LIGHTNING = """import lightning, torch
from lightning.pytorch.strategies import DDPStrategy
from support import endings

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2)

    def training_step(self, batch, step):
        if step == 2:
            endings.start_save() if self.global_rank == 0 else None
            endings.happen(self.global_rank)
        endings.time.sleep(0.05)
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

strategy = DDPStrategy(timeout=endings.group_timeout())
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, **quiet)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(2 * endings.steps(), 2)))
"""


def command_of(launcher, folder):
    port = free_port()
    if launcher == "accelerate":
        place = ["--main_process_ip=127.0.0.1", f"--main_process_port={port}"]
        return ["accelerate", "launch", "--multi_gpu", "--num_processes=2", *place]
    if launcher == "deepspeed":
        (folder / "hosts").write_text("127.0.0.1 slots=2\n")
        place = ["--master_addr=127.0.0.1", f"--master_port={port}"]
        return ["deepspeed", "--hostfile=hosts", "--no_ssh_check", *place]
    return [sys.executable] if launcher == "lightning" else endings.torchrun()


@pytest.mark.parametrize("ending", endings.ALL)
@pytest.mark.parametrize("launcher", ["torchrun", "accelerate", "deepspeed", "lightning"])
def test_it_ends_as_under_the_runner(tmp_path, launcher, ending):
    def signal_all(process):
        """These two pass no signal on, and a scheduler signals every process."""
        os.killpg(process.pid, signal.SIGTERM)

    (tmp_path / "train.py").write_text(LIGHTNING if launcher == "lightning" else TRAIN)
    is_torchruns = launcher in ("torchrun", "accelerate")
    ended = endings.run(
        [*command_of(launcher, tmp_path), "train.py"],
        tmp_path,
        ending,
        env={"NCCL_TEARDOWN": "on", "DS_ACCELERATOR": "cpu"},
        preempt=None if is_torchruns else signal_all,
    )
    if (launcher, ending) == ("lightning", "preempt"):
        # Its handler leads to an exit with 0, unless the broadcast that it makes deadlocks.
        is_stuck = "in a deadlock after a signal" in str(ended.explained()["ranks"])
        assert ended.is_saved and ended.code == int(is_stuck), ended
        return
    ended.check()
    if is_torchruns:
        ended.check_root_cause()
    elif launcher == "deepspeed" and ending != "preempt":
        assert ended.code == endings.CODES[ending], ended
