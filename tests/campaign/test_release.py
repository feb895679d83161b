"""Training, leaks and faults across cycles of release and rebuild, on the simulated device."""

import itertools
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import nccl_teardown as nt
from nccl_teardown._cli.simulate import RANKS_PER_HOST
from support import rank
from support.launcher import ROOT

pytestmark = pytest.mark.slow
# Where in the two calls a rank is struck: before the first call of that function.
STEPS = {
    "connect": "_recovery.attempt.Attempt._build",
    "free": "_teardown.teardown.GroupTeardown._start_frees",
    "gather": "_store.rendezvous.Rendezvous.gather",
    "confirm": "_torch.blueprint.Blueprint.carrier_of",
    "drain": "_teardown.teardown.GroupTeardown._open_ballots",
    "agree": "_teardown.teardown.GroupTeardown._agree",
    "put aside": "_torch.releases.Releases.put_aside",
    "put in": "_recovery.attempt.Attempt._put_in",
}
FAULTS = [
    (step, ("frozen", "killed", "late")[(turn + index) % 3])
    for turn, (index, step) in itertools.product(range(3), enumerate(STEPS))
]


def pytest_generate_tests(metafunc):
    if "fault" in metafunc.fixturenames:
        count = metafunc.config.getoption("release_faults")
        metafunc.parametrize(("step", "fault"), FAULTS[:count])


@pytest.fixture
def trainers(launcher_with):
    return launcher_with("torch", "torch._dynamo", "torch.distributed.pipelining")


@pytest.mark.xdist_group("release")
def test_ddp_fsdp2_and_a_pipeline_train_across_cycles_on_two_hosts(trainers):
    def main():
        import pytest
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

        def layer():
            return torch.nn.Linear(8, 8).cuda()

        rank.init("nccl")
        mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("pp", "dp"))
        ddp = torch.nn.parallel.DistributedDataParallel(layer())
        fsdp, x = fully_shard(layer(), mesh=mesh["dp"]), torch.ones(4, 8, device="cuda")
        place, device = mesh.get_local_rank("pp"), torch.device("cuda", rank.index)
        shapes = [
            torch.empty(2, 8, device=device, requires_grad=grad) for grad in (place > 0, True)
        ]
        stage = PipelineStage(
            staged := layer(), place, 2, device, *shapes, group=mesh["pp"].get_group()
        )
        schedule = ScheduleGPipe(stage, 2, loss_fn=lambda output, _: output.sum())
        for cycle in range(3):
            for model in (ddp, fsdp):
                model(x).sum().backward()
            schedule.step(x) if place == 0 else schedule.step(target=x)
            for model in (ddp, fsdp, staged):
                assert all(parameter.grad is not None for parameter in model.parameters())
                model.zero_grad()
            assert dist.group.WORLD._get_sequence_number_for_group() > 0
            assert all(hasattr(parameter, "to_local") for parameter in fsdp.parameters())
            loss = fsdp(x).sum() if cycle == 0 and hasattr(fsdp, "reset_iter_state") else None
            report = nt.release()
            assert report.clean and len(report.results) == 3, report
            if loss is not None:
                with pytest.raises(nt.ReleasedError):
                    loss.backward()
            if cycle == 1 and rank.index == 0:  # DDP would never recover from this by itself.
                with pytest.raises(nt.ReleasedError):
                    ddp(x).sum().backward()
            if cycle < 2:
                nt.rebuild()

    for process in trainers(main, size=4, runner=[], env={RANKS_PER_HOST: "2"}).succeed(200):
        assert process.messages == [], process


@pytest.mark.xdist_group("release")
def test_the_example_takes_turns(trainers):
    for process in trainers(ROOT / "examples" / "colocated.py", runner=[]).succeed(120):
        assert process.out.count("bytes back") == 4 and process.messages == [], process


def test_cycles_leak_nothing(ranks, request):
    def main(cycles):
        def held():
            time.sleep(2)  # For the keys to be deleted, and the destructors to end.
            rank.meet()
            passing = ("nt-", "nccl-clock")
            threads = sum(not name.startswith(passing) for name in rank.thread_names())
            ours = min(len(rank.thread_names()) for _ in range(20) if not time.sleep(0.02))
            # The news is a ring of 64, which fills as ranks wait for each other, with their beats.
            keys = [key for key in store.list_keys() if "/news/" not in key and "/beat/" not in key]
            print(keys)
            found = [threads, ours, len(os.listdir("/proc/self/fd")), len(keys)]
            rank.meet()
            return [*found, rank.live_blocks(), torch.cuda.mem_get_info()[0]]

        def cycle(count):
            for _ in range(count):
                assert nt.release().clean
                nt.rebuild()
                dist.all_reduce(values := torch.ones(8, device="cuda"))
                assert values.tolist() == [2] * 8
                (dist.send if rank.index else dist.recv)(values, 1 - rank.index)

        rank.init("nccl")
        store = dist.distributed_c10d._get_default_store()
        cycle(2)
        before = held()
        cycle(cycles)
        rank.note(before=before, after=held())

    cycles = request.config.getoption("release_cycles")
    for process in ranks(main, runner=[], cycles=cycles).succeed(100 + 3 * cycles):
        print(process.notes)
        (*counts, free), (*counts_after, free_after) = process.notes.values()
        assert all(after <= before for before, after in zip(counts, counts_after, strict=True))
        assert free_after >= free


def test_a_rank_that_is_struck_in_any_step_hangs_nobody(ranks, step, fault):
    def main(place, fault):
        import pkgutil

        def strike(*args, **kwargs):
            setattr(owner, name, original)
            rank.note(struck=True)
            if fault == "late":
                time.sleep(7)
            else:
                os.kill(os.getpid(), signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
            return original(*args, **kwargs)

        def timed(call):
            began = time.monotonic()
            try:
                call(timeout=5)
            except nt.TeardownError as error:
                rank.note(error=str(error))
            rank.note(**{call.__name__: time.monotonic() - began})

        nt.install()
        rank.init("nccl")
        where, _, name = place.rpartition(".")
        original = getattr(owner := pkgutil.resolve_name(f"nccl_teardown.{where}"), name)
        if rank.index == 1:
            setattr(owner, name, strike)
        timed(nt.release)
        timed(nt.rebuild)
        if fault != "killed":
            rank.meet()
            time.sleep(3 * (fault == "late"))
            nt.rebuild(timeout=60)
            dist.all_reduce(values := torch.ones(8, device="cuda"))
            assert values.tolist() == [3] * 8
        rank.note(done=True)
        rank.meet() if fault != "killed" else time.sleep(2)
        os._exit(0)

    job = ranks(main, size=3, place=STEPS[step], fault=fault)
    for index in (0, 2):
        assert job.wait_for_note("rebuild", index) < 5 + 3, job
        assert job[index].notes["release"] < 5 + 3, job
    assert job.wait_for_note("struck", 1)
    if fault == "frozen":
        os.kill(job[1].pid, signal.SIGCONT)
    assert job.wait(90).codes == [0, -9 * (fault == "killed"), 0], job
    if step == "gather":
        assert ("rank 1's process is gone" if fault == "killed" else "rank 1 did not come") in (
            job[0].notes["error"]
        )


@pytest.mark.slow
@pytest.mark.xdist_group("release")
def test_an_fsdp2_that_cannot_be_reset_does_not_train_on(trainers):
    def main():
        import pytest
        from torch.distributed.fsdp import FSDPModule, fully_shard

        if hasattr(FSDPModule, "reset_iter_state"):
            del FSDPModule.reset_iter_state  # As before torch 2.14.
        rank.init("nccl")
        model = fully_shard(torch.nn.Linear(8, 8).cuda())
        loss = model(torch.ones(4, 8, device="cuda")).sum()
        nt.release()
        with pytest.raises(nt.ReleasedError):
            loss.backward()
        with pytest.raises(nt.TeardownError, match="make the model again"):
            nt.rebuild()

    trainers(main, runner=[]).succeed(200)
