"""Megatron's `pretrain` and its own checkpoints, with a tiny GPT on two ranks, under torchrun on
the simulated device."""

import json
import os
import shutil

import pytest

from support import docs, endings

pytestmark = pytest.mark.heavy

TRAIN = """
import os, torch, torch.distributed as dist
from megatron.core.enums import ModelType
from megatron.training import dist_signal_handler, pretrain
from megatron.training.argument_utils import pretrain_cfg_container_from_args
from megatron.training.arguments import parse_and_validate_args
from megatron.training.global_vars import get_train_state, set_run_config
from support import endings

{recipe}

def datasets(sizes):
    return torch.zeros(sizes[0], 4, dtype=torch.long), None, None

def forward(batches, model):
    if get_train_state().iteration == 2:
        for group in list(dist.distributed_c10d._world.pg_map):
            dist.distributed_c10d._set_pg_timeout(endings.group_timeout(), group)
        endings.start_save() if dist.get_rank() == 0 else None
        endings.happen(dist.get_rank())
    tokens = next(batches).cuda()
    mask = torch.zeros(1, 1, 4, 4, dtype=torch.bool, device="cuda")
    return model(tokens, tokens, mask, labels=tokens), lambda losses: (losses.sum(), {{}})

if __name__ == "__main__":
    config = pretrain_cfg_container_from_args(parse_and_validate_args(
        args_defaults=dict(train_iters=endings.steps())))
    config.dist.distributed_backend = "cpu:gloo,cuda:nccl"  # Object collectives need values.
    if config.train.exit_signal_handler:  # Its own refuses a world with two backends.
        dist_signal_handler.get_device = lambda local_rank: torch.device("cuda")
    set_run_config(config)
    try:
        pretrain(config, datasets, ModelType.encoder_or_decoder, forward)
    finally:
        print("the world is left:", dist.is_initialized())
"""
FLAGS = (
    "--num-layers 2 --hidden-size 16 --num-attention-heads 2 --seq-length 4 "
    "--max-position-embeddings 4 --tokenizer-type NullTokenizer --vocab-size 32 "
    "--micro-batch-size 2 --lr 0.001 --num-workers 0 --eval-iters 0 --eval-interval 10000 "
    "--save saved --save-interval 2 "
    # There is no Transformer Engine and no Apex.
    "--transformer-impl local --no-gradient-accumulation-fusion --no-masked-softmax-fusion "
    "--no-persist-layer-norm --no-rope-fusion "
    # These look at values.
    "--no-check-for-nan-in-loss-and-grad --rerun-mode disabled "
    # That check unpickles a tensor, which megatron-core 0.21 makes fail on torch 2.16.
    "--no-ckpt-load-validate-sharding-integrity"
)


def pretrain(folder, ending, flags=""):
    (folder / "train.py").write_text(TRAIN.format(recipe=docs.example("megatron-core")))
    # pretrain runs make for its dataset helpers. The wheel has them built, and has no Makefile.
    (folder / "make").symlink_to(shutil.which("true"))
    command = [*endings.torchrun(), "-m", "nccl_teardown", "run", "train.py"]
    env = {"TORCH_COMPILE_DISABLE": "1", "PATH": f"{folder}:{os.environ['PATH']}"}
    command += f"{FLAGS} {flags}".split()
    ended = endings.run(command, folder, ending, env=env, simulated=True, limit=240)
    assert "the world is left: True" not in ended.output, ended
    assert "not modelled" not in ended.output, ended
    return ended


def clean(folder):
    return [json.loads(file.read_text())["clean"] for file in folder.glob("reports/rank-*")]


def last_saved(folder):
    """The iteration that Megatron would resume from. No later checkpoint may have been begun."""
    iteration = int((folder / "saved/latest_checkpointed_iteration.txt").read_text())
    assert max(folder.glob("saved/iter_*")).name == f"iter_{iteration:07}"
    return iteration


@pytest.mark.parametrize("ending", endings.ALL)
def test_megatron_pretrain(tmp_path, ending):
    ended = pretrain(tmp_path, ending)
    ended.check().check_root_cause()
    assert clean(tmp_path) == [ending == "success"] * 2, ended
    if ending == "preempt":
        assert last_saved(tmp_path) >= 2
    else:
        assert last_saved(tmp_path) == (4 if ending == "success" else 2)
    if ending not in ("hang", "preempt"):  # Those end the ranks where they are.
        assert "the world is left: False" in ended.output, ended


def test_megatrons_signal_handler_saves_and_ends_gracefully(tmp_path):
    flags = "--exit-signal-handler --save-interval 10000"
    ended = pretrain(tmp_path, "preempt", flags).check()
    assert "exiting program after receiving SIGTERM" in ended.output, ended
    assert last_saved(tmp_path) > 2 and clean(tmp_path) == [True] * 2, ended


def test_megatron_resumes_from_the_checkpoint_of_a_planned_exit(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    for folder, flags, iteration in [
        (first, "--exit-interval 3", 3),
        (second, "--load ../first/saved", 4),
    ]:
        folder.mkdir()
        ended = pretrain(folder, "success", flags)
        assert (ended.code, last_saved(folder), clean(folder)) == (0, iteration, [True] * 2), ended
    assert len(list(second.glob("saved/iter_*"))) == 1
