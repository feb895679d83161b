"""The objects of other libraries that own a communicator: nccl4py's, CuPy's, vLLM's and SGLang's.

An adopted owner keeps its pointer, so its collectives go on working. Until its teardown begins,
only two things differ: its own destroy and abort come to us, and a free waits for any call that it
is making. At that moment it is disarmed. It loses the pointer, and its collectives raise.

Owners are recognized by their classes' names, so that none of these packages is imported.
"""

from __future__ import annotations

import copy
import ctypes
import functools
import inspect
import numbers
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from .. import _core
from .._report import Outcome

Close = Callable[[], object]
ADOPTED = "_nccl_teardown_handle"  # The attribute in which an owner holds its RawHandle.


def address(handle: object) -> int:
    value = (handle.value or 0) if isinstance(handle, ctypes.c_void_p) else handle
    if isinstance(value, bool) or not isinstance(value, int | numbers.Integral):
        raise TypeError(f"a handle must be an int or a c_void_p, not {type(handle).__name__}")
    if not 0 < int(value) < 2**64:
        raise ValueError("the handle is null" if value == 0 else f"{value} is not an address")
    return int(value)


class Owner:
    """Our view of one such object, `source`. Any thread may call, and nothing blocks."""

    can_hold_attributes = True

    def __init__(self, source: Any) -> None:
        self.source = source
        self._replaced: list[str] = []

    def handle(self) -> int:
        """0 if it has none: it has freed it, or never had one."""
        raise NotImplementedError

    def library(self) -> str | None:
        """The path of its copy of NCCL, if it may have loaded one of its own."""
        return None

    def own_free(self) -> Outcome:
        """What we take it to have done, when its handle has gone without us."""
        return Outcome.DESTROYED

    def is_freeing(self) -> bool:
        """Whether another thread is inside its own destroy or abort, which clears its pointer only
        after the free."""
        if threading.active_count() == 1:
            return False
        from .._base import threads  # Only a program with several threads needs it.

        return threads.any_other_calls(self.source, ("destroy", "abort"))

    def children(self) -> list[Any]:
        """Further owners that its own destroy would free."""
        return []

    def take_over(self, native: _core.Communicator, destroy: Close, abort: Close) -> None:
        """Call once the adoption has succeeded."""

    def disarm(self, *, is_graceful: bool) -> Close | None:
        """Call once, as the teardown begins. It may return clean-up that needs the handle and can
        block, which must run before the free."""
        raise NotImplementedError

    def _replace_methods(self, native: _core.Communicator, own: dict[str, Close]) -> None:
        """On the object alone, since others of its class are not ours."""
        for name, _ in inspect.getmembers(type(self.source), inspect.isfunction):
            if not name.startswith("_"):
                method = own.get(name) or self._holding_off_free(native, getattr(self.source, name))
                setattr(self.source, name, method)
                self._replaced.append(name)

    def _holding_off_free(
        self, native: _core.Communicator, method: Callable[..., Any]
    ) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            thread = threading.get_ident()
            if native.begin_use(thread):
                try:
                    return method(*args, **kwargs)
                finally:
                    native.end_use(thread)
            result = method(*args, **kwargs)  # It has been disarmed, so a collective raises.
            if self.handle():
                self._hand_back()
            return result

        return call

    def _hand_back(self) -> None:
        """It has been initialized again, and that communicator is its own."""
        names, self._replaced = [*self._replaced, ADOPTED], []
        for name in names:
            vars(self.source).pop(name, None)


class _Nccl4py(Owner):
    def handle(self) -> int:
        return int(self.source.ptr or 0)

    def take_over(self, native: _core.Communicator, destroy: Close, abort: Close) -> None:
        self._replace_methods(native, {"destroy": destroy, "abort": abort})

    def disarm(self, *, is_graceful: bool) -> Close | None:
        twin = copy.copy(self.source)  # It has the pointer, and the buffers and windows.
        self.source.__init__(0)  # What nccl4py calls a null communicator.
        if is_graceful and twin._resources:
            return functools.partial(type(twin).close_all_resources, twin)
        for resource in twin._resources:
            # The abort frees it, and closing it later would use the freed pointer.
            resource._closed = True
        return None


class _Cupy(Owner):
    """Its class is native, so its destroy and abort cannot come to us. They clear its pointer,
    which shows that they have run. Without the pointer, NCCL refuses its collectives."""

    can_hold_attributes = False

    def handle(self) -> int:
        return int(self.source.comm)

    def take_over(self, native: _core.Communicator, destroy: Close, abort: Close) -> None:
        self._field()

    def _field(self) -> ctypes.c_size_t:
        """It is found by its value, so no layout is assumed."""
        size = ctypes.sizeof(ctypes.c_size_t)
        offsets = range(0, type(self.source).__basicsize__, size)
        words = (ctypes.c_size_t.from_address(id(self.source) + offset) for offset in offsets)
        fields = [word for word in words if word.value == self.handle()]
        if len(fields) != 1:
            raise TypeError("this version of CuPy keeps its handle where it cannot be taken over")
        return fields[0]

    def disarm(self, *, is_graceful: bool) -> None:
        self._field().value = 0


class _PyNccl(Owner):
    """vLLM's and SGLang's. Their collectives return and do nothing while `disabled` is set, so we
    never set that. We take their library away instead."""

    def handle(self) -> int:
        if not getattr(self.source, "available", True):
            return 0
        return getattr(self.source, "comm", ctypes.c_void_p()).value or 0

    def library(self) -> str:
        return str(self.source.nccl.lib._name)

    def own_free(self) -> Outcome:
        """Since vLLM's wrapper has had ncclCommAbort, its destroy() has called that."""
        has_abort = hasattr(getattr(self.source, "nccl", None), "ncclCommAbort")
        return Outcome.ABORTED if has_abort else Outcome.DESTROYED

    def children(self) -> list[Any]:
        return list(getattr(self.source, "_stream_comms", {}).values())

    def take_over(self, native: _core.Communicator, destroy: Close, abort: Close) -> None:
        own_destroy = abort if self.own_free() is Outcome.ABORTED else destroy
        self._replace_methods(native, {"destroy": own_destroy, "abort": abort})

    def disarm(self, *, is_graceful: bool) -> None:
        self.source.nccl = _RefusingLibrary(self.source.nccl)
        self.source.comm = ctypes.c_void_p()


class _RefusingLibrary:
    def __init__(self, library: object) -> None:
        self._library = library

    def __getattr__(self, name: str) -> Any:
        if name.startswith("ncclGroup"):  # An NCCL group that is open must still be closed.
            return getattr(self._library, name)
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise RuntimeError("this communicator cannot be used: its teardown has begun")


@functools.lru_cache(maxsize=256)
def _kind_of(kind: type) -> type[Owner] | None:
    classes = {(cls.__module__.partition(".")[0], cls.__name__) for cls in kind.__mro__}
    if ("nccl", "Communicator") in classes:
        return _Nccl4py
    if classes & {("cupy", "NcclCommunicator"), ("cupy_backends", "NcclCommunicator")}:
        return _Cupy
    if any(name == "PyNcclCommunicator" for _, name in classes):
        return _PyNccl
    return None


def owner_of(source: object) -> Owner | None:
    """None for any other object."""
    kind = _kind_of(type(source))  # type: ignore[arg-type]
    return None if kind is None else kind(source)
