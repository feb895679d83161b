"""Megatron's GPT and its pipeline schedule, with two stages of two tensor-parallel ranks each,
under torchrun on the simulated device."""

import json

import pytest

from nccl_teardown._cli.simulate import pace
from support import docs, endings

pytestmark = pytest.mark.heavy

TRAIN = """
import os, torch, torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from support import endings

{recipe}

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
sizes = dict(tensor_model_parallel_size=2, pipeline_model_parallel_size=2)
parallel_state.initialize_model_parallel(**sizes)
tensor_parallel.model_parallel_cuda_manual_seed(0)
config = TransformerConfig(
    num_layers=2, hidden_size=16, num_attention_heads=2, pipeline_dtype=torch.float32, **sizes)
model = GPTModel(
    config, gpt_layer_specs.get_gpt_layer_local_spec(), vocab_size=32, max_sequence_length=4,
    pre_process=parallel_state.is_pipeline_first_stage(),
    post_process=parallel_state.is_pipeline_last_stage()).cuda()
optimizer = torch.optim.SGD(model.parameters())
tokens = torch.zeros(2, 4, dtype=torch.long, device="cuda")
mask = torch.zeros(1, 1, 4, 4, dtype=torch.bool, device="cuda")

def forward(batches, model):
    return model(tokens, tokens, mask, labels=tokens), lambda losses: (losses.sum(), {{}})

for step in range(endings.steps()):
    if step == 2:
        for group in list(dist.distributed_c10d._world.pg_map):
            dist.distributed_c10d._set_pg_timeout(endings.group_timeout(), group)
        endings.start_save() if dist.get_rank() == 0 else None
        endings.happen(dist.get_rank())
    get_forward_backward_func()(
        forward_step_func=forward, data_iterator=None, model=model, num_microbatches=2,
        seq_length=4, micro_batch_size=2)
    assert all(weight.grad is not None for weight in model.parameters())
    optimizer.step()
    print("the device is behind:", not torch.cuda.current_stream().query())
    torch.cuda.synchronize()
parallel_state.destroy_model_parallel()
"""


@pytest.mark.parametrize(
    ("ending", "gpu_bound"),
    [*((ending, False) for ending in endings.ALL), ("success", True), ("exception", True)],
)
def test_megatron_with_pipeline_and_tensor_parallelism(tmp_path, ending, gpu_bound):
    (tmp_path / "train.py").write_text(TRAIN.format(recipe=docs.example("megatron-core")))
    command = [*endings.torchrun(4), "-m", "nccl_teardown", "run", "train.py"]
    env = {"TORCH_COMPILE_DISABLE": "1"} | (pace(0.02, 0.02, 64) if gpu_bound else {})
    ended = endings.run(command, tmp_path, ending, env=env, simulated=True)
    ended.check().check_root_cause()
    assert not gpu_bound or "the device is behind: True" in ended.output
    reports = [json.loads(file.read_text()) for file in tmp_path.glob("reports/rank-*")]
    assert [report["clean"] for report in reports] == [ending == "success"] * 4
