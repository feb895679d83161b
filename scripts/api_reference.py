"""Writes docs/api.md from the docstrings. tests/unit/test_docs.py checks that it is current."""

from __future__ import annotations

import dataclasses
import enum
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nccl_teardown as nt
from nccl_teardown._job.guard import Guard
from nccl_teardown._job.save import Hook

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
_HEAD = """# API reference

```python
import nccl_teardown as nt

help(nt.guard)
```

`python -m scripts.api_reference` makes this page from the docstrings, so edit those. A time is a
number of seconds, a `timedelta`, or a text with a unit, such as `"10m"`.
[Jobs](jobs.md#options) explains the options that several of these share."""


def _call(name: str, function: Any) -> str:
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def _text(name: str, value: Any) -> str:
    """Pages that a docstring names become links."""
    if not value.__doc__:
        raise ValueError(f"{name} has no docstring")
    return re.sub(r"docs/([\w-]+\.md)", r"[\1](\1)", inspect.cleandoc(value.__doc__))


def _members(name: str, kind: type) -> Iterator[str]:
    if issubclass(kind, enum.Enum):
        yield f"Its members are {', '.join(f'`{member.name}`' for member in kind)}."
        return
    fields = list(getattr(kind, "_fields", ()))
    if fields:  # A tuple may have more than it unpacks as.
        fields = list(dict.fromkeys([*fields, *inspect.get_annotations(kind)]))
    if dataclasses.is_dataclass(kind):
        fields = [field.name for field in dataclasses.fields(kind)]
    if fields := [f"`{field}`" for field in fields if not field.startswith("_")]:
        yield f"Its fields are {', '.join(fields)}."
    for member, found in vars(kind).items():
        value, shown = getattr(kind, member, None), f"{name}.{member}"
        if member.startswith("_"):
            continue
        if inspect.isclass(value):
            yield from _entry(shown, value, "###")
        elif isinstance(found, property) or inspect.isroutine(value):
            shown = shown if isinstance(found, property) else _call(shown, value)
            yield f"**`{shown}`**\n\n{_text(shown, value)}"


def _entry(name: str, value: Any, level: str = "##") -> Iterator[str]:
    yield f"{level} {name}"
    if not inspect.isclass(value):
        yield f"`{_call(name, value)}`"
    yield _text(name, value)
    if inspect.isclass(value):
        yield from _members(name.removeprefix("nt."), value)


def page() -> str:
    from nccl_teardown.integrations import lightning, megatron, megatron_bridge

    parts = [_HEAD]
    for name in sorted(nt.__all__, key=lambda name: inspect.isclass(getattr(nt, name))):
        parts += _entry(f"nt.{name}", getattr(nt, name))
    for returned in (Guard, Hook):
        parts += _entry(returned.__name__, returned)
    for module in (megatron, megatron_bridge):
        parts += _entry(f"{module.__name__.partition('.')[2]}.install", module.install)
    name, callback = "integrations.lightning.TeardownCallback", lightning.TeardownCallback
    parts += [f"## {name}", f"`{_call(callback.__name__, callback)}`", _text(name, callback)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
