"""The backend that a released group has. It refuses every collective."""

from __future__ import annotations

import functools
import sys
import weakref
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NoReturn

from .._errors import ReleasedError
from .registries import Backend, Group, c10d, native, need, registry

_OPERATIONS = """
    all_gather_single all_gather_single_coalesced all_to_all_single allgather allgather_coalesced
    allreduce allreduce_coalesced allreduce_sparse alltoall barrier broadcast end_coalescing gather
    gather_single merge monitored_barrier new_window reconfigure recv recv_anysource reduce
    reduce_scatter reduce_scatter_single reduce_scatter_single_coalesced scatter send shrink split
    start_coalescing allocate_tensor eager_connect_single_device
"""
_ABILITIES = "abort_hooks coalescing reconfigure shrinking splitting time_estimate window"


@dataclass
class Refusal:
    """What a stand-in says, and what came of that."""

    group: weakref.ref[Group]
    label: str
    options: Any  # For the group's next backend.
    has_cut_backward: bool = False
    gate: object = None

    def refuse(self) -> NoReturn:
        self.has_cut_backward |= sys.modules["torch"]._C._current_graph_task_id() != -1
        # torch would go on putting collectives into a coalescing block that has raised.
        registry("pg_coalesce_state").pop(self.group(), None)
        raise ReleasedError(f"group {self.label} is released; call nccl_teardown.rebuild first")


_refusals = weakref.WeakKeyDictionary[Backend, Refusal]()
_gates = weakref.WeakSet[Any]()


def refusal_of(backend: Backend) -> Refusal | None:
    """None for any other backend."""
    return _refusals.get(backend)


def _refuse(backend: Backend, *args: object, **kwargs: object) -> NoReturn:
    _refusals[backend].refuse()


def _set_timeout(backend: Backend, timeout: timedelta) -> None:
    _refusals[backend].options._timeout = timeout


@functools.cache
def _python_backend() -> type:
    abilities = [f"supports_{name}" for name in _ABILITIES.split()] + ["_supports_time_estimate"]
    members: dict[str, object] = dict.fromkeys(abilities, False)
    members |= dict.fromkeys(_OPERATIONS.split(), _refuse)
    members |= dict.fromkeys(("abort", "shutdown"), lambda _: None)
    members |= {
        "getBackendName": lambda _: "released",
        "options": property(lambda backend: _refusals[backend].options),
        "set_timeout": _set_timeout,
        "supports_tensor_alloc": lambda _, device: False,
        "_get_sequence_number_for_group": lambda _: 0,
    }
    return type("ReleasedBackend", (native().Backend,), members)


def _pass_gate(operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    torch = sys.modules["torch"]
    for value in args if keys.has(torch._C.DispatchKey.CUDA) else ():
        if isinstance(value, torch.ScriptObject) and value._type().name() == "ProcessGroup":
            backend = c10d().ProcessGroup.unbox(value)._get_backend(torch.device("cuda"))
            if (refusal := refusal_of(backend)) is not None:
                refusal.refuse()
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    return operator.redispatch(keys & below, *args, **kwargs)


def _gate() -> object:
    """Stands before every collective in torch's dispatcher, for as long as it is held."""
    torch = sys.modules["torch"]
    if (gate := next(iter(_gates), None)) is None:
        _gates.add(gate := torch.library.Library("c10d", "IMPL"))
        for full_name in torch._C._dispatch_get_all_op_names():
            space, _, name = full_name.partition("::")
            if space == "c10d":
                check = functools.partial(_pass_gate, getattr(torch.ops.c10d, name).default)
                gate.impl(name, check, "BackendSelect", with_keyset=True)
    return gate


def make(rank: int, size: int, refusal: Refusal | None) -> Backend:
    """The caller must hold it for as long as a group does. One for a spare needs no `refusal`."""
    if hasattr(native().Backend, "_set_group_uid"):  # Such a torch lets Python be a backend.
        backend = _python_backend()(rank, size)
    else:
        fake = need(native(), "FakeProcessGroup")
        options = need(fake, "Options")()
        need(options, "error_on_collective")
        options.error_on_collective = True
        backend = need(fake, "_create_internal")(rank, size, options)
        if refusal is not None:
            refusal.gate = _gate()
    if refusal is not None:
        _refusals[backend] = refusal
    return backend
