"""An unedited Hugging Face fine-tune under torchrun gets SIGTERM at a seeded moment, and resumes.

With `--preemptions 50 --also-plain -s`, it prints how each moment ends with and without the runner.
"""

import os
import random
import signal
import time

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.framework("transformers", "accelerate"),
    pytest.mark.xdist_group("fine-tune"),
]


def pytest_generate_tests(metafunc):
    first, count = map(metafunc.config.getoption, ("first_seed", "preemptions"))
    metafunc.parametrize("seed", range(first, first + count))


def fine_tune(out, resume):
    import torch
    import transformers
    from transformers.trainer_utils import get_last_checkpoint

    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 128, "n_positions": 8, "vocab_size": 8192}
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    )
    data = [{"input_ids": row, "labels": row} for row in torch.randint(8192, (64, 8))]
    newest = get_last_checkpoint(out) if resume else None
    arguments = transformers.TrainingArguments(
        out,
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=int(newest.rpartition("-")[2]) + 1 if resume else 10_000,
        save_steps=3,
        save_total_limit=2,
        report_to="none",
        disable_tqdm=True,
    )
    transformers.Trainer(model, arguments, train_dataset=data).train(resume_from_checkpoint=newest)


def preempt_and_resume(launcher, out, seed, runner):
    """Returns whether the signal came inside a save, and whether the newest checkpoint resumed."""
    dice, options = random.Random(seed), {"env": {"HF_HUB_OFFLINE": "1", "HF_HOME": str(out)}}
    job = launcher.on_nodes(fine_tune, [2], runner=runner, out=str(out), resume=False, **options)
    folder = out / f"checkpoint-{3 * dice.randint(2, 4)}"
    awaited, deadline = (
        folder if seed % 3 else folder / "trainer_state.json",
        time.monotonic() + 200,
    )
    while not awaited.exists():
        assert time.monotonic() < deadline, job
        time.sleep(0.001)
    time.sleep(dice.uniform(0, 0.02 if seed % 3 else 0.4))
    is_inside = any(not (f / "trainer_state.json").exists() for f in out.glob("checkpoint-*"))
    os.kill(job[0].pid, signal.SIGTERM)
    job.wait(60)
    again = launcher.on_nodes(fine_tune, [2], out=str(out), resume=True, **options).wait(200)
    return is_inside, again.codes == [0]


def test_it_resumes_from_its_newest_checkpoint(launcher_with, pytestconfig, tmp_path, seed):
    launcher = launcher_with(
        "torch",
        "transformers.trainer",
        "transformers.models.gpt2.modeling_gpt2",
        "torch.distributed.run",
    )
    if pytestconfig.getoption("also_plain"):
        print(
            "\nplain: inside a save, resumed:",
            *preempt_and_resume(launcher, tmp_path / "a", seed, None),
        )
    is_inside, resumed = preempt_and_resume(launcher, tmp_path / "b", seed, [])
    print("\nrunner: inside a save, resumed:", is_inside, resumed)
    assert resumed
