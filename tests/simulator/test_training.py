"""Ordinary training loops run on the simulated device, and are torn down healthy and stuck."""

import os

import pytest
import torch
import torch.distributed as dist

import nccl_teardown as nt
from nccl_teardown._cli.simulate import pace
from support import rank
from support.launcher import NCCL_LOG, QUIET_WATCHDOG, ROOT, SEPARATE_HOSTS

pytestmark = pytest.mark.xdist_group("training")


@pytest.fixture
def ranks(launcher_with):
    return launcher_with("torch", "torch._dynamo", "torch.distributed.pipelining")


@pytest.mark.slow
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


def gpu_bound_loop(kind, trouble):
    """It knows nothing of the switches, or of this library."""
    from torch import nn
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    rank.init("nccl")
    model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16)).cuda()
    batch = torch.empty(4, 16, device="cuda")
    if kind == "pipeline":
        shapes = [torch.empty_like(batch[:2], requires_grad=g) for g in (rank.index > 0, True)]
        stage = PipelineStage(model, rank.index, rank.size, batch.device, *shapes)
        schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
    else:
        model = nn.parallel.DistributedDataParallel(model) if kind == "ddp" else fully_shard(model)
    optimizer = torch.optim.SGD(model.parameters())
    for step in range(4):
        if step == 3 and rank.index == 0 and trouble:
            return os.stat("absent") if trouble == "raises" else None
        if kind != "pipeline":
            model(batch).sum().backward()
        elif rank.index == 0:
            schedule.step(batch)
        else:
            schedule.step(target=batch if rank.index == rank.size - 1 else None)
        optimizer.step()
    rank.note(device_is_behind=not torch.cuda.current_stream().query())
    if trouble:
        torch.cuda.synchronize()
        rank.note(went_on=True)


GPU_BOUND = pace(kernel_time=0.03, collective_time=0.05, launch_queue=32) | NCCL_LOG


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ddp", "fsdp2", "pipeline"])
def test_a_gpu_bound_loop_is_drained_and_destroyed_under_the_runner(ranks, kind):
    job = ranks(gpu_bound_loop, env=GPU_BOUND, runner=[], kind=kind, trouble=None).succeed(120)
    for process in job:
        assert process.notes["device_is_behind"]
        assert set(process.frees) == {"Destroy"} and not process.messages, process


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "trouble"), [("fsdp2", "raises"), ("pipeline", "stops early")])
def test_a_gpu_bound_loop_that_is_stuck_is_ended_under_the_runner(ranks, kind, trouble):
    """Under torchrun, whose signal is what ends a rank that is blocked with the GIL held."""
    job = ranks.on_nodes(gpu_bound_loop, [3], env=GPU_BOUND, runner=[], kind=kind, trouble=trouble)
    assert job.wait(120).codes == [1] and all(process.code for process in job.ranks[1:]), job
    assert job.root_cause(0)[0] == 0 or kind == "pipeline"
    assert not any("went_on" in process.notes for process in job.ranks)
