"""The arguments of a raw communicator as people have them, and what to change if NCCL refuses."""

from __future__ import annotations

import re
from typing import SupportsBytes

from .._base import arguments, spelling
from .._errors import NcclResult

UNIQUE_ID_BYTES = 128
INT_MAX = 2**31 - 1

SAME_JOB = (
    "Give every rank the same unique_id and size and a rank of its own, and make a new id for each "
    "communicator"
)
_UNREACHABLE = (
    "Check that every rank is alive, also the one that made unique_id, and that NCCL_SOCKET_IFNAME "
    f"names a network that they share. {SAME_JOB}"
)
_ADVICE = {
    NcclResult.INVALID_USAGE: "Two ranks may have the same GPU: call torch.cuda.set_device() with "
    f"the local rank first, or pass it as device=. {SAME_JOB}",
    NcclResult.UNHANDLED_CUDA_ERROR: "Check that the device has free memory and has had no error, "
    "and that this NCCL suits the driver",
    NcclResult.SYSTEM_ERROR: f"{_UNREACHABLE}. In a container, also raise the size of /dev/shm",
    NcclResult.REMOTE_ERROR: _UNREACHABLE,
}


def advice(error: NcclResult) -> str:
    """For a communicator that could not be made. NCCL's code only narrows the cause down."""
    return _ADVICE.get(error, SAME_JOB)


def identity(value: object) -> bytes:
    how = "call nccl_teardown.unique_id() on one rank, and send its bytes to the others"
    if not (isinstance(value, bytearray | memoryview | SupportsBytes | bytes)):  # nccl4py's is.
        raise TypeError(f"unique_id must be bytes, not {type(value).__name__}: {how}")
    if len(data := bytes(value)) != UNIQUE_ID_BYTES:
        raise ValueError(f"unique_id must have {UNIQUE_ID_BYTES} bytes, not {len(data)}: {how}")
    if not any(data):
        raise ValueError(f"unique_id is all zeros: {how}")
    return data


def device(value: object) -> int | None:
    """An index, a torch.device or its name. None, like a bare "cuda", is the current device."""
    if isinstance(value, str) or (type(value).__module__ == "torch" and hasattr(value, "index")):
        if not (found := re.fullmatch(r"cuda|(?:cuda:)?([0-9]{1,9})", spelling.plain(str(value)))):
            shown = spelling.quoted(str(value))
            raise ValueError(f"device must be a GPU, such as 1 or 'cuda:1', not {shown}")
        return None if found[1] is None else int(found[1])
    return None if value is None else arguments.integer("device", value, 0, INT_MAX)


def name(value: object) -> str | None:
    if value is not None and not isinstance(value, str):
        raise TypeError(f"name must be a string, not {value!r}")
    return value
