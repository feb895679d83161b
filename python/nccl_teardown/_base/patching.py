"""Reversible replacement of other packages' functions, without importing those packages."""

from __future__ import annotations

import functools
import importlib.abc
import importlib.machinery
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any

Function = Callable[..., Any]

# On a replacement that has been undone, this attribute holds what it had replaced.
_UNDONE = "_nccl_teardown_undone"
_DETOUR = """
def outer({cells}):
    def detour(*args, _nccl_teardown, **kwargs):
        [{cells}]
        return _nccl_teardown(*args, **kwargs)
    return detour
"""


def attachment_point(owner: object, name: str) -> Any:
    if not hasattr(owner, name):
        label = getattr(owner, "__name__", owner)
        raise RuntimeError(f"nccl-teardown cannot attach: this version has no {label}.{name}")
    return getattr(owner, name)


class Patches:
    """A set of replacements that are undone together. For one thread at a time."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], None]] = []
        # If this is set, a patch that cannot be made as its module is imported fails no import.
        self.on_late_error: Callable[[Exception], None] | None = None

    def wrap(self, owner: object, name: str, around: Function) -> None:
        """Makes `owner.name(...)` call `around(original, ...)`.

        Modules that have imported the function by that name get the replacement too.
        """

        def make(original: Function) -> Function:
            def replacement(*args: Any, **kwargs: Any) -> Any:
                if _UNDONE in vars(replacement):  # It is called by whoever has wrapped it in turn.
                    return original(*args, **kwargs)
                return around(original, *args, **kwargs)

            return replacement

        self.replace(owner, name, make)

    def replace(self, owner: object, name: str, make: Callable[[Function], Function]) -> None:
        """Puts `make(original)` in the place of `owner.name`."""
        original = attachment_point(owner, name)
        replacement = functools.wraps(original)(make(original))
        vars(replacement).pop(_UNDONE, None)

        def undo() -> None:
            vars(replacement)[_UNDONE] = restored = original
            while _UNDONE in getattr(restored, "__dict__", ()):
                restored = vars(restored)[_UNDONE]
            _rebind(owner, name, replacement, restored)

        _rebind(owner, name, original, replacement)
        self._undo.append(undo)

    def intercept(self, function: FunctionType, around: Function) -> None:
        """As `wrap`, but in the function itself, so that it holds under any name, and in any
        partial or closure that has it."""
        original = FunctionType(
            function.__code__,
            function.__globals__,
            function.__name__,
            function.__defaults__,
            function.__closure__,
        )
        original.__kwdefaults__, code = function.__kwdefaults__, function.__code__
        # The new code must have as many free variables as the function has cells.
        cells = ", ".join(f"cell{index}" for index in range(len(code.co_freevars)))
        names: dict[str, Any] = {}
        exec(_DETOUR.format(cells=cells), names)
        detour = names["outer"](*code.co_freevars).__code__
        shown = {
            "__signature__": inspect.signature(function),
            "__wrapped__": original,
        }  # For inspect.
        added = {name: value for name, value in shown.items() if name not in vars(function)}

        def undo() -> None:
            if function.__code__ is replacement:
                function.__code__, function.__kwdefaults__ = code, original.__kwdefaults__
                for name in added:
                    vars(function).pop(name, None)

        call = functools.partial(around, original)
        function.__kwdefaults__ = {**(original.__kwdefaults__ or {}), "_nccl_teardown": call}
        function.__code__ = replacement = detour.replace(co_name=code.co_name)
        vars(function).update(added)
        self._undo.append(undo)

    def when_imported(self, module: str, action: Callable[[ModuleType], None]) -> None:
        """Calls `action(module)` now if it is imported, and otherwise as soon as it is."""
        if module in sys.modules:
            action(sys.modules[module])
            return

        def attempt(imported: ModuleType) -> None:
            try:
                action(imported)
            except Exception as error:
                if self.on_late_error is None:
                    raise
                self.on_late_error(error)

        finder = _AfterImport(module, attempt)
        sys.meta_path.insert(0, finder)
        self._undo.append(finder.remove)

    def when_imported_from(
        self, package: str, name: str, action: Callable[[ModuleType], None]
    ) -> None:
        """`when_imported` for a package's module. If that has moved, the package raises."""
        module = f"{package}.{name}"

        def check(_: ModuleType) -> None:
            if importlib.util.find_spec(module) is None:
                raise RuntimeError(f"nccl-teardown cannot attach: this version has no {module}")

        self.when_imported(package, check)
        self.when_imported(module, action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()


class PatchSets:
    """Sets of patches by name, each applied once. For one thread at a time."""

    def __init__(self) -> None:
        self._sets: dict[str, Patches] = {}

    def apply(self, makers: Mapping[str, Callable[[Patches], None]]) -> None:
        """Applies those that are missing. If one of them raises, none is applied."""
        missing = {name: Patches() for name in makers if name not in self._sets}
        self._sets |= missing
        try:
            for name, patches in missing.items():
                makers[name](patches)
        except BaseException:
            self.undo(missing)
            raise

    def names(self) -> list[str]:
        return list(self._sets)

    def undo(self, names: Iterable[str]) -> None:
        for name in reversed(list(names)):
            if patches := self._sets.pop(name, None):
                patches.undo()


def _rebind(owner: object, name: str, old: Function, new: Function) -> None:
    if getattr(owner, name, None) is old:
        setattr(owner, name, new)
    if not isinstance(owner, ModuleType):
        return
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # Not getattr, which would make a lazy module load itself.
            names = ModuleType.__getattribute__(module, "__dict__")
            if names.get(name) is old:
                names[name] = new


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, module: str, action: Callable[[ModuleType], None]) -> None:
        self._module = module
        self._action = action
        self._asking = False

    def remove(self) -> None:
        if self in sys.meta_path:
            # A new list, because an import may be going through the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != self._module or self._asking:
            return None
        self._asking = True
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path)
            spec = next((spec for spec in specs if spec is not None), None)
        finally:
            self._asking = False
        if spec is not None and spec.loader is not None:
            spec.loader = _LoadThen(spec.loader, self._imported)
        return spec

    def _imported(self, module: ModuleType) -> None:
        if self in sys.meta_path:
            self.remove()
            self._action(module)


class _LoadThen(importlib.abc.Loader):
    def __init__(self, loader: importlib.abc.Loader, then: Callable[[ModuleType], None]) -> None:
        self._loader = loader
        self._then = then

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._then(module)
