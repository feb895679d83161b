"""Hugging Face's Trainer fine-tunes a tiny GPT-2 on Gloo, under `accelerate launch`."""

import json

import pytest

from nccl_teardown._cli.launch import free_port
from support import docs, endings

pytestmark = [pytest.mark.slow, pytest.mark.framework("transformers", "accelerate")]

TRAIN = """
import torch, transformers
from support import endings

class Ending(transformers.TrainerCallback):
    def on_train_begin(self, *args, **others):  # On the CPU, the Trainer ignores ddp_timeout.
        torch.distributed.distributed_c10d._set_pg_timeout(endings.group_timeout())

    def on_step_end(self, args, state, control, **others):
        control.should_save = state.global_step == 2

    def on_save(self, args, state, control, **others):
        if args.process_index == 1:
            endings.happen(1)

class SlowDisk(transformers.GPT2LMHeadModel):
    def save_pretrained(self, *args, **options):
        endings.happen(0)
        endings.write_slowly()
        super().save_pretrained(*args, **options)

torch.manual_seed(0)
sizes = dict(n_layer=1, n_head=2, n_embd=16, n_positions=8, vocab_size=32)
model = SlowDisk(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
data = [dict(input_ids=row, labels=row) for row in torch.randint(32, (64, 8))]
args = transformers.TrainingArguments(
    "out", use_cpu=True, ddp_backend="gloo", max_steps=endings.steps(), save_strategy="no",
    report_to="none", disable_tqdm=True)
transformers.Trainer(model, args, train_dataset=data, callbacks=[Ending()]).train()
"""


@pytest.mark.parametrize("ending", endings.ALL)
def test_the_trainer_under_accelerate(tmp_path, ending):
    (tmp_path / "train.py").write_text(TRAIN)
    accelerate, launch, *recipe = docs.command("accelerate", "docs/clusters.md")
    place = ["--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    ended = endings.run([accelerate, launch, *place, *recipe], tmp_path, ending, env=offline)
    ended.check().check_root_cause()
    saved = tmp_path / "out" / "checkpoint-2"
    assert {"model.safetensors", "optimizer.pt"} <= {file.name for file in saved.iterdir()}, ended
    assert json.loads((saved / "trainer_state.json").read_text())["global_step"] == 2
