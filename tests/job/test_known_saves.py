"""Saves that the script does not tell us of. Each gets SIGTERM from inside, as it is pickled."""

import json
import os
import signal
import sys
import time

import pytest
import torch

import nccl_teardown as nt
from support import rank
from support.comparison import WAYS

# Before the way in, so that its names are the originals.
PRELUDE = """
import functools
from torch import save as write
early = functools.partial(write)

class Interrupts:
    def __reduce__(self):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(float(os.environ.get("SAVE_SECONDS", 2)))
        return int, (7,)
"""


def with_prelude(way):
    return WAYS[way] | {"around": PRELUDE + WAYS[way].get("around", "{}")}


@pytest.mark.parametrize("way", list(WAYS))
@pytest.mark.parametrize("name", ["torch.save", "write", "early"])
def test_torch_save_finishes_under_any_name_and_nothing_follows(ranks, way, name):
    def main(name):
        eval(name)(eval("Interrupts()"), "model.pt")
        rank.note(went_on=True)

    job = ranks(main, size=1, name=name, env={"SAVE_SECONDS": "0.6"}, **with_prelude(way)).wait()
    assert job.codes == [-15] and not job[0].notes, job
    assert torch.load(job.folder / "model.pt", weights_only=False) == 7


def test_a_handler_runs_after_the_save_and_not_inside_it(ranks):
    def main():
        signal.signal(
            signal.SIGTERM, lambda *_: sys.exit(torch.load("model.pt", weights_only=False))
        )
        torch.save(eval("Interrupts()"), "model.pt")

    assert ranks(main, size=1, **with_prelude("runner")).wait().codes == [7]


def test_a_save_on_another_thread_outlasts_preempt_timeout(ranks):
    def main():
        import threading

        threading.Thread(
            target=torch.save, args=[eval("Interrupts()"), "m.pt"], daemon=True
        ).start()
        rank.idle()

    job = ranks(main, size=1, **with_prelude("runner") | {"runner": ["--preempt-timeout=1"]}).wait()
    assert job.codes == [-15] and torch.load(job.folder / "m.pt", weights_only=False) == 7, job


def test_a_save_that_sigkill_cuts_off_is_named_with_its_path(ranks):
    def main():
        torch.save(eval("Interrupts()"), "model.pt")

    entry = with_prelude("runner") | {"runner": ["--report-dir=."]}
    job = ranks(main, size=1, env={"SAVE_SECONDS": "100"}, **entry)
    report = job.folder / "rank-0.json"
    assert job.until(lambda: report.exists() and "model.pt" in report.read_text(), 30), job
    job.kill()
    (hook,) = nt.Report.from_dict(json.loads(report.read_text())).hooks
    assert (hook.name, hook.status) == ("torch.save to model.pt", "overran")
    assert "SIGTERM waits for torch.save to model.pt" in job[0].err


def test_a_save_that_raises_stays_the_programs_business(ranks):
    def main():
        import contextlib
        import inspect
        import threading

        class Fails:
            def __reduce__(self):
                time.sleep(1)
                raise OSError("disk full")

        def save():
            with contextlib.suppress(OSError):
                torch.save(Fails(), "model.pt")

        stock = torch.save.__code__, inspect.signature(torch.save)
        with nt.guard() as job:
            assert inspect.signature(torch.save) == stock[1]
            save()
            threading.Thread(target=save).start()
            time.sleep(0.2)
        assert job.report.clean and torch.save.__code__ is stock[0]
        assert not {"safetensors", "transformers", "lightning", "megatron"} & sys.modules.keys()

    assert ranks(main, size=1).succeed()[0].err == ""


def test_a_rank_that_is_behind_still_writes_its_part_of_a_checkpoint(launcher_with):
    def main():
        import torch.distributed.checkpoint as dcp

        rank.init("gloo")
        if rank.index == 1:
            time.sleep(1)
            rank.note(behind=True)
            time.sleep(2)
        dcp.save({f"w{rank.index}": torch.ones(4)}, checkpoint_id="saved")
        rank.note(went_on=True)

    job = launcher_with("torch", "torch.distributed.checkpoint")(main, runner=[])
    job.wait_for_note("behind", 1)
    for process in job:
        os.kill(process.pid, signal.SIGTERM)
    assert job.wait().codes == [-15, -15] and (job.folder / "saved" / ".metadata").exists(), job
    assert not any("went_on" in process.notes for process in job)


@pytest.mark.slow
def test_but_is_not_led_into_one_that_overwrites(launcher_with):
    def main():
        import torch.distributed.checkpoint as dcp

        rank.init("gloo")
        for step in (1, 2):
            if (rank.index, step) == (1, 2):
                time.sleep(1)
                rank.note(behind=os.stat("saved/__0_0.distcp").st_mtime_ns)
                time.sleep(3)
            dcp.save({f"w{rank.index}": torch.ones(4)}, checkpoint_id="saved")

    job = launcher_with("torch", "torch.distributed.checkpoint")(main, runner=[])
    written = job.wait_for_note("behind", 1)
    for process in job:
        os.kill(process.pid, signal.SIGTERM)
    assert job.wait().codes == [-15, -15], job
    assert (job.folder / "saved" / "__0_0.distcp").stat().st_mtime_ns == written


@pytest.mark.parametrize("kind", ["faulthandler", "native", "native first"])
@pytest.mark.slow
def test_a_handler_that_native_code_has_set_keeps_its_signal_after_a_save(ranks, kind):
    def main(kind):
        import ctypes
        import faulthandler
        import inspect

        libc = ctypes.CDLL(None)
        kind == "native first" or nt.install()
        if kind == "faulthandler":
            signal.signal(signal.SIGTERM, lambda *_: None)
            faulthandler.register(signal.SIGTERM, chain=True)
        else:
            libc.signal(signal.SIGTERM, libc.getpid)
        nt.install()
        torch.save(1, "first.pt")
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(1)
        assert "def save(" in inspect.getsource(torch.save)

    ranks(main, size=1, kind=kind).succeed()


def library(*modules):
    return pytest.param(modules[0], marks=[pytest.mark.slow, pytest.mark.framework(*modules)])


@pytest.mark.parametrize(
    "name", [library("safetensors.torch"), library("accelerate"), library("lightning.pytorch")]
)
def test_a_librarys_checkpoint_is_whole(ranks, name):
    def main(name):
        class Interrupted(torch.nn.Linear):
            def state_dict(self, *arguments, **options):
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(1)
                return super().state_dict(*arguments, **options)

        del os.environ["RANK"], os.environ["LOCAL_RANK"], os.environ["WORLD_SIZE"]
        if name == "accelerate":
            import accelerate

            accelerator = accelerate.Accelerator(cpu=True)
            accelerator.prepare(Interrupted(2, 2))
            accelerator.save_state("saved")
        elif name == "safetensors.torch":
            from safetensors.torch import save_file

            class Tensors(dict):
                def items(self):
                    return Interrupted(2, 2).state_dict().items()

            os.mkdir("saved")
            save_file(Tensors(), "saved/model.safetensors")
        else:
            import lightning.pytorch as pl

            trainer, model = pl.Trainer(accelerator="cpu", barebones=True), pl.LightningModule()
            model.layer = Interrupted(2, 2)
            trainer.strategy.connect(model)
            trainer.save_checkpoint("saved/model.ckpt", weights_only=True)
        rank.note(went_on=True)

    job = ranks(main, size=1, runner=[], name=name).wait(200)
    last = {"accelerate": "random_states_0.pkl", "lightning.pytorch": "model.ckpt"}
    assert job.codes == [-15] and not job[0].notes, job
    assert (job.folder / "saved" / last.get(name, "model.safetensors")).stat().st_size > 100


@pytest.mark.slow
@pytest.mark.framework("megatron.core")
def test_every_function_that_is_listed_exists_in_the_installed_libraries(ranks):
    def main():
        import importlib
        import importlib.util
        import operator

        from nccl_teardown._job.known_saves import _KNOWN

        for known in _KNOWN:
            is_absent = importlib.util.find_spec(known.module.partition(".")[0]) is None
            if not (is_absent or known.module.startswith("megatron.bridge")):
                function = operator.attrgetter(known.function)(
                    importlib.import_module(known.module)
                )
                assert "_nccl_teardown" in function.__kwdefaults__, known
                rank.note(**{known.label: True})

    assert "Megatron's checkpoint" in ranks(main, size=1, runner=[]).succeed(300)[0].notes
