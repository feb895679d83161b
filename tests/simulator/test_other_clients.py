"""nccl4py, cuda.core and CuPy on the simulated device. They reach it through cuda.bindings."""

import os
import sys

import pytest
import torch

from support import rank
from support.launcher import SEPARATE_HOSTS

pytestmark = [
    pytest.mark.framework("nccl.core", "cupy.cuda.nccl"),
    pytest.mark.xdist_group("other-clients"),
]
CLIENTS = ("cupy", "cupy.cuda.nccl", "cuda.core", "nccl.core")
# Into the rank's folder, where CuPy would write to the home directory.
KERNEL_CACHE = {"CUPY_CACHE_DIR": "cupy-{rank}"}
slow = pytest.mark.slow


@pytest.fixture
def without_torch(launcher_with):
    return launcher_with(*CLIENTS)


@pytest.fixture
def with_torch(launcher_with):
    return launcher_with("torch", "torch.distributed", *CLIENTS)


def not_modelled(job):
    lines = [line for process in job for line in process.err.splitlines()]
    return [line for line in lines if "not modelled" in line]


def every_operation(arrays, streams, blocking=True):
    """The main function of three ranks of nccl4py."""
    from pathlib import Path

    import cuda.core
    import cupy
    import nccl.core as nccl

    me = rank.index
    if "torch" not in sys.modules:
        sys.modules["torch"] = None  # nccl4py would import it, to ask if a buffer is a tensor.
    device = cuda.core.Device(me)
    device.set_current()
    if streams == "torch":
        owner = torch.cuda.Stream()
        stream = owner.cuda_stream
    elif streams == "cupy":
        stream = cupy.cuda.Stream(non_blocking=True)
    elif streams == "cuda.core":
        stream = device.create_stream()
    else:
        stream = None

    def array(*values):
        if arrays == "torch":
            return torch.tensor(values, device="cuda")
        return cupy.array(values)

    def wait_until_ready():
        rank.until(lambda: comm.get_async_error() == 0)

    def result(output):
        wait_until_ready()
        device.sync()
        return output.tolist()

    def after(operation, given, output, *arguments):
        operation(given, output, *arguments, stream=stream)
        return result(output)

    if me == 0:
        Path("id").write_bytes(bytes(nccl.get_unique_id()))
    rank.meet()
    identity = nccl.UniqueId.from_bytes(Path("id").read_bytes())
    comm = nccl.Communicator.init(3, me, identity, nccl.NCCLConfig(blocking=blocking))
    wait_until_ready()
    assert comm.device.device_id == me

    assert after(comm.allreduce, array(me + 0.5, 1.0), array(9.0, 9.0), nccl.SUM) == [4.5, 3]
    assert after(comm.broadcast, array(me), array(9), 1) == [1]
    assert after(comm.reduce, array(me), array(9), nccl.MAX, 1) == [[9], [2], [9]][me]
    assert after(comm.allgather, array(me), array(9, 9, 9)) == [0, 1, 2]
    assert after(comm.reduce_scatter, array(1, 2, me), array(9), nccl.SUM) == [[3], [6], [3]][me]
    shares = array(10 * me, 10 * me + 1, 10 * me + 2)
    assert after(comm.alltoall, shares, array(9, 9, 9)) == [me, 10 + me, 20 + me]
    assert after(comm.scatter, shares, array(9), 2) == [20 + me]
    assert after(comm.gather, array(me), array(9, 9, 9), 0) == ([9, 9, 9] if me else [0, 1, 2])

    sent = array(me)
    received = array(9)
    with nccl.group():
        comm.send(sent, (me + 1) % 3, stream=stream)
        comm.recv(received, (me - 1) % 3, stream=stream)
    assert result(received) == [(me - 1) % 3]

    registered = array(me)
    comm.register_buffer(registered)
    assert after(comm.allreduce, registered, registered, nccl.SUM) == [3]

    comm.finalize()
    wait_until_ready()
    comm.destroy()


@pytest.mark.parametrize(
    ("streams", "blocking"),
    [
        ("cuda.core", False),
        pytest.param("cupy", True, marks=slow),
        pytest.param("default", True, marks=slow),
    ],
)
def test_nccl4py_moves_the_values_of_cupy_arrays(without_torch, streams, blocking):
    job = without_torch(every_operation, size=3, arrays="cupy", streams=streams, blocking=blocking)
    assert not_modelled(job.succeed()) == []


@slow
@pytest.mark.parametrize("streams", ["default", "torch", "cuda.core", "cupy"])
@pytest.mark.parametrize("arrays", ["torch", "cupy"])
def test_nccl4py_moves_values_beside_torch(with_torch, arrays, streams):
    job = with_torch(every_operation, size=3, arrays=arrays, streams=streams)
    assert not_modelled(job.succeed()) == []


@slow
def test_nccl4py_moves_values_between_hosts(with_torch):
    options = {"arrays": "torch", "streams": "torch", "blocking": False}
    job = with_torch(every_operation, size=3, env=SEPARATE_HOSTS, **options)
    assert not_modelled(job.succeed()) == []


@pytest.mark.parametrize("blocking", [True, pytest.param(False, marks=slow)])
def test_nccl4py_splits_four_ranks_into_rows_and_columns(without_torch, blocking):
    def main(blocking):
        import cupy
        import nccl.core as nccl

        def total(comm):
            values = cupy.array([10**rank.index])
            comm.allreduce(values, values, nccl.SUM)
            wait_until_ready(comm)
            return values.item()

        def wait_until_ready(comm):
            rank.until(lambda: comm.is_valid and comm.get_async_error() == 0)

        def split(color):
            child = world.split(color, rank.index, config)
            wait_until_ready(world)
            wait_until_ready(child)
            return child

        sys.modules["torch"] = None
        identity = rank.raw().meet(bytes(nccl.get_unique_id()))
        config = nccl.NCCLConfig(blocking=blocking)
        world = nccl.Communicator.init(4, rank.index, nccl.UniqueId.from_bytes(identity), config)
        wait_until_ready(world)
        row = split(rank.index // 2)
        column = split(rank.index % 2)
        rank.note(totals=[total(row), total(column), total(world)])
        for comm in (row, column, world):
            comm.destroy()

    job = without_torch(main, size=4, blocking=blocking).succeed()
    totals = [process.notes["totals"] for process in job]
    assert totals == [[11, 101, 1111], [11, 1010, 1111], [1100, 101, 1111], [1100, 1010, 1111]]


@pytest.mark.parametrize(
    ("env", "dies"),
    [({}, True), pytest.param(SEPARATE_HOSTS, False, marks=slow)],
    ids=["dead-on-one-host", "idle-on-another-host"],
)
def test_nccl4py_shrinks_away_a_rank_that_left_a_collective_stuck(without_torch, env, dies):
    def main(dies):
        import time

        import cupy
        import nccl.core as nccl

        sys.modules["torch"] = None
        identity = rank.raw().meet(bytes(nccl.get_unique_id()))
        world = nccl.Communicator.init(3, rank.index, nccl.UniqueId.from_bytes(identity))
        stream = cupy.cuda.Stream(non_blocking=True)
        values = cupy.array([1])
        world.allreduce(values, values, nccl.SUM, stream=stream)
        stream.synchronize()
        rank.meet()
        if rank.index == 1 and dies:
            os._exit(0)
        if rank.index == 1:
            rank.idle()

        world.allreduce(values, values, nccl.SUM, stream=stream)
        time.sleep(0.3)
        assert not stream.done
        rest = world.shrink([1], flag=nccl.CommShrinkFlag.ABORT)
        values = cupy.array([10**rank.index])
        rest.allreduce(values, values, nccl.SUM, stream=stream)
        stream.synchronize()
        assert values.item() == 101
        world.abort()
        rest.destroy()

    job = without_torch(main, size=3, env=env, dies=dies).wait(ranks=[0, 2])
    assert [job[0].code, job[2].code] == [0, 0], job


def test_memory_from_nccl4py_and_cuda_core_is_freed(without_torch):
    def main():
        import cuda.core
        import nccl.core as nccl

        device = cuda.core.Device(3)
        device.set_current()
        buffers = [nccl.mem_alloc(64), device.allocate(64, stream=device.default_stream)]
        assert rank.live_blocks() == 2
        for buffer in buffers:
            buffer.close()
        assert rank.live_blocks() == 0

    without_torch(main, size=1).succeed()


@pytest.mark.parametrize("launcher", ["without_torch", pytest.param("with_torch", marks=slow)])
def test_cupy_communicators_move_values(request, launcher):
    def main():
        import pickle

        import cupy
        from cupy.cuda import nccl

        def after(operation, given, output, count, *arguments):
            buffers = (given.data.ptr, output.data.ptr)
            operation(*buffers, count, nccl.NCCL_INT64, *arguments, stream.ptr)
            stream.synchronize()
            return output.tolist()

        me = rank.index
        identity = pickle.loads(rank.raw().meet(pickle.dumps(nccl.get_unique_id())))
        comm = nccl.NcclCommunicator(2, identity, me)
        stream = cupy.cuda.Stream()
        mine = cupy.array([1 + me, 10 + me])
        assert mine.device.id == me

        assert after(comm.allReduce, mine, cupy.array([9, 9]), 2, nccl.NCCL_SUM) == [3, 21]
        assert after(comm.broadcast, mine, cupy.array([9, 9]), 2, 1) == [2, 11]
        assert after(comm.reduce, mine, cupy.array([9]), 1, nccl.NCCL_SUM, 0) == [[3], [9]][me]
        assert after(comm.allGather, mine, cupy.array([9, 9]), 1) == [1, 2]
        assert after(comm.reduceScatter, mine, cupy.array([9]), 1, nccl.NCCL_SUM) == [[3], [21]][me]
        transfer = comm.recv if me else comm.send
        transfer(mine.data.ptr, 2, nccl.NCCL_INT64, 1 - me, stream.ptr)
        stream.synchronize()
        assert mine.tolist() == [1, 10]
        comm.destroy()

    assert not_modelled(request.getfixturevalue(launcher)(main).succeed()) == []


def test_events_order_and_time_the_streams_of_cupy_and_cuda_core(without_torch):
    def main():
        import ctypes

        import cuda.core
        import cupy

        device = cuda.core.Device(2)
        device.set_current()
        busy = cupy.cuda.Stream(non_blocking=True)
        follower = device.create_stream()
        bystander = device.create_stream()
        start = busy.record(cupy.cuda.Event())
        rank.device.simulatedKernel(ctypes.c_void_p(busy.ptr), ctypes.c_double(1))
        end = busy.record(cupy.cuda.Event())
        follower.wait(busy)
        followed = follower.record()

        assert bystander.record().is_done
        assert not end.done
        assert not followed.is_done
        followed.sync()
        assert end.done
        assert cupy.cuda.get_elapsed_time(start, end) >= 1000

    assert not_modelled(without_torch(main, size=1).succeed()) == []


@pytest.mark.parametrize("non_blocking", [False, True])
@pytest.mark.parametrize("writer", [pytest.param("default", marks=slow), "other"])
def test_only_a_blocking_stream_keeps_its_order_with_the_default_one(
    without_torch, writer, non_blocking
):
    def main(writer, non_blocking):
        import ctypes

        import cupy

        values = cupy.array([7])
        writes = cupy.cuda.Stream(non_blocking=non_blocking)
        reads = cupy.cuda.Stream.null
        if writer == "default":
            writes, reads = reads, writes
        rank.device.simulatedKernel(ctypes.c_void_p(writes.ptr), ctypes.c_double(1))
        values.data.memset_async(0, values.nbytes, writes)
        rank.note(default_is_idle=cupy.cuda.Stream.null.done)
        rank.note(read=values.get(reads).item())

    (process,) = without_torch(main, size=1, writer=writer, non_blocking=non_blocking).succeed()
    assert process.notes["read"] == (7 if non_blocking else 0)
    assert process.notes["default_is_idle"] == (non_blocking and writer == "other")


def test_a_synchronous_copy_waits_for_the_default_stream(without_torch):
    def main():
        import ctypes

        import cupy

        values = cupy.array([7])
        rank.device.simulatedKernel(None, ctypes.c_double(0.3))
        values.data.memset(0, values.nbytes)
        host = ctypes.c_int64(9)
        values.data.copy_to_host(ctypes.addressof(host), values.nbytes)
        assert host.value == 0
        assert cupy.cuda.Stream.null.done

    without_torch(main, size=1).succeed()


def test_the_driver_hands_out_the_form_of_a_function_that_was_asked_for(without_torch):
    def main():
        from cuda.bindings import driver

        _, other = driver.cuDevicePrimaryCtxRetain(5)
        _, current = driver.cuDevicePrimaryCtxRetain(2)
        driver.cuCtxSetCurrent(current)
        assert int(driver.cuCtxGetDevice()[1]) == 2
        assert int(driver.cuCtxGetDevice_v2(other)[1]) == 5

    without_torch(main, size=1).succeed()


@slow
def test_what_is_not_modelled_of_these_clients_is_named_once(without_torch):
    def main():
        import cupy
        import pytest
        from cuda.bindings import driver

        values = cupy.array([2.0, 1.0])
        for _ in range(2):
            values += 1
            with pytest.raises(RuntimeError):
                cupy.sort(values)
            with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match="NotSupported"):
                cupy.cuda.malloc_managed(8)
            error, _ = driver.cuIpcGetMemHandle(values.data.ptr)
            assert error == driver.CUresult.CUDA_ERROR_NOT_SUPPORTED

    said = not_modelled(without_torch(main, size=1, env=KERNEL_CACHE).succeed())
    for name in ("kernels of CuPy", "cupy/cuda/thrust", "cudaMallocManaged", "cuIpcGetMemHandle"):
        assert sum(name in line for line in said) == 1, said
