"""Groups outside torch's registry, and meshes. The NCCL is real, on the simulated device."""

import sys

import pytest
import torch
import torch.distributed as dist

import nccl_teardown as nt
from support import rank
from support.launcher import NCCL_LOG, RECORDER


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["group", "backend", "both"])
@pytest.mark.parametrize("with_world", [False, True])
def test_a_healthy_one_is_destroyed_once(ranks, kind, with_world):
    def main(kind, with_world):
        if with_world:
            rank.init("nccl")
        store = rank.own_store()
        group, backend = rank.stateless(store)
        keys = store.num_keys()
        named = {"group": group, "backend": backend, "both": [backend, group]}[kind]
        report = nt.destroy_process_group(named)
        assert rank.outcomes(report) == [("destroyed", "requested")], report
        for again in (group, backend):
            assert nt.destroy_process_group(again, mode="abort").results == []
        rank.meet()
        assert store.num_keys() == keys
        rank.meet()
        assert len(nt.destroy_process_group().results) == with_world

    for process in ranks(main, env=NCCL_LOG, kind=kind, with_world=with_world).succeed():
        assert process.frees == ["Destroy"] * (1 + with_world) and not process.messages


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_its_members_agree_on_its_own_store(ranks, backend):
    def main(backend):
        store = rank.own_store()
        group, _ = rank.stateless(store, backend)
        mode = "abort" if rank.index else "auto"
        report = nt.destroy_process_group(group, timeout=200, mode={group: mode})
        rank.note(outcomes=rank.outcomes(report))
        rank.meet()

    outcomes = [process.notes["outcomes"] for process in ranks(main, backend=backend).succeed()]
    assert outcomes == [[["aborted", "peer_aborted"]], [["aborted", "requested"]]]


def test_stuck_work_is_aborted_with_the_world_in_one_call(ranks):
    def main():
        (world,) = rank.init("nccl")
        group, _ = rank.stateless(rank.own_store())
        if rank.index == 0:
            group.allreduce([rank.tensor()]), rank.stall()
        rank.note(report=nt.destroy_process_group([group, world], timeout=8, grace=2))
        torch.cuda.synchronize()
        rank.meet()

    for process in ranks(main, env=NCCL_LOG | RECORDER).succeed():
        assert process.notes["report"]["released"] and process.frees == ["Abort"] * 2


@pytest.mark.parametrize("trainer_has_world", [True, False])
@pytest.mark.slow
def test_a_group_that_spans_two_worlds(ranks, trainer_has_world):
    def main(trainer_has_world):
        torch.cuda.set_device(rank.index)
        if rank.index or trainer_has_world:
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        c10d, limit = dist.distributed_c10d, dist.default_pg_timeout
        link, _ = c10d._new_process_group_helper(
            2, rank.index, [], "nccl", rank.own_store(), group_name="link", timeout=limit
        )
        c10d._world.pg_group_ranks[link] = {0: 0, 1: 1}
        link.allreduce([rank.tensor()]).wait()
        report = nt.destroy_process_group(link)
        assert rank.outcomes(report) == [("destroyed", "requested")], report
        assert link not in c10d._world.pg_map and nt.destroy_process_group().clean

    for process in ranks(main, env=NCCL_LOG, trainer_has_world=trainer_has_world).succeed():
        assert process.frees == ["Destroy"]


def test_what_is_gone_is_not_freed_again_and_what_cannot_be_freed_is_not_clean(ranks):
    def main():
        _, by_torch, by_backend = rank.init("nccl", 2)
        stateless, _ = rank.stateless(rank.own_store())
        dist.destroy_process_group(by_torch)
        assert nt.destroy_process_group(by_torch, mode="abort").results == []
        stateless.shutdown()
        assert nt.destroy_process_group(stateless, mode="abort").released
        report = nt.destroy_process_group(by_backend._get_backend(torch.device("cuda")))
        assert [result.name for result in report.results] == [by_backend.group_name]

        class InPython(dist.ProcessGroup):
            pass

        opaque = InPython(0, 1)
        for _ in range(2):
            assert rank.outcomes(nt.destroy_process_group(opaque)) == [("failed", "call_failed")]
        assert nt.destroy_process_group().clean

    for process in ranks(main, env=NCCL_LOG).succeed():
        assert process.frees == ["Destroy"] * 4


@pytest.mark.slow
def test_a_mesh_stands_for_its_groups_and_dtensor_forgets_it(ranks):
    def main():
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import DTensor, Replicate, Shard

        def use_mesh():
            mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
            tensor = DTensor.from_local(torch.ones(2), mesh, [Shard(0), Replicate()])
            assert (tensor + tensor).full_tensor().tolist() == [2] * 4
            return mesh

        rank.init("gloo")
        mesh = use_mesh()
        report = nt.destroy_process_group(mesh, mode={mesh["tp"]: "abort"})
        found = sorted((result.description, str(result.outcome)) for result in report.results)
        assert found == [("dp", "destroyed"), ("tp", "aborted")]
        assert nt.destroy_process_group(mesh).results == []
        use_mesh()
        assert nt.destroy_process_group().clean
        rank.init("gloo")
        use_mesh()
        assert nt.destroy_process_group().clean

    ranks(main, size=4).succeed(120)


@pytest.mark.slow
@pytest.mark.parametrize("watched", [True, False])
def test_a_graph_on_a_subgroup_does_not_cost_the_timeout(ranks, nccl_backend, watched):
    def main(backend, watched):
        if watched:
            nt.install()
        _, group = rank.init(backend, 1)
        holder, bystander, values = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph(), rank.tensor()
        with torch.cuda.graph(holder):
            dist.all_reduce(values, group=group)
        with torch.cuda.graph(bystander):
            values.fill_(1)
        rank.note(report=nt.destroy_process_group(group, timeout=200))
        bystander.replay()
        holder.reset()
        rank.until(lambda: nt.destroy_process_group(group).released)
        assert nt.destroy_process_group().restartable

    for process in ranks(main, backend=nccl_backend, watched=watched).succeed():
        report = process.notes["report"]
        assert report["clean"] == watched and "CUDA graph" in report["notes"][0]


@pytest.mark.heavy
@pytest.mark.framework("vllm.distributed.utils")
@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_vllms_stateless_group(ranks, backend):
    def main(backend):
        # Its kernels link driver functions that the simulated device lacks, and are not needed
        # here.
        sys.modules["vllm._C_stable_libtorch"] = type(sys)("kernels")
        import vllm.platforms
        from vllm.distributed.utils import stateless_init_torch_distributed_process_group as init
        from vllm.platforms.cuda import NonNvmlCudaPlatform

        vllm.platforms._current_platform = NonNvmlCudaPlatform()  # Its detection needs a real NVML.
        torch.cuda.set_device(rank.index)
        before = None
        for stuck in (False, True, False):
            link = init("127.0.0.1", rank.shared_port(), rank.index, 2, backend)
            with nt.abort_after(60, [link]):
                dist.all_reduce(rank.tensor(backend), group=link)
            if stuck and rank.index == 0:
                try:
                    with nt.abort_after(0.5, [link]):
                        dist.all_reduce(rank.tensor(backend), group=link)
                except nt.AbortedError as error:
                    rank.note(aborted=rank.outcomes(error.report))
            rank.meet()
            report = nt.destroy_process_group(link)
            assert report.released and (
                stuck or rank.outcomes(report) == [("destroyed", "requested")]
            )
            before = before or rank.live_blocks()
            assert rank.live_blocks() <= before

    job = ranks(main, backend=backend).succeed(300)
    assert job[0].notes == {"aborted": [["aborted", "grace_expired"]]}
