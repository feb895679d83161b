"""Ordinary training loops run on the simulated device, and are torn down healthy and stuck."""

import pytest
import torch
import torch.distributed as dist

import nccl_teardown as nt
from support import rank
from support.launcher import NCCL_LOG, QUIET_WATCHDOG, ROOT, SEPARATE_HOSTS

pytestmark = pytest.mark.xdist_group("training")


@pytest.fixture
def ranks(launcher_with):
    return launcher_with("torch", "torch._dynamo", "torch.distributed.pipelining")


@pytest.mark.parametrize("stuck", [False, True], ids=["healthy", "stuck"])
@pytest.mark.parametrize("env", [{}, SEPARATE_HOSTS | QUIET_WATCHDOG], ids=["one-host", "hosts"])
def test_a_pipeline_parallel_job(ranks, env, stuck):
    script, arguments = ROOT / "examples" / "pipeline.py", ["--stuck"] * stuck
    for process in ranks(script, size=3, env=env | NCCL_LOG, args=arguments).succeed(120):
        assert ("1 aborted" if stuck else "1 destroyed") in process.out, process
        assert set(process.frees) == {"Abort" if stuck else "Destroy"}
        assert "not modelled" not in process.err


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_data_parallel_training(ranks, wrapper):
    def main(wrapper):
        from torch import nn
        from torch.distributed.fsdp import fully_shard

        rank.init("nccl")
        model = nn.Sequential(
            nn.Conv2d(3, 4, 3, padding=1),
            nn.BatchNorm2d(4),
            nn.Flatten(2),
            nn.TransformerEncoderLayer(16, 2, 16, batch_first=True),
            nn.Flatten(),
            nn.Linear(64, 8),
        ).cuda()
        model = (
            nn.parallel.DistributedDataParallel(model) if wrapper == "ddp" else fully_shard(model)
        )
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(3):
            images, labels = torch.randn(2, 3, 4, 4).cuda(), torch.tensor([0, 1]).cuda()
            with torch.autocast("cuda", torch.bfloat16, enabled=step == 2):
                loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        assert dist.group.WORLD._get_sequence_number_for_group() > 3
        assert nt.destroy_process_group().clean

    for process in ranks(main, wrapper=wrapper).succeed(120):
        assert "not modelled" not in process.err, process
