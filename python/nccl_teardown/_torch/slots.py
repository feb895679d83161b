"""Exchanges a backend between two ProcessGroup objects, for which torch has no call.

A ProcessGroup keeps its backends in two std::unordered_map members: by device, and by type. This
swaps the pointers in their nodes. No count of references changes, and another thread always finds
a whole backend there. Where the maps lie is first found, and proved, on a spare group.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import struct
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from . import stand_in
from .registries import Backend, Group, c10d

_CUDA, _CUSTOM = 1, 6  # As keys of the two maps.
_SEARCHED = 640  # More bytes than a ProcessGroup has.
# In libstdc++: the first node, the number of nodes, and the greatest load.
_MAP = struct.Struct("PNf")


class _Node(ctypes.Structure):
    _fields_ = (("next", ctypes.c_void_p), ("key", ctypes.c_uint8), ("backend", ctypes.c_void_p))


def carrier_of(backend: Backend, devices: Sequence[Any], bound_device: Any = None) -> Group:
    """A group that is nothing but the holder of `backend`."""
    module = c10d()
    carrier = module.ProcessGroup(module.Store(), backend.rank(), backend.size())
    carrier._set_default_backend(module.ProcessGroup.BackendType.CUSTOM)
    carrier.bound_device_id = bound_device
    for device in devices:
        carrier._register_backend(device, module.ProcessGroup.BackendType.CUSTOM, backend)
    return carrier


def _nodes(group: Group, offset: int) -> Iterator[_Node]:
    address = ctypes.c_void_p.from_address(group._id() + offset).value
    while address:
        yield (node := _Node.from_address(address))
        address = node.next


def _exchange(group: Group, carrier: Group, by_device: int, by_type: int) -> None:
    own = {node.key: node for node in _nodes(group, by_device)}
    pairs = [(own[node.key], node) for node in _nodes(carrier, by_device)]
    (old,) = {node.backend for node, _ in pairs}
    typed = [node for node in _nodes(group, by_type) if node.backend == old]
    for one, other in [*pairs, *zip(typed, _nodes(carrier, by_type), strict=True)]:
        one.backend, other.backend = other.backend, one.backend


def _maps_with(group: Group, backend: int) -> dict[int, int]:
    """The offsets of the maps whose only node has that backend, by its key. A read through this
    file fails where one through a pointer would crash."""
    found = {}
    with open("/proc/self/mem", "rb", buffering=0) as memory:
        for offset in range(0, _SEARCHED, ctypes.sizeof(ctypes.c_void_p)):
            with contextlib.suppress(OSError, ValueError, struct.error):
                memory.seek(group._id() + offset)
                first, count, load = _MAP.unpack(memory.read(_MAP.size))
                if (count, load) == (1, 1.0):
                    memory.seek(first)
                    node = _Node.from_buffer_copy(memory.read(ctypes.sizeof(_Node)))
                    if node.backend == backend and not node.next:
                        found[node.key] = offset
    return found


@functools.cache
def layout() -> tuple[int, int]:
    """Raises unless an exchange between two spare groups does what it should."""
    cuda, custom = sys.modules["torch"].device("cuda"), c10d().ProcessGroup.BackendType.CUSTOM
    backends = [stand_in.make(0, 1, None) for _ in range(2)]
    spares = [carrier_of(backend, [cuda]) for backend in backends]
    addresses = [spare._backend_id(custom) for spare in spares]
    maps = _maps_with(spares[0], addresses[0])
    if maps.keys() != {_CUDA, _CUSTOM} or maps != _maps_with(spares[1], addresses[1]):
        raise RuntimeError("its ProcessGroup keeps the backends in an unknown way")
    _exchange(*spares, maps[_CUDA], maps[_CUSTOM])  # type: ignore[call-arg]
    for spare, backend, address in zip(spares[::-1], backends, addresses, strict=True):
        if spare._get_backend(cuda) is not backend or spare._backend_id(custom) != address:
            raise RuntimeError("its ProcessGroup does not follow an exchange of backends")
    return maps[_CUDA], maps[_CUSTOM]


def exchange(group: Group, carrier: Group) -> None:
    """`group` gets the carrier's backend, and the carrier gets the one that served its devices."""
    _exchange(group, carrier, *layout())
