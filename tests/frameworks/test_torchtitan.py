"""torchtitan's own trainer, Llama and FSDP2 under torchrun, on the simulated device."""

import json

import pytest

from support import docs, endings

pytestmark = pytest.mark.heavy

# Only the data and its tokenizer are the test's, and the weights are left as they are.
RECIPE = """
import dataclasses, itertools
import torch
from support import endings
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

torch.compiler.set_stance("force_eager")  # Triton needs a real driver.
# It draws until the values are in range, and the simulated device computes none.
torch.nn.init._no_grad_trunc_normal_ = lambda tensor, *args, **options: tensor

class Tokenizer(BaseTokenizer):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    def __init__(self, config, **options):
        super().__init__()

    encode = decode = get_vocab_size = None

class Data(BaseDataLoader):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        pass

    def __init__(self, config, *, dp_rank, **options):
        self.rank = dp_rank

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass

    def __iter__(self):
        for step in itertools.count():
            if step == 2:
                endings.start_save() if self.rank == 0 else None
                endings.happen(self.rank)
            tokens = torch.arange(16)
            yield TokenizedTrainingMicrobatch(
                input=tokens, labels=tokens, positions=tokens, padding_mask=tokens < 0,
                loss_token_counts=torch.tensor(16), routing_token_counts=torch.tensor([16]))

def tiny():
    config = llama3_debugmodel(seq_len=16)
    config.tokenizer, config.dataloader = Tokenizer.Config(), Data.Config(max_num_documents=4)
    config.training.num_tokens_per_microbatch_per_dp_rank = 16
    config.training.steps = endings.steps()
    config.comm.train_timeout_seconds = int(endings.group_timeout().total_seconds())
    return config
"""


@pytest.mark.parametrize("ending", endings.ALL)
def test_torchtitan(tmp_path, ending):
    (tmp_path / "recipe.py").write_text(RECIPE)
    command = [*endings.torchrun(), *docs.recipe("torchtitan"), "--module=recipe", "--config=tiny"]
    ended = endings.run(command, tmp_path, ending, simulated=True)
    ended.check().check_root_cause()
    reports = [json.loads(file.read_text()) for file in tmp_path.glob("reports/rank-*")]
    assert [report["clean"] for report in reports] == [ending == "success"] * 2
