"""Hydra turns an error into an exit, and `@record` writes an error file of its own."""

import pytest

from support import docs, endings

pytestmark = pytest.mark.heavy

TRAIN = """
import hydra
from support import endings
from torch.distributed.elastic.multiprocessing.errors import record

@record
@hydra.main(version_base=None)
def main(config):
    assert config.size == 3
    endings.train()

main()
"""


@pytest.mark.parametrize("ending", endings.ALL)
def test_hydra_inside_record(tmp_path, ending):
    (tmp_path / "train.py").write_text(TRAIN)
    arguments = [*docs.recipe("Hydra and record"), "+size=3", "hydra.job.chdir=True"]
    ended = endings.run([*endings.torchrun(), *arguments], tmp_path, ending)
    ended.check().check_root_cause()
    summary = ended.output.rpartition("Root Cause")[2]
    assert ending != "exception" or "raised ValueError: bad batch, in happen" in summary, ended
