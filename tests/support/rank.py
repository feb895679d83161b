"""What a rank of a test uses. Its working folder is shared with its peers and with the test."""

import concurrent.futures
import contextlib
import ctypes
import json
import os
import threading
import time
from pathlib import Path

index = int(os.environ.get("RANK", 0))
size = int(os.environ.get("WORLD_SIZE", 1))
# The CUDA functions of the simulated device, and its switches for faults.
device = ctypes.CDLL(None)
# For a rank that uses torch.compile: no pool of compilers, and no files outside its folder.
COMPILER = {
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "TORCHINDUCTOR_CACHE_DIR": "inductor-{rank}",
    "TRITON_CACHE_DIR": "triton-{rank}",
}
_meetings = 0


def note(**values):
    """Hands values to the test."""
    with open(f"{index}.notes", "a") as file:
        file.write(json.dumps(values, default=lambda value: value.to_dict()) + "\n")


def until(condition, limit=60):
    deadline = time.monotonic() + limit
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)


def meet():
    """A barrier that needs neither NCCL nor the store."""
    global _meetings
    _meetings += 1
    Path(f"met-{_meetings}-{index}").touch()
    until(lambda: all(Path(f"met-{_meetings}-{peer}").exists() for peer in range(size)))


def idle():
    """Stays alive, and does nothing, until the test ends."""
    time.sleep(300)


def raw():
    from nccl_teardown._cli.workload import Rank

    return Rank(index, size, Path.cwd())


def live_blocks():
    """How many device and pinned allocations the simulated device holds."""
    return device.simulatedLiveBlocks()


def contexts():
    bits = device.simulatedContexts()
    return [device for device in range(8) if bits >> device & 1]


def pace(kernel_time=0, collective_time=0, launch_queue=0):
    """Sets the simulated device's switches, for what this rank launches from now on."""
    times = map(ctypes.c_double, (kernel_time, collective_time))
    assert device.simulatedPace(*times, launch_queue) == 0


def busy(seconds):
    """Launches a kernel that takes this long, on the current stream."""
    import torch

    if hasattr(device, "simulatedKernel"):
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        assert device.simulatedKernel(stream, ctypes.c_double(seconds)) == 0
    else:
        torch.cuda._sleep(int(seconds * 1.7e9))  # In cycles, at about a data-center GPU's clock.


def outcomes(report):
    return [(str(result.outcome), str(result.reason)) for result in report.results]


def init(backend="nccl", subgroups=0, *, eager=False, **options):
    """Makes the world and subgroups of all ranks, and finishes one collective on each."""
    import torch
    import torch.distributed as dist

    if "nccl" in backend:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", index)) % torch.cuda.device_count())
    if eager:
        options["device_id"] = torch.device("cuda", torch.cuda.current_device())
    dist.init_process_group(backend, **options)
    groups = [dist.group.WORLD, *(dist.new_group() for _ in range(subgroups))]
    for group in groups:
        dist.all_reduce(tensor(backend), group=group)
    if "nccl" in backend:
        torch.cuda.synchronize()
    meet()
    return groups


def gloo_group():
    """An unused group. Gloo fails a rank that is still connecting when a peer closes the group."""
    import torch.distributed as dist

    group = dist.new_group(backend="gloo")
    meet()
    return group


def shared_port():
    """A free port, the same on every rank."""
    from nccl_teardown._cli.launch import free_port

    file = Path(f"port-{_meetings}")
    if index == 0:
        file.write_text(str(free_port()))
    meet()
    return int(file.read_text())


def own_store():
    import torch.distributed as dist

    return dist.TCPStore("127.0.0.1", shared_port(), size, is_master=index == 0)


def stateless(store, backend="nccl"):
    """A group outside torch's registry that has finished one collective, and its backend."""
    import torch
    import torch.distributed as dist

    group, kind = dist.ProcessGroup(store, index, size), dist.ProcessGroup.BackendType.GLOO
    if backend == "nccl":
        torch.cuda.set_device(index)
        kind = dist.ProcessGroup.BackendType.NCCL
        made = dist.ProcessGroupNCCL(store, index, size, dist.ProcessGroupNCCL.Options())
    else:
        made = dist.ProcessGroupGloo(store, index, size)
    group._set_default_backend(kind)
    group._register_backend(tensor(backend).device, kind, made)
    group.allreduce([tensor(backend)]).wait()
    torch.cuda.synchronize()
    meet()
    return group, made


def tensor(backend="nccl"):
    import torch

    return torch.empty(8, device="cuda" if "nccl" in backend else "cpu")


def stall(group=None, backend="nccl"):
    """Starts a collective that no peer joins."""
    import torch.distributed as dist

    return dist.all_reduce(tensor(backend), group=group, async_op=True)


def pass_along(group=None):
    """One finished step of a pipeline: each rank exchanges a tensor with both its neighbours."""
    import torch
    import torch.distributed as dist

    neighbours = [peer for peer in (index - 1, index + 1) if 0 <= peer < size]
    kinds = (dist.isend, dist.irecv)
    dist.batch_isend_irecv([dist.P2POp(k, tensor(), n, group) for n in neighbours for k in kinds])
    torch.cuda.synchronize()
    meet()


def block():
    """Blocks the calling thread in native code, on a collective that no peer joins."""
    import torch

    stall().wait()
    note(blocked=time.time())
    torch.cuda.synchronize()
    note(went_on=True)


def slow_save(seconds):
    """A tracked save that is in flight for `seconds`, on a thread that Python would not wait
    for."""
    import nccl_teardown as nt

    def write():
        time.sleep(seconds)
        note(saved=time.time())
        future.set_result(None)

    future = nt.track(concurrent.futures.Future())
    threading.Thread(target=write, daemon=True).start()


def save(name, value=""):
    """Appends to a file that a comparison with plain torch looks at."""
    with open(f"{name}-{index}.saved", "a") as file:
        file.write(f"{value}\n")


def thread_names():
    names = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # It has ended.
            names.append((task / "comm").read_text().strip())
    return names


def until_signed_in():
    """A real job compiles for seconds between its init and a launch that keeps the GIL."""
    from nccl_teardown._job.current import current

    if (world := current().world()).is_monitored:
        until(lambda: world.peers.monitor.can_hear_verdict)
        time.sleep(0.5)  # For the supervisor's next look.
    meet()
