"""The real Lightning and NeMo. They compute on the CPU, beside NCCL on the simulated device."""

import os
import sys

import pytest
import torch
import torch.distributed as dist

from support import docs, rank
from support.launcher import NCCL_LOG, run

SET_UP = docs.example("Lightning and NeMo")


def train(package, set_up, fail, nemo=False):
    import importlib

    pl = importlib.import_module(package)
    base = importlib.import_module("nemo.core").ModelPT if nemo else pl.LightningModule

    class Model(base):
        def build(self):
            self.layer = torch.nn.Linear(2, 1)
            return self

        def training_step(self, batch, index):
            torch.cuda.set_device(rank.index)
            if fail and index == 1:
                if rank.index == 1:
                    raise RuntimeError("bad batch")
                rank.block()
            dist.all_reduce(rank.tensor())
            torch.cuda.synchronize()
            return self.layer(batch).sum()

        def test_step(self, batch, index):
            self.log("ranks", 1.0, sync_dist=True, reduce_fx="sum", batch_size=1)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

        def setup_training_data(self, config):
            pass

        setup_validation_data = setup_training_data
        list_available_models = classmethod(lambda cls: [])

    names = {}
    exec(set_up, names)
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=pl.strategies.DDPStrategy(process_group_backend="cpu:gloo,cuda:nccl"),
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        callbacks=names["callbacks"],
    )
    config = importlib.import_module("omegaconf").DictConfig({}) if nemo else None
    model = (Model(config, trainer=trainer) if nemo else Model()).build()
    trainer.fit(model, torch.utils.data.DataLoader(torch.ones(8, 2)))
    (metrics,) = trainer.test(model, torch.utils.data.DataLoader(torch.ones(2, 2)))
    rank.note(tested=metrics["ranks"])


def check(job, fail):
    assert job.wait(300).codes == [int(fail)] * 2, job
    if fail:
        assert (
            "rank 1 failed: RuntimeError: bad batch" in job[0].err and "went_on" not in job[0].notes
        )
        assert 'raise RuntimeError("bad batch")' in job[1].err and job[1].frees == ["Abort"]
    else:
        assert all(p.notes["tested"] == 2 and p.frees == ["Destroy"] for p in job), job
        assert not any("nccl-teardown" in process.err for process in job)


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
@pytest.mark.parametrize("fail", [False, True], ids=["fit-then-test", "one-rank-raises"])
def test_lightning(launcher_with, package, fail):
    launcher = launcher_with("torch", "lightning.pytorch", "pytorch_lightning")
    check(launcher(train, env=NCCL_LOG, package=package, set_up=SET_UP, fail=fail), fail)


@pytest.mark.heavy
@pytest.mark.parametrize("fail", [False, True], ids=["fit-then-test", "one-rank-raises"])
def test_nemo(ranks, fail):
    options = {"package": "lightning.pytorch", "set_up": SET_UP, "fail": fail, "nemo": True}
    check(ranks(train, env=NCCL_LOG, **options), fail)


def test_one_process_alone_is_left_as_it_is():
    code = f"""{SET_UP}
import signal, torch.distributed as dist
stock = dist.destroy_process_group
callbacks[0].setup(None, None, "fit")
assert dist.destroy_process_group is stock and signal.getsignal(15) is signal.SIG_DFL
"""
    result = run(sys.executable, "-c", code)
    assert result.returncode == 0, result.stderr


def test_a_forked_rank_that_fails_does_not_wait_for_its_peers(launcher_with):
    def main(set_up):
        import lightning.pytorch as pl

        class Model(pl.LightningModule):
            def training_step(self, batch, index):
                return 1 / 0 if self.global_rank == 1 else rank.idle()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            del os.environ[name]
        names, model = {}, Model()
        model.layer = torch.nn.Linear(2, 1)
        exec(set_up, names)
        options = {"logger": False, "enable_checkpointing": False, "callbacks": names["callbacks"]}
        trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ddp_fork", **options)
        trainer.fit(model, torch.utils.data.DataLoader(torch.ones(8, 2)))

    launcher = launcher_with("torch", "lightning.pytorch", "pytorch_lightning")
    job = launcher(main, size=1, set_up=SET_UP).wait(120)
    assert job.codes == [1] and "ZeroDivisionError" in job[0].err, job
