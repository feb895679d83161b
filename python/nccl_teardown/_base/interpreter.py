"""What Python lets us see of its own exit, and the points in it at which we can act."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import dis
import gc
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from types import FrameType, GeneratorType, ModuleType
from typing import Any

from .. import _core
from .._errors import exit_code
from . import arguments

_NOT_THE_PROGRAMS = {"torch", "nccl_teardown", "__nccl_teardown_main__", *sys.stdlib_module_names}


def uncaught() -> BaseException | None:
    """The exception that is ending the interpreter, if it is ending, and by one."""
    interactive = hasattr(sys, "ps1") or sys.flags.inspect
    # pytest sets last_value for any failed test. The interpreter's own traceback starts at the top.
    error = getattr(sys, "last_value", None)
    top = getattr(sys, "last_traceback", None)
    name = None if top is None else top.tb_frame.f_globals.get("__name__")
    outermost = name in ("__main__", "runpy")
    return error if outermost and not interactive else None


def as_failure(error: BaseException | None) -> BaseException | None:
    """None for an exception that only steers the program, and for an exit with 0."""
    steers = isinstance(error, StopIteration | StopAsyncIteration | GeneratorExit)
    return None if steers else arguments.failure(error)


def handled_failure() -> BaseException | None:
    """The exception that this thread is handling, or that is ending the interpreter."""
    handled = sys.exc_info()[1]
    return arguments.failure(uncaught()) if handled is None else as_failure(handled)


@contextlib.contextmanager
def without_gc() -> Iterator[None]:
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def is_multiprocessing_child() -> bool:
    """Such a child, if it was forked, leaves through os._exit, past every atexit handler."""
    # One that was spawned has no parent yet while it imports the program's main module again.
    is_importing = getattr(multiprocessing.current_process(), "_inheriting", False)
    return is_importing or multiprocessing.parent_process() is not None


def is_programs_code(variables: dict[str, Any]) -> bool:
    """Whether these are the variables of the script, or of a module that is not installed."""
    name, path = str(variables.get("__name__")), variables.get("__file__") or "-packages/"
    is_installed = name.partition(".")[0] in _NOT_THE_PROGRAMS or "-packages/" in str(path)
    return name == "__main__" or not is_installed


def _is_programs(name: str, module: object) -> bool:
    is_foreign = type(module) is not ModuleType or name.partition(".")[0] in _NOT_THE_PROGRAMS
    return not is_foreign and is_programs_code(vars(module))


def _holds_finalizer(function: object) -> bool:
    variables = getattr(function, "__globals__", {})
    values = list(variables.values()) if variables.get("__name__") == "__main__" else []
    return any(hasattr(type(value), "__del__") for value in values)


def finalize_program(*, has_failed: bool) -> None:
    """For the exit. Drops the program's own modules, as the interpreter is about to, so that their
    finalizers and generators run now. After a failure those cannot communicate, so it saves the
    time of a collection, and finalizes only what the program's own code has defined."""
    # Python runs this later, and it may still pickle the program's objects for a queue.
    if (children := sys.modules.get("multiprocessing.util")) is not None:
        children._exit_function()
    for name in ("last_exc", "last_type", "last_value", "last_traceback"):
        vars(sys).pop(name, None)
    own = [name for name, module in list(sys.modules.items()) if _is_programs(name, module)]
    if not has_failed:
        _drop(own)
    _finalize_survivors(set(own))


def _drop(modules: list[str]) -> None:
    for number in signal.valid_signals():
        if _holds_finalizer(signal.getsignal(number)):  # The interpreter drops the handlers first.
            signal.signal(number, lambda *_: None)
    dropped = weakref.WeakValueDictionary({name: sys.modules.pop(name) for name in modules})
    gc.collect()
    sys.modules.update({"__main__": ModuleType("__main__"), **dropped, **sys.modules})


def _finalize_survivors(modules: set[str]) -> None:
    """For what a library or an atexit handler still holds. Python finalizes nothing twice."""

    def is_programs(frame: FrameType | None) -> bool:
        return frame is not None and frame.f_globals.get("__name__") in modules

    others = [
        top for thread, top in sys._current_frames().items() if thread != threading.get_ident()
    ]
    if any(is_programs(frame) for top in others for frame, _ in traceback.walk_stack(top)):
        return  # A daemon thread may be using them.
    objects = gc.get_objects()
    types = list(map(type, objects))
    kinds = dict(zip(map(id, types), types, strict=True)).values()  # Not every class has a hash.
    own = [kind for kind in kinds if str(vars(kind).get("__module__")) in modules]
    wanted = {id(kind) for kind in own if hasattr(kind, "__del__")} | {id(GeneratorType)}
    for one in itertools.compress(objects, map(wanted.__contains__, map(id, types))):
        if type(one) is not GeneratorType or (is_programs(one.gi_frame) and not one.gi_running):
            ctypes.pythonapi.PyObject_CallFinalizer(ctypes.py_object(one))


def _exit_code_of_program(outermost: FrameType | None) -> int | None:
    """None after sys.exit, whose argument Python does not reveal."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == "multiprocessing.process":
            code = frame.f_locals.get("exitcode")
            return code if isinstance(code, int) else None
    if (error := uncaught()) is not None:
        return exit_code(error)
    if outermost is None:
        return None
    # A frame that has ended still points at the instruction that ended it.
    instruction = dis.opname[outermost.f_code.co_code[outermost.f_lasti]]
    return 0 if instruction.startswith("RETURN") else None


def when_main_thread_ends(function: Callable[[int | None], object]) -> None:
    """Calls `function(exit code or None)` before Python waits for the other threads."""
    pid, frames = os.getpid(), [sys._current_frames().get(threading.main_thread().ident or 0)]
    while frames[0] is not None and frames[0].f_back is not None:
        frames[0] = frames[0].f_back

    def ended() -> None:
        code = _exit_code_of_program(frames.pop())  # The frame would keep its globals alive.
        if os.getpid() == pid:
            function(code)

    with contextlib.suppress(RuntimeError):  # The main thread has ended already.
        # These register their joins on import, and the last one to register runs first.
        import concurrent.futures.process
        import concurrent.futures.thread  # noqa: F401

        threading._register_atexit(ended)  # type: ignore[attr-defined]


class _ExitHandler:
    """Only atexit holds this, and lets go of it once every handler has run.

    That holds even for a handler that is registered from inside another, which is never called.
    """

    def __init__(self, during: Callable[[], None], after: Callable[[], None]) -> None:
        self._during, self._after, self._pid = during, after, os.getpid()

    def _is_exiting(self) -> bool:
        return self._pid == os.getpid() and not threading.main_thread().is_alive()

    def __call__(self) -> None:
        if self._is_exiting():
            self._during()

    def __del__(self) -> None:
        _core.park_threads_at_exit()
        if self._is_exiting():
            self._after()


def at_exit(during: Callable[[], None], after: Callable[[], None]) -> None:
    """Calls `during()` as an atexit handler, and `after()` once all handlers have run."""
    atexit.register(_ExitHandler(during, after))
