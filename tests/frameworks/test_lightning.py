"""The real Lightning and NeMo. They compute on the CPU, beside NCCL on the simulated device."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import nccl_teardown as nt
from support import docs, rank
from support.launcher import NCCL_LOG

SET_UP = docs.example("Lightning and NeMo")

pytestmark = [
    pytest.mark.framework("lightning.pytorch", "pytorch_lightning"),
    pytest.mark.xdist_group("lightning"),
]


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
        assert not any(process.messages for process in job)


@pytest.mark.slow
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


def test_one_process_alone_is_left_as_it_is(launcher_with):
    def main(set_up):
        names, stock = {}, dist.destroy_process_group
        exec(set_up, names)
        names["callbacks"][0].setup(None, None, "fit")
        assert dist.destroy_process_group is stock and signal.getsignal(15) is signal.SIG_DFL

    launcher = launcher_with("torch", "lightning.pytorch", "pytorch_lightning")
    launcher(main, size=1, set_up=SET_UP).succeed()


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
    assert job.codes == [1] and "[rank 1]: the job failed" in job[0].err, job
    assert "ZeroDivisionError" in job[0].err


@pytest.mark.slow
@pytest.mark.parametrize("case", ["callback", "runner-too"])
def test_a_rank_that_fails_with_stuck_work_aborts_only_after_lightnings_hooks(launcher_with, case):
    def main(set_up):
        import lightning.pytorch as pl

        class Model(pl.LightningModule):
            def training_step(self, batch, index):
                torch.cuda.set_device(rank.index)
                dist.all_reduce(rank.tensor())
                if rank.index == 0:
                    rank.idle()
                rank.stall()
                raise RuntimeError("bad batch")

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

        class Saver(pl.callbacks.Checkpoint):
            def on_exception(self, *arguments):
                with open("1.nccl") as log:
                    rank.note(saw_an_abort="Abort COMPLETE" in log.read())

        names, model = {}, Model()
        model.layer = torch.nn.Linear(2, 1)
        exec(set_up, names)
        trainer = pl.Trainer(
            accelerator="cpu",
            devices=2,
            strategy=pl.strategies.DDPStrategy(process_group_backend="cpu:gloo,cuda:nccl"),
            logger=False,
            callbacks=[*names["callbacks"], Saver()],
        )
        trainer.fit(model, torch.utils.data.DataLoader(torch.ones(8, 2)))

    launcher = launcher_with("torch", "lightning.pytorch", "pytorch_lightning")
    runner = ["--peer-timeout=4"] if case == "runner-too" else None
    set_up = SET_UP.replace("TeardownCallback()", "TeardownCallback(peer_timeout=4)")
    job = launcher(main, runner=runner, env=NCCL_LOG, set_up=set_up).wait(120)
    assert job[0].code == 1 and "rank 1 failed: RuntimeError: bad batch" in job[0].err, job
    assert (job[1].code, job[1].notes, job[1].frees) == (1, {"saw_an_abort": False}, ["Abort"]), job


def test_an_exception_that_the_program_catches_is_no_failure(launcher_with):
    def main(set_up):
        import contextlib

        import lightning.pytorch as pl

        class Model(pl.LightningModule):
            def training_step(self, batch):
                raise MemoryError("the batch is too large")

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())

        names, model = {}, Model()
        model.layer = torch.nn.Linear(2, 1)
        exec(set_up, names)
        nt.before_teardown(lambda: rank.note(published=True))
        trainer = pl.Trainer(
            accelerator="cpu", devices=2, barebones=True, callbacks=names["callbacks"]
        )
        with contextlib.suppress(MemoryError):
            trainer.fit(model, torch.utils.data.DataLoader(torch.ones(8, 2)))

    launcher = launcher_with("torch", "lightning.pytorch", "pytorch_lightning")
    for process in launcher(main, set_up=SET_UP).succeed(100):
        assert process.notes == {"published": True} and "aborted" not in process.err, process


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["success", "exception", "SIGTERM"])
def test_ranks_that_lightning_starts_itself(launcher_with, ending):
    def main(set_up, ending):
        import lightning.pytorch as pl

        class Model(pl.LightningModule):
            def training_step(self, batch, index):
                if (ending, self.global_rank, index) == ("exception", 1, 1):
                    raise RuntimeError("bad batch")
                if (ending, self.global_rank, index) == ("SIGTERM", 0, 1):
                    time.sleep(1)  # Lightning's handler broadcasts, and rank 1 is in an all-reduce.
                    os.kill(os.getpid(), signal.SIGTERM)
                return self.layer(batch).sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

        if os.environ.pop("RANK", None):  # The first process, which has no launcher but Lightning.
            del os.environ["LOCAL_RANK"], os.environ["WORLD_SIZE"]
        names, model = {}, Model()
        model.layer = torch.nn.Linear(2, 1)
        exec(set_up, names)
        options = {"logger": False, "enable_checkpointing": False, "callbacks": names["callbacks"]}
        trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **options)
        trainer.fit(model, torch.utils.data.DataLoader(torch.ones(8, 2)))

    launcher = launcher_with("torch", "lightning.pytorch", "pytorch_lightning")
    runner = [] if ending == "SIGTERM" else None
    job = launcher(main, size=1, runner=runner, set_up=SET_UP, ending=ending).wait(100)
    assert job.until(lambda: not job.leftovers(), 40), job
    # Every 5 s Lightning looks for a child that has failed, and then kills the parent too.
    was_reaped = ending == "exception" and "terminated with code 1. Forcefully" in job[0].err
    code = -signal.SIGKILL if was_reaped else {"success": 0, "exception": 1, "SIGTERM": 1}[ending]
    assert job.codes == [code], job
    assert ("RuntimeError: bad batch" in job[0].err) == (ending == "exception"), job
