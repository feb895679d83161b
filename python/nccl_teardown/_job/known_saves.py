"""Makes the common ways to write a checkpoint count as `nt.saving()` blocks. It imports none."""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import os
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from .._base import timing
from .._base.patching import Function, Patches
from .._errors import one_line
from .current import current
from .save import SaveBlock
from .saving import is_saving, save_block


class _Known(NamedTuple):
    module: str
    function: str  # A method has its class in front.
    label: str
    path: str = ""  # The parameter that says where it writes,
    position: int = 0  # and its place among the arguments.
    is_shared: bool = True  # Whether every rank writes its part.


_KNOWN = (
    _Known("torch.serialization", "save", "torch.save", "f", 1, is_shared=False),
    _Known("safetensors.torch", "save_file", "save_file", "filename", 1, is_shared=False),
    _Known("torch.distributed.checkpoint.state_dict_saver", "save", "dcp.save", "checkpoint_id", 2),
    _Known("transformers.trainer", "Trainer._save_checkpoint", "the Trainer's checkpoint"),
    _Known(
        "transformers.trainer", "Trainer.save_model", "save_model", "output_dir", 1, is_shared=False
    ),
    _Known(
        "transformers.modeling_utils",
        "PreTrainedModel.save_pretrained",
        "save_pretrained",
        "save_directory",
        1,
        is_shared=False,
    ),
    _Known("accelerate.accelerator", "Accelerator.save_state", "save_state", "output_dir", 1),
    _Known(
        "accelerate.accelerator",
        "Accelerator.save_model",
        "save_model",
        "save_directory",
        2,
        is_shared=False,
    ),
    _Known(
        "lightning.pytorch.trainer.trainer",
        "Trainer.save_checkpoint",
        "save_checkpoint",
        "filepath",
        1,
    ),
    _Known(
        "pytorch_lightning.trainer.trainer",
        "Trainer.save_checkpoint",
        "save_checkpoint",
        "filepath",
        1,
    ),
    _Known("lightning.fabric.fabric", "Fabric.save", "Fabric.save", "path", 1),
    _Known(
        "megatron.core.dist_checkpointing.serialization",
        "save",
        "dist_checkpointing.save",
        "checkpoint_dir",
        1,
    ),
    _Known("megatron.training.checkpointing", "save_checkpoint", "Megatron's checkpoint"),
    _Known("megatron.bridge.training.checkpointing", "save_checkpoint", "Megatron's checkpoint"),
)


def watch_known_saves(patches: Patches) -> None:
    for module in dict.fromkeys(known.module for known in _KNOWN):
        patches.when_imported(module, functools.partial(_attach, patches))


def _attach(patches: Patches, module: ModuleType) -> None:
    """A version that has moved its function goes without: that is no reason to fail an import."""
    for known in (known for known in _KNOWN if known.module == module.__name__):
        owner, _, name = known.function.rpartition(".")
        function = getattr(getattr(module, owner, None) if owner else module, name, None)
        if inspect.isfunction(function):
            patches.intercept(function, functools.partial(_save, known))
            if known.is_shared:
                process = current()
                process.has_checkpoint_library, process.signals.world = True, process.latest_world


def _destination(known: _Known, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if known.function == "Trainer._save_checkpoint":
        return f"{args[0].args.output_dir}/checkpoint-{args[0].state.global_step}"
    given = kwargs.get(known.path, args[known.position] if 0 < known.position < len(args) else None)
    return given or getattr(kwargs.get("storage_writer"), "path", None)


def _save(known: _Known, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    process, place = current(), None
    with contextlib.suppress(Exception):  # The call itself will say what is wrong with it.
        place = _destination(known, args, kwargs)
    # Pickling a tensor calls torch.save, with a buffer.
    if isinstance(place, io.BytesIO) or process.options is None or not process.may_be_rank():
        return original(*args, **kwargs)
    if is_saving(process):
        return original(*args, **kwargs)
    path = place if isinstance(place, str | os.PathLike) else getattr(place, "name", None)
    name = (
        f"{known.label} to {one_line(str(path))}"
        if isinstance(path, str | os.PathLike)
        else known.label
    )
    world = process.latest_world
    is_alone = (
        kwargs.get("no_dist") or kwargs.get("process_group") or process.is_side_thread()
        if known.is_shared
        else True
    )
    is_one_file = known.label in ("torch.save", "save_file")
    block = SaveBlock(
        process.context, name, timing.SAVE_TIMEOUT, is_unasked=True, is_one_file=is_one_file
    )
    with save_block(process, block):
        if world is not None and world.peers is not None and not is_alone:
            world.checkpoints += 1
            # Many scripts call save_state on one rank alone, which the first call cannot tell.
            if not (
                _would_overwrite(path) or (known.label == "save_state" and world.checkpoints == 1)
            ):
                world.peers.note_checkpoint(world.checkpoints)
        return original(*args, **kwargs)


def _would_overwrite(path: object) -> bool:
    """No signalled rank may be led into such a checkpoint, which SIGKILL could leave torn."""
    if not isinstance(path, str | os.PathLike):
        return False
    try:
        return bool(os.listdir(path))
    except OSError:
        return os.path.exists(path)
