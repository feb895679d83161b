"""Sorts the objects that a program names into the two kinds that we can free.

A target is either a raw communicator or one of torch's. A raw one is a `Communicator`, or the
object of another library, which `_communicators/owners.py` knows. torch's are process groups, their
backends and device meshes, which `groups_of` turns into groups.

To add a library's communicator, give it a class in `owners.py`. Nothing else needs to know of it.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ._base import library as libraries
from ._communicators import owners
from ._communicators.communicator import Communicator, adopt_owner
from ._communicators.handle import RawHandle
from ._context import Context
from ._errors import one_line

if TYPE_CHECKING:
    from ._torch.seam import Torch

_KINDS = (
    "a Communicator, a process group, a backend, a DeviceMesh, "
    "or a communicator of nccl4py, CuPy, vLLM or SGLang"
)


def as_list(targets: Any) -> list[Any]:
    """One target, or any iterable of them."""
    if isinstance(targets, list):
        return targets
    is_many = isinstance(targets, Iterable) and not isinstance(targets, str | bytes)
    return list(targets) if is_many else [targets]


def is_raw(target: object) -> bool:
    return isinstance(target, Communicator) or owners.owner_of(target) is not None


def refusal(value: object, expected: str = f"a target must be {_KINDS}") -> TypeError:
    """For what a call cannot take, with what to do in its place."""
    advice = ""
    if is_raw(value):
        advice = "; a raw communicator goes to nccl_teardown.teardown"
    elif type(value).__name__ == "StatelessProcessGroup":
        advice = "; that is only a store, so pass the PyNcclCommunicator that was made from it"
    elif type(value).__name__ in ("int", "c_void_p"):
        advice = "; give a bare handle to Communicator.adopt first"
    return TypeError(f"{expected}, not {one_line(repr(value))}{advice}")


def groups_of(torch: Torch, target: object, among: Iterable[Any] = ()) -> list[Any] | None:
    """None unless it is one of torch's. A backend stands for the group that has it, which may be
    one of `among`, and for itself if we know of none."""
    if torch.is_group(target):
        return [target]
    if torch.is_mesh(target):
        return list(torch.groups_of_mesh(target))
    if torch.is_backend(target):
        return [torch.owner_of(target, among) or target]
    # What new_group and split_group give to the ranks that they leave out.
    if target is None or torch.is_non_member(target):
        return []
    return None


@dataclass
class Targets:
    """The targets of one call, each once. Sorting them touches nothing."""

    raw: list[Any] = field(default_factory=list)
    of_torch: list[Any] = field(default_factory=list)

    @classmethod
    def sort(cls, context: Context, given: list[Any]) -> Targets:
        """Raises for what is no target, and for one that was inherited across a fork."""
        targets = cls()
        for target in {id(target): target for target in given}.values():
            if is_raw(target):
                targets.raw.append(target)
                if (handle := adopted_handle_of(target)) is not None:
                    handle.native.wait(0)  # Raises if it was inherited.
            elif target is None:
                continue
            elif groups_of(context.torch, target) is not None:
                targets.of_torch.append(target)
            else:
                raise refusal(target)
        return targets


def adopted_handle_of(target: Any) -> RawHandle | None:
    """For a raw target. None if it is another library's, and we have not adopted it."""
    if isinstance(target, Communicator):
        return target._raw
    owner = owners.owner_of(target)
    return None if owner is None else RawHandle.of(owner)


def handle_of(context: Context, target: Any, *, wakes: bool = True) -> RawHandle | None:
    """Adopts a raw target if need be. None if it has no communicator: its library has freed that,
    or never made one, as for a group of one rank."""
    if (handle := adopted_handle_of(target)) is not None:
        return handle
    owner = owners.owner_of(target)
    if owner is None or not owner.handle():
        return None
    # A thread that has no device of its own, such as a watchdog's, must be able to abort it.
    device = libraries.last_loaded(owner.library()).device_of(owner.handle())
    return adopt_owner(context, owner, device=device, wakes=wakes)
