"""The real megatron-core, with real ranks on the simulated device."""

import importlib.metadata
import sys
import time

import pytest
import torch
import torch.distributed as dist

import nccl_teardown as nt
from nccl_teardown._cli.simulate import RANKS_PER_HOST
from support import docs, rank
from support.launcher import NCCL_LOG

INSTALL = docs.example("megatron-core")
IS_RECENT = not importlib.metadata.version("megatron-core").startswith("0.16.")

pytestmark = [pytest.mark.framework("megatron.core"), pytest.mark.xdist_group("megatron")]


@pytest.fixture
def ranks(launcher_with):
    """With the slowest of Megatron's imports done. Megatron itself would start CUDA."""
    return launcher_with(
        "torch", "torch._inductor.compile_fx", "torch.distributed.checkpoint", "networkx"
    )


def test_its_groups_go_and_come_back_while_the_world_stays(ranks):
    def main(install):
        from megatron.core import parallel_state
        from megatron.core.parallel_state import destroy_model_parallel

        from nccl_teardown.integrations import megatron

        stock = destroy_model_parallel.__code__, dist.destroy_process_group
        exec(install)
        exec(install)
        parallel_state.destroy_model_parallel()  # Before any world.
        (world,) = rank.init("nccl")
        for _ in range(2):
            parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
            dist.all_reduce(rank.tensor(), group=parallel_state.get_tensor_model_parallel_group())
            assert len(dist.distributed_c10d._world.pg_map) > 10
            report = destroy_model_parallel()  # As it was imported before install().
            assert report.clean and len(report.results) > 10
            assert list(dist.distributed_c10d._world.pg_map) == [world]
            assert not parallel_state.model_parallel_is_initialized()
            dist.all_reduce(rank.tensor())
        dist.destroy_process_group()
        megatron.uninstall()
        assert (destroy_model_parallel.__code__, dist.destroy_process_group) == stock

    for process in ranks(main, install=INSTALL).succeed(200):
        assert not process.messages


@pytest.mark.slow
@pytest.mark.parametrize("caller", ["main", "restart"])
def test_it_returns_with_a_stuck_tensor_parallel_collective(ranks, caller):
    def main(caller):
        from concurrent.futures import ThreadPoolExecutor

        from megatron.core import parallel_state

        from nccl_teardown.integrations import megatron

        megatron.install(teardown_timeout=10 if caller == "main" else 300)
        rank.init("nccl")
        parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
        group = parallel_state.get_tensor_model_parallel_group()
        dist.all_reduce(rank.tensor(), group=group)
        rank.meet()
        if rank.index == 0:
            rank.stall(group)
        began = time.monotonic()
        if caller == "main":
            parallel_state.destroy_model_parallel()
        else:
            ThreadPoolExecutor().submit(parallel_state.destroy_model_parallel).result(60)
        assert time.monotonic() - began < (12 if caller == "main" else 10)
        torch.cuda.synchronize()  # Returns only if the collective was really aborted.
        assert nt.destroy_process_group().clean

    job = ranks(main, caller=caller).wait(200)
    # A restart expects to lose work. Any other call that discards some fails the job.
    assert job.codes == [int(caller == "main"), 0] and "aborted" in job[0].err, job


@pytest.mark.slow
@pytest.mark.skipif(not IS_RECENT, reason="megatron-core 0.16 has no teardown callbacks")
def test_a_callback_may_wait_for_a_late_rank_and_the_callers_own_cache_is_cleared(ranks):
    def main():
        from megatron.core import parallel_state as state
        from torch.distributed.tensor import DeviceMesh, DTensor

        from nccl_teardown.integrations import megatron

        megatron.install(teardown_timeout=4)
        rank.init("gloo")
        state.initialize_model_parallel()
        state.register_model_parallel_teardown(state.TeardownStage.RESET_STATE, dist.barrier)
        DTensor.from_local(torch.ones(2), DeviceMesh("cpu", [0, 1])).neg()
        cached = torch._C._get_DTensor_sharding_propagator_cache_stats
        assert any(cached())
        time.sleep(6 * rank.index)
        state.destroy_model_parallel()
        assert not any(cached())
        dist.destroy_process_group()

    assert not any(p.messages for p in ranks(main).succeed(200))


@pytest.mark.framework("nvidia_resiliency_ext.inprocess.abort")
def test_nvrx_restarts_the_process_under_the_integration(ranks):
    def main(install):
        from concurrent.futures import ThreadPoolExecutor

        from nvidia_resiliency_ext.inprocess.abort import AbortTorchDistributed

        exec(install)
        nt.before_teardown(lambda: rank.note(saved=True))
        rank.init("nccl")
        rank.stall() if rank.index == 0 else None
        ThreadPoolExecutor().submit(AbortTorchDistributed(), None).result(60)
        rank.init("nccl")
        rank.note(saved=False)
        dist.destroy_process_group()

    assert all(p.notes["saved"] for p in ranks(main, install=INSTALL).succeed(200))


def test_a_save_that_fails_in_destroy_model_parallel_fails_the_guard(ranks):
    def main(install):
        from concurrent.futures import ThreadPoolExecutor

        from megatron.core import parallel_state

        exec(install)
        with nt.guard():
            rank.init("gloo")
            nt.track(ThreadPoolExecutor().submit(open, "absent"))
            parallel_state.destroy_model_parallel()

    (process,) = ranks(main, size=1, install=INSTALL).wait(200)
    assert process.code == 1 and "TeardownError: not everything was saved" in process.err


@pytest.mark.framework("nvidia_resiliency_ext")
def test_an_async_save_is_finalized_first(ranks):
    def main(install):
        try:
            from megatron.core.dist_checkpointing.strategies import async_utils as saves
        except ImportError:
            from nvidia_resiliency_ext.checkpointing.async_ckpt import core as saves
        from megatron.core import parallel_state

        exec(install)
        rank.init("nccl")
        parallel_state.initialize_model_parallel()
        queue = saves.AsyncCallsQueue(persistent=False)
        group, finalized = parallel_state.get_data_parallel_group(), []
        request = saves.AsyncRequest(
            time.sleep, (1,), [lambda: finalized.append(dist.get_rank(group))]
        )
        queue.schedule_async_request(request)
        parallel_state.destroy_model_parallel()
        assert finalized == [rank.index]
        dist.destroy_process_group()

    ranks(main, install=INSTALL).succeed(200)


@pytest.mark.slow
@pytest.mark.skipif(not IS_RECENT, reason="megatron-core 0.16 does not ship megatron.training")
@pytest.mark.parametrize("code", [0, 1], ids=["planned-exit", "failure"])
def test_the_end_of_pretrain_tears_down_the_world(ranks, code):
    def main(install, code):
        from megatron.training import pretrain as imported_before_install

        exec(install)

        class Config:  # It ends pretrain at its first step.
            def validate(self):
                rank.init("nccl")
                if code and rank.index == 1:
                    raise RuntimeError("boom")
                sys.exit(0)

        try:
            imported_before_install(Config(), None, None, None)
        finally:
            rank.note(left=dist.is_initialized())

    for process in ranks(main, install=INSTALL, code=code).wait(200):
        assert (process.code, process.notes) == (code, {"left": False}), process
        assert ("RuntimeError: boom" in process.err) == bool(code)


def test_a_moved_attachment_point_is_named_and_nothing_changes(ranks):
    def main(install):
        import pytest
        from megatron.core import parallel_state

        stock = dist.destroy_process_group
        del parallel_state.destroy_model_parallel
        with pytest.raises(RuntimeError, match=r"no megatron\..*destroy_model_parallel"):
            exec(install)
        assert dist.destroy_process_group is stock

    ranks(main, size=1, install=INSTALL).succeed(200)


@pytest.mark.slow
@pytest.mark.parametrize(
    "stuck", [pytest.param(False, marks=pytest.mark.slow), True], ids=["released", "stuck"]
)
def test_its_pipeline_schedule_runs_and_is_torn_down(ranks, stuck):
    """The healthy one has four ranks on two hosts, and releases its groups between the steps."""

    def main(install, stuck):
        from megatron.core import parallel_state
        from megatron.core.enums import ModelType
        from megatron.core.pipeline_parallel import get_forward_backward_func
        from megatron.core.transformer import TransformerConfig

        class Stage(torch.nn.Linear):
            model_type = ModelType.encoder_or_decoder

            def set_input_tensor(self, received):
                self.received = received[0]

        def forward(batches, model):
            given = torch.empty(4, 2, 8, device="cuda") if is_first else model.received
            return model(given) + 1, lambda output: (output.sum(), {"done": True})

        exec(install)
        rank.init("nccl")
        parallel_state.initialize_model_parallel(pipeline_model_parallel_size=2)
        model, is_first = Stage(8, 8).cuda(), parallel_state.is_pipeline_first_stage()
        model.config = TransformerConfig(
            num_layers=2,
            hidden_size=8,
            num_attention_heads=1,
            pipeline_model_parallel_size=2,
            pipeline_dtype=torch.float32,
            batch_p2p_sync=False,
        )
        for step in range(2 + (stuck and rank.index == 1)):
            losses = get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=None,
                model=model,
                num_microbatches=3,
                seq_length=4,
                micro_batch_size=2,
            )
            assert len(losses) == 3 * (not is_first) and model.weight.grad is not None
            dist.all_reduce(model.weight.grad, group=parallel_state.get_data_parallel_group())
            if not stuck and step == 0:
                assert nt.release().clean
                nt.rebuild()
        report = nt.destroy_process_group(grace=3 if stuck else None)
        assert report.released and report.clean == (not stuck), report

    env, size = NCCL_LOG | {RANKS_PER_HOST: "2"}, 2 if stuck else 4
    for process in ranks(main, size=size, install=INSTALL, stuck=stuck, env=env).succeed(300):
        assert ("Abort COMPLETE" in process._read("nccl")) == stuck
        assert not stuck or "Abort" in process.frees
        assert "not modelled" not in process.err, process
