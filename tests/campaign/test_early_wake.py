"""Destroys and aborts with NCCL's poll ended early, with the real NCCL on the simulated device.

`python -m scripts.wake_campaign` runs this at length on each version of NCCL.
"""

import pytest

from nccl_teardown._cli.simulate import RANKS_PER_HOST


@pytest.mark.parametrize("hosts", [1, 2])
def test_frees_leave_a_live_communicator_right(raw_ranks, hosts, request, record_property):
    def main(frees, first_seed):
        from support import wake_rounds

        wake_rounds.run(frees, first_seed)

    frees = request.config.getoption("wake_frees")
    first_seed = request.config.getoption("first_seed")
    # NCCL 2.24 and 2.25 use cuMem for host memory without asking whether the device has it.
    variables = {RANKS_PER_HOST: str(2 // hosts), "NCCL_CUMEM_HOST_ENABLE": "0"}
    job = raw_ranks(main, env=variables, frees=frees, first_seed=first_seed).succeed(60 + 3 * frees)
    record_property("hosts", hosts)
    for process in job:
        print(process.notes)
        for outcome, count in process.notes["outcomes"].items():
            record_property(outcome, count)
