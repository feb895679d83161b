"""The end-of-job code of the heavier frameworks, with real ranks on the simulated device.

That device cannot train, so each test gives the real package a small step of its own to run.
"""

import sys
import time

import pytest
import torch.distributed as dist

from support import docs, rank
from support.launcher import NCCL_LOG

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("fail", [False, True], ids=["late-last-rank", "failure"])
def test_ms_swift(ranks, fail):
    def main(module, fail):
        import runpy
        from unittest import mock

        from support.without_transformer_engine import stand_in

        stand_in()
        from swift.megatron.pipelines.train import sft

        def train(*datasets):
            rank.init("nccl")
            if fail:
                rank.block() if rank.index == 0 else 1 / 0

        def set_up(self, args):
            self.args, self.train_msg = mock.Mock(output_dir="."), {}
            self._prepare_dataset = lambda: (None, None)
            self.prepare_trainer = lambda: mock.Mock(train=train)
            self._handle_trainer_state = mock.Mock()

        sft.MegatronSft.__init__ = set_up
        sft.append_to_jsonl = lambda *args, **options: rank.note(plotted=True)
        sft.plot_images = lambda *args: time.sleep(0 if fail else 6)
        runpy.run_module(module, run_name="__main__")

    module = docs.recipe("ms-swift")[-1]
    job = ranks(main, runner=["--teardown-timeout=4"], env=NCCL_LOG, module=module, fail=fail)
    assert job.wait(300).codes == [int(fail)] * 2 and job[1].notes["plotted"], job
    assert job[1].frees == ["Abort" if fail else "Destroy"]


@pytest.mark.parametrize(
    ("ending", "code"), [("success", 0), ("exit", 0), ("exit", 3), ("raise", 1)]
)
def test_megatron_bridge(ranks, ending, code):
    def main(install, ending, code):
        import importlib
        from unittest import mock

        from support.without_transformer_engine import stand_in

        stand_in()
        from megatron.core import parallel_state

        bridge = importlib.import_module("megatron.bridge.training.pretrain")
        exec(install)

        def setup(state, *args, **options):
            rank.init("nccl")
            parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
            group = parallel_state.get_tensor_model_parallel_group()
            dist.all_reduce(rank.tensor(), group=group)
            state.train_state.do_train = True
            return mock.Mock(state=state, optimizer=None)

        def train(*args, **options):
            if ending == "raise":
                if rank.index == 1:
                    rank.stall(parallel_state.get_tensor_model_parallel_group())
                    raise RuntimeError("boom")
                time.sleep(5)
            if ending != "success":
                sys.exit(code if ending == "exit" else 0)

        bridge.setup, bridge.train = setup, train
        for name in (
            "runtime_config_update",
            "get_dataset_provider",
            "_finish_train",
            "barrier_and_log",
        ):
            setattr(bridge, name, mock.Mock())
        config = mock.MagicMock(inprocess_restart=None, ft=None)
        config.validation.skip_train, config.train.train_iters = False, 1
        try:
            bridge.pretrain(config, None)
        finally:
            rank.note(left=dist.is_initialized())

    options = {"install": docs.example("Megatron-Bridge"), "ending": ending, "code": code}
    for process in ranks(main, env=NCCL_LOG, **options).wait(300):
        assert (process.code, process.notes) == (code, {"left": False}), process
        assert set(process.frees) == {"Abort" if code else "Destroy"}
